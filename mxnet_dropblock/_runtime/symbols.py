"""Converts a symbol to JSON and back, exactly as it is in memory.

A layer's node holds the number of a *record*, which keeps the layer's changeable values. Our
patches make ``Symbol.tojson`` write the values in place of that number, and ``mx.sym.load_json``
create new records. The functions here keep the numbers, so each node keeps its record.
"""

from __future__ import annotations

import ctypes
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call

# Indexing _LIB gives MXNet's original functions. Its attributes of the same names may be patched.
_save, _load = _LIB["MXSymbolSaveToJSON"], _LIB["MXSymbolCreateFromJSON"]


def to_json(handle: Any) -> str:
    text = ctypes.c_char_p()
    check_call(_save(handle, ctypes.byref(text)))
    return (text.value or b"").decode(errors="surrogateescape")


def from_json(text: str) -> Any:
    handle = ctypes.c_void_p()
    check_call(_load(text.encode(errors="surrogateescape"), ctypes.byref(handle)))
    return mx.sym.Symbol(handle)


def is_numpy(symbol: Any) -> bool:
    return isinstance(symbol, mx.sym.np._Symbol)
