"""Orders a ramp's changes among the calls of the portable path, without a wait.

There the library cannot queue a change behind its own calls. But MXNet's engine runs the work on
one array in order. So one array, the token, stands for the ramps: it is written after each call and
by each change, and a call's data is held back until the token is ready.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, Iterable

import mxnet as mx
from mxnet.base import _LIB, c_handle_array, check_call

from .library import native

_NO_SKIP = ctypes.c_int(7)  # MXNet's FnProperty for work that runs even after a call has failed


@functools.lru_cache(maxsize=None)
def _token() -> Any:
    return mx.nd.empty(1, mx.cpu())


def _push(ctx: Any, read: list[Any], written: Any, change: int | None = None) -> None:
    """On the worker of `ctx`, so that a GPU does not queue behind the CPU's work."""
    check_call(
        _LIB.MXEnginePushSyncND(
            native.DropblockRunShareChange,
            ctypes.c_void_p(change),
            native.DropblockFreeShareChange,
            (ctypes.c_int * 2)(ctx.device_typeid, ctx.device_id),
            c_handle_array(read),
            len(read),
            c_handle_array([written]),
            1,
            ctypes.byref(_NO_SKIP),
            0,
            b"DropblockOrder",
        )
    )


def push_change(share: int, value: float, ctx: Any) -> None:
    """Assign a share once the calls that were given to `note_call` have run."""
    _push(ctx, [], _token(), native.DropblockCreateShareChange(share, value))


def hold_back(data: Iterable[Any | None]) -> None:
    """Keep the next call from reading `data` before the changes so far have run.

    None stands for a layer whose data comes from no array, which leaves only waiting.
    """
    for array in data:
        if array is None:
            _token().wait_to_read()
        else:
            _push(array.ctx, [_token()], array)


def note_call(outputs: Any) -> None:
    arrays = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    _push(arrays[0].ctx, arrays, _token())
