"""Two ways to put a layer on a shortcut that no block computes, such as the x of ``x + f(x)``."""

from __future__ import annotations

from typing import Any, Iterable

import mxnet as mx

from .splicing import Splice, innermost_method, own_code

KEY = "shortcut_dropblock"


class _Undropped:
    """Stands in for a block of the branch, and gives it the unit's input as it came."""

    def __init__(self, block: Any, dropped: Any, original: Any) -> None:
        self._block, self._dropped, self._input = block, dropped, original

    def __call__(self, *args: Any) -> Any:
        return self._block(*(self._input if each is self._dropped else each for each in args))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._block, name)


class OnInput(Splice):
    """Runs a unit on its dropped input. `readers` names the children that begin its branch."""

    def __init__(
        self, unit: Any, layer: Any, readers: Iterable[str], position: int = 0, key: str = KEY
    ) -> None:
        self.key, self._readers, self._position = key, list(readers), position
        super().__init__(unit, layer, innermost_method(unit))

    def _replacements(self) -> dict[str, Any]:
        return {self._method: self._run}

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        unit, at = self.block, self._position + (self._method == "hybrid_forward")
        dropped = self.layer(args[at])
        stand_ins = {
            name: _Undropped(vars(unit)[name], dropped, args[at]) for name in self._readers
        }
        # A twin, since other threads may be running the unit itself.
        twin: Any = object.__new__(type(unit))
        before = {**vars(unit), **stand_ins}
        vars(twin).update(before)
        forward = own_code(unit, self._method)
        output = forward(twin, *args[:at], dropped, *args[at + 1 :], **kwargs)
        vars(unit).update({k: v for k, v in vars(twin).items() if before.get(k, twin) is not v})
        return output


class OnAddend(Splice):
    """Drops whatever the output of a branch's last block is next added to, with ``+``."""

    key = KEY

    def _replacements(self) -> dict[str, Any]:
        return {"forward": self._run}  # the addition lies outside any cached graph of this block

    def _run(self, *args: Any) -> Any:
        branch = self._original("forward")(*args)
        kind = type(branch)

        def add(own: Any, other: Any, is_reflected: bool = False) -> Any:
            if not isinstance(other, (mx.nd.NDArray, mx.sym.Symbol)):
                return kind.__add__(own, other)
            own.__class__ = kind
            return self.layer(other) + own if is_reflected else own + self.layer(other)

        # Python asks an operand of a subclass first, on whichever side it stands.
        methods = {"__slots__": (), "__add__": add, "__radd__": lambda a, b: add(a, b, True)}
        branch.__class__ = type(kind.__name__, (kind,), methods)
        return branch
