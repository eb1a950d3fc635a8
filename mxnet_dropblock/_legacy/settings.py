"""The hidden parameters: their names and values in files, and the class that stands in for them."""

from __future__ import annotations

import itertools
import math
import re
from typing import Any, Iterable

import mxnet as mx
from mxnet.gluon import Parameter, ParameterDict

from .._runtime import records

# Matches the names of the hidden parameters. The numbers depend on what else a process had made.
SETTING_NAME = re.compile(r"dropblock(\d+_rate|\d+_counter|_schedule\d+_share)$")
_serial_numbers = itertools.count()


def stem_of_names(prefix: str, was_given: bool) -> str:
    """Layers could be given the same prefix, but their parameters needed different names."""
    is_distinct = not was_given and SETTING_NAME.search(f"{prefix}rate")
    return prefix if is_distinct else f"{prefix}dropblock{next(_serial_numbers)}_"


def initial_value(attributes: dict[str, str]) -> float:
    """The constant that a variable is initialized with, or else 0."""
    pattern = r'"constant", *\{"value": *(\d+\.?\d*(e-\d+)?)\}'
    found = re.search(pattern, attributes.get("__init__", ""))
    return float(found[1]) if found else 0.0


def rate_from(factors: Iterable[float]) -> float:
    """The rate that the operator makes of its rate and share inputs."""
    rate = records.to_float32(math.prod(map(records.to_float32, factors)))
    return min(rate, 1.0) if rate > 0 else 0.0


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
