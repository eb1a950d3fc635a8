"""Puts the operators into ``mx.nd`` and ``mx.sym``, and calls them for the rest of the package.

Arrays and symbols may be of the classic kind or of NumPy's.
"""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx

from . import _portable, _registry
from ._library import OPERATORS, WHY_PORTABLE

on_arrays = _portable.on_arrays if WHY_PORTABLE else _registry.invoke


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


def amount(rate: float) -> dict[str, float]:
    """The attribute for a rate. A high `p` would earn a warning that is meant for other users."""
    return {"p": rate} if rate <= 0.5 else {"keep_prob": 1 - rate}


def _publish() -> None:
    for F in (mx.nd, mx.sym):
        for name in OPERATORS:
            function = (_portable if WHY_PORTABLE else _registry).function(F, name)
            setattr(F, name, function)
            setattr(F.op, name, function)


def _publish_after_each_load() -> None:
    """Loading any library puts the registry's functions in place of the portable ones."""
    original = mx.library.load

    @functools.wraps(original)
    def load(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _publish()

    mx.library.load = load


_publish()
if WHY_PORTABLE:
    _publish_after_each_load()
