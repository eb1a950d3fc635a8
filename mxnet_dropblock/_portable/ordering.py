"""Makes a change of a schedule's share take effect between the right calls, on the portable path.

The share is the fraction of their `p` that the schedule's layers drop. MXNet runs a call long after
Python has made it. A new share must not reach a call that was made before the change, and it must
reach every later call. With the full registration, our library queues each change behind its own
calls. MXNet's library API offers no way to do that.

But MXNet's engine runs a write to an array after all earlier reads of that array, and before all
later reads. So we order the work through one dummy array, the *token*, which all ramps share:

1. Before a graph is called, `hold_back` queues a task that reads the token and writes the graph's
   data. The call therefore starts only after the earlier changes have run.
2. After the call, `note_call` queues a task that reads the token and the call's outputs.
3. `queue_change` queues the change as a write to the token, which therefore runs only after the
   noted calls have finished.

Python does not wait for these tasks. Calls only read the token, so calls on different contexts do
not wait for each other.

Only a ramp's changes are queued. The step of any other schedule must also reach calls that none of
our patches sees. So `wait_before_change` waits for the pending calls, and the step then takes
effect at once. If every pending call was given to `note_call`, `wait_before_change` waits only for
their outputs, and the backward pass keeps the device busy meanwhile.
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

# What a change has to wait for. The numbers are those of `Wait` in src/ops/records.h.
_FOR_NOTED_CALLS, _FOR_EVERYTHING = 1, 2
# These two are values of MXNet's FnProperty, which tells the engine how to run a task.
_PRIORITIZED = 3  # The task runs on a separate thread, so a GPU never waits behind CPU work.
_NO_SKIP = 7  # The task runs even after an earlier call has failed.


@functools.lru_cache(maxsize=None)
def _token() -> Any:
    return mx.nd.empty(1, mx.cpu())


def _push(
    ctx: Any, kind: int, read: list[Any], written: list[Any], change: int | None = None
) -> None:
    """Queues a task in MXNet's engine, which counts as reading `read` and writing `written`.

    The task touches none of those arrays. It assigns a share if `change` is given, and otherwise
    serves only to keep other work in order. `kind` is a value of FnProperty.
    """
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
    """Assigns a ramp's share, so that only the calls that are made from now on see the new value.

    On the portable path, the change is queued behind the calls that were given to `note_call`.
    Under MXNET_BACKWARD_DO_MIRROR a layer also runs during the backward pass, so this waits for all
    pending calls instead. With the full registration, the library queues the change itself.
    """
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
    """Waits for the pending calls that must not see the next change of `share`.

    Do not hold the package's lock while you call this.
    """
    wait = native.DropblockShareWaitNeeded(share.handle)
    if wait == _FOR_EVERYTHING:
        records.wait_for_pending_calls()
    elif wait == _FOR_NOTED_CALLS:
        _push(mx.cpu(), _PRIORITIZED, [], [_token()])
        _token().wait_to_read()


def hold_back(data: Iterable[Any | None]) -> None:
    """Keeps the next call from reading the arrays in `data` until the queued changes have run.

    An item of None stands for a layer whose data comes from no input array. There is then nothing
    to hold back, so this waits for the changes to run.
    """
    for array in data:
        if array is None:
            _token().wait_to_read()
        else:
            _push(array.ctx, _NO_SKIP, [_token()], [array])


def note_call(outputs: Any) -> None:
    """Makes later changes run only after a call has computed these outputs.

    The task runs on a separate thread of the engine. On the thread that runs the call, it could
    wait behind the whole backward pass.
    """
    arrays = list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]
    _push(mx.cpu(), _PRIORITIZED, [*arrays, _token()], [])
