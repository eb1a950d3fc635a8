"""Joins a layer to a block, whose class, children and checkpoint keys stay as they are.

Hooks cannot change a block's output, and a wrapper would be missed by a parent that keeps its own
reference. So methods are bound to the instance, where they hide those of its class. Other tools
bind methods so too, and `reclaim` then puts the layer behind theirs.
"""

from __future__ import annotations

import copy
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, HybridBlock

from . import idling

KEY = "dropblock"  # the layer's attribute, and the last part of its path
_SPLICE = "_dropblock_splice"
TRACED = "_dropblock_traced_code"  # while a block is traced: its methods, made fit for symbols


def own_code(block: Any, name: str) -> Any:
    """The function that the block's class has under that name, with no layer spliced on."""
    return vars(block).get(TRACED, {}).get(name) or getattr(type(block), name)


def forward_method(block: Any) -> str:
    """The name of the method that holds the block's own code."""
    return "hybrid_forward" if type(block).forward is HybridBlock.forward else "forward"


def innermost_method(block: Any) -> str:
    """A block that has both runs `hybrid_forward` from `forward`, perhaps as a cached graph."""
    code = getattr(type(block), "hybrid_forward", HybridBlock.hybrid_forward)
    return forward_method(block) if code is HybridBlock.hybrid_forward else "hybrid_forward"


class Splice:
    """Puts `layer` behind `block`. A block can have several, each with another `key`."""

    key = KEY
    is_undone = False  # a tool's code may still call its methods, which then only pass through

    def __init__(self, block: Any, layer: Any) -> None:
        self.block, self.layer = block, layer
        self._bind()

    def _bind(self) -> None:
        block, self._method = self.block, self._choose_method()
        bound = {_SPLICE: self, "apply": self._apply, **self._replacements()}
        if not hasattr(block, self.key):
            bound[self.key] = self.layer
        if type(block).__repr__ is not Block.__repr__ or self.key not in bound:
            bound["__repr__"] = self._show  # a parent prints its children through this
        self._hidden = {name: vars(block).get(name) for name in bound}
        vars(block).update(bound)

    def undo(self) -> None:
        """The block's later splices must be undone first. What a tool has assigned stays."""
        attributes, own = vars(self.block), self._replacements()
        for name, hidden in self._hidden.items():
            if name not in own or attributes.get(name) == own[name]:
                attributes.pop(name, None)
                if hidden is not None:
                    attributes[name] = hidden
        self.is_undone = True

    def redo(self) -> None:
        """Once it is undone, a twin of it can go over whatever code the block has by then."""
        twin = copy.copy(self)
        twin.is_undone = False
        twin._bind()

    def _choose_method(self) -> str:
        """An assigned `forward` need not call `hybrid_forward`."""
        return "forward" if _is_assigned(self.block, "forward") else forward_method(self.block)

    def _replacements(self) -> dict[str, Any]:
        return {self._method: self._run_after}

    def _original(self, name: str) -> Any:
        return self._hidden[name] or own_code(self.block, name).__get__(self.block)

    def _run_after(self, *args: Any, **kwargs: Any) -> Any:
        x = self._original(self._method)(*args, **kwargs)
        if self.is_undone:
            return x
        if isinstance(x, mx.sym.Symbol):  # the block may only be inferring its shapes
            return self.layer.forward(x)
        if idling.skips_layer(self.layer, x):
            return x
        if self.block._forward_hooks and self.layer._forward_hooks:
            return self._run_with_late_hooks(x)
        return self.layer(x)

    def _run_with_late_hooks(self, x: Any) -> Any:
        """The layer's hooks run after the block's, as `summary` lists blocks in their order."""
        block, layer, own_hooks = self.block, self.layer, self.block._forward_hooks
        for hook in layer._forward_pre_hooks.values():
            hook(layer, (x,))
        y = layer.forward(x)

        def finish(*_: Any) -> None:
            block._forward_hooks = own_hooks
            for hook in layer._forward_hooks.values():
                hook(layer, (x,), y)

        block._forward_hooks = type(own_hooks)({**own_hooks, self: finish})
        return y

    def _apply(self, fn: Callable[[Any], Any]) -> Any:
        def with_layer(block: Any) -> None:
            if block is self.block:
                self.layer.apply(fn)
            fn(block)

        return self._original("apply")(with_layer)

    def _show(self) -> str:
        return f"{self._original('__repr__')()} -> {self.layer!r}"


class InGraph(Splice):
    """Only names the layer behind a SymbolBlock. It runs in that block's graph."""

    def _replacements(self) -> dict[str, Any]:
        return {}


def splices_of(block: Any) -> list[Splice]:
    """The earliest first."""
    found, splice = [], vars(block).get(_SPLICE)
    while splice:
        found.append(splice)
        splice = splice._hidden[_SPLICE]
    return found[::-1]


def has_layer(block: Any) -> bool:
    return any(splice.key == KEY for splice in splices_of(block)) or KEY in block._children


def _is_assigned(block: Any, name: str) -> bool:
    """Whether a tool has bound code of its own to the instance."""
    method = vars(block).get(name)
    return method is not None and not isinstance(getattr(method, "__self__", None), Splice)


def reclaim(block: Any) -> None:
    """Splice the layers on again, over the code that the block has now."""
    splices = splices_of(block)
    for splice in reversed(splices):
        splice.undo()
    for splice in splices:
        splice.redo()
