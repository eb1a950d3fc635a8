"""A symbol as JSON and back, just as it is in memory.

``Symbol.tojson`` and ``mx.sym.load_json`` would part its nodes from their records.
"""

from __future__ import annotations

import ctypes
from typing import Any

import mxnet as mx
from mxnet.base import _LIB, check_call

# Indexing gives the library's own functions, where an attribute may have been patched.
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
