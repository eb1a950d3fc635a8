"""Joins layers to their places, and makes sure that each layer is in the model's graph.

A layer joins a Gluon block through a *splice*, which gives the block new methods that run the
layer. A *splicer* is a function that makes a splice. In a Symbol or a SymbolBlock, the layer
becomes a node of the graph.
"""

from __future__ import annotations

from typing import Any

from .._analysis.units import is_addition
from .._gluon import blocks, shortcuts
from .._gluon.layer import DropBlock, record_of
from .._graph.graph import Graph, Output
from .._graph.records import Record
from .._passes import inserting
from .._runtime.library import warn
from .places import Place, Splicer
from .surveying import Survey, symbol_of


def _order_of(splicer: Splicer) -> int:
    """Returns the key that sorts splicers into the order in which they must be applied.

    `OnInput` comes first, because it replaces a unit's own code. `OnAddend` comes last, because no
    other splice may touch a block's output after it.
    """
    return int(splicer.func is shortcuts.OnAddend) - int(splicer.func is shortcuts.OnInput)


def _running(survey: Survey) -> dict[Record | None, bool]:
    """Maps the record of each layer in the graph to whether one addition alone reads that layer.

    A layer that has reached its shortcut is read by the unit's addition and by nothing else.
    """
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
    """Splices the layers onto their Gluon blocks, except where a place lies in a stored graph.

    Returns two lists: the places that no splicer reached, and the places whose layer the net's
    output does not depend on.

    Whether a splicer reaches a shortcut depends on how the unit's code is written, so the net is
    traced again to check. If a splicer has failed, all the splices are undone and made again, with
    the next splicer for that place.
    """
    splicers = {place: list(place.splicers) for place in layers if not place.location}
    earlier = _running(survey).keys()
    splices: list[Any] = []
    while True:
        tried = {place: left[0] for place, left in splicers.items() if left}
        if not tried:
            return list(splicers), []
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
            return [place for place in splicers if place not in tried], idle
        _undo(splices)
        for place in failed:
            del splicers[place][0]


def with_layers(holder: Any, layers: dict[Place, DropBlock]) -> Any:
    """Returns a copy of the symbol of `holder`, a Symbol or a SymbolBlock, with layers inserted.

    Only the layers whose places lie in that symbol's graph are inserted.
    """
    graph = Graph.of(symbol_of(holder))
    nodes, behind = graph.nodes(), {}
    for place, layer in layers.items():
        if place.location and place.location.holder is holder:
            node, position = nodes[place.location.node], place.location.position
            if place.is_shortcut:
                inserting.insert_before(node, position, record_of(layer))
            else:
                behind[Output(node, position)] = record_of(layer)
    inserting.insert_behind(graph, behind)
    return graph.to_symbol()


def _names(places: list[Place]) -> str:
    return repr([place.name for place in places])


def attach_to_net(survey: Survey, layers: dict[Place, DropBlock]) -> list[DropBlock]:
    """Attaches the layers to a Gluon net, and returns the layers whose places could be reached.

    After an error the net may be partly changed, and the caller must undo the change.
    """
    missed, idle = _splice(survey, layers)
    if len(missed) == len(layers):
        raise ValueError(
            f"no Gluon block of this net returns {_names(missed)}, so no layer can follow those "
            "tensors; name Gluon blocks with after="
        )
    holders = {
        id(place.location.holder): place.location.holder for place in layers if place.location
    }
    for holder in holders.values():
        holder._cached_graph = holder._cached_graph[0], with_layers(holder, layers)
    for place, layer in layers.items():
        if place.location:
            # The layer runs in the graph. A splice only makes it an attribute of the SymbolBlock.
            for splicer in place.splicers:
                splicer(layer)
    blocks.forget_graphs(survey.model)
    if missed:
        warn(f"{_names(missed)} get no DropBlock, as no Gluon block returns those tensors")
    if idle and survey.is_training and not survey.failure:
        warn(f"the net's output does not depend on {_names(idle)}, so DropBlock may never run")
    left_out = set(missed)
    return [layer for place, layer in layers.items() if place not in left_out]
