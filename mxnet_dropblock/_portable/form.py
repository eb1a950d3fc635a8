"""Converts the nodes of a graph between the full form and the portable form.

In the *full form* an operator is a single node, which needs the full registration. In the *portable
form* it has the built-in operators around it that `operators.py` describes.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._graph.graph import Graph, Node, Output
from .._runtime.schemas import SCHEMAS
from . import eager
from . import operators as portable


def data_of(node: Node) -> Output:
    """Returns the tensor that a node passes through when it drops nothing, in either form."""
    data = node.named_inputs()[(node.schema and node.schema.passes_through) or ""]
    if not node.is_portable:
        return data
    # In the portable form, a copy and a Reshape lie between the data and the node. MXNet's
    # optimize_for may have removed either of them.
    for op in ("Reshape", "_copy"):
        if data.node.op == op and data.node.attrs.get("shape", "(-2,)") == "(-2,)":
            data = data.node.inputs[0]
    return data


def make_full(node: Node) -> None:
    """Undoes `make_portable`. The node's operator must be one that passes an input through."""
    if node.is_portable:
        node.op, node.inputs = node.operator, [data_of(node), *node.inputs[1:-1]]


def make_portable(node: Node) -> None:
    """Changes a node from the full form to the portable form, in place.

    The portable form is built from Symbols, but the node's inputs are not Symbols. So this builds
    the form on temporary variables, and then replaces each variable with the node's real input.
    """
    names = [port.name for port in SCHEMAS[node.op].inputs(node.attrs)]
    if len(names) != len(node.inputs):
        raise ValueError(
            f"the symbol's node {node.name} takes the inputs {names}, got {len(node.inputs)} inputs"
        )
    for port, (producer, *_) in node.inputs_by_port().items():
        if producer.is_variable:
            producer.attrs = portable.declared(port, producer.attrs)
    inputs = node.named_inputs()
    variables = {name: mx.sym.var(name) for name in inputs}
    form = Graph.of(portable.on_symbols(node.op, variables, node.attrs, node.name))
    *parts, last = form.nodes()
    form.replace({Output(part): inputs[part.name] for part in parts if part.is_variable})
    node.op, node.attrs, node.inputs = last.op, last.attrs, last.inputs


def make_all_portable(graph: Graph) -> None:
    for node in [node for _, node in graph.walk() if node.op in SCHEMAS]:
        make_portable(node)


def without_eager_nodes(symbol: Any) -> Any:
    """Returns a symbol that autograd has recorded, with its eager calls in the portable form.

    An eager call has the mode that it ran in as a fixed attribute. A node in the portable form
    learns the mode each time that it runs.
    """
    graph = Graph.of(symbol)
    calls = [node for node in graph.nodes() if node.op.startswith(eager.PREFIX)]
    for node in calls:
        node.op = node.op[len(eager.PREFIX) :]
        del node.attrs[eager.TRAINING]
        make_portable(node)
    return graph.to_symbol() if calls else symbol


def portable_symbol(symbol: Any) -> Any:
    """Return the same graph in the form that runs on any build of MXNet 1.9.

    The new symbol has the same parameters as `symbol`.
    """
    graph = Graph.of(symbol)
    make_all_portable(graph)
    return graph.to_symbol()
