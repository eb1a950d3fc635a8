"""Finds the levels of a detector's neck or feature pyramid.

A neck's *top-down path* enlarges a coarse map and merges it with a finer map, once for each finer
level. In this module, the list `backbone` holds the backbone's members: the additions of its
residual units, and its activations outside them.
"""

from __future__ import annotations

import collections

from .._graph.graph import Node
from .anatomy import Anatomy
from .maps import (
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
    """Returns the node at which each level starts, from the finest level to the coarsest.

    A level starts at the backbone's end, or at a merge of the top-down path. Each resolution has at
    most one level, so in a repeated neck only the first merge counts.
    """
    maps, inside = anatomy.maps, upstream(backbone, anatomy.maps)
    enlarged: dict[Node, Node] = {}  # for each enlarged map, the coarse map that it was made from
    tops: dict[float, Node] = {}
    merges: dict[float, Node] = {}
    for node in (node for node in maps if node not in inside):
        inputs = producers(node, maps)
        coarse = [enlarged[each] for each in inputs if each in enlarged]
        if is_addition(node) or is_concatenation(node):
            if coarse and len(coarse) < len(inputs) and node is anatomy.copies[node][0]:
                before = upstream(coarse[:1], maps)
                for top in [each for each in backbone if each in before][-1:]:
                    tops.setdefault(maps[top].reduction, top)
                merges.setdefault(maps[node].reduction, node)
        elif inputs and inputs[0] in enlarged:
            enlarged[node] = enlarged[inputs[0]]
        elif is_upsampling(node) and not maps[inputs[0]].is_point:
            enlarged[node] = inputs[0]
    # A pyramid may add maps that are coarser than the backbone's end, such as P6 and P7. One of its
    # merges then has the resolution of the backbone's end, and that level starts at the merge.
    starts = {**tops, **merges}
    return [starts[reduction] for reduction in sorted(starts)]


def _first_spatial_convolutions(anatomy: Anatomy, start: Node, backbone: set[Node]) -> list[Node]:
    """Returns the first convolutions wider than 1x1 that follow `start` at its resolution.

    If the level runs several times in a pass, the search follows every run, and returns only the
    first of each convolution's copies.
    """
    maps, found, pending = anatomy.maps, [], list(anatomy.copies[start])
    for node in pending:
        for reader in anatomy.consumers[node]:
            is_on_level = reader in maps and maps[reader].reduction == maps[node].reduction
            is_new = reader not in pending and reader not in found and reader not in backbone
            if is_on_level and is_new and not maps[reader].is_reshaped:
                is_spatial = is_convolution(reader) and kernel_cells(reader) > 1
                if is_spatial:
                    found.append(reader)
                elif "ROI" not in reader.op:
                    pending.append(reader)
    return list(dict.fromkeys(anatomy.copies[node][0] for node in found))


def _end_of_layer(anatomy: Anatomy, convolution: Node) -> Node:
    """Returns the convolution's activation, or else its normalization, or else the convolution."""
    node = convolution
    while len(readers := anatomy.consumers[node]) == 1 and is_normalization(readers[0]):
        node = readers[0]
    return next((end for end, of in anatomy.activations.items() if of.node is node), node)


def neck_levels(anatomy: Anatomy, backbone: list[Node]) -> list[Node]:
    """Returns for each level of the neck, from the finest, the node that a layer goes behind.

    That node ends the level's first convolution that is wider than 1x1, with its normalization and
    activation. If only heads follow, the level has no such convolution of its own, and the node is
    the map that the heads read. A level is left out if its node lies inside the backbone.
    """
    members = {copy for node in backbone for copy in anatomy.copies[node]}
    backbone = [node for node in anatomy.maps if node in members]
    inside = upstream(backbone, anatomy.maps)
    convolutions = {anatomy.copies[node][0] for node in anatomy.maps if is_convolution(node)}
    uses = collections.Counter(node.inputs[1].node.name for node in convolutions)
    levels = []
    for start in _level_starts(anatomy, backbone):
        found = _first_spatial_convolutions(anatomy, start, inside)
        # The convolutions are heads if the level has several, or if levels share their weights.
        if len(found) == 1 and uses[found[0].inputs[1].node.name] == 1:
            levels.append(_end_of_layer(anatomy, found[0]))
        else:
            levels.append(found[0].inputs[0].node if found else start)
    return [node for node in levels if node not in inside]
