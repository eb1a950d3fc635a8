"""The layers of a graph that is being run, and the inputs that their data comes from."""

from __future__ import annotations

import functools
from typing import Any, Iterable

from .._runtime import records
from .graph import Graph, Node


class GraphLayers:
    """Read once from a symbol, since it is needed at every call."""

    def __init__(self, symbol: Any) -> None:
        self._symbol, self.records = symbol, records.followed_by(symbol)

    @classmethod
    def of(cls, executor: Any) -> GraphLayers:
        if "_dropblock_layers" not in vars(executor):
            executor._dropblock_layers = cls(executor._symbol)
        layers: GraphLayers = executor._dropblock_layers
        return layers

    @functools.cached_property
    def input_names(self) -> list[str]:
        return list(self._symbol.list_inputs())

    @functools.cached_property
    def _sources(self) -> set[str | None]:
        source: dict[Node, str | None] = {}
        for node in Graph.of(self._symbol).nodes():
            names = (source[each.node] for each in node.inputs)
            source[node] = node.name if node.is_variable else next(filter(None, names), None)
        return {name for node, name in source.items() if node.record or node.subgraphs}

    def data_among(self, inputs: Iterable[tuple[str, Any]]) -> list[Any]:
        """For each layer, an array that its data is computed from, or None if there is none."""
        arrays = [array for name, array in inputs if name in self._sources]
        return arrays + [None] * (None in self._sources)
