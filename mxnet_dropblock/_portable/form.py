"""Rewrites a graph for the portable path, and a node back from it."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._graph.graph import Graph, Node, Output
from .._runtime.schemas import SCHEMAS
from . import eager
from . import operators as portable


def data_of(node: Node) -> Output:
    data = node.named_inputs()[(node.schema and node.schema.passes_through) or ""]
    # The portable form puts these before the data. optimize_for may have removed them.
    for op in ("Reshape", "_copy") if node.is_portable else ():
        if data.node.op == op and data.node.attrs.get("shape", "(-2,)") == "(-2,)":
            data = data.node.inputs[0]
    return data


def make_full(node: Node) -> None:
    """Undo `make_portable`, for a node that passes an input through."""
    if node.is_portable:
        node.op, node.inputs = node.operator, [data_of(node), *node.inputs[1:-1]]


def make_portable(node: Node) -> None:
    """Build the portable form on variables, and then put the node's inputs in their places."""
    names = [port.name for port in SCHEMAS[node.op].inputs(node.attrs)]
    if len(names) != len(node.inputs):
        raise ValueError(f"symbol: {node.name} takes the inputs {names}, got {len(node.inputs)}")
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
    """Returns a recorded graph with its eager calls in the portable form, which learns the mode."""
    graph = Graph.of(symbol)
    calls = [node for node in graph.nodes() if node.op.startswith(eager.PREFIX)]
    for node in calls:
        node.op = node.op[len(eager.PREFIX) :]
        del node.attrs[eager.TRAINING]
        make_portable(node)
    return graph.to_symbol() if calls else symbol


def portable_symbol(symbol: Any) -> Any:
    """The same graph in the form that runs on any build of MXNet 1.9, with the same parameters."""
    graph = Graph.of(symbol)
    make_all_portable(graph)
    return graph.to_symbol()
