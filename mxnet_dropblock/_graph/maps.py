"""What a graph tells of its feature maps, without the shape of its input."""

from __future__ import annotations

import math
import re
from typing import Dict, NamedTuple

from .graph import Graph, Node

_LAYOUTS = {1: "NCW", 2: "NCHW", 3: "NCDHW"}
_REDUCTION = re.compile(r"(_npi?_)?(mean|sum|max)")
_RESHAPING = re.compile(r"reshape|expand_dims|squeeze|stack|tile|dot|take|gather|nms", re.I)
_TRANSPOSING = re.compile(r"transpose|swapax", re.I)
_UPSAMPLING = re.compile(r"UpSampling|Deconvolution|Resize|repeat$|depth_to_space")
_READS_ONE_MAP = re.compile(r"onvolution|ROI|_like$|Resize")  # other inputs give places or sizes
_WIDEST_LOCAL_AVERAGE = 3  # older nets end in a wider one, in place of a global pooling


class FeatureMap(NamedTuple):
    reduction: float = 1  # cells of the input image for each of its own
    layout: str | None = None  # that of the last convolution
    is_reshaped: bool = False  # whether its axes may have changed since that convolution
    is_point: bool = False  # 1x1
    is_flat: bool = False  # 2-D


Maps = Dict[Node, FeatureMap]


def numbers(node: Node, name: str) -> list[int]:
    return list(map(int, re.findall(r"-?\d+", node.attrs.get(name, ""))))


def is_convolution(node: Node) -> bool:
    return bool(re.fullmatch(r"(_contrib_\w*Deformable)?Convolution(_v1)?|Deconvolution", node.op))


def is_upsampling(node: Node) -> bool:
    return bool(_UPSAMPLING.search(node.op)) and (node.op != "Deconvolution" or _stride(node) > 1)


def _stride(node: Node) -> int:
    """Over the last two axes, as a video's stages are not set by its frame rate."""
    return math.prod(numbers(node, "stride")[-2:])


def _enlargement(node: Node) -> int:
    """Where a size is given in place of a factor, that is taken to be 2 on each axis."""
    if node.op == "Deconvolution":
        return _stride(node)
    return math.prod(numbers(node, "repeats") or numbers(node, "scale") * 2 or [2, 2])


def _pools_to_point(node: Node, given: FeatureMap) -> bool:
    if _REDUCTION.fullmatch(node.op):
        axes = numbers(node, "axis")
        return axes != [1] and (len(axes) != 1 or given.is_reshaped or len(given.layout or "") == 3)
    if not node.op.startswith("Pooling"):
        return "AdaptiveAvgPooling" in node.op
    is_wide = min(numbers(node, "kernel")[-2:], default=0) > _WIDEST_LOCAL_AVERAGE
    is_average = node.attrs.get("pool_type") == "avg" and not any(numbers(node, "pad"))
    return node.attrs.get("global_pool") in ("True", "true", "1") or (is_wide and is_average)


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
        result = result._replace(layout=None, is_reshaped=True)
    elif _RESHAPING.search(node.op) or _REDUCTION.fullmatch(node.op):
        result = result._replace(is_reshaped=True, is_flat=False)
    factor = 1 / _enlargement(node) if is_upsampling(node) else _stride(node)
    return result._replace(reduction=given.reduction * factor)


def _images(nodes: list[Node]) -> set[Node]:
    """The variables that are data, which a symbol does not tell from its weights."""
    source: dict[Node, Node] = {}
    for node in nodes:
        source[node] = source[node.inputs[0].node] if node.inputs else node
    firsts = (source[node] for node in nodes if is_convolution(node) or node.op == "FullyConnected")
    return {node for node in firsts if node.is_variable}


def feature_maps(graph: Graph) -> Maps:
    """For each node that depends on the data, in the graph's order."""
    nodes = graph.nodes()
    images = _images(nodes)
    maps: Maps = {}
    for node in nodes:
        inputs = node.inputs[:1] if _READS_ONE_MAP.search(node.op) else node.inputs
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
    """Those of its inputs that depend on the data."""
    return [each.node for each in node.inputs if each.node in maps]


def upstream(ends: list[Node], maps: Maps, start: Node | None = None) -> set[Node]:
    """`ends` and all that they are computed from, back to `start` and without it."""
    found, pending = set(), list(ends)
    while pending:
        node = pending.pop()
        if node is not start and node not in found:
            found.add(node)
            pending += producers(node, maps)
    return found
