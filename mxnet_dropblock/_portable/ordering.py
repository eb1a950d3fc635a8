"""Orders a ramp's changes among the calls of the portable path, without a wait.

There the library cannot queue a change behind its own calls. But MXNet's engine runs a write to an
array between the reads before and after it. So one array, the token, stands for the ramps. A
change writes it. It is read before each call's data is let through, and behind each call's outputs.
Calls only read it, so those on different contexts do not wait for each other.

A schedule's step takes effect at once, since it must also reach calls that no patch of ours sees.
Where all calls are seen, it waits only for their outputs, and backward keeps the device busy.
"""

from __future__ import annotations

import ctypes
import functools
from typing import Any, Iterable

import mxnet as mx
from mxnet.base import _LIB, c_handle_array, check_call

from .._graph import records
from .._runtime.library import WHY_PORTABLE, native
from .._runtime.threads import lock

_FOR_NOTED_CALLS, _FOR_EVERYTHING = 1, 2  # as Wait in src/ops/records.h
# Values of MXNet's FnProperty.
_PRIORITIZED = 3  # for threads of their own, so that a GPU does not queue behind the CPU's work
_NO_SKIP = 7  # for work that runs even after a call has failed


@functools.lru_cache(maxsize=None)
def _token() -> Any:
    return mx.nd.empty(1, mx.cpu())


def _push(
    ctx: Any, kind: int, read: list[Any], written: list[Any], change: int | None = None
) -> None:
    check_call(
        _LIB.MXEnginePushSyncND(
            native.DropblockRunShareChange,
            ctypes.c_void_p(change),
            native.DropblockFreeShareChange,
            (ctypes.c_int * 2)(ctx.device_typeid, ctx.device_id),
            c_handle_array(read),
            len(read),
            c_handle_array(written),
            len(written),
            ctypes.byref(ctypes.c_int(kind)),
            0,
            b"DropblockOrder",
        )
    )


def queue_change(share: records.Share, value: float) -> None:
    """Assign a share behind the calls that were given to `note_call`."""
    if WHY_PORTABLE and not records.is_mirroring():
        with lock:
            share.value = records.to_float32(value)
            change = native.DropblockCreateShareChange(share.handle, share.value)
            _push(mx.cpu(), _PRIORITIZED, [], [_token()], change)
        return
    if native.DropblockShareWaitNeeded(share.handle):
        mx.nd.waitall()
    share.assign(value)


def wait_before_change(share: records.Share) -> None:
    """For the calls that must not see it. Call this outside the lock."""
    wait = native.DropblockShareWaitNeeded(share.handle)
    if wait == _FOR_EVERYTHING:
        records.wait_for_pending_calls()
    elif wait == _FOR_NOTED_CALLS:
        _push(mx.cpu(), _PRIORITIZED, [], [_token()])
        _token().wait_to_read()


def hold_back(data: Iterable[Any | None]) -> None:
    """Keep the next call from reading `data` before the changes so far have run.

    None stands for a layer whose data comes from no array, which leaves only waiting.
    """
    for array in data:
        if array is None:
            _token().wait_to_read()
        else:
            _push(array.ctx, _NO_SKIP, [_token()], [array])


def note_call(outputs: Any) -> None:
    """Not on the call's own worker, where this might queue behind the whole backward pass."""
    arrays = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    _push(mx.cpu(), _PRIORITIZED, [*arrays, _token()], [])
