"""Finds a graph's activation functions, including those made of several nodes, such as swish."""

from __future__ import annotations

import re

from .._graph.graph import Graph, Node, Output
from .maps import (
    Maps,
    feeding_weights,
    is_concatenation,
    is_convolution,
    is_normalization,
    kernel_cells,
    kind_of,
    producers,
    upstream,
)

_NONLINEAR = re.compile(
    r"Activation|LeakyReLU"
    r"|(_np[xi]|broadcast)?_?(relu|clip|(hard_)?sigmoid|tanh|softsign|erf|maximum(_scalar)?|where)"
)
# One of these operators can be part of an activation if all its data comes from one tensor.
_ARITHMETIC = re.compile(
    r"\w+_scalar|(_npi|broadcast|elemwise)?_?(abs(olute)?|negative|exp|expm1|log|log1p|square|sqrt"
    r"|sign|minimum|greater(_equal)?|lesser(_equal)?)"
)
_JOINING = re.compile(r"(_npi|broadcast|elemwise)_(add|sub(tract)?|div|true_divide)|add_n")
_PRODUCTS = ("elemwise_mul", "broadcast_mul", "_npi_multiply")
_LOSS = re.compile(r"softmax|RegressionOutput|SVMOutput", re.I)


def is_product(node: Node) -> bool:
    return node.op in _PRODUCTS


def function_of(node: Node) -> str:
    return node.attrs.get("act_type", node.op)


def is_gate(node: Node) -> bool:
    """Whether the node is a sigmoid, or shifts or scales the output of a sigmoid."""
    while node.op.endswith("_scalar"):
        node = node.inputs[0].node
    return function_of(node).endswith("sigmoid")


def _is_in_normalization(node: Node) -> bool:
    """Whether the node is a normalization with a built-in activation.

    Examples are ``BatchNormWithReLU`` and NVIDIA's ``BatchNorm(act_type='relu')``.
    """
    has_function = "relu" in kind_of(node).lower() or node.attrs.get("act_type", "None") != "None"
    return is_normalization(node) and has_function


def _is_pointwise(node: Node, maps: Maps) -> bool:
    if _JOINING.fullmatch(node.op):
        return len(producers(node, maps)) > 1  # With one data input, the node applies a bias.
    return bool(_NONLINEAR.fullmatch(node.op) or _ARITHMETIC.fullmatch(node.op)) or is_product(node)


def pointwise_arguments(maps: Maps) -> dict[Node, Output]:
    """Maps each node that computes a pointwise function of a single tensor to that tensor.

    The tensor is the function's *argument*. In ``x * sigmoid(x)``, both nodes have the argument
    ``x``. A maxout, or an activation that is built into a normalization, has no such tensor in the
    graph, so its own output stands for its argument.
    """
    arguments: dict[Node, Output] = {}
    for node in maps:
        sources = {arguments.get(each.node, each) for each in node.inputs if each.node in maps}
        if len(sources) == 1 and _is_pointwise(node, maps):
            arguments[node] = sources.pop()
        elif _is_in_normalization(node) or node.op.endswith("maximum"):
            arguments[node] = Output(node)
    return arguments


def _gives_scores(argument: Output, pooled: set[Node], maps: Maps) -> bool:
    """Whether an activation's argument holds class scores from a 1x1 convolution.

    Such a convolution stands in for a dense layer, as in SqueezeNet. It has no normalization, and
    it is among the `pooled` nodes, which lead to a global pooling.
    """
    node = argument.node
    while not is_convolution(node) and not is_normalization(node):
        if len(producers(node, maps)) != 1:
            return False
        node = producers(node, maps)[0]
    return is_convolution(node) and kernel_cells(node) == 1 and node in pooled


def _only_pooled(maps: Maps) -> set[Node]:
    """Returns the nodes that reach a 1x1 map without being concatenated with others on the way."""
    found = {node for node in maps if maps[node].is_point}
    for node in reversed(maps):
        if node in found and not is_concatenation(node):
            found.update(producers(node, maps))
    return found


def find_activations(graph: Graph, maps: Maps, arguments: dict[Node, Output]) -> dict[Node, Output]:
    """Maps the last node of each activation function to the tensor that the function is applied to.

    `arguments` is the result of `pointwise_arguments`. An activation is left out if it acts on a
    1x1 map, if it gives an attention map or the net's predictions, or if its channels come neither
    first nor last.
    """
    nonlinear: set[Node] = set()
    for node, argument in arguments.items():
        parts = (each for each in producers(node, maps) if arguments.get(each) == argument)
        if (
            _NONLINEAR.fullmatch(node.op)
            or argument.node is node
            or not nonlinear.isdisjoint(parts)
        ):
            nonlinear.add(node)

    consumers, hidden, pooled = graph.consumers(), feeding_weights(maps), _only_pooled(maps)
    scored = upstream([node for node in maps if _LOSS.search(node.op)], maps)
    found: dict[Node, Output] = {}
    for node, argument in arguments.items():
        readers = consumers[node]
        is_last = not readers or any(arguments.get(each) != argument for each in readers)
        if node not in nonlinear or not is_last:
            continue
        is_attention = is_gate(node) and all(map(is_product, readers))
        is_prediction = node not in hidden and (
            is_gate(node)
            or function_of(node) == "tanh"
            or node in scored
            or _gives_scores(argument, pooled, maps)
        )
        features = maps[node]
        if features.has_usual_layout and not (features.is_point or is_attention or is_prediction):
            found[node] = argument
    return found
