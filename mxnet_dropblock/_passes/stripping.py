"""Takes this package's operators out of a graph."""

from __future__ import annotations

from typing import Any, Callable

from .._graph.graph import Graph, Node, Output
from .._portable.form import data_of


def _is_for_training(node: Node) -> bool:
    record = node.record
    return bool((record.settings.mode if record else node.argument("mode")) == "training")


def _keeps_all_in_prediction(mask: Node) -> bool:
    while mask.op == "BlockGrad":
        mask = mask.inputs[0].node
    return bool(mask.schema and mask.schema.draws) and _is_for_training(mask)


def _is_identity(node: Node) -> bool:
    """Whether this is one of our nodes that leaves its data unchanged outside training."""
    if not node.schema or not node.schema.passes_through:
        return False
    masks = [each.node for port, each in node.inputs_by_port().items() if port.role == "mask"]
    keeps_all = bool(masks) and all(map(_keeps_all_in_prediction, masks))
    return _is_for_training(node) or (keeps_all and node.argument("normalize") != "expected")


def strip(whole: Graph, is_chosen: Callable[[Node], bool]) -> None:
    """Removes the chosen nodes, so that their consumers read the undropped data.

    A mask that such a node puts out becomes a tensor of ones.
    """
    for graph in whole.with_subgraphs():
        heads = {head.node for head in graph.heads}
        replacements = {}
        for node in [node for node in graph.nodes() if is_chosen(node)]:
            data, others = data_of(node), [each.node for each in node.inputs[1:]]
            ports = node.schema.outputs(node.attrs) if node.schema else []
            for position, port in enumerate(ports):
                if port.role == "mask":
                    ones = Node("ones_like", f"{node.name}_{port.name}", inputs=[data])
                    replacements[Output(node, position)] = Output(ones)
            if node not in heads and not graph.is_subgraph:
                replacements[Output(node)] = data
                continue
            # The node becomes a copy, so that the output keeps its name. A subgraph must also keep
            # all of its inputs, so there the node's other variables stay as control dependencies.
            node.op, node.attrs, node.inputs = "_copy", {}, [data]
            if graph.is_subgraph:
                node.control_deps += [other for other in others if other.is_variable]
        graph.replace(replacements)


def _our_nodes(graph: Graph) -> list[Node]:
    return [node for _, node in graph.walk() if node.schema]


def for_prediction(symbol: Any) -> Any:
    """Returns a symbol without the nodes that act only in training, or `symbol` if it has none."""
    graph = Graph.of(symbol)
    if not any(map(_is_identity, _our_nodes(graph))):
        return symbol
    strip(graph, _is_identity)
    return graph.to_symbol()


def without_layers(symbol: Any) -> Any | None:
    """Returns a symbol without the layers, with the same inputs and outputs as `symbol`.

    It can run in place of `symbol` while no layer drops. This returns None if a layer puts out its
    mask, or has an input besides its data, such as its rate.
    """
    graph = Graph.of(symbol)
    layers = dict.fromkeys(node for node in graph.dropblock_nodes() if node.record)
    for node in layers:
        if len(node.named_inputs()) > 1 or not node.has_one_output:
            return None
    strip(graph, layers.__contains__)
    return graph.to_symbol()


def strip_all(graph: Graph) -> None:
    strip(graph, _is_identity)
    left = [node.name for node in _our_nodes(graph)]
    if left:
        raise ValueError(
            f"cannot remove {', '.join(left)}: with mode='always', or as the source of a packed "
            "mask, an operator has an effect outside training too"
        )


def strip_dropblock(symbol: Any) -> Any:
    """Return the same graph without this package's operators.

    The new symbol runs in plain MXNet, and makes the same predictions. This raises ``ValueError``
    if one of the operators also acts outside training, as it does with ``mode='always'``.
    """
    graph = Graph.of(symbol)
    strip_all(graph)
    return graph.to_symbol()
