"""Divides a backbone into stages, by the rules in docs/places.md.

A stage is made of *members*. A member is a residual unit, for which its addition node stands, or a
*plain* activation, which follows a convolution outside the units. A *tower* is the members of one
network that may run beside others, as in a two-stream net.

A resolution is given as a map's `reduction`, so a greater number means a coarser map. The callback
`part_of` names the part of the net that a node belongs to, as backbones.py explains.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from typing import Callable, Collection, Dict, List, Tuple

from .._graph.graph import Node
from . import backbones
from .anatomy import Anatomy
from .maps import Maps, downstream, has_weights, producers, upstream
from .rounds import before_rounds
from .units import convolutions_in, is_addition

# A level identifies a stage. It is a resolution, and the number of projections at that resolution
# so far. A projection is a shortcut whose convolution changes the width or the resolution.
Level = Tuple[float, int]
Stages = Dict[Level, List[Node]]
# A last stage may be a classifier if it has at most this share of the backbone's convolutions.
_SMALLEST_STAGE = 1 / 20


def home_resolutions(members: list[Node], maps: Maps) -> dict[Node, float]:
    """Returns the *home* resolution of the members, and of each node that leads to them.

    A node's home is the finest resolution that its map has on any path from the node to a member.
    So a map that is reduced and enlarged again inside the backbone stays in the stage that it left.
    """
    inside = upstream(members, maps)
    homes = {node: maps[node].reduction for node in inside}
    for node in (node for node in reversed(maps) if node in inside and not maps[node].is_point):
        for each in producers(node, maps):
            homes[each] = min(homes[each], homes[node])
    return homes


def _lasting_resolutions(ends: list[Node], maps: Maps) -> dict[Node, float]:
    """Returns for each node up to `ends` the coarsest resolution that its map keeps on some path.

    The paths run from the node to any of `ends` that no other end follows. Each path has a finest
    resolution, and the result is the coarsest of these. So the result is the node's own resolution,
    unless the node's map is enlarged again on every path.
    """
    lasting = dict.fromkeys(upstream(ends, maps), 0.0)
    before = {each for node in lasting for each in producers(node, maps)}
    for node in (node for node in reversed(maps) if node in lasting):
        if node not in before:
            lasting[node] = math.inf
        if not maps[node].is_point:
            lasting[node] = min(lasting[node], maps[node].reduction)
        for each in producers(node, maps):
            lasting[each] = max(lasting[each], lasting[node])
    return lasting


def level_beside(levels: Collection[Level], home: float, own: Level) -> Level:
    """Returns the stage's level for a node outside the units, or on a detour through coarser maps.

    `levels` are the levels of the existing stages, `home` is the resolution that the node belongs
    to, and `own` is the node's own level. Among the stages at `home`, the node joins the last whose
    level is at most `own`, or else the first. If there is no stage at `home`, the result is the
    level of a new stage.
    """
    beside = [level for level in levels if level[0] == home] or [(home, 0)]
    return max((level for level in beside if level <= own), default=min(beside))


def in_unrecognised_units(anatomy: Anatomy) -> set[Node]:
    """Returns the nodes inside residual units that were not recognised as units.

    These nodes lie between an addition of two maps and the fork where the addition's two paths
    part. The addition must not be that of a recognised unit, nor a long skip connection over
    several units.
    """
    maps = anatomy.maps
    order = {node: at for at, node in enumerate(maps)}
    units_so_far = dict(zip(maps, itertools.accumulate(node in anatomy.units for node in maps)))
    earliest_fork = dict.fromkeys(maps, math.inf)
    for node in (node for node in reversed(maps) if node not in anatomy.units):
        sources, fork, start = producers(node, maps), anatomy.forks[node], earliest_fork[node]
        joins_maps = is_addition(node) and sum(not maps[each].is_point for each in sources) > 1
        if fork and joins_maps and units_so_far[node] - units_so_far[fork] < 2:
            start = min(start, order[fork])
        for each in sources:
            earliest_fork[each] = min(earliest_fork[each], start)
    return {node for node in maps if order[node] > earliest_fork[node]}


def _has_extra_levels(maps: Maps, lowest: float) -> bool:
    """Whether the net is a detector with maps that are halved twice more than those at `lowest`.

    The levels P6 and P7 of a feature pyramid are an example.
    """
    coarsest = max(each.reduction for each in maps.values() if not each.is_point)
    # Each level of a pyramid halves the height and the width, so two leave 1/16 of the cells.
    return coarsest >= 16 * lowest and backbones.predicts_on_levels(maps)


def _plain_beside(
    anatomy: Anatomy, units: list[Node], part_of: Callable[[Node], str]
) -> list[Node]:
    """Returns the plain activations that belong to the same backbone as these units."""
    maps = anatomy.maps
    before, after = upstream(units, maps), downstream(units, maps)
    related = before | upstream(list(after), maps) if anatomy.is_classifier else before | after
    chosen = {*units, *related.intersection(anatomy.plain)}
    members = [node for node in maps if node in chosen]
    members = before_rounds(anatomy, members) or members
    found = backbones.among_activations(members, maps, part_of, anatomy.is_classifier)
    if anatomy.is_classifier:
        return [node for node in found if node not in anatomy.units]
    # The activations after the units may be a head. They continue the backbone only if they lead to
    # every prediction, and if they either go on to a coarser map or lie in an unrecognised unit.
    lowest = max(maps[node].reduction for node in units)
    last = [node for node in units if maps[node].reduction == lowest]
    shared = backbones.before_heads(found, maps, last)
    coarser = Counter(maps[node].reduction for node in shared if maps[node].reduction > lowest)
    if coarser and max(coarser.values()) <= 2 and _has_extra_levels(maps, lowest):
        # With only one or two activations each, the coarser maps are the neck's extra levels.
        shared = set()
    kept = before | (shared if coarser else shared & in_unrecognised_units(anatomy))
    return [node for node in found if node in kept and node not in anatomy.units]


def _backbone(
    anatomy: Anatomy, members: list[Node], part_of: Callable[[Node], str]
) -> tuple[list[Node], list[Node]]:
    """Returns the backbone's units and its plain activations, given the members of its tower."""
    maps = anatomy.maps
    # A net that predicts in rounds may have all its units in the rounds' heads. Its backbone is
    # then made of plain activations.
    members = before_rounds(anatomy, members) or before_rounds(anatomy, anatomy.plain) or members
    if members[0] not in anatomy.units:
        return [], backbones.among_activations(members, maps, part_of, anatomy.is_classifier)
    units = backbones.without_region_heads(members, maps, anatomy.levels)
    # A classifier keeps all its units, since a finer path may run beside the coarsest all along.
    if not anatomy.is_classifier:
        units = backbones.among_units(units, maps)
    plain = _plain_beside(anatomy, units, part_of)
    chosen = {*units, *plain}
    first = backbones.first_part([node for node in maps if node in chosen], maps, part_of)
    own_units = [node for node in first if node in anatomy.units]
    # Units that all share one resolution may be a head on a plain backbone, as in Lightweight
    # OpenPose. The net's first part alone is then the backbone, if it has more than twice as many
    # plain activations as units.
    may_be_head = not anatomy.is_classifier and len({maps[node].reduction for node in units}) == 1
    if may_be_head and 2 * len(own_units) < len(first) - len(own_units):
        return own_units, [node for node in first if node not in anatomy.units]
    return units, plain


