"""Finds the levels of a detector's neck or feature pyramid.

Its top-down path enlarges a coarse map and merges it with a finer one, once for each lower level.
"""

from __future__ import annotations

import collections

from .._graph.graph import Node
from .anatomy import Anatomy
from .maps import (
    Maps,
    downstream,
    feeding_weights,
    is_concatenation,
    is_convolution,
    is_normalization,
    is_upsampling,
    kernel_cells,
    producers,
    upstream,
)
from .units import is_addition


def _level_starts(anatomy: Anatomy, backbone: list[Node]) -> list[Node]:
    """The backbone's end, and then each merge of the top-down path. One for each resolution."""
    maps, inside = anatomy.maps, upstream(backbone, anatomy.maps)
    enlarged: dict[Node, Node] = {}  # with the coarse map that each was made from
    starts: dict[float, Node] = {}
    for node in (node for node in maps if node not in inside):
        inputs = producers(node, maps)
        coarse = [enlarged[each] for each in inputs if each in enlarged]
        if is_addition(node) or is_concatenation(node):
            if coarse and len(coarse) < len(inputs):
                before = upstream(coarse[:1], maps)
                for top in [each for each in backbone if each in before][-1:]:
                    starts.setdefault(maps[top].reduction, top)
                starts.setdefault(maps[node].reduction, node)
        elif inputs and inputs[0] in enlarged:
            enlarged[node] = enlarged[inputs[0]]
        elif is_upsampling(node) and not maps[inputs[0]].is_point:
            enlarged[node] = inputs[0]
    return [starts[reduction] for reduction in sorted(starts)]


def _first_spatial_convolutions(anatomy: Anatomy, start: Node, backbone: set[Node]) -> list[Node]:
    """Those wider than 1x1 that the level reaches first, at its own resolution."""
    maps, found, pending = anatomy.maps, [], [start]
    for node in pending:
        for reader in anatomy.consumers[node]:
            is_on_level = reader in maps and maps[reader].reduction == maps[start].reduction
            is_new = reader not in pending and reader not in found and reader not in backbone
            if is_on_level and is_new and not maps[reader].is_reshaped:
                is_spatial = is_convolution(reader) and kernel_cells(reader) > 1
                if is_spatial:
                    found.append(reader)
                elif "ROI" not in reader.op:
                    pending.append(reader)
    return found


def _end_of_layer(anatomy: Anatomy, convolution: Node) -> Node:
    """Behind its normalization and its activation, where it has them."""
    node = convolution
    while len(readers := anatomy.consumers[node]) == 1 and is_normalization(readers[0]):
        node = readers[0]
    return next((end for end, of in anatomy.activations.items() if of.node is node), node)


def neck_levels(anatomy: Anatomy, backbone: list[Node]) -> list[Node]:
    """For each level, from the finest, the end of its first convolution that is wider than 1x1.

    A level that has none of its own, as only heads follow, gives the map that they read.
    """
    inside = upstream(backbone, anatomy.maps)
    uses = collections.Counter(n.inputs[1].node.name for n in anatomy.maps if is_convolution(n))
    levels = []
    for start in _level_starts(anatomy, backbone):
        found = _first_spatial_convolutions(anatomy, start, inside)
        # Heads come several to a level, or share their weights among the levels.
        if len(found) == 1 and uses[found[0].inputs[1].node.name] == 1:
            levels.append(_end_of_layer(anatomy, found[0]))
        else:
            levels.append(found[0].inputs[0].node if found else start)
    return [node for node in levels if node not in inside]


def predicts_on_levels(maps: Maps) -> bool:
    """As a detector does. A segmenter's heads end at the image's resolution, or are enlarged."""
    on_regions = downstream((node for node in maps if "ROI" in node.op), maps)
    whole = {n: each for n, each in maps.items() if not each.is_reshaped and n not in on_regions}
    hidden = feeding_weights(whole) | upstream(list(filter(is_upsampling, whole)), maps)
    heads = [whole[node] for node in whole if is_convolution(node) and node not in hidden]
    reductions = {each.reduction for each in heads if not each.is_point}
    return len(reductions) > 1 and min(reductions) > 1
