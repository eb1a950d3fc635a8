"""Tells a network's backbone from its neck, its heads and its decoder.

Most functions here take a list of *members*, in the graph's order, and return the members that
belong to the backbone. A member is the addition node of a residual unit, or an activation outside
the units. A map is *coarser* than another if it has a lower resolution, and thus a greater
`reduction`.

The callback `part_of` names the *part* of the net that a node belongs to. In a Gluon net, a part is
one of the net's children, such as its backbone or its head. docs/places.md lists where the backbone
ends in each kind of net.
"""

from __future__ import annotations

from typing import Callable, Mapping

from .._graph.graph import Node
from .maps import (
    Maps,
    downstream,
    feeding_weights,
    has_weights,
    is_convolution,
    is_upsampling,
    kernel_cells,
    numbers,
    producers,
    upstream,
)


def _coarsest(nodes: list[Node], maps: Maps) -> list[Node]:
    most = max((maps[node].reduction for node in nodes), default=0)
    return [node for node in nodes if maps[node].reduction == most]


def is_classifier(outputs: set[Node], maps: Maps) -> bool:
    """Whether the net is a classifier, whose outputs are all flat or 1x1.

    SSD flattens its outputs too. It is told apart by its last convolutions, which predict at
    several resolutions.
    """
    hidden = feeding_weights(maps)
    predictions = [maps[node] for node in maps if is_convolution(node) and node not in hidden]
    resolutions = {each.reduction for each in predictions if not each.is_point}
    return len(resolutions) < 2 and all(maps[node].is_point for node in outputs if node in maps)


def predicts_on_levels(maps: Maps) -> bool:
    """Whether the net has heads at several resolutions below the image's, as a detector does.

    A segmenter does not count, because its heads end at the image's resolution or have their
    predictions enlarged. Heads that run on an R-CNN's regions are ignored.
    """
    on_regions = downstream((node for node in maps if "ROI" in node.op), maps)
    whole = {n: each for n, each in maps.items() if not each.is_reshaped and n not in on_regions}
    hidden = feeding_weights(whole) | upstream(list(filter(is_upsampling, whole)), maps)
    heads = [whole[node] for node in whole if is_convolution(node) and node not in hidden]
    reductions = {each.reduction for each in heads if not each.is_point}
    return len(reductions) > 1 and min(reductions) > 1


def among_units(additions: list[Node], maps: Maps) -> list[Node]:
    """Returns the additions of the residual units that belong to the backbone.

    These are the coarsest units, and all units that lead to them. A unit also belongs if it
    continues a backbone unit at the same resolution, with no convolution on its shortcut or between
    the two units.
    """
    backbone = upstream(_coarsest(additions, maps), maps).intersection(additions)
    carried = set(backbone)
    for node, features in maps.items():
        is_carried = not is_convolution(node) and any(
            each in carried and maps[each].reduction == features.reduction
            for each in producers(node, maps)
        )
        if is_carried and not features.is_point:
            carried.add(node)
    return [node for node in additions if node in carried]


def without_region_heads(
    additions: list[Node], maps: Maps, levels: Mapping[Node, tuple[float, int]]
) -> list[Node]:
    """Returns the units' additions, without those in the heads that an R-CNN runs on each region.

    An R-CNN without a feature pyramid runs its backbone's last stage on each region, so there the
    first stage after the ROI pooling is kept. If no unit would remain, all are returned.
    """
    poolings = [node for node in maps if "ROI" in node.op]
    on_regions = downstream(poolings, maps)
    has_pyramid = any(map(is_upsampling, upstream([n.inputs[0].node for n in poolings], maps)))
    first = min((levels[node] for node in additions if node in on_regions), default=None)
    kept = [n for n in additions if n not in on_regions or (levels[n] == first and not has_pyramid)]
    return kept or additions


