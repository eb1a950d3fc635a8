"""A drop rate that a cached graph reads as an input, so that changing it rebuilds nothing."""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter, ParameterDict


class Rate(Parameter):
    """A float32 parameter that only its layer sets.

    Gluon feeds a cached graph nothing but data and parameters, so the rate has to be one. Unlike
    the others it is a setting, not something learned: it needs no initializing, appears on
    whichever context asks for it, and ignores casts and checkpoints.
    """

    def __init__(self, name: str, value: float) -> None:
        super().__init__(name, shape=(1,), differentiable=False)
        self._data: list[Any] = []  # to Parameter, anything but None means initialized
        self._arrays: dict[Any, Any] = {}
        self.assign(value)

    def assign(self, value: float) -> None:
        """Queue a write of `value` behind the calls that were made before it."""
        self.value = value
        self.init = mx.init.Constant(value)  # for Module, which initializes from the symbol
        if self._var is not None:
            self._var._set_attr(__init__=self.init.dumps())
        with mx.autograd.pause():
            for array in self._arrays.values():
                array[:] = value

    def _array_on(self, ctx: Any) -> Any:
        if ctx not in self._arrays:
            with mx.autograd.pause():
                self._arrays[mx.Context(ctx)] = mx.nd.full((1,), self.value, ctx=ctx)
        # A new handle to the same memory. Autograd marks the handle, and one call's backward
        # would clear the mark that another call still needs.
        return self._arrays[ctx].detach()

    def _check_and_get(self, arr_list: Any, ctx: Any) -> Any:
        if ctx is list:
            return [self._array_on(each) for each in self.list_ctx()]
        if ctx is None:
            # A hybridized block asks inside `with ctx:`, and other callers expect the net's own.
            current = mx.current_context()
            ctx = current if current._old_ctx is not None else self.list_ctx()[0]
        return self._array_on(ctx)

    def list_ctx(self) -> Any:
        # A Trainer wants all its parameters on the same contexts, also where they were loaded
        # from a file and so never told this one.
        for other in self._trainer._params if self._trainer else ():
            if not isinstance(other, Rate):
                return other.list_ctx()
        return self._ctx_list or list(self._arrays) or [mx.current_context()]

    def reset_ctx(self, ctx: Any) -> None:
        self._ctx_list = [ctx] if isinstance(ctx, mx.Context) else ctx and list(ctx)

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        self.reset_ctx(ctx)

    def _reduce(self) -> Any:
        return mx.nd.full((1,), self.value, ctx=mx.cpu())

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        """Leave the rate as its layer set it."""

    cast = set_data = _load_init = _ignore


def _load_around_rates() -> None:
    """Let ``ParameterDict.load`` read a file whether or not it holds rates.

    ``Block.load_parameters`` takes that route for files in the old format, and for blocks whose
    parameters are all their own. It offers a parameter no way to be optional.
    """
    original = ParameterDict.load

    @functools.wraps(original)
    def load(
        self: Any,
        filename: str,
        ctx: Any = None,
        allow_missing: bool = False,
        ignore_extra: bool = False,
        restore_prefix: str = "",
        *args: Any,
        **kwargs: Any,
    ) -> None:
        options = (ctx, allow_missing, ignore_extra, restore_prefix)
        rates = {name for name, parameter in self.items() if isinstance(parameter, Rate)}
        if not rates:
            original(self, filename, *options, *args, **kwargs)
            return
        others = ParameterDict(self.prefix)
        others.update({name: self[name] for name in self if name not in rates})
        saved = {
            key: array
            for key, array in dict(mx.nd.load(filename)).items()
            if restore_prefix + key.rpartition(":")[2] not in rates
        }
        others.load_dict(saved, *options, filename, *args, **kwargs)

    ParameterDict.load = load


_load_around_rates()
