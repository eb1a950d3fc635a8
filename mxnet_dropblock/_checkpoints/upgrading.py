"""The two upgrades that a user has to ask for, since a file does not show that it needs them."""

from __future__ import annotations

import os
from typing import Any

from .._graph.graph import Graph
from .._passes import following
from .._runtime.schemas import text_of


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


def upgrade_checkpoint(net: Any, old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    """Rewrite a file whose keys counted the hidden parameters of layers. See CHANGELOG.md.

    That is a file of ``Trainer.save_states``, or of ``save_parameters`` for a network that holds a
    ``SymbolBlock``. `net` must be built as it was when the file was written. A file that needs
    nothing is copied. One that does not fit raises ``ValueError``, and nothing is written.
    """
    from .._migration import checkpoints

    checkpoints.upgrade(net, old, new)
