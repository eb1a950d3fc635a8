"""Loads the operator library into MXNet."""

from __future__ import annotations

import ctypes
import inspect
import os
import warnings

from . import environment


def warn(message: str) -> None:
    """Issues a warning that points at the user's own line, outside this package and MXNet."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_back:
        # MXNet's generated operator functions have no file, and show as "<string>".
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("mxnet", environment.PACKAGE) and frame.f_code.co_filename != "<string>":
            break
        level, frame = level + 1, frame.f_back
    warnings.warn(message, stacklevel=level)


def _load() -> ctypes.CDLL:
    for switch in ("MXNET_DROPBLOCK_PORTABLE", "MXNET_DROPBLOCK_FUSE"):
        if os.environ.get(switch, "") not in ("", "0", "1"):
            raise ImportError(f"{switch} must be 0 or 1, got {os.environ[switch]!r}")
    mxnet, library = environment.import_mxnet(), environment.open_library()
    # Load the library only once, even if this module is reloaded: MXNet refuses a third load.
    if not hasattr(mxnet.nd, "GPUDropblock"):
        # We avoid mx.library.load. It remakes all of mx.nd and mx.sym, and so undoes amp.init().
        mxnet.base.check_call(mxnet.base._LIB.MXLoadLib(os.fsencode(environment.LIBRARY), 0))
    library.DropblockSetWarningHandler(_WARNING_HANDLER)
    if not library.DropblockCudaBuild() and mxnet.runtime.Features().is_enabled("CUDA"):
        warn("mxnet_dropblock was built without nvcc, so it takes only CPU arrays")
    return library


_WARNING_HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda text: warn(text.decode()))
native = _load()
# The reason why the operators run on the portable path. It is empty with the full registration.
WHY_PORTABLE: str = native.DropblockWhyPortable().decode(errors="replace")
