"""Tells the operator which thread is calling it, so that threads draw different masks.

MXNet gives each thread generators of its own, and starts them all alike. So the keys of a thread
that has not called ``mx.random.seed`` get a salt. It comes from the main thread's seed, and from
how many threads have used that context since.
"""

from __future__ import annotations

import collections
import threading
from typing import Any

from .library import native
from .records import key_of, lock

_this = threading.local()
_main_seed = 0
_threads_so_far: collections.Counter[int] = collections.Counter()  # by context


def is_callback() -> bool:
    """Whether MXNet started this thread, to run a CustomOp or a Function's backward."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def _identify(salt: int) -> None:
    _this.is_known = True
    native.DropblockSetThreadIdentity(salt, is_callback())


def leave_unsalted() -> None:
    _identify(0)


def note_seed(seed: int) -> None:
    global _main_seed
    if threading.current_thread() is threading.main_thread():
        with lock:
            _main_seed = seed % 2**32
            _threads_so_far.clear()
    leave_unsalted()


def enter(ctx: Any) -> None:
    """Before a layer is called or bound on `ctx`."""
    if hasattr(_this, "is_known"):
        return
    if threading.current_thread() is threading.main_thread():
        leave_unsalted()
        return
    with lock:
        _threads_so_far[key_of(ctx)] += 1
        _identify(native.DropblockSequenceKey(_main_seed, _threads_so_far[key_of(ctx)]))