def _stages_of_units(anatomy: Anatomy, units: list[Node]) -> Stages:
    """Groups the units into stages by their level.

    A block may shrink a map and enlarge it again inside itself, as for an attention mask. The units
    on that *detour* belong to the stage that the map returns to.
    """
    maps = anatomy.maps
    lasting = _lasting_resolutions(units, maps)
    detours = {node for node in units if lasting[node] < maps[node].reduction}
    if detours:
        # In a stack of hourglasses, the last unit's map is enlarged again before the net predicts,
        # and every detour returns to that same resolution. The detours are then the net's encoders,
        # so their units keep their own levels, and each of those levels is a stage.
        decoded = _lasting_resolutions(list(filter(has_weights, maps)), maps).get(units[-1])
        if {lasting[node] for node in detours} == {decoded}:
            detours.clear()
    levels = {anatomy.levels[node] for node in units if node not in detours}
    stages: Stages = {}
    for node in units:
        level = anatomy.levels[node]
        if node in detours:
            level = level_beside(levels, lasting[node], level)
        stages.setdefault(level, []).append(node)
    return stages


def _count_convolutions(anatomy: Anatomy, units: list[Node]) -> int:
    return sum(len(convolutions_in(anatomy.units[node].branch, anatomy.maps)) for node in units)


