"""Puts a layer's node into a graph."""

from __future__ import annotations

from .._ops import operators
from .._runtime.library import WHY_PORTABLE
from .._runtime.records import Record
from . import portable_form
from .graph import Graph, Node, Output


def _node_for(record: Record, data: Output) -> Output:
    node = Node("GPUDropblock", f"{record.prefix}fwd", operators.layer_attributes(record), [data])
    if WHY_PORTABLE:
        portable_form.make_portable(node)
    return Output(node)


def insert_behind(graph: Graph, output: Output, record: Record) -> None:
    """For all its consumers. An output of the graph keeps its name, which passes to the layer."""
    nodes, dropped = graph.nodes(), _node_for(record, output)
    if output in graph.heads and not output.node.is_variable:
        if WHY_PORTABLE:  # there the layer's output is named differently
            dropped = Output(Node("_copy", "", inputs=[dropped]))
        dropped.node.name, output.node.name = output.node.name, f"{output.node.name}_undropped"
    for outputs in (graph.heads, *(node.inputs for node in nodes)):
        outputs[:] = [dropped if each == output else each for each in outputs]


def insert_before(node: Node, position: int, record: Record) -> None:
    """On one input of one node."""
    node.inputs[position] = _node_for(record, node.inputs[position])
