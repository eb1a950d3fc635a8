"""Patches for where a graph begins to run."""

from __future__ import annotations

import copy
import functools
from typing import Any

import mxnet as mx
from mxnet.base import _LIB
from mxnet.executor import Executor

from .._gluon import calls, rate_input
from .._graph import fusing
from .._graph.sources import GraphLayers
from .._ops import operators
from .._runtime import records, symbols, threads
from .._runtime.library import WHY_PORTABLE
from .._runtime.needs import LAYER
from .wrapping import Function, wraps


class CachedOp(mx.nd.CachedOp):
    """MXNet's, on the fused graph. A subclass, as a Cython build's class cannot be changed."""

    __slots__ = ("_layers",)

    def __init__(self, sym: Any, flags: Any = ()) -> None:
        to_run = fusing.to_run(sym)
        if to_run is not sym:
            # Inlining would hand the private nodes to autograd.get_symbol.
            flags = list({**dict(flags), "inline_limit": 0}.items())
        super().__init__(to_run, flags)
        self._layers = GraphLayers(sym) if records.exist() else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call, layers = functools.partial(super().__call__, *args, **kwargs), self._layers
        if not (layers and layers.records and args):
            return call()
        return calls.run(
            call,
            layers.records,
            mx.autograd.is_training(),
            args[0].ctx,
            lambda: layers.data_among(zip(layers.input_names, args)),
        )


LAYER.when_it_arises(lambda: setattr(mx.nd, "CachedOp", CachedOp))


def _bound(
    original: Function,
    symbol: Any,
    offered: dict[str, records.Record],
    ctx: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """An executor that runs the fused graph, and names its outputs as `symbol` does."""
    with mx.Context(ctx):  # the portable path learns a CPU's number from this
        executor = original(fusing.to_run(symbol), ctx, *args, **kwargs)
    executor._symbol = copy.copy(symbol)
    for name, record in offered.items():
        record.executors[executor] = name
    return executor


def _before_binding(symbol: Any, ctx: Any) -> bool:
    """Whether the symbol has layers. In an executor, a replica is its device's number."""
    followed = records.followed_by(symbol) if records.exist() else []
    if not followed or not isinstance(ctx, mx.Context):
        return False
    threads.enter(ctx)
    for record in followed:
        if record.is_sequence:
            record.number_replica_by_device(ctx)
    return True


@wraps(mx.sym.Symbol, "simple_bind", when=LAYER)
def _simple_bind(original: Function, /, self: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """Bind the fused graph, and fill each offered rate, which at zero would drop nothing."""
    if not _before_binding(self, ctx):
        return original(self, ctx, *args, **kwargs)
    offered = rate_input.offered_in(self)
    executor = _bound(original, self, offered, ctx, *args, **kwargs)
    for name, record in () if kwargs.get("shared_exec") else offered.items():
        executor.aux_dict[name][:] = record.settings.applied_p
    return executor


@wraps(mx.sym.Symbol, "bind", when=LAYER)
def _bind(
    original: Function,
    self: Any,
    ctx: Any,
    args: Any,
    args_grad: Any = None,
    grad_req: Any = "write",
    aux_states: Any = None,
    *others: Any,
    **kwargs: Any,
) -> Any:
    """Bind the fused graph, and supply each offered rate that the caller has left out."""
    if not _before_binding(self, ctx):
        return original(self, ctx, args, args_grad, grad_req, aux_states, *others, **kwargs)
    offered = rate_input.offered_in(self)
    aux_states = rate_input.with_offered_rates(self, offered, ctx, aux_states)
    return _bound(
        original, self, offered, ctx, args, args_grad, grad_req, aux_states, *others, **kwargs
    )


@wraps(Executor, "reshape", when=LAYER)
def _reshape(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """The new executor takes over the offered rates, and so must hear of assignments."""
    executor = original(self, *args, **kwargs)
    for record in GraphLayers.of(self).records:
        if self in record.executors:
            record.executors[executor] = record.executors[self]
    return executor


@wraps(Executor, "get_optimized_symbol", when=LAYER)
def _get_optimized_symbol(original: Function, self: Any) -> Any:
    """The fused operator is private, and a file that held it could not be loaded."""
    optimized = original(self)
    is_fused = fusing.OPERATOR in symbols.to_json(optimized.handle)
    return copy.copy(self._symbol) if is_fused else optimized


@wraps(_LIB, "MXRandomSeed", "MXRandomSeedContext", when=LAYER)
def _seed(original: Function, seed: Any, *context: Any) -> Any:
    """New threads' masks follow the main thread's seed, unless they set their own."""
    threads.note_seed(seed.value)
    return original(seed, *context)


# Any seed that this thread set has gone unseen.
LAYER.when_it_arises(threads.leave_unsalted)

if WHY_PORTABLE:

    @wraps(mx.library, "load")
    def _load_library(original: Function, *args: Any, **kwargs: Any) -> None:
        """Loading any library puts the registry's functions in place of the portable ones."""
        original(*args, **kwargs)
        operators.publish()
