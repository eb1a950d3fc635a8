"""The two upgrades that a user has to ask for, since a file does not show that it needs them."""

from __future__ import annotations

import os
from typing import Any

from .._graph.graph import Graph
from .._passes import following
from .._runtime.schemas import text_of


def upgrade_symbol(symbol: Any) -> Any:
    """Convert a symbol that was made for the earlier in-tree operator, and return the result.

    The ``GPUDropblock`` that was built inside MXNet's source tree took `p` as the fraction kept, so
    this renames `p` to `keep_prob`. Nothing else is converted. The nodes therefore draw and scale
    as this package's operator does, and docs/migrating.md compares the two operators. Nodes of the
    operator ``Dropblock`` stay as they are.
    """
    graph = Graph.of(symbol)
    for node in graph.dropblock_nodes():
        is_earlier = node.operator == "GPUDropblock" and "__layer__" not in node.attrs
        if is_earlier and text_of(node.attrs, "p"):
            node.attrs["keep_prob"] = node.attrs.pop("p")
            following.detach(node)
    return following.with_records(graph)


def upgrade_checkpoint(net: Any, old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    """Rewrite the file `old`, which the first release saved, as a file `new` that loads correctly.

    In that release a layer had hidden parameters, which shifted the keys in two kinds of file:
    those of ``Trainer.save_states``, and those of ``save_parameters`` for a network that holds a
    ``SymbolBlock``. CHANGELOG.md has an example.

    `net` must be built as it was when the file was written. A file that needs no change is copied.
    If the file does not fit `net`, this raises ``ValueError`` and writes nothing.
    """
    from .._migration import checkpoints

    checkpoints.upgrade(net, old, new)