def first_part(members: list[Node], maps: Maps, part_of: Callable[[Node], str]) -> list[Node]:
    """Returns the members up to the end of the net's first part, if that part is a whole backbone.

    A neck may begin with plain convolutions, as YOLO's does, and then only the border between the
    parts shows where the backbone ends. The first part counts as a whole backbone if it spans
    several resolutions, including the coarsest. Otherwise all the members are returned.
    """
    part = part_of(members[0])
    inside = upstream([node for node in members if part_of(node) == part], maps)
    first = [node for node in members if node in inside]
    spans = {maps[node].reduction for node in first}
    is_whole = len(spans) > 1 and maps[_coarsest(members, maps)[0]].reduction in spans
    return first if is_whole else members


def _before_lateral(top: Node, maps: Maps) -> Node:
    """Returns the input of the lateral convolution that gives `top`, or `top` if there is none.

    A feature pyramid narrows its coarsest map by a 1x1 convolution, the *lateral*, before it
    enlarges the map. The lateral belongs to the neck, so the backbone ends at the lateral's input.
    """

    def last_convolution(node: Node) -> Node | None:
        while not is_convolution(node):
            sources = producers(node, maps)
            if len(sources) != 1:
                return None
            node = sources[0]
        return node

    last = last_convolution(top)
    if not last or kernel_cells(last) > 1 or maps[last].reduction != maps[top].reduction:
        return top
    data = last.inputs[0].node
    before = last_convolution(data)
    # A 1x1 convolution behind a depthwise one is no lateral but the backbone's, as in MobileNet.
    is_pointwise = before and numbers(before, "num_group") == numbers(before, "num_filter")
    return top if is_pointwise or maps[data].reduction != maps[top].reduction else data


def _of_first_descent(tops: list[Node], maps: Maps) -> list[Node]:
    """Returns the `tops` that no top-down path of a detector's neck leads to.

    `tops` are the coarsest maps that the net enlarges. A detector's neck may go through its levels
    several times, as EfficientDet's does, and the tops of the later passes lie inside the neck. A
    neck enlarges a top to more than twice its height and width, and a unit that enlarges a map
    inside itself does not go so far. In a net that is no detector, all the tops are returned.
    """
    if not predicts_on_levels(maps):
        return tops
    one_level_finer = maps[tops[0]].reduction / 4  # A level doubles both the height and the width.
    risen = (
        node
        for node in downstream(tops, maps)
        if is_upsampling(node) and maps[node].reduction < one_level_finer
    )
    again = downstream(risen, maps)
    return [top for top in tops if top not in again]


def _before_decoder(
    activations: list[Node], tops: list[Node], maps: Maps, part_of: Callable[[Node], str]
) -> list[Node]:
    """Returns the activations of the encoder, in a net that has a decoder or a feature pyramid.

    `tops` are the coarsest maps that the net enlarges. A top holds features if a convolution
    follows it, and the encoder is then all that leads to such a top. Any other top holds the scores
    of a head that enlarges its own prediction. If all the tops hold scores, the encoder is what
    they have in common, because whatever leads to only some of the scores is part of a head.
    """
    convolutions = (node for node in maps if is_convolution(node) and not is_upsampling(node))
    hidden = upstream([each for node in convolutions for each in producers(node, maps)], maps)
    features, scores = ([top for top in tops if (top in hidden) is each] for each in (True, False))
    paths = [upstream([_before_lateral(top, maps)], maps) for top in features or scores]
    inside = set.union(*paths) if features else set.intersection(*paths)
    encoder = [node for node in activations if node in inside] or activations
    return _before_last_head(first_part(encoder, maps, part_of), scores, maps, part_of)


def _before_last_head(
    members: list[Node], scores: list[Node], maps: Maps, part_of: Callable[[Node], str]
) -> list[Node]:
    """Returns the members without those in the parts of the net that compute the class `scores`.

    Such a part counts as a head only if it keeps the resolution of the members before it. Otherwise
    all the members are returned.
    """
    heads = {part_of(node) for node in scores if is_convolution(node)}
    rest = [node for node in members if part_of(node) not in heads]
    is_as_coarse = rest and maps[rest[-1]].reduction == maps[members[-1]].reduction
    return rest if is_as_coarse else members


