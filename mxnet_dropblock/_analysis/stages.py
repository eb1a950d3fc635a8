"""Divides a backbone into stages.

A *member* is a residual unit or an activation that can get layers. A *tower* is the members of one
network that runs beside others, as in a two-stream net.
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

Level = Tuple[float, int]  # a resolution, and the projections at it so far
Stages = Dict[Level, List[Node]]
# Of a backbone's convolutions. A smaller stage at its end is a classifier.
_SMALLEST_STAGE = 1 / 20


def home_resolutions(members: list[Node], maps: Maps) -> dict[Node, float]:
    """A map that is reduced and enlarged again inside the backbone stays in the stage it left."""
    inside = upstream(members, maps)
    homes = {node: maps[node].reduction for node in inside}
    for node in (node for node in reversed(maps) if node in inside and not maps[node].is_point):
        for each in producers(node, maps):
            homes[each] = min(homes[each], homes[node])
    return homes


def _lasting_resolutions(ends: list[Node], maps: Maps) -> dict[Node, float]:
    """Returns for each node before `ends` the coarsest resolution that it keeps on some way there.

    That is the node's own resolution, unless its map is enlarged again on every way.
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
    """Of the stage that a node outside the units belongs to, or would make."""
    beside = [level for level in levels if level[0] == home] or [(home, 0)]
    return max((level for level in beside if level <= own), default=min(beside))


def in_unrecognised_units(anatomy: Anatomy) -> set[Node]:
    """The nodes that an addition bypasses which is no unit, and no long skip over several."""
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
    """Whether a detector's pyramid goes two levels below this resolution, as with P6 and P7."""
    coarsest = max(each.reduction for each in maps.values() if not each.is_point)
    return coarsest >= 16 * lowest and backbones.predicts_on_levels(maps)


def _plain_beside(
    anatomy: Anatomy, units: list[Node], part_of: Callable[[Node], str]
) -> list[Node]:
    """The plain activations in the backbone that has these units."""
    maps = anatomy.maps
    before, after = upstream(units, maps), downstream(units, maps)
    related = before | upstream(list(after), maps) if anatomy.is_classifier else before | after
    chosen = {*units, *related.intersection(anatomy.plain)}
    members = [node for node in maps if node in chosen]
    members = before_rounds(anatomy, members) or members
    found = backbones.among_activations(members, maps, part_of, anatomy.is_classifier)
    if anatomy.is_classifier:
        return [node for node in found if node not in anatomy.units]
    # Behind the units may come a head. It does not reduce the resolution for all predictions.
    lowest = max(maps[node].reduction for node in units)
    last = [node for node in units if maps[node].reduction == lowest]
    shared = backbones.before_heads(found, maps, last)
    coarser = Counter(maps[node].reduction for node in shared if maps[node].reduction > lowest)
    if coarser and max(coarser.values()) <= 2 and _has_extra_levels(maps, lowest):
        shared = set()  # Those levels have one or two layers each, and they belong to the neck.
    kept = before | (shared if coarser else shared & in_unrecognised_units(anatomy))
    return [node for node in found if node in kept and node not in anatomy.units]


def _backbone(
    anatomy: Anatomy, members: list[Node], part_of: Callable[[Node], str]
) -> tuple[list[Node], list[Node]]:
    """Its units, and its plain activations."""
    maps = anatomy.maps
    # All of a net's units may lie in its rounds, and its backbone is then a plain one.
    members = before_rounds(anatomy, members) or before_rounds(anatomy, anatomy.plain) or members
    if members[0] not in anatomy.units:
        return [], backbones.among_activations(members, maps, part_of, anatomy.is_classifier)
    units = backbones.without_region_heads(members, maps, anatomy.levels)
    if not anatomy.is_classifier:  # there a finer path may run beside the coarsest to the end
        units = backbones.among_units(units, maps)
    plain = _plain_beside(anatomy, units, part_of)
    chosen = {*units, *plain}
    first = backbones.first_part([node for node in maps if node in chosen], maps, part_of)
    own_units = [node for node in first if node in anatomy.units]
    # The units may be a head on a plain backbone, as in Lightweight OpenPose.
    may_be_head = not anatomy.is_classifier and len({maps[node].reduction for node in units}) == 1
    if may_be_head and 2 * len(own_units) < len(first) - len(own_units):
        return own_units, [node for node in first if node not in anatomy.units]
    return units, plain


def _stages_of_units(anatomy: Anatomy, units: list[Node]) -> Stages:
    """Groups the units by their level.

    A block may shrink a map and enlarge it again inside itself, as for an attention mask. The units
    on that detour belong to the stage that the map returns to.
    """
    maps = anatomy.maps
    lasting = _lasting_resolutions(units, maps)
    detours = {node for node in units if lasting[node] < maps[node].reduction}
    if detours:
        # In a stack of hourglasses the backbone's end lies on such a detour too, so the detours
        # are the net's encoders, and their levels are its stages.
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
    """The units' stages, with the plain activations that they need, and any stages of those alone.

    Between a stage's units may lie a few convolutions that the whole signal passes through, as in
    DarkNet-53 and MobileNet v2. Those stay without a layer, as the stem does.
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
    # What comes before the first unit is a stem, unless the net has too little else.
    is_alone = first == len(levels) - 1 and first > 0 and len(others[levels[-2]]) > 1
    counted = levels if is_alone or levels[-1] in mostly_plain else levels[first:]
    return {level: stages.get(level, []) + others.get(level, []) for level in counted}


def _without_classifier(anatomy: Anatomy, stages: list[list[Node]]) -> list[list[Node]]:
    """MSDNet's is two convolutions, and each halves the map."""
    members = [node for stage in stages for node in stage]
    units = [node for node in members if node in anatomy.units]
    most = _SMALLEST_STAGE * (len(members) - len(units) + _count_convolutions(anatomy, units))
    while len(stages[-1]) <= min(most, 2) and anatomy.units.keys().isdisjoint(stages[-1]):
        stages = stages[:-1]
    return stages


def find_stages(
    anatomy: Anatomy, members: list[Node], part_of: Callable[[Node], str]
) -> list[list[Node]]:
    """The members of each stage of the backbone, from the input on. `members` are its tower's."""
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
