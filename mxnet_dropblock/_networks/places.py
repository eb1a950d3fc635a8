"""Places for layers: edges of a model's graph, with the ways to reach each in the model itself."""

from __future__ import annotations

import collections
import functools
import re
from dataclasses import dataclass
from typing import Any, Iterable, NamedTuple

import mxnet as mx

from .._analysis.anatomy import Edge
from .._analysis.maps import FeatureMap
from .._analysis.units import Unit
from .._gluon import shortcuts, splicing
from .._graph.graph import Node, Output
from .surveying import Call, Survey

Way = Any  # a functools.partial that takes a layer, joins it to a block, and returns a splice
# Dropping the input of one of these is the same as dropping its output.
_COMMUTING = re.compile(r"Dropout|_copy|Cast|_(npi_)?(mul(tiply)?|(true_)?div(ide)?)_scalar")


class Spot(NamedTuple):
    """An edge in the graph of a Symbol or a SymbolBlock."""

    holder: Any
    node: int  # its index in that graph
    position: int  # of that node's output; for a shortcut, of its input
    prefix: str  # for the layer


@dataclass(eq=False)
class Place:
    name: str  # as after= takes it
    features: FeatureMap | None = None
    ways: tuple[Way, ...] = ()  # to splice a layer onto a Gluon block; the best first
    spot: Spot | None = None
    block: Any = None  # the one that the layer goes behind
    is_shortcut: bool = False  # whether it is on a shortcut that no block or node of its own gives
    node: Node | None = None  # the one in the survey's graph whose output is dropped
    stage: int | None = None  # for a recipe's place: the number of its stage or level

    @property
    def can_be_reached(self) -> bool:
        return bool(self.ways or self.spot)

    @property
    def key(self) -> Any:
        """Equal for places that are one."""
        if self.spot:
            return id(self.spot.holder), *self.spot[1:3], self.is_shortcut
        return self.name if self.block is None else id(self.block)


class Finder:
    """Makes the place for a block or an edge."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._anatomy = survey, survey.anatomy
        self._returned_by: dict[Output, list[Call]] = collections.defaultdict(list)
        self._calls_in: dict[Call | None, list[Call]] = collections.defaultdict(list)
        self._additions_in: dict[Call | None, dict[Node, int]] = collections.defaultdict(dict)
        for addition in self._anatomy.units:
            siblings = self._additions_in[survey.call_of(addition)]
            siblings[addition] = len(siblings)
        for call in survey.calls:
            self._calls_in[call.parent].append(call)
            if call.returns_one and call.outputs[0] not in call.inputs:
                self._returned_by[call.outputs[0]].append(call)

    def behind_block(self, block: Any) -> Place:
        calls = self._survey.calls_by_block.get(block, [])
        output = calls[0].outputs[0] if calls and calls[0].returns_one else None
        features = self._anatomy.maps.get(output.node) if output else None
        place = Place(self._survey.paths[block], features, block=block)
        place.node = output.node if output else None
        if output and isinstance(block, mx.gluon.SymbolBlock):
            place.spot = self._spot(output.node, output.position)
        splice = splicing.InGraph if place.spot else splicing.Splice
        place.ways = (functools.partial(splice, block),)
        return place

    def at_edges(self, edges: Iterable[Edge]) -> dict[Edge, Place]:
        """A block that is called several times serves only if all its outputs are wanted."""
        equals = {edge: self._equal_outputs(edge) for edge in edges}
        wanted = {output for outputs in equals.values() for output in outputs}
        places = {edge: self._at_edge(edge, outputs, wanted) for edge, outputs in equals.items()}
        # Once it has a layer, its other outputs need none of their own.
        served = {
            call.outputs[0]: place
            for place in places.values()
            if len(calls := self._survey.calls_by_block.get(place.block, ())) > 1
            for call in calls
        }
        return {
            edge: next((served[each] for each in equals[edge] if each in served), place)
            for edge, place in places.items()
        }

    def _spot(self, node: Node, position: int, role: str = "") -> Spot | None:
        origin = self._survey.origin_of(node)
        return origin and Spot(*origin, position, f"{node.name}_{role}dropblock_")

    def _equal_outputs(self, edge: Edge) -> list[Output]:
        """The edge's tensor, and then earlier ones that can be dropped in its place."""
        anatomy, found = self._anatomy, [edge.output]
        unit = edge.unit
        if unit and not (
            unit.shortcut and anatomy.is_read_only_by(edge.output.node, unit.addition)
        ):
            return []
        while True:
            node = found[-1].node
            earlier = anatomy.activations.get(node)
            if not earlier and _COMMUTING.fullmatch(node.op):
                earlier = node.inputs[0]
            if not earlier or not anatomy.is_read_only_by(earlier.node, node):
                return found
            found.append(earlier)

    def _at_edge(self, edge: Edge, outputs: list[Output], wanted: set[Output]) -> Place:
        survey, node = self._survey, edge.output.node
        if edge.unit and (not outputs or survey.origin_of(edge.unit.addition)):
            return self._on_shortcut(edge.unit)
        choices = []
        for output in outputs:
            spot = self._spot(output.node, output.position)
            if spot:
                return Place(output.node.name, self._anatomy.maps.get(node), spot=spot)
            for call in self._returned_by[output]:
                calls = survey.calls_by_block[call.block]
                is_wanted = all(each.returns_one and each.outputs[0] in wanted for each in calls)
                if is_wanted and not splicing.has_layer(call.block):
                    choices.append((len(calls), call.block))
        if not choices:
            return self._on_shortcut(edge.unit) if edge.unit else Place(node.name)
        return self.behind_block(min(choices, key=lambda choice: choice[0])[1])

    def _on_shortcut(self, unit: Unit) -> Place:
        addition, host = unit.addition, self._survey.call_of(unit.addition)
        spot = self._spot(addition, unit.side, "shortcut_")
        place = Place(f"{addition.name}:shortcut", self._anatomy.maps[addition], is_shortcut=True)
        if spot or not host:
            place.spot = spot
            return place
        number = self._additions_in[host][addition]
        place.name = f"{self._survey.paths[host.block]}:shortcut{number or ''}"
        ways = (None if number else self._on_input(unit, host), self._on_addend(unit, host))
        place.ways = tuple(filter(None, ways))
        return place

    def _on_input(self, unit: Unit, host: Call) -> Way | None:
        tensor, block = unit.addition.inputs[unit.side], host.block
        if tensor not in host.inputs or splicing.innermost_method(block) in vars(block):
            return None
        readers = [c.block for c in self._calls_in[host] if tensor in c.inputs]
        names = [name for name, each in vars(block).items() if any(each is r for r in readers)]
        position = host.inputs.index(tensor)
        return functools.partial(shortcuts.OnInput, block, readers=names, position=position)

    def _on_addend(self, unit: Unit, host: Call) -> Way | None:
        if splicing.innermost_method(host.block) != splicing.forward_method(host.block):
            return (
                None  # the branch may be a cached graph, which hides its output from the addition
            )
        calls = self._returned_by[unit.end]
        last = next((call.block for call in calls if call.parent is host), None)
        return None if last is None else functools.partial(shortcuts.OnAddend, last)
