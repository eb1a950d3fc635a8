"""Handles the hidden parameters of earlier releases, which old files and pickles still hold."""

from __future__ import annotations

import re
from typing import Any

import mxnet as mx
from mxnet.gluon import Parameter

# This matches a hidden parameter's name. The number in it depended on what else a process had made.
SETTING_NAME = re.compile(r"dropblock(\d+_rate|\d+_counter|_schedule\d+_share)$")


class HiddenParameter(Parameter):
    """A hidden parameter that an unpickled Trainer still holds.

    It is only a placeholder. It reads as zeros, and needs no initializing.
    """

    def _copy_on(self, ctx: Any) -> Any:
        copy = mx.nd.zeros(self._shape, ctx)
        return copy.as_np_ndarray() if mx.npx.is_np_array() else copy

    def _check_and_get(self, arr_list: Any, ctx: Any) -> Any:
        if ctx is list:
            return [self._copy_on(each) for each in self.list_ctx()]
        return self._copy_on(ctx or self.list_ctx()[0])

    def list_ctx(self) -> Any:
        # A Trainer wants all its parameters on the same contexts.
        if self._trainer:
            for other in self._trainer._params:
                if not isinstance(other, HiddenParameter):
                    return list(other.list_ctx())
        return self._ctx_list or [mx.current_context()]

    def reset_ctx(self, ctx: Any) -> None:
        self._ctx_list: Any = [ctx] if isinstance(ctx, mx.Context) else ctx and list(ctx)

    def initialize(self, init: Any = None, ctx: Any = None, *args: Any, **kwargs: Any) -> None:
        self.reset_ctx(ctx)

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing, because the placeholder has no value to set or to cast."""

    cast = set_data = _load_init = _ignore


def without_unwanted(arrays: dict[str, Any], wanted: Any, prefix: str) -> dict[str, Any]:
    """Returns a loaded file's arrays without the hidden parameters that are not in `wanted`.

    A net still wants its hidden parameters if its graph was exported by the first release.
    """
    return {
        key: array
        for key, array in arrays.items()
        if not SETTING_NAME.search(key) or prefix + key.rpartition(":")[2] in wanted
    }
