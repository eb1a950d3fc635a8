"""Tells the operator which thread is calling it, so that threads draw different masks.

MXNet gives each thread random generators of its own, but starts them all in the same state. So each
thread other than the main thread gets a *salt*, unless it has called ``mx.random.seed``. The salt
is a number that the operator mixes into the random keys of that thread's masks. It comes from the
main thread's seed, and from how many threads have begun to use that context since the seed was set.
"""

from __future__ import annotations

import collections
import inspect
import os
import threading
from typing import Any

from .library import native

lock = threading.RLock()  # guards all of the package's shared state
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)

_this = threading.local()
_main_seed = 0
# For each context's key, the number of threads that got a salt since the main thread's last seed.
_threads_so_far: collections.Counter[int] = collections.Counter()


def key_of(ctx: Any) -> int:
    """Returns the number that stands for a context. It must match KeyOf in src/ops/records.h."""
    return int(2 * ctx.device_id + (ctx.device_type == "gpu"))


def is_callback() -> bool:
    """Whether MXNet started this thread, to run a CustomOp or a Function's backward."""
    if not isinstance(threading.current_thread(), threading._DummyThread):
        return False
    # Other libraries start such threads too, but only MXNet's threads begin in MXNet's code.
    frame: Any = inspect.currentframe()
    while frame.f_back:
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("mxnet.operator", "mxnet.autograd")


def _identify(salt: int) -> None:
    _this.is_known = True
    native.DropblockSetThreadIdentity(salt, is_callback())


def note_seed(seed: int) -> None:
    """Notes that this thread has called ``mx.random.seed``, and so needs no salt."""
    global _main_seed
    if threading.current_thread() is threading.main_thread():
        with lock:
            _main_seed = seed % 2**32
            _threads_so_far.clear()
    _identify(0)


def enter(ctx: Any) -> None:
    """Identifies a new thread to the operator. Call this before a layer runs or binds on `ctx`."""
    if hasattr(_this, "is_known"):
        return
    if threading.current_thread() is threading.main_thread():
        _identify(0)
        return
    with lock:
        _threads_so_far[key_of(ctx)] += 1
        _identify(native.DropblockSequenceKey(_main_seed, _threads_so_far[key_of(ctx)]))
