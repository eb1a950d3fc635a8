"""A layer that a program calls on a Symbol, outside any block, offers its rate as an input.

Such programs set the rate through that auxiliary state.
"""

from __future__ import annotations

import contextlib
import contextvars
import inspect
import re
from typing import Any, Iterator

import mxnet as mx

from .._gluon.splicing import Splice
from .._runtime import records
from .settings import Setting

OFFERED = "_offered_rate"  # a key in the layer's __dict__. As an attribute, Gluon would register it
_called_directly: contextvars.ContextVar[Any] = contextvars.ContextVar("layer", default=None)


class OfferedRate(Setting):
    """The auxiliary state of a layer that a program has called on a Symbol, outside any block."""

    def __init__(self, record: records.Record) -> None:
        super().__init__(f"{record.legacy_stem}rate")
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
        rate = vars(layer)[OFFERED] = vars(layer).get(OFFERED) or OfferedRate(layer._record)
        inputs["rate"], attributes["use_rate"] = rate.var(), "True"
        del attributes["p"]


def offered_parameters(layer: Any, select: str | None) -> dict[str, Any]:
    # Not beside a cached graph of the layer's own, where Gluon would warn that it is unused.
    rate = None if layer._cached_graph else vars(layer).get(OFFERED)
    return {rate.name: rate} if rate and re.match(select or "", rate.name) else {}
