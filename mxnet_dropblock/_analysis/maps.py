"""Works out what a graph tells about its feature maps, without knowing the shape of its input."""

from __future__ import annotations

import math
import re
from typing import Dict, Iterable, NamedTuple

from .._graph.graph import Graph, Node, Output

_LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
_REDUCTION = re.compile(r"(_npi?_)?(mean|sum|max)")
_RESHAPING = re.compile(r"reshape|expand_dims|squeeze|stack|tile|dot|take|gather|nms", re.I)
_TRANSPOSING = re.compile(r"transpose|swapax", re.I)
_UPSAMPLING = re.compile(r"UpSampling|Deconvolution|Resize|repeat$|depth_to_space")
# These operators take data only from their first input. Their other inputs give regions or sizes.
_READS_ONE_MAP = re.compile(r"ROI|_like$|Resize|^Crop$")
_READS_ONLY_A_SHAPE = re.compile(r"(zeros|ones|full|arange)_like$|(shape|size)_array")
# An unpadded average with a wider kernel counts as a global pooling, which it is in older nets.
_WIDEST_LOCAL_AVERAGE = 3


class FeatureMap(NamedTuple):
    """What is known about the tensor that a node gives."""

    reduction: float = 1  # the number of image cells for each cell of the map: 4 after a 2x2 stride
    layout: str | None = None  # the last convolution's layout, as later transposes have changed it
    is_reshaped: bool = False  # whether the axes may have changed since the last convolution
    is_point: bool = False  # whether the map has a single cell, as after a global pooling
    is_flat: bool = False  # whether the tensor has only two dimensions, as after a dense layer

    @property
    def has_usual_layout(self) -> bool:
        """Whether the map's channels come first or last, as a layer needs."""
        return bool(re.fullmatch("NC[DHW]+|N[DHW]+C", self.layout or "NCHW"))


Maps = Dict[Node, FeatureMap]


def numbers(node: Node, name: str) -> list[int]:
    """Returns the integers in one of the node's attributes, or [] if the attribute is not set."""
    return list(map(int, re.findall(r"-?\d+", node.attrs.get(name, ""))))


def is_convolution(node: Node) -> bool:
    return bool(re.fullmatch(r"(_contrib_\w*Deformable)?Convolution(_v1)?|Deconvolution", node.op))


def has_weights(node: Node) -> bool:
    return is_convolution(node) or node.op == "FullyConnected"


def kernel_cells(node: Node) -> int:
    return math.prod(numbers(node, "kernel"))


def kind_of(node: Node) -> str:
    """Returns the node's operator, or for a Custom node the name that it was registered under."""
    return node.attrs.get("op_type", node.op)


def is_concatenation(node: Node) -> bool:
    return node.op in ("Concat", "_npi_concatenate")


def is_normalization(node: Node) -> bool:
    return "Norm" in kind_of(node)


def is_upsampling(node: Node) -> bool:
    return bool(_UPSAMPLING.search(node.op)) and (node.op != "Deconvolution" or _stride(node) > 1)


def _stride(node: Node) -> int:
    """Returns the product of the node's strides over the last two axes.

    A stride over time is left out, because a video net's stages do not depend on its frame rate.
    """
    return math.prod(numbers(node, "stride")[-2:])


def _enlargement(node: Node) -> int:
    """Returns the factor by which an upsampling node multiplies the number of cells.

    If the node is given a size in place of a factor, the factor is taken to be 2 on each axis.
    """
    if node.op == "Deconvolution":
        return _stride(node)
    return math.prod(numbers(node, "repeats") or numbers(node, "scale") * 2 or [2, 2])


def _pools_to_point(node: Node, given: FeatureMap) -> bool:
    """Whether the node counts as a global pooling of the `given` map."""
    if _REDUCTION.fullmatch(node.op):
        axes = numbers(node, "axis")
        layout = given.layout or "NCHW"
        channels = layout.index("C")
        is_over_channels = axes in ([channels], [channels - len(layout)])
        return not is_over_channels and (len(axes) != 1 or given.is_reshaped or len(layout) == 3)
    if not node.op.startswith("Pooling"):
        return "AdaptiveAvgPooling" in node.op
    is_wide = min(numbers(node, "kernel")[-2:], default=0) > _WIDEST_LOCAL_AVERAGE
    is_average = node.attrs.get("pool_type") == "avg" and not any(numbers(node, "pad"))
    return node.attrs.get("global_pool") in ("True", "true", "1") or (is_wide and is_average)


