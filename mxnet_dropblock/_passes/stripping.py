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
    """Whether this is one of our nodes that passes an input through, outside training."""
    if not node.schema or not node.schema.passes_through:
        return False
    masks = [each.node for port, each in node.inputs_by_port().items() if port.role == "mask"]
    keeps_all = bool(masks) and all(map(_keeps_all_in_prediction, masks))
    return _is_for_training(node) or (keeps_all and node.argument("normalize") != "expected")


def strip(whole: Graph, is_chosen: Callable[[Node], bool]) -> None:
    """Let the data go past each chosen node."""
    for graph in whole.with_subgraphs():
        heads = {head.node for head in graph.heads}
        replacements = {}
        for node in [node for node in graph.nodes() if is_chosen(node)]:
            data, others = data_of(node), [each.node for each in node.inputs[1:]]
            for position, port in enumerate(node.schema.outputs(node.attrs) if node.schema else ()):
                if port.role == "mask":
                    ones = Node("ones_like", f"{node.name}_{port.name}", inputs=[data])
                    replacements[Output(node, position)] = Output(ones)
            if node not in heads and not graph.is_subgraph:
                replacements[Output(node)] = data
                continue
            # A copy keeps the output's name. A subgraph must also keep all of its inputs.
            node.op, node.attrs, node.inputs = "_copy", {}, [data]
            if graph.is_subgraph:
                node.control_deps += [other for other in others if other.is_variable]
        graph.replace(replacements)


def _our_nodes(graph: Graph) -> list[Node]:
    return [node for _, node in graph.walk() if node.schema]


def for_prediction(symbol: Any) -> Any:
    """Without the nodes that act only in training; `symbol` itself if it has none."""
    graph = Graph.of(symbol)
    if not any(map(_is_identity, _our_nodes(graph))):
        return symbol
    strip(graph, _is_identity)
    return graph.to_symbol()


def without_layers(symbol: Any) -> Any | None:
    """Returns the graph as it is while no layer drops, with the same inputs and outputs.

    Returns None if a layer has an input beside its data, such as its rate, or shows its mask.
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
    """The same graph without this package's operators, which predicts the same in plain MXNet.

    Raises ``ValueError`` if one of them also acts outside training, as with ``mode='always'``.
    """
    graph = Graph.of(symbol)
    strip_all(graph)
    return graph.to_symbol()
