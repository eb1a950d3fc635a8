"""Pickles a Gluon block's cached graph, so that the loaded graph uses the loaded layers."""

from __future__ import annotations

from typing import Any

from .._graph import records
from .._graph.graph import Graph
from .._graph.records import Record
from .._portable import form as portable_form
from .._runtime.library import WHY_PORTABLE


class PicklableGraph(tuple):  # type: ignore[type-arg]
    """A Gluon block's cached graph, in a form that can be pickled or copied along with its layers.

    A layer's node holds the number of a *record*, which keeps the layer's changeable values. The
    copy of a record has a new number, so the nodes of the copied graph are renumbered to match.
    """

    def __reduce__(self) -> Any:
        inputs, symbol = self
        followed = {str(record.number): record for record in records.followed_by(symbol)}
        graph = Graph.of(symbol)
        return _unpickle_graph, (inputs, graph.to_json(), graph.is_numpy, followed)


def _unpickle_graph(inputs: Any, text: str, is_numpy: bool, copies: dict[str, Record]) -> Any:
    graph = Graph.from_json(text)
    graph.is_numpy = is_numpy
    for node in graph.dropblock_nodes():
        record = copies.get(node.attrs.pop("__record__", ""))
        if record:
            node.attrs["__record__"] = str(record.number)
    if WHY_PORTABLE:  # The pickle may come from a process that was not on the portable path.
        portable_form.make_all_portable(graph)
    return inputs, graph.to_symbol()
