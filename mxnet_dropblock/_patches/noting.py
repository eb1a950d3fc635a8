"""Wrappers that put each new Gluon block and Module into a register.

A layer has to find the nets that hold it, and Gluon keeps no link from a block to its parent. Each
block owns one ``_BlockScope``, which points back to it. So the hooks are on that private class,
where they also see copies and pickles, and cannot clash with the methods of a user's class.
"""

from __future__ import annotations

from typing import Any

from mxnet.gluon.block import _BlockScope

from .._gluon import blocks, trainers
from .._runtime import instances


def make_scope(original: Any, /, self: Any, block: Any) -> None:
    original(self, block)
    blocks.register.add(block)


def restore_scope(original: None, /, self: Any, state: dict[str, Any]) -> None:
    vars(self).update(state)
    blocks.register.add(self._block)


def make_module(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    trainers.modules.add(self)


def note_earlier_blocks() -> None:
    for scope in instances.made_before_import(_BlockScope):
        if "_block" in vars(scope):  # Another thread may still be making the scope.
            blocks.register.add(scope._block)
