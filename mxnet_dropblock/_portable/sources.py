"""The inputs of a graph that its layers' data comes from, which `ordering.hold_back` needs."""

from __future__ import annotations

import functools
from typing import Any, Iterable

from .._graph.graph import Graph, Node


class Sources:
    """Read from the symbol only once, and only if they are needed."""

    def __init__(self, symbol: Any) -> None:
        self._symbol = symbol

    @functools.cached_property
    def input_names(self) -> list[str]:
        return list(self._symbol.list_inputs())

    @functools.cached_property
    def _names(self) -> set[str | None]:
        source: dict[Node, str | None] = {}
        for node in Graph.of(self._symbol).nodes():
            names = (source[each.node] for each in node.inputs)
            source[node] = node.name if node.is_variable else next(filter(None, names), None)
        return {name for node, name in source.items() if node.record or node.subgraphs}

    def among(self, inputs: Iterable[tuple[str, Any]]) -> list[Any]:
        """For each layer, an array that its data is computed from, or None if there is none."""
        arrays = [array for name, array in inputs if name in self._names]
        return arrays + [None] * (None in self._names)
