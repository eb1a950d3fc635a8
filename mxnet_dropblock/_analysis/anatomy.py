"""The parts of a graph that can get layers, and the edges in each that do."""

from __future__ import annotations

import functools
from typing import NamedTuple

from .._graph.graph import Graph, Node, Output
from . import backbones
from .activations import find_activations, is_gate, is_product, pointwise_arguments
from .copies import find_copies
from .maps import (
    downstream,
    feature_maps,
    feeding_weights,
    is_convolution,
    producers,
    upstream,
    widths_of,
)
from .units import Unit, convolutions_in, dominators, find_corrections, find_units, is_addition


class Edge(NamedTuple):
    """A tensor on its way to all its consumers, or along a shortcut to that unit's addition."""

    output: Output
    unit: Unit | None = None


class Anatomy:
    """A graph's feature maps, activations and residual units.

    A stage is made of *members*: the additions of units, and the *plain* activations outside them.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.maps, self.consumers = feature_maps(graph), graph.consumers()
        self._pointwise = pointwise_arguments(self.maps)
        self.activations = find_activations(graph, self.maps, self._pointwise)
        self.forks = dominators(self.maps)
        self.units = {unit.addition: unit for unit in find_units(self.maps, self.forks)}
        self.outputs = {head.node for head in graph.heads}
        self.levels = self._count_projections()
        self.plain = self._find_plain_activations()
        self.is_classifier = backbones.is_classifier(self.outputs, self.maps)
        self._computed = downstream(filter(is_convolution, self.maps), self.maps)

    @functools.cached_property
    def copies(self) -> dict[Node, list[Node]]:
        """For each node, the nodes that compute the same in every run of its part of the net."""
        return find_copies(self._graph, self.maps.keys() - self._computed)

    def is_read_only_by(self, node: Node, reader: Node) -> bool:
        """Or, if `reader` ends a pointwise function, by the other nodes of that."""
        argument = self._pointwise.get(reader)
        return (
            node is not reader
            and node not in self.outputs
            and all(
                each is reader or (argument and self._pointwise.get(each) == argument)
                for each in self.consumers[node]
            )
        )

    def _count_projections(self) -> dict[Node, tuple[float, int]]:
        """Each node's resolution, and the projections to a new width or map so far at that."""
        levels: dict[Node, tuple[float, int]] = {}
        widths = widths_of(self.maps)
        for node, features in self.maps.items():
            before = (levels[each] for each in producers(node, self.maps))
            count = max(
                (n for reduction, n in before if reduction == features.reduction), default=0
            )
            unit, fork = self.units.get(node), self.forks[node]
            if unit and fork and convolutions_in(unit.shortcut, self.maps):
                is_same_map = self.maps[fork].reduction == features.reduction
                count += not (is_same_map and widths[fork] and widths[fork] == widths[node])
            levels[node] = features.reduction, count
        return levels

    def _after_convolutions(self, nodes: list[Node]) -> list[Node]:
        """The activations among `nodes` that a convolution among them leads to."""
        reached: set[Node] = set()
        for node in nodes:
            if is_convolution(node) or not reached.isdisjoint(producers(node, self.maps)):
                reached.add(node)
        return [node for node in nodes if node in reached and node in self.activations]

    def _find_plain_activations(self) -> list[Node]:
        """Those that a convolution outside the units leads to."""
        in_units = {n for unit in self.units.values() for n in (*unit.branch, *unit.shortcut)}
        in_units.update(self.units)
        outputs = downstream(find_corrections(self.maps), self.maps) - feeding_weights(self.maps)
        reached: set[Node] = set()
        for node in (node for node in self.maps if node not in in_units and node not in outputs):
            if is_convolution(node) or not reached.isdisjoint(producers(node, self.maps)):
                reached.add(node)
        return [node for node in self.maps if node in reached and node in self.activations]

    def towers(self) -> list[list[Node]]:
        """The units, or else the activations, of each network that runs beside the others."""
        return backbones.towers(list(self.units) or self.plain, self.maps)

    def count_stages(self, members: list[Node]) -> int:
        return len({self.levels[node] for node in members})

    def end_of_branch(self, unit: Unit) -> Output:
        """Before any squeeze-and-excitation or other attention."""
        end = unit.end
        while is_product(end.node) and end.node not in self.activations:
            factors = [each for each in end.node.inputs if each.node in self.maps]
            features = [
                e for e in factors if not self.maps[e.node].is_point and not is_gate(e.node)
            ]
            if len(factors) != 2 or len(features) != 1:
                break
            end = features[0]
        return end

    def holds_shortcut(self, activation: Node) -> bool:
        """Whether the activation is applied to the sum of a branch and a shortcut.

        This serves the units that were not recognised. Their shortcut is an identity, or it is
        linear in activations from which the other operand computes further activations.
        """
        total = self.activations[activation].node

        def is_identity(node: Node) -> bool:
            while node is not self.forks[total] and not is_convolution(node):
                sources = producers(node, self.maps)
                if not sources:
                    return False
                node = sources[0]
            return node is self.forks[total]

        operands = producers(total, self.maps) if is_addition(total) else []
        if len(operands) != 2:
            return False
        one, other = map(self._last_activations, operands)
        return any(map(is_identity, operands)) or any(
            later - earlier and earlier <= upstream(list(later - earlier), self.maps)
            for earlier, later in ((one, other), (other, one))
        )

    def _last_activations(self, node: Node) -> set[Node]:
        """Returns the activations that reach the node with no other activation on the way."""
        seen, pending = set(), [node]
        while pending:
            node = pending.pop()
            if node not in seen and node not in self.activations:
                pending += producers(node, self.maps)
            seen.add(node)
        return seen.intersection(self.activations)

    def edges_of(self, member: Node, shortcuts: bool) -> list[Edge]:
        unit = self.units.get(member)
        if not unit:
            return [Edge(Output(member))] if shortcuts or not self.holds_shortcut(member) else []
        outputs = [*map(Output, self._after_convolutions(unit.branch)), self.end_of_branch(unit)]
        edges = list(map(Edge, dict.fromkeys(outputs)))
        shortcut = self.shortcut_of(unit)
        if shortcuts and shortcut.output.node in self._computed:  # or else it is the net's input
            edges.append(shortcut)
        return [edge for edge in edges if self.maps[edge.output.node].has_usual_layout]

    def shortcut_of(self, unit: Unit) -> Edge:
        return Edge(unit.addition.inputs[unit.side], unit)

    def has_layer(self, member: Node) -> bool:
        unit = self.units.get(member)
        if unit:
            return any(node.schema for node in unit.branch + unit.shortcut)
        return any(node.schema for node in (self.activations[member].node, *self.consumers[member]))