def _with_plain(anatomy: Anatomy, stages: Stages, plain: list[Node]) -> Stages:
    """Returns the units' stages with plain activations added, and any stages that are all plain.

    Between a stage's units may lie a few convolutions that the whole signal passes through, as in
    DarkNet-53 and MobileNet v2. Their activations get no layer, and neither does the stem. So a
    stage takes only the plain activations that lie in unrecognised units. But if it has at least as
    many plain activations as its units' branches have convolutions, it takes them all.
    """
    units = [node for members in stages.values() for node in members]
    homes = home_resolutions(units + plain, anatomy.maps)
    bypassed = in_unrecognised_units(anatomy)
    others: Stages = {}
    for node in plain:
        others.setdefault(level_beside(stages, homes[node], anatomy.levels[node]), []).append(node)
    mostly_plain = {
        level
        for level, members in others.items()
        if len(members) >= _count_convolutions(anatomy, stages.get(level, []))
    }
    for level in others.keys() - mostly_plain:
        others[level] = [node for node in others[level] if node in bypassed]
    levels = sorted({*stages, *others})
    first = levels.index(min(stages))
    # The levels before the first unit are the stem, and are no stages. They do count if the last
    # level is mostly plain, or if it holds all the units and follows several plain activations.
    is_alone = first == len(levels) - 1 and first > 0 and len(others[levels[-2]]) > 1
    counted = levels if is_alone or levels[-1] in mostly_plain else levels[first:]
    return {level: stages.get(level, []) + others.get(level, []) for level in counted}


def _without_classifier(anatomy: Anatomy, stages: list[list[Node]]) -> list[list[Node]]:
    """Returns the stages without any at the end that are really a part of the classifier.

    Such a stage has no unit and only one or two activations, after many convolutions. For example,
    MSDNet's classifier has two convolutions that each halve the map, so each would pass for a
    stage.
    """
    members = [node for stage in stages for node in stage]
    units = [node for node in members if node in anatomy.units]
    most = _SMALLEST_STAGE * (len(members) - len(units) + _count_convolutions(anatomy, units))
    while len(stages[-1]) <= min(most, 2) and anatomy.units.keys().isdisjoint(stages[-1]):
        stages = stages[:-1]
    return stages


def find_stages(
    anatomy: Anatomy, members: list[Node], part_of: Callable[[Node], str]
) -> list[list[Node]]:
    """Returns the members of each stage of the backbone, from the input on.

    `members` are the members of the tower that holds the backbone, in the graph's order.
    """
    maps = anatomy.maps
    stages: Stages = {}
    units, plain = _backbone(anatomy, members, part_of)
    if units:
        stages = _with_plain(anatomy, _stages_of_units(anatomy, units), plain)
    else:
        homes = home_resolutions(plain, maps)
        for node in plain:
            stages.setdefault((homes[node], 0), []).append(node)
    order = {node: at for at, node in enumerate(maps)}
    return _without_classifier(
        anatomy, [sorted(stages[key], key=order.__getitem__) for key in sorted(stages)]
    )
