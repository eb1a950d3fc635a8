"""Makes the layers of a graph share what they can, on the portable path.

Each node and each attribute costs the host time in every call, and a step on a GPU often waits for
the host. So the layers share one noise, which `operators.py` describes. In a hybridized net they
also share one operator state, which src/mxnet/lib_api/shared_state.h explains.
"""

from __future__ import annotations

from .._graph.graph import Graph, Node, Output
from .operators import noise_for_layers

_STATELESS_PREFIX = "_stateless_"
_SHARED_STATE = "_shared_dropblock_state"
# This attribute of the library API counts inputs that MXNet leaves out of shape and type inference.
_EXTRA_INPUTS = "__ext_extra_inputs__"
# These operators pass a gradient on to each of their inputs.
_DIFFERENTIABLE = (
    *("Activation", "BatchNorm", "Concat", "Convolution", "LeakyReLU", "Pooling"),
    *("Reshape", "_copy", "clip", "elemwise_add", "relu"),
)


def share_noise(groups: list[list[Node]]) -> None:
    """Makes these portable nodes read one noise, through a BlockGrad for each group."""
    noise = _noise_for(groups)
    for index, group in enumerate(groups):
        copy = Node("BlockGrad", f"{group[0].name}_noise", {"__uid__": str(index)}, [noise])
        for node in group:
            node.inputs[-1] = Output(copy)


def share_state(graph: Graph, groups: list[list[Node]]) -> None:
    """Makes these portable nodes stateless, and has one new node keep the state for them all.

    The new node gives each group a copy of one noise.
    """
    readers = "\n".join("|".join(map(_packed, group)) for group in groups)
    name, noise = f"{groups[0][0].name}_state", _noise_for(groups)
    state = Node(_SHARED_STATE, name, {"readers": readers}, [noise])
    for index, group in enumerate(groups):
        for node in group:
            node.op, node.attrs = _STATELESS_PREFIX + node.operator, {"packed": _packed(node)}
            node.inputs[-1] = Output(state, index)
    _read_hidden_outputs(graph)


def _noise_for(groups: list[list[Node]]) -> Output:
    """Returns a new noise, without the BlockGrad that it usually ends in."""
    return Graph.of(noise_for_layers(groups[0][0].name)).heads[0].node.inputs[0]


def _packed(node: Node) -> str:
    """Returns the node's operator and attributes as src/mxnet/lib_api/packed_nodes.h reads them."""
    return ";".join([node.operator, *(f"{key}={text}" for key, text in node.attrs.items())])


def _read_hidden_outputs(graph: Graph) -> None:
    """Gives stateless nodes the hidden outputs of earlier ones, as inputs that they ignore.

    The hidden output holds a node's mask. If nothing reads an output, MXNet runs a node that fills
    its gradient with zeros. If it has a reader, MXNet expects the reader's backward pass to write
    that gradient. Ours skips the write, since the value is never used.

    The earlier node's backward pass then depends on the reader's. So the reader must be a node from
    which gradients flow to the earlier one anyway, or a frozen part of the net might have to run
    its backward pass. And an output may have only one reader, or MXNet would sum its gradients.
    """
    unread: dict[Node, int] = {}  # The position of each node whose hidden output has no reader.
    latest: dict[Node, Node | None] = {}  # The last stateless node that a node's gradient reaches.
    for position, node in enumerate(graph.nodes()):
        reached = filter(None, (latest[each.node] for each in node.inputs))
        before = max(filter(unread.__contains__, reached), key=unread.__getitem__, default=None)
        latest[node] = before if node.op in _DIFFERENTIABLE else None
        if node.op.startswith(_STATELESS_PREFIX):
            latest[node], unread[node] = node, position
            if before:
                del unread[before]
                node.attrs[_EXTRA_INPUTS] = "1"
                node.inputs.append(Output(before, 1))
