"""Joins layers to their places, and makes sure that each is in the model's graph."""

from __future__ import annotations

from typing import Any

from .._analysis.units import is_addition
from .._gluon import blocks, shortcuts
from .._gluon.layer import DropBlock, record_of
from .._graph.graph import Graph, Output
from .._graph.records import Record
from .._passes import inserting
from .._runtime.library import warn
from .places import Place, Way
from .surveying import Survey, symbol_of


def _order_of(way: Way) -> int:
    """OnInput replaces a unit's own code, and OnAddend must be the last to touch an output."""
    return int(way.func is shortcuts.OnAddend) - int(way.func is shortcuts.OnInput)


def _running(survey: Survey) -> dict[Record | None, bool]:
    """The layers in the graph, each with whether one addition alone reads it."""
    consumers = survey.graph.consumers()
    found: dict[Record | None, bool] = {}
    for node in survey.graph.dropblock_nodes():
        readers = consumers.get(node, [])
        is_added = len(readers) == 1 and is_addition(readers[0])
        found[node.record] = found.get(node.record, True) and is_added
    return found


def _undo(splices: list[Any]) -> None:
    while splices:
        splices.pop().undo()


def _splice(survey: Survey, layers: dict[Place, DropBlock]) -> tuple[list[Place], list[Place]]:
    """Returns the places that no way reached, and those whose block the net does not call.

    A way to a shortcut depends on how the unit's code is written, so a new trace judges it.
    """
    ways = {place: list(place.ways) for place in layers if not place.spot}
    earlier = _running(survey).keys()
    splices: list[Any] = []
    while True:
        tried = {place: left[0] for place, left in ways.items() if left}
        if not tried:
            return list(ways), []
        for place in sorted(tried, key=lambda place: _order_of(tried[place])):
            splices.append(tried[place](layers[place]))
        check = Survey(survey.model)
        running = _running(check)
        if (check.failure and not survey.failure) or not earlier <= running.keys():
            cause = check.failure or "an earlier layer would be left out"
            raise ValueError(
                f"cannot put layers into this net's code ({cause}); name other places with after="
            )
        failed = [p for p in tried if p.is_shortcut and not running.get(record_of(layers[p]))]
        if not failed:
            idle = [place for place in tried if record_of(layers[place]) not in running]
            return [place for place in ways if place not in tried], idle
        _undo(splices)
        for place in failed:
            del ways[place][0]


def with_layers(holder: Any, layers: dict[Place, DropBlock]) -> Any:
    """A new symbol, with those of the layers whose places are in the holder's graph."""
    graph = Graph.of(symbol_of(holder))
    nodes, behind = graph.nodes(), {}
    for place, layer in layers.items():
        if place.spot and place.spot.holder is holder:
            node, position = nodes[place.spot.node], place.spot.position
            if place.is_shortcut:
                inserting.insert_before(node, position, record_of(layer))
            else:
                behind[Output(node, position)] = record_of(layer)
    inserting.insert_behind(graph, behind)
    return graph.to_symbol()


def _names(places: list[Place]) -> str:
    return repr([place.name for place in places])


def attach_to_net(survey: Survey, layers: dict[Place, DropBlock]) -> list[DropBlock]:
    """Returns the layers that found their place. After an error, the caller must undo the work."""
    missed, idle = _splice(survey, layers)
    if len(missed) == len(layers):
        raise ValueError(
            f"no Gluon block of this net returns {_names(missed)}, so no layer can follow; "
            "name Gluon blocks with after="
        )
    holders = {id(place.spot.holder): place.spot.holder for place in layers if place.spot}
    for holder in holders.values():
        holder._cached_graph = holder._cached_graph[0], with_layers(holder, layers)
    for place, layer in layers.items():
        for way in place.ways if place.spot else ():
            way(layer)
    blocks.forget_graphs(survey.model)
    if missed:
        warn(f"{_names(missed)} get no DropBlock, as no Gluon block returns those tensors")
    if idle and survey.is_training and not survey.failure:
        warn(f"the net's output does not depend on {_names(idle)}, so DropBlock may never run")
    left_out = set(missed)
    return [layer for place, layer in layers.items() if place not in left_out]
