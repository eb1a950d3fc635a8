"""Tells the operator which worker, and which forked child, this process is.

Processes that were given the same seeds then draw different masks. A process's *rank* is its number
among the workers of a distributed run. Its *lineage* is a number that identifies it among forked
children, and is 0 in a process that was not forked.
"""

from __future__ import annotations

import atexit
import functools
import os
import secrets
from typing import Any

import mxnet as mx

from . import checks, instances
from .library import native

_OVERRIDE = "MXNET_DROPBLOCK_RANK"
_LARGEST_RANK = 2**32 - 1


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def _byteps_rank() -> int | None:
    """Returns this worker's rank under BytePS, or None if BytePS did not start it.

    BytePS numbers the machines in DMLC_WORKER_ID, and the workers within each machine in
    BYTEPS_LOCAL_RANK. The two are combined unless BYTEPS_GLOBAL_RANK gives the rank.
    """
    local, whole = _number("BYTEPS_LOCAL_RANK"), _number("BYTEPS_GLOBAL_RANK")
    if local is None or whole is not None:
        return whole
    return local + (_number("DMLC_WORKER_ID") or 0) * (_number("BYTEPS_LOCAL_SIZE") or 1)


def _launchers_rank() -> int | None:
    """Returns the rank that a launcher has put in the environment, or None if there is no rank.

    One launcher may start another, and a worker inherits the variables of them all. So the list
    begins with the launchers that are innermost in such a chain.
    """
    ranks = [
        _byteps_rank(),
        _number("HOROVOD_RANK"),
        # In local mode, MXNet's launch.py starts every worker itself. They all inherit one rank
        # from any launcher that started launch.py, so only DMLC_TASK_ID tells them apart.
        _number("DMLC_TASK_ID") if os.environ.get("DMLC_JOB_CLUSTER") == "local" else None,
        _number("OMPI_COMM_WORLD_RANK"),
        _number("MV2_COMM_WORLD_RANK"),
        _number("PMI_ID") if "PMI_PORT" in os.environ else None,
        _number("PMI_RANK"),
        _number("PMIX_RANK"),
        # A batch script has SLURM_PROCID=0 too. Only srun sets the number of tasks in a step.
        _number("SLURM_PROCID") if (_number("SLURM_STEP_NUM_TASKS") or 0) > 1 else None,
        _number("DMLC_WORKER_ID"),
        _number("DMLC_TASK_ID"),
        _number("SLURM_PROCID") or None,
    ]
    return next((rank & _LARGEST_RANK for rank in ranks if rank is not None), None)


def _is_kvstore_worker() -> bool:
    return os.environ.get("DMLC_ROLE") == "worker" and os.environ.get("DMLC_NUM_WORKER") != "1"


class _Process:
    """This process's rank and lineage, and what is needed to find them."""

    def __init__(self) -> None:
        self.rank = self.lineage = self.forks = 0
        self.kvstore_rank: int | None = None
        # A worker uses this random rank until it learns its real rank, so that it never draws the
        # same masks as the other workers.
        self.stand_in = secrets.randbits(32)
        self.awaited_kvstore: str | None = None  # the kind of kvstore that a Trainer will make
        # The kvstores that `join_early` has made, by kind. Each stays until a Trainer takes it.
        self.early_kvstores: dict[str, Any] = {}

    def find_rank(self) -> int:
        if os.environ.get(_OVERRIDE):
            return checks.from_text(_OVERRIDE, os.environ[_OVERRIDE], _LARGEST_RANK)
        rank = _launchers_rank() if self.kvstore_rank is None else self.kvstore_rank
        if rank is not None:
            return rank
        return self.stand_in if _is_kvstore_worker() else 0

    def update(self) -> None:
        rank = self.find_rank()
        if rank != self.rank:
            mx.nd.waitall()  # Otherwise timing would decide which rank a pending call sees.
            self.rank = rank
            native.DropblockSetProcessIdentity(self.rank, self.lineage)

    def see_kvstore(self, kvstore: Any) -> None:
        if "dist" in kvstore.type and os.environ.get("DMLC_ROLE") == "worker":
            self.kvstore_rank = kvstore.rank
            self.update()

    def see_trainer(self, trainer: Any) -> None:
        kind = trainer._kvstore_params["kvstore"]
        if isinstance(kind, str) and "dist" in kind and _is_kvstore_worker():
            self.awaited_kvstore = kind
            trainer._init_kvstore = functools.partial(_start_kvstore, trainer)

    def join_early(self) -> None:
        """Makes the distributed kvstore that a Trainer will need, to learn the rank from it.

        The Trainer itself would make that kvstore only after the first masks have been drawn.
        """
        kind, self.awaited_kvstore = self.awaited_kvstore, None
        if kind and self.kvstore_rank is None:
            self.early_kvstores[kind] = mx.kv.create(kind)

    def before_fork(self) -> None:
        self.forks += 1

    def in_child(self) -> None:
        self.awaited_kvstore = None  # A child, such as a data loader, must not join the cluster.
        self.lineage, self.forks = native.DropblockSequenceKey(self.lineage, self.forks), 0
        native.DropblockSetProcessIdentity(self.rank, self.lineage)


def _start_kvstore(trainer: Any) -> None:
    """Runs in place of a Trainer's ``_init_kvstore``, to hand it the kvstore from `join_early`.

    Only the first Trainer that needs a kvstore of that kind gets it.
    """
    del trainer._init_kvstore
    kind = trainer._kvstore_params["kvstore"]
    trainer._kvstore_params["kvstore"] = process.early_kvstores.pop(kind, kind)
    trainer._init_kvstore()


def _see_earlier_objects() -> None:
    """Tells `process` of the kvstores and Trainers that were made before this import.

    MXNet keeps no list of them, so this searches the heap.
    """
    if not _is_kvstore_worker():
        return
    for each in instances.made_before_import(mx.kv.KVStore, mx.gluon.Trainer):
        if type(each) is mx.kv.KVStore:
            process.see_kvstore(each)
        elif vars(each).get("_kv_initialized") is False:
            process.see_trainer(each)


process = _Process()
process.update()
_see_earlier_objects()
os.register_at_fork(before=process.before_fork, after_in_child=process.in_child)
# Free any kvstore that no Trainer took, because the servers wait for each worker to leave.
atexit.register(process.early_kvstores.clear)
