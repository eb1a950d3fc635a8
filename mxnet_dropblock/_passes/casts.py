"""Removes the casts that AMP puts between a layer and its addition, where they change nothing.

Such a cast would keep the layer from being fused with the addition.
"""

from __future__ import annotations

from typing import Collection

from .._graph.graph import Graph, Node, Output

# The first output of each of these operators has the type of its first input.
_TYPE_KEEPERS = (
    "Activation",
    "BatchNorm",
    "Convolution",
    "Deconvolution",
    "Pooling",
    "elemwise_add",
    "relu",
)


def _types_set_by_casts(graph: Graph) -> dict[Output, str]:
    """Returns the type of each tensor whose type is fixed by a cast, whatever the inputs are.

    MXNet's own inference would also rely on the variables' types, and so hold only for those types.
    """
    types: dict[Output, str] = {}
    for node in graph.nodes():
        given = [types.get(each) for each in node.inputs]
        keeps_type = node.op in _TYPE_KEEPERS or (node.schema and node.schema.passes_through)
        if node.op in ("amp_cast", "Cast"):
            types[Output(node)] = node.attrs["dtype"]
        elif node.op == "amp_multicast" and given[0] and len(set(given)) == 1:
            types.update({Output(node, at): given[0] for at in range(len(given))})
        elif keeps_type and given[0]:
            types[Output(node)] = given[0]
    return types


def remove_idle_casts(graph: Graph, layers: Collection[Node]) -> None:
    types, consumers = _types_set_by_casts(graph), graph.consumers()
    casts = [node for layer in layers for node in consumers[layer] if node.op == "amp_multicast"]
    for cast in dict.fromkeys(casts):
        # We remove a cast only if a single node reads all of its outputs, in order. The graph's
        # inputs then keep their order.
        outputs, readers = [Output(cast, at) for at in range(len(cast.inputs))], consumers[cast]
        if outputs[0] in types and len(readers) == 1 and readers[0].inputs == outputs:
            readers[0].inputs = list(cast.inputs)
