"""Lists the places that ``after=`` can name, and finds the places that a given ``after=`` names."""

from __future__ import annotations

import difflib
import fnmatch
import functools
from typing import Any, Iterator, NamedTuple

import mxnet as mx
from mxnet.gluon import nn

from .._analysis.anatomy import Edge
from .._gluon import blocks, splicing
from .._graph.graph import Node, Output
from .._runtime import checks
from .._runtime.library import warn
from .places import Finder, Place
from .surveying import Survey

_FREE = "a place that has no DropBlock yet"


class Entry(NamedTuple):
    """A Gluon block, a node or a shortcut that ``after=`` can name."""

    names: tuple[str, ...]  # the names that after= accepts for the entry, with the usual name first
    kind: str  # the block's class name, the node's operator, or "shortcut"
    edge: Edge
    block: Any = None


class Catalogue:
    """A list of a model's blocks, nodes and shortcuts that give one feature map larger than 1x1."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._anatomy, self._finder = survey, survey.anatomy, Finder(survey)

    @functools.cached_property
    def entries(self) -> list[Entry]:
        """All the entries, in the graph's order.

        If several nested blocks return the same tensor, the inner blocks come first.
        """
        order = {node: at for at, node in enumerate(self._survey.graph.nodes())}
        found = [*self._blocks(), *self._nodes(), *self._shortcuts()]

        def position(entry: Entry) -> float:
            unit = entry.edge.unit
            return order[unit.addition] - 0.5 if unit else order[entry.edge.output.node]

        return sorted((entry for entry in found if entry.edge.output.node in order), key=position)

    def _is_map(self, node: Node) -> bool:
        features = self._anatomy.maps.get(node)
        if not features:
            # In a graph with no convolution or dense layer, no map is known, so any node may do.
            return not self._anatomy.maps
        return not (features.is_point or features.is_reshaped)

    def _is_free(self, node: Node) -> bool:
        """Whether the node is no DropBlock node, and is not read by DropBlock nodes alone."""
        consumers = self._anatomy.consumers.get(node, ())
        return not node.schema and not (consumers and all(each.schema for each in consumers))

    def _blocks(self) -> Iterator[Entry]:
        for block, calls in self._survey.calls_by_block.items():
            outputs = [call.outputs[0] for call in calls if call.returns_one]
            if len(outputs) == len(calls) and all(self._is_map(each.node) for each in outputs):
                names = self._survey.paths[block], block.name
                yield Entry(names, type(block).__name__, Edge(outputs[0]), block)

    def _nodes(self) -> Iterator[Entry]:
        used = (each for node in self._anatomy.maps for each in node.inputs)
        several = {each.node for each in (*used, *self._survey.graph.heads) if each.position}
        for node in filter(self._is_map, self._anatomy.maps):
            if not node.is_variable and node not in several:
                yield Entry((node.name, f"{node.name}_output"), node.op, Edge(Output(node)))

    def _shortcuts(self) -> Iterator[Entry]:
        edges = map(self._anatomy.shortcut_of, self._anatomy.units.values())
        for edge, place in self._finder.at_edges(edges).items():
            if place.is_shortcut:
                yield Entry((place.name,), "shortcut", edge)

    def places_of(self, entries: list[Entry]) -> list[Place]:
        """Returns a place for each of the entries' tensors that has no layer but can get one."""
        first: dict[Edge, Entry] = {}
        for entry in entries:
            is_free = self._is_free(entry.edge.output.node) or entry.kind == "shortcut"
            if is_free and not (entry.edge.unit and entry.edge.output.node.schema):
                first.setdefault(entry.edge, entry)
        others = self._finder.at_edges(edge for edge, entry in first.items() if entry.block is None)
        places = [
            others[edge] if entry.block is None else self._finder.behind_block(entry.block)
            for edge, entry in first.items()
        ]
        return [place for place in places if place.can_be_reached]

    def _behind_named_block(self, block: Any, given: Any) -> Place:
        """Returns the place behind a block that `given` names, or refuses a block that is unfit."""
        survey, calls = self._survey, self._survey.calls_by_block.get(block, [])
        if splicing.has_layer(block):
            raise checks.refusal("each item of after=", _FREE, given)
        place = self._finder.behind_block(block)
        described = f"{place.name!r}, a {type(block).__name__},"
        needs_map = f"after= needs a Gluon block that returns one feature map, but {described}"
        if not all(call.returns_one for call in calls):
            raise ValueError(f"{needs_map} returns several arrays")
        if place.features and place.features.is_flat:
            raise ValueError(f"{needs_map} returns 2 dimensions")
        if place.features and place.features.is_reshaped:
            place.features = None  # The layout of a reshaped map is unknown.
        inner = (each for _, each in blocks.walk(block))
        is_bypassed = not calls and any(each in survey.calls_by_block for each in inner)
        if is_bypassed and survey.is_training and not survey.failure:
            raise ValueError(
                f"after= names {described} which is never called, as its parent calls its "
                "children one by one. Name one of those children"
            )
        is_unchecked = block is not survey.model and calls and not calls[0].parent
        if is_unchecked and isinstance(block, (nn.Sequential, nn.HybridSequential)):
            warn(
                f"after= names {described} in a net that does not run on symbols. If the net calls "
                "that block's children one by one, nothing is dropped: name the last child instead"
            )
        return place

    def _block_named(self, given: Any) -> list[Any]:
        paths = self._survey.paths
        if not isinstance(given, str):
            return [block for block in paths if block is given]
        return [block for block, path in paths.items() if path == given] or [
            block for block in paths if block.name == given
        ][:1]

    def _matching(self, given: Any) -> list[Entry]:
        if isinstance(given, type):
            return [entry for entry in self.entries if isinstance(entry.block, given)]
        if not isinstance(given, str):
            return []
        return [entry for entry in self.entries if given in entry.names] or [
            entry
            for entry in self.entries
            if any(fnmatch.fnmatchcase(name, given) for name in entry.names if name)
            if entry.kind != "shortcut" or "shortcut" in given
        ]

    def _miss(self, given: Any) -> ValueError:
        """Returns the error for an item of ``after=`` that names nothing."""
        is_symbol = isinstance(self._survey.model, mx.sym.Symbol)
        what = "a node of the symbol" if is_symbol else "a Gluon block of the net"
        message = f"each item of after= must be {what} that gives a feature map, or its name, got "
        if not isinstance(given, str):
            return ValueError(message + getattr(given, "__name__", repr(given)))
        names = {name for entry in self.entries for name in entry.names if "_output" not in name}
        near = difflib.get_close_matches(given.replace("*", ""), names, cutoff=0.5)
        hint = f"did you mean {', '.join(map(repr, near))}? " if near else ""
        return ValueError(f"{message}{given!r}; {hint}dropblock_places lists the names")

    def named_by(self, given: Any) -> list[Place]:
        """Returns the places that one item of ``after=`` names."""
        for block in self._block_named(given):
            return [self._behind_named_block(block, given)]
        entries = self._matching(given)
        if not entries:
            raise self._miss(given)
        places = self.places_of(entries)
        if not places:
            raise checks.refusal(
                "each item of after=", f"the output of a Gluon block, and {_FREE}", given
            )
        return places


def named_places(survey: Survey, after: Any) -> list[list[Place]]:
    """Returns a list of places for each item of `after`.

    If two items name the same place, the place goes to the first item.
    """
    catalogue, groups = Catalogue(survey), []
    taken: set[Any] = set()
    for given in after if isinstance(after, (list, tuple)) and after else [after]:
        new = {place.key: place for place in catalogue.named_by(given) if place.key not in taken}
        if not new:
            raise checks.refusal("each item of after=", _FREE, given)
        taken.update(new)
        groups.append(list(new.values()))
    return groups