def _before_extra_layers(activations: list[Node], maps: Maps) -> list[Node]:
    """Returns the activations of the path to the coarsest map, without SSD's extra layers.

    SSD has heads on two of its backbone's maps, and then on each of several extra layers, which
    reduce the map further. So if heads branch off the path at two resolutions or more, the backbone
    ends at the second map that has a head.
    """
    coarsest = _coarsest(activations, maps)
    trunk, lowest = upstream(coarsest, maps), maps[coarsest[0]].reduction
    heads = [
        node
        for node, features in maps.items()
        if is_convolution(node) and node not in trunk
        if not features.is_point and features.reduction < lowest
    ]
    first_two = sorted({maps[node].reduction for node in heads})[:2]
    if len(first_two) == 2:
        trunk &= upstream([node for node in heads if maps[node].reduction in first_two], maps)
    return [node for node in activations if node in trunk]


def before_heads(members: list[Node], maps: Maps, last: list[Node]) -> set[Node]:
    """Returns the members that lie on the way to every prediction that the `last` nodes lead to.

    The heads begin where the net splits into paths that end in separate predictions, such as a
    region proposal network and an R-CNN. A prediction is a convolution or a dense layer that leads
    to no other such layer and to no member.
    """
    hidden, later = feeding_weights(maps) | upstream(members, maps), downstream(last, maps)
    ends = [node for node in maps if has_weights(node) and node in later and node not in hidden]
    reached = dict.fromkeys(maps, 0)  # A node's number has a bit set for each end that it reaches.
    reached.update({node: 1 << index for index, node in enumerate(ends)})
    for node in reversed(maps):
        for each in producers(node, maps):
            reached[each] |= reached[node]
    return {node for node in members if reached[node] == (1 << len(ends)) - 1}


def among_activations(
    activations: list[Node], maps: Maps, part_of: Callable[[Node], str], is_classifier: bool
) -> list[Node]:
    """Returns the activations that belong to the backbone. Units' additions may be among them.

    If the net enlarges maps, the backbone ends before its decoder or its feature pyramid. Otherwise
    the backbone ends before SSD's extra layers, or where the net splits into heads.
    """
    enlarged = [each for node in maps if is_upsampling(node) for each in producers(node, maps)[:1]]
    tops = _coarsest(
        [node for node in enlarged if maps[node].layout and not maps[node].is_point], maps
    )
    if tops and is_classifier:  # A classifier has no decoder, and enlarges maps only inside units.
        return activations
    if tops:
        return _before_decoder(activations, _of_first_descent(tops, maps), maps, part_of)
    found = _before_extra_layers(activations, maps)
    coarsest = _coarsest(found, maps)
    shared = before_heads(found, maps, coarsest)
    return found if shared.isdisjoint(coarsest) else [node for node in found if node in shared]


def towers(members: list[Node], maps: Maps) -> list[list[Node]]:
    """Groups the members into *towers*, so that no member is computed from another tower's member.

    Most nets have one tower. A two-stream net has a tower for each stream.
    """
    # This is a union-find structure, in which one member, the leader, stands for each group.
    leader = {node: node for node in members}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            node = leader[node]
        return node

    nearest: dict[Node, set[Node]] = {}  # the leaders of the groups that each node is computed from
    for node in maps:
        nearest[node] = {find(one) for each in producers(node, maps) for one in nearest[each]}
        if node in leader:
            first, *others = [*nearest[node], node]
            leader.update(dict.fromkeys(others, first))
            nearest[node] = {first}
    groups: dict[Node, list[Node]] = {}
    for node in members:
        groups.setdefault(find(node), []).append(node)
    return list(groups.values())
