"""Tells a network's backbone from its neck, its heads and its decoder."""

from __future__ import annotations

from typing import Callable, Mapping

from .graph import Node
from .maps import Maps, is_convolution, is_upsampling, producers, upstream


def _coarsest(nodes: list[Node], maps: Maps) -> list[Node]:
    most = max((maps[node].reduction for node in nodes), default=0)
    return [node for node in nodes if maps[node].reduction == most]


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
    on_regions = set(poolings)
    for node in maps:
        if not on_regions.isdisjoint(producers(node, maps)):
            on_regions.add(node)
    has_pyramid = any(map(is_upsampling, upstream([n.inputs[0].node for n in poolings], maps)))
    first = min((levels[node] for node in additions if node in on_regions), default=None)
    kept = [n for n in additions if n not in on_regions or (levels[n] == first and not has_pyramid)]
    return kept or additions


def _before_decoder(
    activations: list[Node], tops: list[Node], maps: Maps, part_of: Callable[[Node], str | None]
) -> list[Node]:
    encoder = upstream(tops, maps)
    found = [node for node in activations if node in encoder] or activations
    # A neck may begin with plain convolutions, as YOLO's does. Only its block shows where.
    first = [node for node in found if part_of(node) == part_of(found[0])]
    spans = {maps[node].reduction for node in first}
    return first if len(spans) > 1 and maps[_coarsest(found, maps)[0]].reduction in spans else found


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


def among_activations(
    activations: list[Node], maps: Maps, part_of: Callable[[Node], str | None]
) -> list[Node]:
    """`part_of` names the network's child that holds a node, where that is known."""
    enlarged = [each for node in maps if is_upsampling(node) for each in producers(node, maps)[:1]]
    tops = _coarsest(
        [node for node in enlarged if maps[node].layout and not maps[node].is_point], maps
    )
    if tops:
        return _before_decoder(activations, tops, maps, part_of)
    return _before_extra_layers(activations, maps)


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
