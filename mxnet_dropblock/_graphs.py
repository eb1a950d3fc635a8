"""Rewrites symbols: for plain MXNet, for the portable path, and from the earlier operator."""

from __future__ import annotations

import json
from typing import Any, Callable, Dict

import mxnet as mx

from . import _checks, _portable
from ._library import FUSED, OPERATORS

Graph = Dict[str, Any]  # as in a symbol file
Node = Dict[str, Any]


def rewrite(symbol: Any, edit: Callable[[Graph, bool], None]) -> Any:
    """A new symbol, after `edit(graph, is_subgraph)` on the graph and on each graph inside it."""
    _checks.instance("symbol", symbol, mx.sym.Symbol, "a Symbol")

    def visit(graph: Graph, is_subgraph: bool) -> Graph:
        for node in graph["nodes"]:
            node.setdefault("attrs", {})
            for subgraph in node.get("subgraphs", ()):
                visit(subgraph, True)
        edit(graph, is_subgraph)
        return graph

    # Loading leaves out the nodes that no output needs any more.
    result = mx.sym.load_json(json.dumps(visit(_graph_of(symbol), False)))
    return result.as_np_ndarray() if isinstance(symbol, mx.sym.np._Symbol) else result


def _graph_of(symbol: Any) -> Graph:
    graph: Graph = json.loads(symbol.tojson(remove_amp_cast=False))
    return graph


def _operator(node: Node) -> str:
    return str(node["op"]).replace(_portable.PREFIX, "")


def _is_for_training(node: Node) -> bool:
    return _portable.mode_of(_operator(node), node["attrs"]) == "training"


def _is_identity(node: Node, nodes: list[Node]) -> bool:
    """Whether this is one of our nodes that passes its data through, outside training."""
    if _operator(node) != "DropblockDoMask":
        return _operator(node) in FUSED and _is_for_training(node)
    source = nodes[node["inputs"][1][0]]
    while source["op"] == "BlockGrad":
        source = nodes[source["inputs"][0][0]]
    keeps_all = _operator(source) == "DropblockGenMask" and _is_for_training(source)
    return _is_for_training(node) or (keeps_all and node["attrs"].get("normalize") != "expected")


def _strip(graph: Graph, is_subgraph: bool) -> None:
    nodes, heads = graph["nodes"], {head[0] for head in graph["heads"]}
    replaced: dict[tuple[int, int], list[int]] = {}

    def redirect(entries: list[list[int]]) -> list[list[int]]:
        return [replaced.get((entry[0], entry[1]), entry) for entry in entries]

    for index, node in enumerate(list(nodes)):
        node["inputs"] = redirect(node["inputs"])
        if not _is_identity(node, nodes):
            continue
        data, *others = node["inputs"]
        # The portable form has a copy of its own, unless optimize_for has removed that.
        if node["op"].startswith(_portable.PREFIX) and nodes[data[0]]["op"] == "_copy":
            data = nodes[data[0]]["inputs"][0]
        replaced[index, 1] = [len(nodes), 0, 0]  # output_mask=True
        nodes.append({"op": "ones_like", "name": f"{node['name']}_mask", "inputs": [data]})
        if index not in heads and not is_subgraph:
            replaced[index, 0] = data
            continue
        # A copy keeps the output's name. A subgraph must also keep the inputs that it is handed.
        node.update(op="_copy", attrs={}, inputs=[data])
        if is_subgraph:
            node["control_deps"] = [at for at, *_ in others if nodes[at]["op"] == "null"]
    graph["heads"] = redirect(graph["heads"])


def _our_nodes(graph: Graph) -> list[Node]:
    ours = [node for node in graph["nodes"] if _operator(node) in OPERATORS]
    inner = (each for node in graph["nodes"] for each in node.get("subgraphs", ()))
    return ours + [node for subgraph in inner for node in _our_nodes(subgraph)]


def holds_dropblock(symbol: Any) -> bool:
    return bool(_our_nodes(_graph_of(symbol)))


def strip_dropblock(symbol: Any) -> Any:
    """The same graph without this package's operators, which predicts the same in plain MXNet.

    Raises ``ValueError`` if one of them also acts outside training, as with ``mode='always'``.
    """
    stripped = rewrite(symbol, _strip)
    left = [node["name"] for node in _our_nodes(_graph_of(stripped))]
    if left:
        raise ValueError(
            f"cannot remove {', '.join(left)}: with mode='always', or as the source of a packed "
            "mask, an operator has an effect outside training too"
        )
    return stripped


def _upgrade(graph: Graph, is_subgraph: bool) -> None:
    for node in graph["nodes"]:
        if _operator(node) == "GPUDropblock" and node["attrs"].get("p", "None") != "None":
            node["attrs"]["keep_prob"] = node["attrs"].pop("p")


def upgrade_symbol(symbol: Any) -> Any:
    """A symbol of the earlier in-tree operator, with the meaning that it had there.

    That ``GPUDropblock`` took `p` as the fraction kept, so its `p` becomes `keep_prob`. Nodes of
    ``Dropblock``, whose `p` was the fraction dropped, stay as they are.
    """
    return rewrite(symbol, _upgrade)


def _make_portable(graph: Graph, is_subgraph: bool) -> None:
    nodes = graph["nodes"]
    for index, node in enumerate(list(nodes)):
        if node["op"] not in OPERATORS:
            continue
        # Build the portable form on variables, and then put the node's inputs in their places.
        names = _portable.input_names(node["op"], node["attrs"])
        if len(names) != len(node["inputs"]):
            raise ValueError(
                f"symbol: {node['name']} takes the inputs {names}, got {len(node['inputs'])}"
            )
        inputs = dict(zip(names, node["inputs"]))
        for name, (at, *_) in inputs.items():
            if nodes[at]["op"] == "null":
                nodes[at]["attrs"] = _portable.declared(name, nodes[at]["attrs"])
        variables = {name: mx.sym.var(name) for name in inputs}
        form = _portable.on_symbols(node["op"], variables, node["attrs"], node["name"])
        *parts, last = _graph_of(form)["nodes"]
        offset = len(nodes)
        for part in (*parts, last):
            part["inputs"] = [
                inputs[parts[at]["name"]] if parts[at]["op"] == "null" else [offset + at, output, 0]
                for at, output, _ in part["inputs"]
            ]
        nodes[index] = last
        nodes += parts


def portable_symbol(symbol: Any) -> Any:
    """The same graph in the form that runs on any build of MXNet 1.9, with the same parameters."""
    return rewrite(symbol, _make_portable)
