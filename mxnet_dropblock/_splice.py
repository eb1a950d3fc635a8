"""Puts a layer behind a block, leaving its name, attributes, type and checkpoint keys alone.

Hooks cannot change a block's output, and a wrapper would be missed by a parent that keeps its own
reference. So the block becomes an instance of a subclass.
"""

from __future__ import annotations

import functools
from typing import Any

from mxnet.gluon import HybridBlock, nn

_KEY = "dropblock"


@functools.lru_cache(None)
def _subclass(mixin: type, kind: type) -> type:
    return type(kind.__name__, (mixin, kind), {"__module__": kind.__module__, "_kind": kind})


def _blank(mixin: type, kind: type) -> Any:
    return object.__new__(_subclass(mixin, kind))


def _view(block: Any, **attributes: Any) -> Any:
    """The block as it was, but with some attributes replaced."""
    view = object.__new__(block._kind)
    vars(view).update(vars(block), **attributes)
    return view


class _Spliced:
    dropblock: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _blank, type(self).__bases__, vars(self)


class _Followed(_Spliced):
    def _without_layer(self: Any) -> Any:
        """For code that runs or shows all of the block's children."""
        children = {key: child for key, child in self._children.items() if key != _KEY}
        return _view(self, _children=children, dropblock=None)

    def _run(self: Any, method: str, *args: Any, **kwargs: Any) -> Any:
        block = self._without_layer() if isinstance(self, _CONTAINERS) else self
        return self.dropblock(getattr(self._kind, method)(block, *args, **kwargs))

    def __repr__(self) -> str:
        return f"{self._without_layer()!r} -> {self.dropblock!r}"


class _FollowedBlock(_Followed):
    def forward(self, *args: Any) -> Any:
        return self._run("forward", *args)


class _FollowedHybridBlock(_Followed):
    def hybrid_forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run("hybrid_forward", *args, **kwargs)


class _DroppedIdentity(_Spliced):
    """A pre-activation unit uses its input twice: as the shortcut, and in `bn1`."""

    def hybrid_forward(self: Any, F: Any, x: Any) -> Any:
        return _view(self, bn1=lambda _: self.bn1(x)).hybrid_forward(F, self.dropblock(x))


_CONTAINERS = (nn.Sequential, nn.HybridSequential)


def _splice(block: Any, layer: Any, mixin: type) -> None:
    block.__class__ = _subclass(mixin, block.__class__)
    setattr(block, _KEY, layer)


def has_layer(block: Any) -> bool:
    return _KEY in block._children


def put_after(block: Any, layer: Any) -> None:
    if type(block) in _CONTAINERS:
        block.register_child(layer, _KEY)
    elif type(block).forward is HybridBlock.forward:
        _splice(block, layer, _FollowedHybridBlock)
    else:
        _splice(block, layer, _FollowedBlock)


def put_on_identity(unit: Any, layer: Any) -> None:
    """For a pre-activation unit that has no projection."""
    _splice(unit, layer, _DroppedIdentity)
