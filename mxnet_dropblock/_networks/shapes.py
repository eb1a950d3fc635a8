"""Infers the shapes of a model's tensors without running the model."""

from __future__ import annotations

import warnings
from typing import Any

import mxnet as mx

from .._analysis.maps import find_images, is_convolution, numbers
from .._graph.graph import Graph, Output
from .._passes import stripping
from .._runtime import checks, symbols
from .surveying import Survey


def _with_batch(shape: Any, survey: Survey) -> list[tuple[int, ...]]:
    """Returns the two input shapes that `shape` may mean, with the likelier first.

    The caller may have given `shape` with or without the batch axis.
    """
    if not isinstance(shape, (list, tuple)) or not shape:
        raise checks.refusal("input_shape", "sizes such as (3, 224, 224)", shape)
    sizes = tuple(checks.integer("each size of input_shape", size, 1, 2**31 - 1) for size in shape)
    first = next(filter(is_convolution, survey.anatomy.maps), None)
    rank = len(numbers(first, "kernel")) + 2 if first else 4
    return [sizes, (1, *sizes)] if len(sizes) >= rank else [(1, *sizes), sizes]


def _infer(symbol: Any, inputs: list[str], shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # MXNet lists each weight that it cannot infer
        found = symbol.infer_shape_partial(**dict.fromkeys(inputs, shape))[1]
    return [tuple(each) if each and min(each) > 0 else () for each in found]


def infer(survey: Survey, tensors: list[Output], input_shape: Any) -> list[tuple[int, ...]]:
    """Returns each tensor's shape for this `input_shape`, or () where the graph does not tell."""
    choices = _with_batch(input_shape, survey)
    if survey.failure:
        raise ValueError(
            f"input_shape={input_shape} needs a net that runs on symbols ({survey.failure}); "
            "leave out input_shape, and run the net once instead"
        )
    if not tensors:
        return []
    # The graph needs MXNet's version among its attributes, or MXNet would upgrade it as an old one.
    version = Graph.of(mx.sym.var("data")).attrs
    graph = Graph.from_json(Graph(tensors, version).to_json())
    stripping.strip(graph, lambda node: bool(node.schema and node.schema.can_be_layer))
    nodes = graph.nodes()
    images = find_images(nodes) or nodes[:1]
    for node in images:
        node.attrs.pop("__shape__", None)
    symbol, errors = symbols.from_json(graph.to_json()), []
    for shape in choices:
        try:
            return _infer(symbol, [node.name for node in images], shape)
        except mx.MXNetError as error:
            errors.append(" ".join(str(error).split()))
    raise ValueError(f"input_shape={input_shape} does not fit this net: {errors[0]}")
