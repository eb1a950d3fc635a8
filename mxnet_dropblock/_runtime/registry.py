"""Reaches an operator in MXNet's registry by its name."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.ndarray._internal import _imperative_invoke


@functools.lru_cache(None)
def _handle(operator: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(operator.encode(), ctypes.byref(handle)))
    return handle


@functools.lru_cache(None)
def function(F: Any, operator: str) -> Any:
    """Returns the function that MXNet would generate for the operator in `F` (mx.nd or mx.sym)."""
    make = F.register._make_ndarray_function if F is mx.nd else F.register._make_symbol_function
    return make(_handle(operator), operator, operator)


def invoke(operator: str, inputs: list[Any], attributes: dict[str, Any], out: Any = None) -> Any:
    """Runs an operator on arrays, and returns its outputs.

    Unlike the functions in ``mx.nd``, this takes optional inputs and NumPy-mode arrays.
    """
    is_numpy = out is None and isinstance(inputs[0], mx.np.ndarray)
    keys, values = list(attributes), list(attributes.values())
    return _imperative_invoke(_handle(operator).value, inputs, keys, values, out, is_numpy, False)
