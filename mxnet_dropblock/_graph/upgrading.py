"""Reads a graph of the earlier in-tree operator."""

from __future__ import annotations

from typing import Any

from .._runtime.schemas import text_of
from . import following
from .graph import Graph


def upgrade_symbol(symbol: Any) -> Any:
    """A symbol of the earlier in-tree operator, with the meaning that it had there.

    That ``GPUDropblock`` took `p` as the fraction kept, so its `p` becomes `keep_prob`. Nodes of
    ``Dropblock``, whose `p` was the fraction dropped, stay as they are.
    """
    graph = Graph.of(symbol)
    for node in graph.dropblock_nodes():
        is_earlier = node.operator == "GPUDropblock" and "__layer__" not in node.attrs
        if is_earlier and text_of(node.attrs, "p"):
            node.attrs["keep_prob"] = node.attrs.pop("p")
            following.detach(node)
    return following.with_records(graph)
