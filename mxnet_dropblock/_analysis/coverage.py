"""Finds which of a backbone's convolutions get a layer behind them, and which are missed.

A *member* of a stage is a residual unit's addition, or an activation outside the units.
"""

from __future__ import annotations

from collections import Counter
from typing import Collection

from .._graph.graph import Node
from .anatomy import Anatomy
from .maps import downstream, feeding_weights, is_convolution, is_upsampling, producers, upstream
from .stages import home_resolutions, level_beside

# Convolutions with no known activation are reported once they make up this share of the
# convolutions at their resolution. Some nets have a few such convolutions by design.
_MOST_LINEAR = 1 / 3


def _holds_convolutions(node: Node) -> bool:
    return any(is_convolution(inner) for each in node.subgraphs for _, inner in each.walk())


def leading_to(anatomy: Anatomy, members: Collection[Node]) -> set[Node]:
    """Returns the convolutions that the layers of these members would cover.

    A unit covers the convolutions inside it. An activation covers the convolutions for which it is
    the next activation. One more convolution may lie between, since a separable convolution is made
    of two.
    """
    # This holds for each node the fewest convolutions between the node and one of the activations.
    passed: dict[Node, int] = {node: 0 for node in members if node not in anatomy.units}
    for node in reversed(anatomy.maps):
        count = passed.get(node, 2) + is_convolution(node)
        if count >= 2:
            continue
        for each in producers(node, anatomy.maps):
            if each not in anatomy.activations and each not in anatomy.units:
                passed[each] = min(passed.get(each, count), count)
    units = (anatomy.units[node] for node in members if node in anatomy.units)
    inside = (node for unit in units for node in (*unit.branch, *unit.shortcut))
    return set(filter(is_convolution, (*passed, *inside)))


class Coverage:
    """Measures how much of a backbone is covered if every member of its stages gets its layers."""

    def __init__(self, anatomy: Anatomy, stages: list[list[Node]]) -> None:
        self._anatomy, self._stages, maps = anatomy, stages, anatomy.maps
        members = [node for stage in stages for node in stage]
        self._hidden = feeding_weights(maps)
        # A classifier's backbone does not end at its last member, but goes on up to its pooling.
        ends = (
            [*members, *downstream(members, maps) & self._hidden]
            if anatomy.is_classifier
            else members
        )
        self._homes = home_resolutions(ends, maps)
        self._levels = [(self._homes[stage[-1]], anatomy.levels[stage[-1]][1]) for stage in stages]

    def convolutions_in(self, number: int) -> list[Node]:
        """Returns the convolutions of a stage, in the graph's order. Stages are counted from 1."""
        anatomy, level = self._anatomy, self._levels[number - 1]
        in_units = leading_to(anatomy, anatomy.units)
        own = leading_to(anatomy, self._stages[number - 1])
        return [
            node
            for node, features in anatomy.maps.items()
            if is_convolution(node) and not features.is_point and node in self._homes
            if node in own
            or (
                node not in in_units
                and level_beside(self._levels, self._homes[node], anatomy.levels[node]) == level
            )
        ]

    def count_covered(self, number: int) -> int:
        covered = leading_to(self._anatomy, self._stages[number - 1])
        return len(covered.intersection(self.convolutions_in(number)))

    def missed(self, numbers: list[int]) -> list[Node]:
        """Returns the nodes that belong with these stages and get no layer, for a warning to name.

        These are the uncovered convolutions of each stage that is less than half covered, and the
        nodes that `_without_activations` finds.
        """
        missed = set(self._without_activations(numbers))
        for number in numbers:
            convolutions = self.convolutions_in(number)
            if 2 * self.count_covered(number) < len(convolutions):
                missed.update(
                    set(convolutions) - leading_to(self._anatomy, self._stages[number - 1])
                )
        return [node for node in self._anatomy.maps if node in missed]

    def _without_activations(self, numbers: list[int]) -> list[Node]:
        """Returns the convolutions with no known activation, and the loops that hold convolutions.

        A few such convolutions at one resolution are ignored. A part of the backbone with no known
        activation may not even count as a stage, so the search goes by resolution. If the last
        stage is among `numbers`, the search also takes in the coarser maps after it.
        """
        anatomy, maps = self._anatomy, self._anatomy.maps
        members = [node for stage in self._stages for node in stage]
        decoder = downstream(filter(is_upsampling, maps), maps)
        later = downstream(members, maps) - decoder - upstream(members, maps)
        first, last = self._levels[numbers[0] - 1][0], self._levels[numbers[-1] - 1][0]
        is_to_the_end = numbers[-1] == len(self._stages)

        def belongs(node: Node) -> bool:
            if node in self._homes and first <= self._homes[node] <= last:
                return True
            return is_to_the_end and node in later and maps[node].reduction > last

        nodes = [node for node in maps if not maps[node].is_point and belongs(node)]
        convolutions = [node for node in nodes if is_convolution(node) and node in self._hidden]
        served = leading_to(anatomy, [*anatomy.units, *anatomy.activations])
        bare = [node for node in convolutions if node not in served]
        totals, counts = (Counter(maps[n].reduction for n in each) for each in (convolutions, bare))
        often = {key for key, count in counts.items() if count >= _MOST_LINEAR * totals[key]}
        loops = [node for node in (*nodes, *later) if _holds_convolutions(node)]
        return loops + [node for node in bare if maps[node].reduction in often]
