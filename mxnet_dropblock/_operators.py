"""Puts the operators into ``mx.nd`` and ``mx.sym``, and calls them for the rest of the package.

Arrays and symbols may be of the classic kind or of NumPy's.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call
from mxnet.ndarray._internal import _imperative_invoke

from ._library import OPERATORS as OPERATORS

FUSED = OPERATORS[:2]


@functools.lru_cache(None)
def _handle(operator: str) -> ctypes.c_void_p:
    handle = ctypes.c_void_p()
    check_call(_LIB.NNGetOpHandle(operator.encode(), ctypes.byref(handle)))
    return handle


def on_arrays(operator: str, inputs: list[Any], attributes: dict[str, Any], out: Any = None) -> Any:
    """Unlike the functions in ``mx.nd``, this can pass the optional inputs."""
    is_numpy = out is None and isinstance(inputs[0], mx.np.ndarray)
    keys, values = list(attributes), list(attributes.values())
    return _imperative_invoke(_handle(operator).value, inputs, keys, values, out, is_numpy, False)


def on_symbols(operator: str, inputs: dict[str, Any], attributes: dict[str, Any], name: str) -> Any:
    classic = {key: symbol.as_nd_ndarray() for key, symbol in inputs.items()}
    output = getattr(mx.sym, operator)(name=name, **classic, **attributes)
    return output.as_np_ndarray() if isinstance(inputs["data"], mx.sym.np._Symbol) else output


def checked_attributes(options: dict[str, Any]) -> dict[str, Any]:
    """GPUDropblock's arguments as text. Raises ValueError for those that it would refuse."""
    try:
        on_symbols("GPUDropblock", {"data": mx.sym.var("data")}, options, "check")
    except mx.MXNetError as error:
        raise ValueError(str(error).partition("GPUDropblock: ")[2]) from None
    return {name: str(value) for name, value in options.items()}


def mode_of(operator: str, attributes: dict[str, Any]) -> str:
    mode = str(attributes.get("mode")).strip()
    return mode if mode != "None" else "training" if operator in FUSED else "always"


def amount(rate: float) -> dict[str, float]:
    """The attribute for a rate. A high `p` would earn a warning that is meant for other users."""
    return {"p": rate} if rate <= 0.5 else {"keep_prob": 1 - rate}


def _publish() -> None:
    for module, make in (
        (mx.nd, mx.nd.register._make_ndarray_function),
        (mx.sym, mx.sym.register._make_symbol_function),
    ):
        for name in OPERATORS:
            function = make(_handle(name), name, name)
            setattr(module, name, function)
            setattr(module.op, name, function)


_publish()
