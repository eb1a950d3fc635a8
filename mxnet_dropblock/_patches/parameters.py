"""Patches for a layer's rate as an input: the one that it offers, and those in older files."""

from __future__ import annotations

import inspect
from typing import Any

import mxnet as mx
from mxnet.gluon import ParameterDict
from mxnet.module import Module

from .._gluon import rate_input
from .._runtime import records
from .._runtime.needs import LAYER, OFFERED_RATE
from .replicas import records_behind
from .wrapping import Function, wraps


@wraps(ParameterDict, "__getitem__", when=LAYER)
def _get_parameter(original: Function, self: Any, key: Any) -> Any:
    """A net does not list the rate that one of its layers offers, but gives it when asked."""
    for record in () if key in self._params else records_behind(self):
        names = rate_input.name_of_rate(record), f"{record.legacy_stem}rate"
        if not record.is_imported and key in names:
            return rate_input.OfferedRate(record)
    return original(self, key)


@wraps(ParameterDict, "load_dict")
def _load_parameters(
    original: Function,
    self: Any,
    param_dict: Any,
    ctx: Any = None,
    allow_missing: bool = False,
    ignore_extra: bool = False,
    restore_prefix: str = "",
    *args: Any,
    **kwargs: Any,
) -> None:
    """A file opens whether or not it holds hidden parameters."""
    self = rate_input.without_settings(self)
    if isinstance(param_dict, dict):
        param_dict = rate_input.without_unwanted_settings(param_dict, self.keys(), restore_prefix)
    original(self, param_dict, ctx, allow_missing, ignore_extra, restore_prefix, *args, **kwargs)


@wraps(Module, "__init__", when=OFFERED_RATE)
def _make_module(original: Function, self: Any, symbol: Any, *args: Any, **kwargs: Any) -> None:
    """It lists its auxiliary states at once, so their names must be distinct by then."""
    offered = rate_input.offered_in(symbol) if records.followed_by(symbol) else {}
    original(self, symbol, *args, **kwargs)
    self._dropblock_rates = offered


@wraps(Module, "init_params", when=OFFERED_RATE)
def _init_module(original: Function, *args: Any, **kwargs: Any) -> None:
    """Weights that lack an offered rate load as they would with Dropout."""
    given = inspect.signature(original).bind(*args, **kwargs)
    module, has_states = given.arguments["self"], given.arguments.get("aux_params") is not None
    offered = vars(module).get("_dropblock_rates")
    is_fresh = not has_states and (
        given.arguments.get("force_init") or not module.params_initialized
    )
    if offered and has_states:
        rates = rate_input.current_rates(offered, mx.cpu())
        given.arguments["aux_params"] = {**rates, **given.arguments["aux_params"]}
    original(*given.args, **given.kwargs)
    # Its initializer gives the p that the layer had when the Symbol was made.
    if offered and is_fresh:
        module._exec_group.set_params({}, rate_input.current_rates(offered, mx.cpu()))


@wraps(Module, "get_params", when=OFFERED_RATE)
def _get_module_parameters(original: Function, self: Any) -> Any:
    """It keeps a copy of its states, and does not know that an assignment to p changes one."""
    weights, states = original(self)
    for name in vars(self).get("_dropblock_rates", ()) if self.binded else ():
        states[name] = self._exec_group.execs[0].aux_dict[name].copyto(mx.cpu())
    return weights, states
