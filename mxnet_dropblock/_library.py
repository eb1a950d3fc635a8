"""Imports MXNet and loads the operator library into it."""

from __future__ import annotations

import ctypes
import inspect
import os
import warnings
from pathlib import Path
from typing import Any

OPERATORS = ("GPUDropblock", "Dropblock", "DropblockGenMask", "DropblockDoMask")
_PATH = Path(__file__).resolve().with_name("libdropblock.so")


def _import_mxnet() -> Any:
    try:
        import numpy

        # MXNet uses this alias, which NumPy 1.24 removed. Asking with hasattr would warn.
        if "bool" not in vars(numpy) and numpy.__version__.startswith("1."):
            vars(numpy)["bool"] = bool
        import mxnet
    except ModuleNotFoundError as error:
        if error.name not in ("mxnet", "numpy"):
            raise
        raise ImportError(
            "mxnet_dropblock needs MXNet 1.9: in its source folder, run "
            'pip install ".[cpu]" or pip install ".[cu112]"'
        ) from error
    return mxnet


def _warn(message: bytes) -> None:
    """Turn the library's warning into a Python one, at the user's line."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back:
        # MXNet's generated operator functions have no file.
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("mxnet", __package__) and frame.f_code.co_filename != "<string>":
            break
        level, frame = level + 1, frame.f_back
    warnings.warn(message.decode(), stacklevel=level)


def _load() -> ctypes.CDLL:
    mxnet = _import_mxnet()
    if not _PATH.exists():
        raise ImportError(f"{_PATH} has not been built: run pip install . in the source folder")
    library = ctypes.CDLL(str(_PATH))
    library.DropblockCheckMxnet.restype = ctypes.c_char_p
    library.DropblockCpuStrategy.restype = ctypes.c_char_p
    library.DropblockHasCuda.restype = ctypes.c_bool
    library.DropblockForceStrategy.restype = ctypes.c_bool
    library.DropblockForceStrategy.argtypes = (ctypes.c_bool, ctypes.c_char_p)
    library.DropblockSetProcessIdentity.argtypes = (ctypes.c_uint32, ctypes.c_uint64)
    library.DropblockSequenceKey.argtypes = (ctypes.c_uint64, ctypes.c_uint64)
    library.DropblockSequenceKey.restype = ctypes.c_uint64
    reason = library.DropblockCheckMxnet()
    if reason:
        raise ImportError(reason.decode(errors="replace"))
    # MXNet refuses a third load of one library, which reloading this module would otherwise reach.
    if not hasattr(mxnet.nd, OPERATORS[0]):
        # Not mx.library.load, which makes all of mx.nd and mx.sym anew, and so undoes amp.init().
        mxnet.base.check_call(mxnet.base._LIB.MXLoadLib(os.fsencode(_PATH), 0))
    library.DropblockSetWarningHandler(_WARNING_HANDLER)
    if not library.DropblockHasCuda() and mxnet.runtime.Features().is_enabled("CUDA"):
        _warn(b"mxnet_dropblock was built without nvcc, so it takes only CPU arrays")
    return library


_WARNING_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_warn)
native = _load()
