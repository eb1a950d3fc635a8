"""Values that a cached graph reads as inputs, so that changing them rebuilds nothing."""

from __future__ import annotations

import itertools
import re
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon import Parameter

from . import _registry, _replicas

# How a file gives a setting away. The numbers depend on what else its process had made.
SETTING_NAME = re.compile(r"dropblock(\d+_rate|\d+_counter|_schedule\d+_share)$")


class Setting(Parameter):
    """A float32 parameter that only its owner sets.

    Gluon feeds a cached graph nothing but data and parameters, so a setting has to be one. Unlike
    the others it is not learned: it needs no initializing, appears on whichever context asks for
    it, and ignores casts and checkpoints.
    """

    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, "null", (size,), lr_mult=0, wd_mult=0, differentiable=False)
        self.init = mx.init.Zero().dumps()  # for Module, which initializes from the symbol
        self._data: list[Any] = []  # to Parameter, anything but None means initialized
        self._arrays: dict[Any, Any] = {}

    def _starting_values(self, ctx: Any) -> list[float]:
        raise NotImplementedError

    def _exported_values(self) -> list[float]:
        raise NotImplementedError

    def array_on(self, ctx: Any) -> Any:
        """The array that calls on `ctx` read."""
        if ctx not in self._arrays:
            self._arrays[mx.Context(ctx)] = mx.nd.array(self._starting_values(ctx), ctx)
        # A new handle to the same memory. Autograd marks the handle, and one call's backward
        # would clear the mark that another call still needs.
        return self._arrays[ctx].detach()

    def _copy_on(self, ctx: Any) -> Any:
        copy = mx.nd.array(self._exported_values(), ctx)
        return copy.as_np_ndarray() if mx.npx.is_np_array() else copy

    def _check_and_get(self, arr_list: Any, ctx: Any) -> Any:
        # A hybridized block asks inside `with ctx:`. The others get copies, since a kvstore would
        # write one replica's values over another's.
        if ctx is None and mx.current_context()._old_ctx is not None:
            _replicas.join_early(self._trainer)
            return self.array_on(mx.current_context())
        if ctx is list:
            return [self._copy_on(each) for each in self.list_ctx()]
        return self._copy_on(ctx or self.list_ctx()[0])

    def _declared_contexts(self) -> list[Any]:
        # A Trainer wants all its parameters on the same contexts, also where they were loaded
        # from a file and so never told this one.
        for other in self._trainer._params if self._trainer else ():
            if not isinstance(other, Setting):
                return list(other.list_ctx())
        return self._ctx_list or []

    def list_ctx(self) -> Any:
        return self._declared_contexts() or list(self._arrays) or [mx.current_context()]

    def reset_ctx(self, ctx: Any) -> None:
        self._ctx_list: Any = [ctx] if isinstance(ctx, mx.Context) else ctx and list(ctx)

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        self.reset_ctx(ctx)

    def _set_trainer(self, trainer: Any) -> None:
        self._trainer = trainer
        _replicas.process.update()  # some launchers name the rank only after our import

    def _reduce(self) -> Any:
        return self._copy_on(mx.cpu())

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        """Leave the value as its owner set it."""

    cast = set_data = _load_init = _ignore


class Number(Setting):
    """A layer's rate, or a schedule's share of it."""

    def __init__(self, name: str) -> None:
        super().__init__(name, 1)
        self.value = 0.0
        self._written: dict[Any, float] = {}

    def assign(self, value: float) -> None:
        self.value = float(np.float32(value))
        self.init = f'["constant", {{"value": {self.value}}}]'  # mx.init.Constant's, made faster
        if self._var is not None:
            self._var._set_attr(__init__=self.init)

    def array_on(self, ctx: Any) -> Any:
        """Queues a write of a new value first, behind the calls that read the old one."""
        if self._written.get(ctx, self.value) != self.value:
            self._written[ctx] = self.value
            with mx.autograd.pause():
                attributes = {"shape": 1, "value": self.value}
                _registry.invoke("_full", [], attributes, out=self._arrays[ctx])
        return super().array_on(ctx)

    def _starting_values(self, ctx: Any) -> list[float]:
        self._written[mx.Context(ctx)] = self.value
        return [self.value]

    def _exported_values(self) -> list[float]:
        return [self.value]


class Counter(Setting):
    """How many masks a seeded layer has drawn on each context. The operator does the counting.

    The layout is that of ``Counter`` in src/core/sequence.h.
    """

    CALL_BYTES, REPLICA_BYTES = 6, 2
    MOST_CALLS = 256**CALL_BYTES - 1

    def __init__(self, name: str) -> None:
        super().__init__(name, self.CALL_BYTES + self.REPLICA_BYTES)
        self._replicas: dict[Any, int] = {}
        self._calls: list[int] = []  # by replica, as of when its array was made

    def get_calls(self) -> list[int]:
        """The count of each replica. Waits for pending calls."""
        calls = dict(enumerate(self._calls))
        if self._arrays:
            mx.nd.waitall()  # a static graph does not tell the engine that it writes the array
        for ctx, array in self._arrays.items():
            digits = array.asnumpy()[: self.CALL_BYTES].astype(np.uint8)
            calls[self._replicas[ctx]] = int.from_bytes(digits.tobytes(), "little")
        return [calls.get(replica, 0) for replica in range(max(calls, default=-1) + 1)]

    def set_calls(self, calls: list[int]) -> None:
        self._calls, self._arrays, self._replicas = calls, {}, {}

    def reset_ctx(self, ctx: Any) -> None:
        self.set_calls(self.get_calls())
        super().reset_ctx(ctx)

    def _starting_values(self, ctx: Any) -> list[float]:
        declared = self._declared_contexts()
        first = declared.index(ctx) if ctx in declared else len(declared)
        taken = self._replicas.values()
        replica = next(number for number in itertools.count(first) if number not in taken)
        self._replicas[mx.Context(ctx)] = replica
        return self._encode(self._calls[replica] if replica < len(self._calls) else 0, replica + 1)

    def _exported_values(self) -> list[float]:
        return self._encode(max(self.get_calls(), default=0), 0)

    def _encode(self, calls: int, named_replica: int) -> list[float]:
        return [
            *calls.to_bytes(self.CALL_BYTES, "little"),
            *named_replica.to_bytes(self.REPLICA_BYTES, "little"),
        ]
