"""Finds the inputs of a graph that its layers' data is computed from.

`ordering.hold_back` delays those inputs, which keeps the layers from running too early.
"""

from __future__ import annotations

import functools
from typing import Any, Iterable

from .._graph.graph import Graph, Node


class Sources:
    """The inputs that feed a symbol's layers. They are worked out once, when first needed."""

    def __init__(self, symbol: Any) -> None:
        self._symbol = symbol

    @functools.cached_property
    def input_names(self) -> list[str]:
        return list(self._symbol.list_inputs())

    @functools.cached_property
    def _names(self) -> set[str | None]:
        """The names of the inputs to hold back: for each layer, one that the layer depends on.

        The set holds None if some layer depends on no input. A node with subgraphs, such as a loop,
        counts as a layer because it may contain one.
        """
        source: dict[Node, str | None] = {}
        for node in Graph.of(self._symbol).nodes():
            names = (source[each.node] for each in node.inputs)
            source[node] = node.name if node.is_variable else next(filter(None, names), None)
        return {name for node, name in source.items() if node.record or node.subgraphs}

    def among(self, inputs: Iterable[tuple[str, Any]]) -> list[Any]:
        """Returns the arrays that the layers' data comes from. `inputs` pairs names with arrays.

        The list ends with None if the data of some layer is computed from no input at all.
        """
        arrays = [array for name, array in inputs if name in self._names]
        return [*arrays, None] if None in self._names else arrays
