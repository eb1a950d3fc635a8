"""Wrappers for where a net's code or its graph runs."""

from __future__ import annotations

import copy
import functools
from typing import Any

import mxnet as mx

from .._gluon import calls, splicing
from .._graph import records
from .._ops import operators
from .._passes import fusing
from .._portable.sources import Sources
from .._runtime import symbols, threads
from . import migrating


class CachedOp(mx.nd.CachedOp):
    """MXNet's, on the fused graph. A subclass, as a Cython build's class cannot be changed."""

    __slots__ = ("_records", "_sources")

    def __init__(self, sym: Any, flags: Any = ()) -> None:
        to_run = fusing.to_run(sym)
        if to_run is not sym:
            # Inlining would hand the private nodes to autograd.get_symbol.
            flags = list({**dict(flags), "inline_limit": 0}.items())
        super().__init__(to_run, flags)
        self._records = records.followed_by(sym) if records.exist() else []
        self._sources = Sources(sym)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._records and args):
            return super().__call__(*args, **kwargs)
        return calls.run(
            functools.partial(super().__call__, *args, **kwargs),
            self._records,
            args[0].ctx,
            lambda: self._sources.among(zip(self._sources.input_names, args)),
            mx.autograd.is_training(),
            mx.autograd.is_recording(),
        )


class Executor(mx.executor.Executor):
    """What one with layers becomes. It runs the fused graph, and shows the Symbol as it was."""

    followed: list[records.Record]
    _sources: Sources

    @classmethod
    def convert(cls, executor: Any, symbol: Any, followed: list[records.Record]) -> Any:
        executor.__class__, executor._symbol = cls, symbol
        executor.followed, executor._sources = followed, Sources(symbol)
        return executor

    def forward(self, is_train: bool = False, **kwargs: Any) -> Any:
        return calls.run(
            functools.partial(super().forward, is_train, **kwargs),
            self.followed,
            self._ctx,
            lambda: self._sources.among([*self.arg_dict.items(), *self.aux_dict.items()]),
            bool(is_train),
            any(each is not None for each in self.grad_arrays or ()),
        )

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self.convert(super().reshape(*args, **kwargs), self._symbol, self.followed)

    def get_optimized_symbol(self) -> Any:
        """The fused operator is private, and a file that held it could not be loaded."""
        optimized = super().get_optimized_symbol()
        is_fused = fusing.OPERATOR in symbols.to_json(optimized.handle)
        return copy.copy(self._symbol) if is_fused else optimized


def bind(original: Any, /, self: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    followed = records.followed_by(self) if records.exist() else []
    if not followed or not isinstance(ctx, mx.Context):
        return original(self, ctx, *args, **kwargs)
    threads.enter(ctx)
    for record in followed:
        if record.is_sequence:
            record.number_replica_by_device(ctx)
    with mx.Context(ctx):  # the portable path learns a CPU's number from this
        executor = original(fusing.to_run(self), ctx, *args, **kwargs)
    if original.__name__ == "simple_bind" and not kwargs.get("shared_exec"):
        for name, value in migrating.initial_states(self).items():
            value.copyto(executor.aux_dict[name])
    return Executor.convert(executor, copy.copy(self), followed)


def seed(original: Any, /, seed_state: Any, *args: Any, **kwargs: Any) -> None:
    original(seed_state, *args, **kwargs)
    threads.note_seed(int(seed_state))


def assign_attribute(original: Any, /, self: Any, name: str, value: Any) -> None:
    original(self, name, value)
    if name in ("forward", "hybrid_forward"):
        splicing.reclaim(self)


def load_library(original: Any, /, *args: Any, **kwargs: Any) -> None:
    """Loading any library puts the registry's functions in place of the portable ones."""
    original(*args, **kwargs)
    operators.publish()
