"""Tells a network's backbone from its neck, its heads and its decoder."""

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
    """Its outputs have no map. SSD flattens its own too, but predicts at several resolutions."""
    hidden = feeding_weights(maps)
    predictions = [maps[node] for node in maps if is_convolution(node) and node not in hidden]
    resolutions = {each.reduction for each in predictions if not each.is_point}
    return len(resolutions) < 2 and all(maps[node].is_point for node in outputs if node in maps)


def predicts_on_levels(maps: Maps) -> bool:
    """As a detector does. A segmenter's heads end at the image's resolution, or are enlarged."""
    on_regions = downstream((node for node in maps if "ROI" in node.op), maps)
    whole = {n: each for n, each in maps.items() if not each.is_reshaped and n not in on_regions}
    hidden = feeding_weights(whole) | upstream(list(filter(is_upsampling, whole)), maps)
    heads = [whole[node] for node in whole if is_convolution(node) and node not in hidden]
    reductions = {each.reduction for each in heads if not each.is_point}
    return len(reductions) > 1 and min(reductions) > 1


def among_units(additions: list[Node], maps: Maps) -> list[Node]:
    """Those that lead to the lowest resolution, and those that carry on a run of them."""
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
    """An R-CNN without a feature pyramid runs its backbone's last stage on each region."""
    poolings = [node for node in maps if "ROI" in node.op]
    on_regions = downstream(poolings, maps)
    has_pyramid = any(map(is_upsampling, upstream([n.inputs[0].node for n in poolings], maps)))
    first = min((levels[node] for node in additions if node in on_regions), default=None)
    kept = [n for n in additions if n not in on_regions or (levels[n] == first and not has_pyramid)]
    return kept or additions


def first_part(members: list[Node], maps: Maps, part_of: Callable[[Node], str]) -> list[Node]:
    """A neck may begin with plain convolutions, as YOLO's does. Only its part shows where."""
    inside = upstream([node for node in members if part_of(node) == part_of(members[0])], maps)
    first = [node for node in members if node in inside]
    spans = {maps[node].reduction for node in first}
    is_whole = len(spans) > 1 and maps[_coarsest(members, maps)[0]].reduction in spans
    return first if is_whole else members


def _before_lateral(top: Node, maps: Maps) -> Node:
    """A pyramid narrows its coarsest map by a 1x1 convolution, before it enlarges that."""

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
    # Behind a depthwise convolution it is the backbone's own, as in MobileNet.
    is_pointwise = before and numbers(before, "num_group") == numbers(before, "num_filter")
    return top if is_pointwise or maps[data].reduction != maps[top].reduction else data


def _of_first_descent(tops: list[Node], maps: Maps) -> list[Node]:
    """Returns those of the coarsest enlarged maps that no top-down path leads to.

    A detector's neck may go through its levels several times, as EfficientDet's does. A top-down
    path rises by at least two levels, unlike a unit that enlarges a map inside itself.
    """
    if not predicts_on_levels(maps):
        return tops
    one_level_finer = maps[tops[0]].reduction / 4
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
    # A head may enlarge its own scores. What leads to only such scores is part of that head.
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
    """A part that ends in class scores, and keeps the resolution of the one before, is a head."""
    heads = {part_of(node) for node in scores if is_convolution(node)}
    rest = [node for node in members if part_of(node) not in heads]
    is_as_coarse = rest and maps[rest[-1]].reduction == maps[members[-1]].reduction
    return rest if is_as_coarse else members


def _before_extra_layers(activations: list[Node], maps: Maps) -> list[Node]:
    """SSD has heads on two of its backbone's maps, and then on each of some layers of its own."""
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
    """The members on the way to every prediction that `last` leads to.

    Where the net parts for good, as into a region proposal network and an R-CNN, heads begin.
    """
    hidden, later = feeding_weights(maps) | upstream(members, maps), downstream(last, maps)
    ends = [node for node in maps if has_weights(node) and node in later and node not in hidden]
    reached = dict.fromkeys(maps, 0)  # a bit for each of the ends
    reached.update({node: 1 << index for index, node in enumerate(ends)})
    for node in reversed(maps):
        for each in producers(node, maps):
            reached[each] |= reached[node]
    return {node for node in members if reached[node] == (1 << len(ends)) - 1}


def among_activations(
    activations: list[Node], maps: Maps, part_of: Callable[[Node], str], is_classifier: bool
) -> list[Node]:
    """`part_of` gives one name for the members that were built together, where that is known."""
    enlarged = [each for node in maps if is_upsampling(node) for each in producers(node, maps)[:1]]
    tops = _coarsest(
        [node for node in enlarged if maps[node].layout and not maps[node].is_point], maps
    )
    if tops and is_classifier:  # it has no decoder, and enlarges maps only inside its units
        return activations
    if tops:
        return _before_decoder(activations, _of_first_descent(tops, maps), maps, part_of)
    found = _before_extra_layers(activations, maps)
    coarsest = _coarsest(found, maps)
    shared = before_heads(found, maps, coarsest)
    return found if shared.isdisjoint(coarsest) else [node for node in found if node in shared]


def towers(members: list[Node], maps: Maps) -> list[list[Node]]:
    """Groups the members so that none is computed from one of another group."""
    leader = {node: node for node in members}

    def find(node: Node) -> Node:
        while leader[node] is not node:
            node = leader[node]
        return node

    nearest: dict[Node, set[Node]] = {}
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
