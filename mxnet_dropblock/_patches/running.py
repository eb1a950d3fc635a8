"""Patches for where a graph begins to run."""

from __future__ import annotations

import copy
import functools
from typing import Any

import mxnet as mx

from .._gluon import calls
from .._graph import fusing
from .._graph.sources import GraphLayers
from .._legacy import inputs
from .._ops import operators
from .._runtime import records
from .._runtime.library import WHY_PORTABLE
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


mx.nd.CachedOp = CachedOp


def _bound(original: Function, symbol: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """An executor that runs the fused graph, and names its outputs as `symbol` does."""
    with mx.Context(ctx):  # the portable path learns a CPU's number from this
        executor = original(fusing.to_run(symbol), ctx, *args, **kwargs)
    executor._symbol = copy.copy(symbol)
    return executor


def _before_binding(symbol: Any, ctx: Any) -> bool:
    """Whether the symbol has layers. In an executor, a replica is its device's number."""
    followed = records.followed_by(symbol) if records.exist() else []
    if not followed or not isinstance(ctx, mx.Context):
        return False
    for record in followed:
        if record.is_sequence:
            record.number_replica_by_device(ctx)
    return True


@wraps(mx.sym.Symbol, "simple_bind")
def _simple_bind(original: Function, /, self: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """This also fills the rate that a layer offers, since at zero it would drop nothing."""
    if not _before_binding(self, ctx):
        return original(self, ctx, *args, **kwargs)
    executor = _bound(original, self, ctx, *args, **kwargs)
    for name, p in {} if kwargs.get("shared_exec") else inputs.offered_rates(self).items():
        executor.aux_dict[name][:] = p
    return executor


@wraps(mx.sym.Symbol, "bind")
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
    """As `_simple_bind`."""
    if not _before_binding(self, ctx):
        return original(self, ctx, args, args_grad, grad_req, aux_states, *others, **kwargs)
    aux_states = inputs.with_offered_rates(self, ctx, aux_states)
    return _bound(original, self, ctx, args, args_grad, grad_req, aux_states, *others, **kwargs)


if WHY_PORTABLE:

    @wraps(mx.library, "load")
    def _load_library(original: Function, *args: Any, **kwargs: Any) -> None:
        """Loading any library puts the registry's functions in place of the portable ones."""
        original(*args, **kwargs)
        operators.publish()
