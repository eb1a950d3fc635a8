"""Puts a layer's node into a graph."""

from __future__ import annotations

import re
from typing import Mapping

from .._graph.graph import Graph, Node, Output
from .._graph.records import Record
from .._ops import operators
from .._portable import form as portable_form
from .._runtime.library import WHY_PORTABLE


def _node_for(record: Record, data: Output) -> Output:
    node = Node("GPUDropblock", f"{record.prefix}fwd", operators.layer_attributes(record), [data])
    if WHY_PORTABLE:
        portable_form.make_portable(node)
    return Output(node)


def insert_behind(graph: Graph, layers: Mapping[Output, Record]) -> None:
    """Puts a layer behind each of these outputs, so that all its consumers read the layer.

    If such an output is also an output of the graph, the layer's node takes over its name. The
    names of the graph's outputs therefore stay the same.
    """
    nodes, heads = graph.nodes(), set(graph.heads)
    dropped = {output: _node_for(record, output) for output, record in layers.items()}
    for output in (each for each in layers if each in heads and not each.node.is_variable):
        if WHY_PORTABLE:  # A portable node's output has another suffix, so a copy takes the name.
            dropped[output] = Output(Node("_copy", "", inputs=[dropped[output]]))
        name = output.node.name
        dropped[output].node.name, output.node.name = name, f"{name}_undropped"
    for outputs in (graph.heads, *(node.inputs for node in nodes)):
        outputs[:] = [dropped.get(each, each) for each in outputs]


def restore_outputs(graph: Graph) -> None:
    """Gives each output of the graph back to the node that had it before `insert_behind`.

    Call this once the layers are stripped, which leaves a copy that holds the output's name.
    """
    for node in reversed(graph.nodes()):
        producer = node.inputs[0].node if node.op == "_copy" else None
        if producer and re.fullmatch(f"{re.escape(node.name)}(_undropped)+", producer.name):
            producer.name = node.name
            graph.replace({Output(node): node.inputs[0]})


def insert_before(node: Node, position: int, record: Record) -> None:
    """Puts a layer on one input of one node. Other readers of that tensor are not affected."""
    node.inputs[position] = _node_for(record, node.inputs[position])