def _transposed(node: Node, given: FeatureMap) -> FeatureMap:
    layout = given.layout or ""
    rank = len(layout)
    order = numbers(node, "axes") or list(range(rank))[::-1]
    if "swap" in node.op.lower() and rank:
        one, other = (int(node.attrs.get(name, 0)) % rank for name in ("dim1", "dim2"))
        order = [{one: other, other: one}.get(axis, axis) for axis in range(rank)]
    if given.is_reshaped or not rank or sorted(axis % rank for axis in order) != list(range(rank)):
        return given._replace(layout=None, is_reshaped=True)
    # Only the batch and the channels matter, so the spatial axes keep their usual names.
    moved, spatial = (layout[axis] for axis in order), iter("DHW"[5 - rank :])
    return given._replace(layout="".join(each if each in "NC" else next(spatial) for each in moved))


def _map_after(node: Node, given: FeatureMap) -> FeatureMap:
    if node.op in ("Flatten", "FullyConnected") and node.attrs.get("flatten") not in ("False", "0"):
        return given._replace(is_point=True, is_flat=True, is_reshaped=True)
    result = given._replace(is_point=given.is_point or _pools_to_point(node, given))
    if is_convolution(node):
        named = node.attrs.get("layout", "None")
        layout = _LAYOUTS.get(len(numbers(node, "kernel"))) if named == "None" else named
        is_point = given.is_point and node.op != "Deconvolution"
        result = FeatureMap(given.reduction, layout, is_point=is_point)
    elif _TRANSPOSING.search(node.op):
        result = _transposed(node, result)
    elif _RESHAPING.search(node.op) or _REDUCTION.fullmatch(node.op):
        result = result._replace(is_reshaped=True, is_flat=False)
    factor = 1 / _enlargement(node) if is_upsampling(node) else _stride(node)
    return result._replace(reduction=given.reduction * factor)


def find_images(nodes: list[Node]) -> set[Node]:
    """Returns the variables that hold the net's input data.

    A symbol does not tell data from weights. So this follows the first input of each node, from
    every convolution and dense layer back to a variable.
    """
    source: dict[Node, Node] = {}
    for node in nodes:
        source[node] = source[node.inputs[0].node] if node.inputs else node
    firsts = (source[node] for node in nodes if has_weights(node))
    return {node for node in firsts if node.is_variable}


def _data_inputs(node: Node) -> list[Output]:
    if _READS_ONLY_A_SHAPE.search(node.op):
        return []
    return node.inputs[:1] if _READS_ONE_MAP.search(node.op) else node.inputs


def feature_maps(graph: Graph) -> Maps:
    """Returns the feature map of each node that depends on the input data, in the graph's order."""
    nodes = graph.nodes()
    images = find_images(nodes)
    maps: Maps = {}
    for node in nodes:
        inputs = node.inputs[:1] if is_convolution(node) else _data_inputs(node)
        given = [maps[each.node] for each in inputs if each.node in maps]
        if node in images:
            maps[node] = FeatureMap()
        elif given:
            largest = min(
                given, key=lambda m: (m.is_point, m.reduction, m.is_reshaped, not m.layout)
            )
            maps[node] = _map_after(node, largest)
    return maps


def producers(node: Node, maps: Maps) -> list[Node]:
    """Returns the nodes that give this node its data, as opposed to weights, regions or sizes."""
    return [each.node for each in _data_inputs(node) if each.node in maps]


def widths_of(maps: Maps) -> dict[Node, int | None]:
    """Returns each node's number of channels, or None where the graph does not tell."""
    widths: dict[Node, int | None] = {}
    for node, features in maps.items():
        given = [widths[each] for each in producers(node, maps)]
        if is_convolution(node):
            widths[node] = numbers(node, "num_filter")[0]
        elif None in given or features.is_reshaped or "slice" in node.op.lower():
            widths[node] = None
        else:
            known = list(filter(None, given))
            widths[node] = sum(known) if is_concatenation(node) else max(known, default=None)
    return widths


def upstream(ends: list[Node], maps: Maps, start: Node | None = None) -> set[Node]:
    """Returns `ends` and all the nodes that they are computed from.

    The search stops at `start`, which is left out.
    """
    found, pending = set(), list(ends)
    while pending:
        node = pending.pop()
        if node is not start and node not in found:
            found.add(node)
            pending += producers(node, maps)
    return found


def downstream(starts: Iterable[Node], maps: Maps) -> set[Node]:
    """Returns `starts` and all the nodes that are computed from them."""
    found = set(starts)
    for node in maps:
        if not found.isdisjoint(producers(node, maps)):
            found.add(node)
    return found


def feeding_weights(maps: Maps) -> set[Node]:
    """Returns the *hidden* nodes, which lead to a later convolution or dense layer."""
    return upstream([each for n in maps if has_weights(n) for each in producers(n, maps)], maps)
