"""A layer that a program calls on a Symbol, outside any Gluon block, offers its rate as an input.

Such programs can set the rate through that auxiliary state.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import itertools
import re
from typing import Any, Iterator

import mxnet as mx
from mxnet.gluon import Parameter, ParameterDict

from .._graph import rate_inputs
from .._graph.graph import Graph
from .._graph.rate_inputs import SETTING_NAME
from .._runtime import needs, records
from .splicing import Splice

OFFERED = "_offered_rate"  # a key in the layer's __dict__. As an attribute, Gluon would register it
_called_directly: contextvars.ContextVar[Any] = contextvars.ContextVar("layer", default=None)
_serial_numbers = itertools.count()


def stem_of_names(prefix: str, was_given: bool) -> str:
    """How the first release named a layer's settings. Its Trainer states are in their order."""
    is_distinct = not was_given and SETTING_NAME.search(f"{prefix}rate")
    return prefix if is_distinct else f"{prefix}dropblock{next(_serial_numbers)}_"


def name_of_rate(record: records.Record) -> str:
    """The same for each layer with one prefix, so that a checkpoint finds it again."""
    has_own_prefix = record.prefix not in ("", record.legacy_stem)
    return f"{record.prefix}dropblock0_rate" if has_own_prefix else f"{record.legacy_stem}rate"


class Setting(Parameter):
    """A parameter that is not learned: it needs no initializing, and gives copies of a value."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "null", (1,), lr_mult=0, wd_mult=0, differentiable=False)
        self._data: list[Any] = []  # to Parameter, anything but None means initialized

    def _value(self) -> float:
        return 0.0

    def _copy_on(self, ctx: Any) -> Any:
        copy = mx.nd.full(self._shape, self._value(), ctx)
        return copy.as_np_ndarray() if mx.npx.is_np_array() else copy

    def _check_and_get(self, arr_list: Any, ctx: Any) -> Any:
        if ctx is list:
            return [self._copy_on(each) for each in self.list_ctx()]
        return self._copy_on(ctx or self.list_ctx()[0])

    def list_ctx(self) -> Any:
        # A Trainer wants all its parameters on the same contexts.
        for other in self._trainer._params if self._trainer else ():
            if not isinstance(other, Setting):
                return list(other.list_ctx())
        return self._ctx_list or [mx.current_context()]

    def reset_ctx(self, ctx: Any) -> None:
        self._ctx_list: Any = [ctx] if isinstance(ctx, mx.Context) else ctx and list(ctx)

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        self.reset_ctx(ctx)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        """Leave the value as its owner set it."""

    cast = set_data = _load_init = _ignore


def without_settings(parameters: Any) -> Any:
    others = {name: each for name, each in parameters.items() if not isinstance(each, Setting)}
    if len(others) == len(parameters.keys()):
        return parameters
    reduced = ParameterDict(parameters.prefix)
    reduced.update(others)
    return reduced


def without_unwanted_settings(arrays: dict[str, Any], wanted: Any, prefix: str) -> dict[str, Any]:
    """For a loaded file. A graph of the first release still wants its own."""
    return {
        key: array
        for key, array in arrays.items()
        if not SETTING_NAME.search(key) or prefix + key.rpartition(":")[2] in wanted
    }


class OfferedRate(Setting):
    """The auxiliary state of a layer that a program has called on a Symbol, outside any block."""

    def __init__(self, record: records.Record) -> None:
        super().__init__(name_of_rate(record))
        self._record = record

    def _value(self) -> float:
        return self._record.settings.applied_p

    def var(self) -> Any:
        self.init = mx.init.Constant(self._value()).dumps()
        variable = super().var()
        variable._set_attr(__init__=self.init)  # a Module initializes from the symbol
        return variable


def _is_outside_any_block(layer: Any) -> bool:
    """Name scopes cannot tell, since a block with an empty prefix opens none."""
    frame = inspect.currentframe()
    while frame:
        caller = frame.f_locals.get("self") if "self" in frame.f_code.co_varnames else None
        if isinstance(caller, (mx.gluon.Block, Splice)) and caller is not layer:
            return False
        frame = frame.f_back
    # MXNet cannot differentiate a foreach, while_loop or cond that holds auxiliary states.
    scope = getattr(mx.AttrScope._current, "value", None)
    return not scope or "__subgraph_name__" not in scope.get(None)


@contextlib.contextmanager
def offering_rate_if_called_directly(layer: Any) -> Iterator[None]:
    token = _called_directly.set(layer if _is_outside_any_block(layer) else None)
    try:
        yield
    finally:
        _called_directly.reset(token)


def add_offered_rate(layer: Any, inputs: dict[str, Any], attributes: dict[str, Any]) -> None:
    """To what is about to become the layer's node."""
    can_offer = not layer._record.is_counted and layer.ramp is None
    if _called_directly.get() is layer and can_offer:
        needs.OFFERED_RATE.arise()
        rate = vars(layer)[OFFERED] = vars(layer).get(OFFERED) or OfferedRate(layer._record)
        inputs["rate"], attributes["use_rate"] = rate.var(), "True"
        del attributes["p"]


def offered_parameters(layer: Any, select: str | None) -> dict[str, Any]:
    # Not beside a cached graph of the layer's own, where Gluon would warn that it is unused.
    rate = None if layer._cached_graph else vars(layer).get(OFFERED)
    return {rate.name: rate} if rate and re.match(select or "", rate.name) else {}


def offered_in(symbol: Any) -> dict[str, records.Record]:
    """By the auxiliary states' names, which this first makes distinct, in place."""
    graph = Graph.of(symbol)
    if rate_inputs.rename_twins(graph):
        renamed = graph.to_symbol()
        symbol.handle, renamed.handle = renamed.handle, symbol.handle
    return {node.name: record for node, record in rate_inputs.offered_rates(graph).items()}


def with_offered_rates(
    symbol: Any, offered: dict[str, records.Record], ctx: Any, states: Any
) -> Any:
    """The `aux_states` for ``bind``, with the offered rates that the caller has left out."""
    names = symbol.list_auxiliary_states()
    if not offered or len(states or ()) == len(names):
        return states
    if not isinstance(states, dict):
        states = dict(zip((name for name in names if name not in offered), states or ()))
    return {**current_rates(offered, ctx), **states}


def current_rates(offered: dict[str, records.Record], ctx: Any) -> dict[str, Any]:
    return {name: mx.nd.full(1, record.settings.applied_p, ctx) for name, record in offered.items()}


def publish(record: records.Record) -> None:
    """Write an assigned p into the executors' states, which new buckets and checkpoints read."""
    for executor, name in list(record.executors.items()):
        executor.aux_dict[name][:] = record.settings.applied_p
