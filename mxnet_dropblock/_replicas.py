"""Tells the operator which worker, and which forked child, this process is.

Processes that were given the same seeds then draw different masks.
"""

from __future__ import annotations

import functools
import gc
import os
import secrets
import threading
from typing import Any

import mxnet as mx

from . import _checks
from ._library import native

_OVERRIDE = "MXNET_DROPBLOCK_RANK"
# As set by horovodrun, MPI's launchers, Slurm, BytePS and MXNet's launch.py.
_LAUNCHERS = (
    "HOROVOD_RANK",
    "OMPI_COMM_WORLD_RANK",
    "PMIX_RANK",
    "PMI_RANK",
    "MV2_COMM_WORLD_RANK",
    "SLURM_PROCID",
    "DMLC_WORKER_ID",
    "DMLC_TASK_ID",
)
_LARGEST_RANK = 2**32 - 1
_joining = threading.Lock()


class _Process:
    def __init__(self) -> None:
        self.rank = self.lineage = self.forks = 0
        self.kvstore_rank: int | None = None
        # A worker that has yet to learn its rank must still not be like the others.
        self.stand_in = secrets.randbits(32)

    def find_rank(self) -> int:
        if os.environ.get(_OVERRIDE):
            return _checks.from_text(_OVERRIDE, os.environ[_OVERRIDE], _LARGEST_RANK)
        if self.kvstore_rank is not None:
            return self.kvstore_rank
        for name in _LAUNCHERS:
            if os.environ.get(name, "").isdecimal():
                return int(os.environ[name]) & _LARGEST_RANK
        return self.stand_in if _is_kvstore_worker() else 0

    def update(self) -> None:
        rank = self.find_rank()
        if rank != self.rank:
            mx.nd.waitall()  # or timing would decide which rank a pending call sees
            self.rank = rank
            native.DropblockSetProcessIdentity(self.rank, self.lineage)

    def see_kvstore(self, kvstore: Any) -> None:
        if "dist" in kvstore.type and os.environ.get("DMLC_ROLE") == "worker":
            self.kvstore_rank = kvstore.rank
            self.update()

    def before_fork(self) -> None:
        self.forks += 1

    def in_child(self) -> None:
        self.lineage, self.forks = native.DropblockSequenceKey(self.lineage, self.forks), 0
        native.DropblockSetProcessIdentity(self.rank, self.lineage)


def _is_kvstore_worker() -> bool:
    return os.environ.get("DMLC_ROLE") == "worker" and os.environ.get("DMLC_NUM_WORKER") != "1"


def join_early(trainer: Any) -> None:
    """Make a distributed Trainer's kvstore before the first forward pass, not after it."""
    if trainer is None or trainer._kv_initialized or not mx.autograd.is_training():
        return
    with _joining:  # each context may have a thread of its own
        kind = trainer._kvstore_params["kvstore"]
        if isinstance(kind, str) and "dist" in kind:
            trainer._kvstore_params["kvstore"] = mx.kv.create(kind)


def _watch_kvstores() -> None:
    """Only a kvstore knows its worker's rank, and MXNet keeps no list of them."""
    original = mx.kv.KVStore.__init__

    @functools.wraps(original)
    def init(self: Any, handle: Any) -> None:
        original(self, handle)
        process.see_kvstore(self)

    mx.kv.KVStore.__init__ = init
    for each in gc.get_objects() if _is_kvstore_worker() else ():
        if type(each) is mx.kv.KVStore:
            process.see_kvstore(each)


process = _Process()
process.update()
_watch_kvstores()
os.register_at_fork(before=process.before_fork, after_in_child=process.in_child)
