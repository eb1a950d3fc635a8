"""Reads a graph of the earlier in-tree operator."""

from __future__ import annotations

from typing import Any

from .._runtime.schemas import text_of
from . import following
from .graph import Graph


def upgrade_symbol(symbol: Any) -> Any:
    """A symbol of the earlier in-tree operator, with `p` renamed to `keep_prob`.

    That ``GPUDropblock`` took `p` as the fraction kept. Nothing else is converted, so the nodes
    draw and scale as this package's do, and not as they did there: docs/migrating.md compares
    the two. Nodes of ``Dropblock`` stay as they are.
    """
    graph = Graph.of(symbol)
    for node in graph.dropblock_nodes():
        is_earlier = node.operator == "GPUDropblock" and "__layer__" not in node.attrs
        if is_earlier and text_of(node.attrs, "p"):
            node.attrs["keep_prob"] = node.attrs.pop("p")
            following.detach(node)
    return following.with_records(graph)
