"""Wrappers that put each new Gluon block and Module into a register.

A layer has to find the nets that hold it, and Gluon keeps no link from a block to its parent. Each
block owns one ``_BlockScope``, which points back to it. So the hooks are on that private class,
where they also see deep copies and pickles, and cannot clash with the methods of a user's class.
"""

from __future__ import annotations

import copy
from typing import Any

from mxnet.gluon.block import Block, _BlockScope

from .._gluon import blocks, trainers
from .._runtime import instances


def make_scope(original: Any, /, self: Any, block: Any) -> None:
    original(self, block)
    blocks.register.add(block)


def restore_scope(original: None, /, self: Any, state: dict[str, Any]) -> None:
    vars(self).update(state)
    blocks.register.add(self._block)


def copy_block(original: None, /, self: Any) -> Any:
    """Makes a shallow copy as ``copy.copy`` would, and puts the copy into the register.

    The copy shares its original's scope and cached graph, so the hooks on the scope do not see it.
    """
    parents: Any = super(Block, self)
    if hasattr(parents, "__copy__"):
        # A mixin that comes after Block among the bases has its own method. Ours must not hide it.
        twin = parents.__copy__()
    else:
        twin = copy._reconstruct(self, None, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
    blocks.register.add(twin)
    return twin


def make_module(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    trainers.modules.add(self)


def note_earlier_blocks() -> None:
    for scope in instances.made_before_import(_BlockScope):
        if "_block" in vars(scope):  # Another thread may still be making the scope.
            blocks.register.add(scope._block)
