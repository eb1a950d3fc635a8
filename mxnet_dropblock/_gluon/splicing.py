"""Joins a layer to a block, whose class, children and checkpoint keys stay as they are.

Hooks cannot change a block's output, and a wrapper would be missed by a parent that keeps its own
reference. So methods are bound to the instance, where they hide those of its class.
"""

from __future__ import annotations

from typing import Any, Callable

from mxnet.gluon import Block, HybridBlock

KEY = "dropblock"  # the layer's attribute, and the last part of its path
_SPLICE = "_dropblock_splice"


class Splice:
    """Puts `layer` behind `block`, or on the shortcut of a pre-activation unit."""

    def __init__(self, block: Any, layer: Any, on_shortcut: bool = False) -> None:
        self.block, self.layer = block, layer
        is_hybrid = type(block).forward is HybridBlock.forward
        self._method = "hybrid_forward" if is_hybrid else "forward"
        bound = {
            _SPLICE: self,
            self._method: self._run_on_shortcut if on_shortcut else self._run_after,
            "apply": self._apply,
        }
        if not hasattr(block, KEY):
            bound[KEY] = layer
        if type(block).__repr__ is not Block.__repr__ or KEY not in bound:
            bound["__repr__"] = self._show  # a parent prints its children through this
        self._hidden = {name: vars(block).get(name) for name in bound}
        vars(block).update(bound)

    def undo(self) -> None:
        for name, hidden in self._hidden.items():
            del vars(self.block)[name]
            if hidden is not None:
                vars(self.block)[name] = hidden

    def _original(self, name: str) -> Any:
        return self._hidden[name] or getattr(type(self.block), name).__get__(self.block)

    def _run_after(self, *args: Any, **kwargs: Any) -> Any:
        return self.layer(self._original(self._method)(*args, **kwargs))

    def _run_on_shortcut(self, F: Any, x: Any) -> Any:
        """The unit uses its input twice: as the shortcut, and in `bn1`."""
        unit = self.block
        twin: Any = object.__new__(type(unit))
        vars(twin).update(vars(unit), bn1=lambda _: unit.bn1(x))
        return type(unit).hybrid_forward(twin, F, self.layer(x))

    def _apply(self, fn: Callable[[Any], Any]) -> Any:
        def with_layer(block: Any) -> None:
            if block is self.block:
                self.layer.apply(fn)
            fn(block)

        return self._original("apply")(with_layer)

    def _show(self) -> str:
        return f"{self._original('__repr__')()} -> {self.layer!r}"


def splice_of(block: Any) -> Splice | None:
    splice: Splice | None = vars(block).get(_SPLICE)
    return splice


def has_layer(block: Any) -> bool:
    return splice_of(block) is not None or KEY in block._children
