"""Walking a network's tree of blocks."""

from __future__ import annotations

from typing import Any, Iterator

import mxnet as mx

from . import _checks


def walk(net: Any) -> Iterator[tuple[str, Any]]:
    """Each block once, parents first, with its path as ``save_parameters`` spells it."""
    _checks.instance("net", net, mx.gluon.Block, "a gluon.Block")
    seen, pending = set(), [("", net)]
    while pending:
        path, block = pending.pop()
        if id(block) not in seen:
            seen.add(id(block))
            yield path, block
            for key, child in reversed(block._children.items()):
                pending.append((f"{path}.{key}" if path else key, child))
