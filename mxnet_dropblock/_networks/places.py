"""Turns edges of a model's graph into places, which tell how to put a layer into the model.

In a Symbol or a SymbolBlock, a layer becomes a node of the stored graph. Anywhere else it joins a
Gluon block, its *host*, through a *splice*. A splice gives the host new methods that run the layer.
"""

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

# A splicer is a functools.partial that takes a layer, joins it to a host, and returns the splice.
Splicer = Any
# Dropping the input of one of these operators is the same as dropping its output.
_COMMUTING = re.compile(r"Dropout|_copy|Cast|_(npi_)?(mul(tiply)?|(true_)?div(ide)?)_scalar")


class GraphLocation(NamedTuple):
    """The location of an edge in the stored graph of a Symbol or a SymbolBlock."""

    holder: Any  # the Symbol or the SymbolBlock
    node: int  # the index of a node in the holder's graph
    position: int  # the index of the node's output or, for a shortcut, of the addition's input
    prefix: str  # the prefix for the new layer's name


@dataclass(eq=False)
class Place:
    """A tensor to be dropped, with the means of putting a layer there."""

    name: str  # the name by which after= knows the place
    features: FeatureMap | None = None
    splicers: tuple[Splicer, ...] = ()  # the splicers to try, with the best first
    location: GraphLocation | None = None  # where the place lies, if it is in a stored graph
    block: Any = None  # the Gluon block that the layer goes behind
    # This is true if the layer goes on one input of a unit's addition, not behind a block or node.
    is_shortcut: bool = False
    node: Node | None = None  # the node of the survey's graph whose output is dropped
    stage: int | None = None  # the number of the stage or neck level, if a recipe chose the place

    @property
    def can_be_reached(self) -> bool:
        return bool(self.splicers or self.location)

    @property
    def key(self) -> Any:
        """A value that is equal for two `Place` objects if they stand for the same place."""
        if self.location:
            return id(self.location.holder), *self.location[1:3], self.is_shortcut
        return self.name if self.block is None else id(self.block)


class Finder:
    """Makes the place behind a Gluon block, or at an edge of the survey's graph."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._anatomy = survey, survey.anatomy
        # Nested calls may all return one tensor. The innermost call then comes first in its list.
        self._returned_by: dict[Output, list[Call]] = collections.defaultdict(list)
        self._calls_in: dict[Call | None, list[Call]] = collections.defaultdict(list)
        # A call's own code may make the additions of several units, which are numbered from 0.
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
            place.location = self._location_of(output.node, output.position)
        splice = splicing.InGraph if place.location else splicing.Splice
        place.splicers = (functools.partial(splice, block),)
        return place

    def at_edges(self, edges: Iterable[Edge]) -> dict[Edge, Place]:
        """Returns the place for each edge. Some of the places may be out of reach.

        A layer behind a block drops the output of every call of that block. So a block that is
        called several times can be a host only if the outputs of all its calls are to be dropped.
        """
        equals = {edge: self._equal_outputs(edge) for edge in edges}
        wanted = {output for outputs in equals.values() for output in outputs}
        places = {edge: self._at_edge(edge, outputs, wanted) for edge, outputs in equals.items()}
        # The layer behind such a block serves all its calls, so their edges share one place.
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

    def _location_of(self, node: Node, position: int, role: str = "") -> GraphLocation | None:
        """Returns the node's location in a stored graph, or None if it is in no such graph."""
        origin = self._survey.origin_of(node)
        return origin and GraphLocation(*origin, position, f"{node.name}_{role}dropblock_")

    def _equal_outputs(self, edge: Edge) -> list[Output]:
        """Returns the edge's tensor, and then the earlier tensors that can be dropped in its place.

        An earlier tensor qualifies if nothing reads it but the activation, or the operator of
        `_COMMUTING`, that leads on to the edge. For a shortcut whose tensor has other readers than
        the unit's addition, as an identity shortcut's has, the list is empty.
        """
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
        """Returns the place for an edge, given the `outputs` that can be dropped for that edge.

        `wanted` holds such outputs for all the edges. Among the blocks that could be the host, the
        block with the fewest calls is chosen.
        """
        survey, node = self._survey, edge.output.node
        if edge.unit and (not outputs or survey.origin_of(edge.unit.addition)):
            return self._on_shortcut(edge.unit)
        choices = []
        for output in outputs:
            location = self._location_of(output.node, output.position)
            if location:
                return Place(output.node.name, self._anatomy.maps.get(node), location=location)
            for call in self._returned_by[output]:
                calls = survey.calls_by_block[call.block]
                is_wanted = all(each.returns_one and each.outputs[0] in wanted for each in calls)
                if is_wanted and not splicing.has_layer(call.block):
                    choices.append((len(calls), call.block))
        if not choices:
            return self._on_shortcut(edge.unit) if edge.unit else Place(node.name)
        return self.behind_block(min(choices, key=lambda choice: choice[0])[1])

    def _on_shortcut(self, unit: Unit) -> Place:
        """Returns the place on the shortcut's input to the unit's addition."""
        addition, host = unit.addition, self._survey.call_of(unit.addition)
        location = self._location_of(addition, unit.side, "shortcut_")
        place = Place(f"{addition.name}:shortcut", self._anatomy.maps[addition], is_shortcut=True)
        if location or not host:
            place.location = location
            return place
        number = self._additions_in[host][addition]
        place.name = f"{self._survey.paths[host.block]}:shortcut{number or ''}"
        splicers = (None if number else self._on_input(unit, host), self._on_addend(unit, host))
        place.splicers = tuple(filter(None, splicers))
        return place

    def _on_input(self, unit: Unit, host: Call) -> Splicer | None:
        """Returns a splicer that drops the host's input, and gives the branch the undropped input.

        The result is None if the shortcut is not an argument of the host, or if the host's method
        has already been replaced.
        """
        tensor, block = unit.addition.inputs[unit.side], host.block
        if tensor not in host.inputs or splicing.innermost_method(block) in vars(block):
            return None
        readers = [c.block for c in self._calls_in[host] if tensor in c.inputs]
        names = [name for name, each in vars(block).items() if any(each is r for r in readers)]
        position = host.inputs.index(tensor)
        return functools.partial(shortcuts.OnInput, block, readers=names, position=position)

    def _on_addend(self, unit: Unit, host: Call) -> Splicer | None:
        """Returns a splicer that drops whatever the output of the branch's last block is added to.

        The result is None if the host calls no block that returns the end of the branch.
        """
        if splicing.innermost_method(host.block) != splicing.forward_method(host.block):
            # The branch may run in a cached graph, which would hide its last block's output from
            # the addition.
            return None
        calls = self._returned_by[unit.end]
        last = next((call.block for call in calls if call.parent is host), None)
        return None if last is None else functools.partial(shortcuts.OnAddend, last)
