"""Makes a Gluon block run a layer, without changing its class, children or checkpoint keys.

A hook cannot change a block's output, and a wrapper block would be missed by a parent that keeps
its own reference to the block. So a *splice* binds methods to the block's instance, where they hide
the methods of its class. Other libraries may bind methods in the same way. `reclaim` then splices
the layer on again, so that it runs after their code.
"""

from __future__ import annotations

import copy
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon import Block, HybridBlock

from . import idling

KEY = "dropblock"  # The block's attribute that holds the layer, and the end of the layer's path.
_SPLICE = "_dropblock_splice"
# While a block is traced, this attribute holds versions of its methods that can run on symbols.
TRACED = "_dropblock_traced_code"


def own_code(block: Any, name: str) -> Any:
    """Returns the method `name` of the block's class, as a function that runs no spliced layer."""
    return vars(block).get(TRACED, {}).get(name) or getattr(type(block), name)


def forward_method(block: Any) -> str:
    """Returns the name of the method with the block's own code: `forward` or `hybrid_forward`."""
    return "hybrid_forward" if type(block).forward is HybridBlock.forward else "forward"


def innermost_method(block: Any) -> str:
    """Returns the name of the method that holds the block's computation.

    That is `hybrid_forward` whenever the block's class defines it. A class that also defines
    `forward` runs `hybrid_forward` from there, perhaps as a cached graph.
    """
    code = getattr(type(block), "hybrid_forward", HybridBlock.hybrid_forward)
    return forward_method(block) if code is HybridBlock.hybrid_forward else "hybrid_forward"


class Splice:
    """Runs `layer` on the output of `block`. A block can have one splice for each `key`."""

    key = KEY
    # Another library's code may still call the methods of an undone splice. They then run the
    # block's code without the layer.
    is_undone = False

    def __init__(self, block: Any, layer: Any) -> None:
        self.block, self.layer = block, layer
        self._bind()

    def _bind(self) -> None:
        block, self._method = self.block, self._choose_method()
        bound = {_SPLICE: self, "apply": self._apply, **self._replacements()}
        if not hasattr(block, self.key):
            bound[self.key] = self.layer
        if type(block).__repr__ is not Block.__repr__ or self.key not in bound:
            bound["__repr__"] = self._show  # A parent calls this attribute to print its child.
        self._hidden = {name: vars(block).get(name) for name in bound}
        vars(block).update(bound)

    def undo(self) -> None:
        """Takes the splice off its block. The block's later splices must be undone first.

        A method that another library has assigned in the meantime stays.
        """
        attributes, own = vars(self.block), self._replacements()
        for name, hidden in self._hidden.items():
            if name not in own or attributes.get(name) == own[name]:
                attributes.pop(name, None)
                if hidden is not None:
                    attributes[name] = hidden
        self.is_undone = True

    def redo(self) -> None:
        """Binds a copy of this undone splice over the methods that the block has by then."""
        twin = copy.copy(self)
        twin.is_undone = False
        twin._bind()

    def _choose_method(self) -> str:
        """Returns the name of the method to replace.

        If another library has assigned `forward`, we replace that, since it might never call
        `hybrid_forward`.
        """
        return "forward" if _is_assigned(self.block, "forward") else forward_method(self.block)

    def _replacements(self) -> dict[str, Any]:
        return {self._method: self._run_after}

    def _original(self, name: str) -> Any:
        return self._hidden[name] or own_code(self.block, name).__get__(self.block)

    def _run_after(self, *args: Any, **kwargs: Any) -> Any:
        x = self._original(self._method)(*args, **kwargs)
        if self.is_undone or idling.skips_layer(self.layer, x):
            return x
        if isinstance(x, mx.sym.Symbol):
            # This runs none of the layer's hooks, since the block may only be inferring its shapes.
            return self.layer.forward(x)
        if self.block._forward_hooks and self.layer._forward_hooks:
            return self._run_with_late_hooks(x)
        return self.layer(x)

    def _run_with_late_hooks(self, x: Any) -> Any:
        """Runs the layer, but delays its forward hooks until the block's hooks have run.

        The layer follows the block, and Gluon's `summary` should list the two in that order.
        """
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
    """Names a layer that is behind a SymbolBlock, but does not run it.

    The layer's node is in the SymbolBlock's graph, so no method has to be replaced.
    """

    def _replacements(self) -> dict[str, Any]:
        return {}


def splices_of(block: Any) -> list[Splice]:
    """Returns a block's splices, the earliest first."""
    found, splice = [], vars(block).get(_SPLICE)
    while splice:
        found.append(splice)
        splice = splice._hidden[_SPLICE]
    return found[::-1]


def has_layer(block: Any) -> bool:
    return any(splice.key == KEY for splice in splices_of(block)) or KEY in block._children


def _is_assigned(block: Any, name: str) -> bool:
    """Whether another library has bound a method of its own to the block's instance."""
    method = vars(block).get(name)
    return method is not None and not isinstance(getattr(method, "__self__", None), Splice)


def reclaim(block: Any) -> None:
    """Splices a block's layers on again, over a method that has just been assigned to the block."""
    splices = splices_of(block)
    for splice in reversed(splices):
        splice.undo()
    for splice in splices:
        splice.redo()
