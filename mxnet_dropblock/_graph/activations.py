"""Finds a graph's activation functions, also those that are several nodes, such as swish."""

from __future__ import annotations

import re

from .graph import Graph, Node, Output
from .maps import Maps, is_convolution, producers

_NONLINEAR = re.compile(
    r"Activation|LeakyReLU|_contrib_BatchNormWithReLU"
    r"|(_np[xi])?_?(relu|clip|(hard_)?sigmoid|tanh|softsign|erf|maximum_scalar)"
)
_PRODUCTS = ("elemwise_mul", "broadcast_mul", "_npi_multiply")


def is_product(node: Node) -> bool:
    return node.op in _PRODUCTS


def _function_of(node: Node) -> str:
    return node.attrs.get("act_type", node.op)


def is_gate(node: Node) -> bool:
    """Whether its values lie from 0 to 1."""
    return _function_of(node).endswith("sigmoid")


def _is_pointwise(node: Node) -> bool:
    return bool(_NONLINEAR.fullmatch(node.op)) or is_product(node) or node.op.endswith("_scalar")


def _feeding_weights(maps: Maps) -> set[Node]:
    found: set[Node] = set()
    for node in reversed(maps):
        if node in found or is_convolution(node) or node.op == "FullyConnected":
            found.update(producers(node, maps))
    return found


def pointwise_arguments(maps: Maps) -> dict[Node, Output]:
    """For each node that is a pointwise function of a single tensor, that tensor."""
    arguments: dict[Node, Output] = {}
    for node in filter(_is_pointwise, maps):
        sources = {arguments.get(each.node, each) for each in node.inputs if each.node in maps}
        if len(sources) == 1:
            arguments[node] = sources.pop()
    return arguments


def find_activations(graph: Graph, maps: Maps, arguments: dict[Node, Output]) -> dict[Node, Output]:
    """The last node of each, with the tensor that the function is of. None is on a 1x1 map."""
    nonlinear: set[Node] = set()
    for node in arguments:
        if _NONLINEAR.fullmatch(node.op) or not nonlinear.isdisjoint(producers(node, maps)):
            nonlinear.add(node)

    consumers, hidden = graph.consumers(), _feeding_weights(maps)
    found: dict[Node, Output] = {}
    for node, argument in arguments.items():
        readers = consumers[node]
        is_last = not readers or any(each not in arguments for each in readers)
        # A sigmoid or a tanh may be an attention map, or the network's prediction.
        is_attention = is_gate(node) and all(map(is_product, readers))
        is_prediction = node not in hidden and (is_gate(node) or _function_of(node) == "tanh")
        is_feature = not (maps[node].is_point or is_attention or is_prediction)
        if node in nonlinear and is_last and is_feature:
            found[node] = argument
    return found
