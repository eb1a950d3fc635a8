"""Wrappers for the parts of MXNet that run a net's code or its graph."""

from __future__ import annotations

import copy
import functools
from typing import Any

import mxnet as mx

from .._gluon import calls, splicing
from .._graph import records
from .._ops import operators
from .._passes import fusing
from .._portable.form import without_eager_nodes
from .._portable.sources import Sources
from .._runtime import symbols, threads
from . import migrating


class Executor(mx.executor.Executor):
    """The class that an executor gets if its Symbol has layers.

    The executor runs the fused graph, but shows its user the original Symbol.
    """

    followed: list[records.Record]
    _sources: Sources

    @classmethod
    def convert(cls, executor: Any, symbol: Any, followed: list[records.Record]) -> Any:
        executor.__class__, executor._symbol = cls, symbol
        executor.followed, executor._sources = followed, Sources(symbol)
        return executor

    def forward(self, is_train: bool = False, **kwargs: Any) -> Any:
        is_recorded = any(each is not None for each in self.grad_arrays or ())
        return calls.run_graph(
            functools.partial(super().forward, is_train, **kwargs),
            calls.announce(self.followed, self._ctx, bool(is_train), is_recorded),
            lambda: self._sources.among([*self.arg_dict.items(), *self.aux_dict.items()]),
        )

    def reshape(self, *args: Any, **kwargs: Any) -> Any:
        return self.convert(super().reshape(*args, **kwargs), self._symbol, self.followed)

    def get_optimized_symbol(self) -> Any:
        """Returns MXNet's optimized symbol, or the original symbol if any node was fused.

        The fused operator is private, and a file that held it could not be loaded.
        """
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
    with mx.Context(ctx):  # The portable path reads a CPU's number from the current context.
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
    """Loads a library, and then puts our portable functions back into ``mx.nd`` and ``mx.sym``.

    Whenever MXNet loads a library, it overwrites them with the functions that it generates itself.
    """
    original(*args, **kwargs)
    operators.publish()


def get_symbol(original: Any, /, x: Any) -> Any:
    return without_eager_nodes(original(x))
