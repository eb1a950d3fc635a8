"""Divides a backbone into stages, and finds the edges in each that get a layer."""

from __future__ import annotations

from typing import Callable, NamedTuple

from . import backbones
from .activations import find_activations, is_gate, is_product, pointwise_arguments
from .graph import Graph, Node, Output
from .maps import feature_maps, is_convolution, producers
from .units import Unit, convolutions_in, find_units


class Edge(NamedTuple):
    """A tensor on its way to all its consumers, or along a shortcut to that unit's addition."""

    output: Output
    unit: Unit | None = None


class Anatomy:
    """A graph's feature maps, activations, residual units and stages.

    A stage is made of *members*: the additions of units, or in a net that has none, activations.
    """

    def __init__(self, graph: Graph) -> None:
        self.maps, self.consumers = feature_maps(graph), graph.consumers()
        self._pointwise = pointwise_arguments(self.maps)
        self.activations = find_activations(graph, self.maps, self._pointwise)
        self.units = {unit.addition: unit for unit in find_units(self.maps)}
        self._heads = {head.node for head in graph.heads}
        self._levels = self._count_projections()

    def is_read_only_by(self, node: Node, reader: Node) -> bool:
        """Or, if `reader` ends a pointwise function, by the other nodes of that."""
        argument = self._pointwise.get(reader)
        return node not in self._heads and all(
            each is reader or (argument and self._pointwise.get(each) == argument)
            for each in self.consumers[node]
        )

    def _count_projections(self) -> dict[Node, tuple[float, int]]:
        """For each node, its resolution and the projections at that which lead to it."""
        levels: dict[Node, tuple[float, int]] = {}
        for node, features in self.maps.items():
            before = (levels[each] for each in producers(node, self.maps))
            count = max(
                (n for reduction, n in before if reduction == features.reduction), default=0
            )
            if node in self.units and convolutions_in(self.units[node].shortcut, self.maps):
                count += 1
            levels[node] = features.reduction, count
        return levels

    def _after_convolutions(self, nodes: list[Node]) -> list[Node]:
        """The activations among `nodes` that a convolution among them leads to."""
        reached: set[Node] = set()
        for node in nodes:
            if is_convolution(node) or not reached.isdisjoint(producers(node, self.maps)):
                reached.add(node)
        return [node for node in nodes if node in reached and node in self.activations]

    def towers(self) -> list[list[Node]]:
        """The members of each network that runs beside the others. Most graphs have one."""
        members = list(self.units) or self._after_convolutions(list(self.maps))
        return backbones.towers(members, self.maps)

    def count_stages(self, members: list[Node]) -> int:
        return len({self._levels[node] for node in members})

    def stages(
        self, members: list[Node], part_of: Callable[[Node], str | None]
    ) -> list[list[Node]]:
        """The members of each stage of the backbone, from the input on."""
        if self.units:
            members = backbones.without_region_heads(members, self.maps, self._levels)
            members = backbones.among_units(members, self.maps)
        else:
            members = backbones.among_activations(members, self.maps, part_of)
        levels = sorted({self._levels[node] for node in members})
        return [[node for node in members if self._levels[node] == level] for level in levels]

    def end_of_branch(self, unit: Unit) -> Output:
        """Before any squeeze-and-excitation or other attention."""
        end = unit.addition.inputs[1 - unit.side]
        while is_product(end.node) and end.node not in self.activations:
            factors = [each for each in end.node.inputs if each.node in self.maps]
            features = [
                e for e in factors if not self.maps[e.node].is_point and not is_gate(e.node)
            ]
            if len(factors) != 2 or len(features) != 1:
                break
            end = features[0]
        return end

    def edges_of(self, member: Node, shortcuts: bool) -> list[Edge]:
        unit = self.units.get(member)
        if not unit:
            return [Edge(Output(member))]
        outputs = [*map(Output, self._after_convolutions(unit.branch)), self.end_of_branch(unit)]
        edges = list(map(Edge, dict.fromkeys(outputs)))
        return [*edges, self.shortcut_of(unit)] if shortcuts else edges

    def shortcut_of(self, unit: Unit) -> Edge:
        return Edge(unit.addition.inputs[unit.side], unit)

    def has_layer(self, member: Node) -> bool:
        unit = self.units.get(member)
        if unit:
            return any(node.schema for node in unit.branch + unit.shortcut)
        return any(node.schema for node in (self.activations[member].node, *self.consumers[member]))
