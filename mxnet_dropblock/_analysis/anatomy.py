"""Finds the parts of a graph that can get layers, and the edges in each part where layers go."""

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
    """A tensor that a layer can drop.

    Without a `unit`, all the tensor's consumers read the dropped tensor. With a `unit`, the edge is
    that residual unit's shortcut, and only the unit's addition reads the dropped tensor.
    """

    output: Output
    unit: Unit | None = None


class Anatomy:
    """A graph's feature maps, activations and residual units.

    A stage of the backbone is made of *members*. A member is either a residual unit, for which its
    addition node stands, or a *plain* activation, which follows a convolution outside the units.

    A node's *fork* is the last node before it that all its data has passed through. A node's
    *level* tells its stage from the others, as `_count_projections` explains.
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
        # These nodes are or follow a convolution. All other maps count as the net's input.
        self._computed = downstream(filter(is_convolution, self.maps), self.maps)

    @functools.cached_property
    def copies(self) -> dict[Node, list[Node]]:
        """Maps each node to all nodes that compute the same, as when a part of a net runs twice."""
        return find_copies(self._graph, self.maps.keys() - self._computed)

    def is_read_only_by(self, node: Node, reader: Node) -> bool:
        """Whether `reader` alone reads `node`. An output of the net counts as read by others.

        If `reader` ends a pointwise function of several nodes, such as swish, the function's other
        nodes may read `node` too.
        """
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
        """Returns each node's level: its map's reduction, and a count of projections.

        A *projection* is a shortcut with a convolution that changes the width or the resolution.
        The count is the number of projections so far at the node's resolution. It tells apart the
        stages of a dilated net, which share one resolution.
        """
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
        """Returns the activations among `nodes` that follow a convolution among `nodes`."""
        reached: set[Node] = set()
        for node in nodes:
            if is_convolution(node) or not reached.isdisjoint(producers(node, self.maps)):
                reached.add(node)
        return [node for node in nodes if node in reached and node in self.activations]

    def _find_plain_activations(self) -> list[Node]:
        """Returns the activations that follow a convolution outside the units.

        No unit may lie between the convolution and the activation. An activation of a
        super-resolution net's finished image is left out.
        """
        in_units = {n for unit in self.units.values() for n in (*unit.branch, *unit.shortcut)}
        in_units.update(self.units)
        outputs = downstream(find_corrections(self.maps), self.maps) - feeding_weights(self.maps)
        reached: set[Node] = set()
        for node in (node for node in self.maps if node not in in_units and node not in outputs):
            if is_convolution(node) or not reached.isdisjoint(producers(node, self.maps)):
                reached.add(node)
        return [node for node in self.maps if node in reached and node in self.activations]

    def towers(self) -> list[list[Node]]:
        """Groups the units into *towers*, one for each network that runs beside the others.

        If the graph has no units, the towers are made of its plain activations.
        """
        return backbones.towers(list(self.units) or self.plain, self.maps)

    def count_stages(self, members: list[Node]) -> int:
        return len({self.levels[node] for node in members})

    def end_of_branch(self, unit: Unit) -> Output:
        """Returns the branch's last tensor before any squeeze-and-excitation or other attention."""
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

        This test is for residual units that were not recognised as units. An operand of the sum
        counts as a shortcut if no convolution lies between the fork and the operand. It also counts
        if its last activations all lead on to further activations in the other operand, as is the
        case for a shortcut with a convolution.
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
        """Returns the edges where a member's layers go, with those on shortcuts if `shortcuts`."""
        unit = self.units.get(member)
        if not unit:
            return [Edge(Output(member))] if shortcuts or not self.holds_shortcut(member) else []
        outputs = [*map(Output, self._after_convolutions(unit.branch)), self.end_of_branch(unit)]
        edges = list(map(Edge, dict.fromkeys(outputs)))
        shortcut = self.shortcut_of(unit)
        # The first unit's shortcut may carry the net's input, which gets no layer.
        if shortcuts and shortcut.output.node in self._computed:
            edges.append(shortcut)
        return [edge for edge in edges if self.maps[edge.output.node].has_usual_layout]

    def shortcut_of(self, unit: Unit) -> Edge:
        return Edge(unit.addition.inputs[unit.side], unit)

    def has_layer(self, member: Node) -> bool:
        """Whether a DropBlock node lies in the unit, or just before or behind the activation."""
        unit = self.units.get(member)
        if unit:
            return any(node.schema for node in unit.branch + unit.shortcut)
        return any(node.schema for node in (self.activations[member].node, *self.consumers[member]))
