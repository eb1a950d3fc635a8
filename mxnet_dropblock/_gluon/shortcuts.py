"""Two ways to put a layer on a shortcut that no block computes, such as the x of ``x + f(x)``.

A residual *unit* is the block that computes such a sum, and ``f(x)`` is its *branch*. The layer
must drop from the shortcut alone, and leave the input of the branch as it is.
"""

from __future__ import annotations

from typing import Any, Iterable

import mxnet as mx

from . import idling
from .splicing import Splice, innermost_method, own_code

KEY = "shortcut_dropblock"


class _Undropped:
    """Stands in for a block that begins the branch, and hands it the unit's undropped input."""

    def __init__(self, block: Any, dropped: Any, original: Any) -> None:
        self._block, self._dropped, self._input = block, dropped, original

    def __call__(self, *args: Any) -> Any:
        return self._block(*(self._input if each is self._dropped else each for each in args))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


class OnInput(Splice):
    """Drops from a unit's input, and runs the unit's own code on the result.

    `readers` names the children that begin the unit's branch. They get the undropped input, so only
    the shortcut is affected. `position` tells which of the unit's inputs is the shortcut.
    """

    key = KEY

    def __init__(self, unit: Any, layer: Any, readers: Iterable[str], position: int = 0) -> None:
        self._readers, self._position = list(readers), position
        super().__init__(unit, layer)

    def _choose_method(self) -> str:
        return innermost_method(self.block)

    def _replacements(self) -> dict[str, Any]:
        return {self._method: self._run}

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        unit, at = self.block, self._position + (self._method == "hybrid_forward")
        if self.is_undone or idling.skips_layer(self.layer, args[at]):
            return self._original(self._method)(*args, **kwargs)
        dropped = self.layer(args[at])
        stand_ins = {
            name: _Undropped(vars(unit)[name], dropped, args[at]) for name in self._readers
        }
        args = (*args[:at], dropped, *args[at + 1 :])
        if self._hidden[self._method]:
            # Another library has bound this method to the unit itself, so it cannot run on a copy.
            vars(unit).update(stand_ins)
            try:
                return self._hidden[self._method](*args, **kwargs)
            finally:
                vars(unit).update({name: each._block for name, each in stand_ins.items()})
        # The stand-ins go into a shallow copy, since other threads may be running the unit itself.
        twin: Any = object.__new__(type(unit))
        before = {**vars(unit), **stand_ins}
        vars(twin).update(before)
        output = own_code(unit, self._method)(twin, *args, **kwargs)
        vars(unit).update({k: v for k, v in vars(twin).items() if before.get(k, twin) is not v})
        return output


class OnAddend(Splice):
    """Sits on the last block of a branch, and drops from what that block's output is added to.

    The output gets a temporary subclass, whose ``+`` runs the layer on the other operand.
    """

    key = KEY

    def _replacements(self) -> dict[str, Any]:
        # We replace `forward`, because the addition lies outside any cached graph of this block.
        return {"forward": self._run}

    def _run(self, *args: Any) -> Any:
        branch = self._original("forward")(*args)
        if self.is_undone:
            return branch
        kind = type(branch)

        def add(own: Any, other: Any, is_reflected: bool = False) -> Any:
            if not isinstance(other, (mx.nd.NDArray, mx.sym.Symbol)):
                return kind.__add__(own, other)
            own.__class__ = kind
            if not idling.skips_layer(self.layer, other):
                other = self.layer(other)
            return other + own if is_reflected else own + other

        # Python tries the method of a subclass first, on whichever side of the + its operand is.
        methods = {"__slots__": (), "__add__": add, "__radd__": lambda a, b: add(a, b, True)}
        branch.__class__ = type(kind.__name__, (kind,), methods)
        return branch
