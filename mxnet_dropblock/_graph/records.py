"""Records: the part of a layer that its nodes follow, wherever they have gone.

A node holds only a record's number, in the attribute ``__record__``. The values are in the library
(src/ops/records.h), which queues each change behind the calls that were made before it.
"""

from __future__ import annotations

import ctypes
import itertools
import json
import os
import re
import weakref
from dataclasses import dataclass, field, replace
from typing import Any, Callable, Iterable

import mxnet as mx
import numpy as np

from .._runtime import instances, symbols
from .._runtime.library import native, warn
from .._runtime.schemas import DROPBLOCK
from .._runtime.threads import key_of, lock


def to_float32(value: float) -> float:
    """Rates are rounded so, which is part of the mask that a layer's seed means."""
    return float(np.float32(value))


def is_mirroring() -> bool:
    return os.environ.get("MXNET_BACKWARD_DO_MIRROR", "0") not in ("", "0")


def wait_for_pending_calls() -> None:
    """Before a change that the library cannot queue, as on the portable path."""
    if is_mirroring():
        warn(
            "with MXNET_BACKWARD_DO_MIRROR, an executor runs DropBlock again for backward: change "
            "a layer or step its schedule only after backward, or the gradient is wrong"
        )
    mx.nd.waitall()


def _array(numbers: Iterable[int]) -> tuple[Any, int]:
    items = list(numbers)
    return (ctypes.c_uint64 * len(items))(*items), len(items)


class Share:
    """A schedule's share of p. One assignment reaches all the records that hold it."""

    handle = None  # Ctrl-C can end the constructor before it has set this.

    def __init__(self, value: float = 0.0) -> None:
        self.handle = native.DropblockCreateShare()
        self.assign(value)

    def assign(self, value: float) -> None:
        self.value = to_float32(value)
        native.DropblockAssignShare(self.handle, self.value)

    def __reduce__(self) -> Any:
        return Share, (self.value,)

    def __del__(self, free: Any = native.DropblockFreeShare) -> None:
        free(self.handle)


@dataclass(frozen=True)
class Settings:
    """What can be assigned."""

    p: float = 0.0  # as it was given
    applied_p: float = 0.0  # as the operator takes it
    # None where block_fraction decides.
    block_size: int | tuple[int, ...] | None = DROPBLOCK.value({}, "block_size")
    mode: str = DROPBLOCK.value({}, "mode")
    schedule: Any = None
    share: Share | None = None  # the schedule's
    ramp: int | None = None  # as it was given. Above 0, the schedule is a Ramp of that many steps
    scheduled_p: float | None = None  # what p was rising to when its graph was written
    revision: int = 0  # how often p has been assigned

    @property
    def block(self) -> tuple[int, ...]:
        return (self.block_size,) if isinstance(self.block_size, int) else self.block_size or ()

    @property
    def applied_rate(self) -> float:
        return to_float32(self.applied_p * self.share.value) if self.share else self.applied_p


@dataclass
class Progress:
    """How many masks each replica has drawn. It mirrors ``Progress`` in src/ops/records.h."""

    first_call: int = 0
    calls: dict[int, int] = field(default_factory=dict)
    replicas: dict[int, int] = field(default_factory=dict)
    contexts: list[int] = field(default_factory=list)
    by_device: bool = False

    def calls_by_replica(self, others: int) -> list[int]:
        """`others` stands for each replica that this process has not met."""
        count = max(self.calls, default=-1) + 1
        return [self.calls.get(replica, others) for replica in range(count)]

    def masks_drawn(self) -> int:
        return sum(self.calls.values())

    def next_call(self) -> int:
        """Of the replica that is furthest on."""
        return max(self.calls.values(), default=self.first_call)


class Record:
    """All that a layer knows, so that a graph which outlives its layer can make it anew."""

    _handle = None  # Ctrl-C can end the constructor before it has set this.

    def __init__(self) -> None:
        self.number = next(_numbers)
        self._handle = native.DropblockCreateRecord(self.number)
        self.layer: Callable[[], Any] = lambda: None  # a weak reference
        self.settings = Settings()
        self.options: dict[str, Any] = {}  # the operator's arguments that never change
        self.prefix = ""  # the layer's
        self.is_sequence = False  # whether its seed fixes a sequence of masks, and not just one
        self.is_imported = False  # whether it was made for an operator in an existing graph
        self.is_added = False  # whether add_dropblock made it
        self.recipe: str | None = None  # the one that chose its place
        self.is_fused = False  # whether fuse_dropblock was called on it
        self.is_assigned = False  # whether it may differ from the node that it was made for
        self.accepted_input: Any = None  # that of its last eager call; see _gluon/idling.py
        with lock:
            _living[self.number] = self

    def assign(self, **changes: Any) -> None:
        """Change some settings, for all later calls."""
        if native.DropblockRecordNeedsWait(self._handle):
            wait_for_pending_calls()
        with lock:
            self.settings = new = replace(self.settings, **changes)
            native.DropblockAssignRecord(
                self._handle,
                new.applied_p,
                new.revision,
                new.mode == "always",
                *_array(new.block),
                new.share and new.share.handle,
            )

    def assign_schedule(self, schedule: Any, ramp: int | None = None) -> None:
        self.assign(schedule=schedule, share=schedule and schedule.library_share, ramp=ramp)

    def take_arguments(self, arguments: dict[str, Any]) -> None:
        """Divide the operator's arguments into those that can be assigned and the rest."""
        self.options = dict(arguments)
        self.assign(block_size=self.options.pop("block_size", None), mode=self.options.pop("mode"))

    @property
    def is_counted(self) -> bool:
        """Whether it drops a fixed number of blocks, and so has no rate."""
        return "count" in self.options

    def drops(self, is_training: bool) -> bool:
        """Whether a call that is made now, in this mode, may drop anything."""
        settings = self.settings
        if not is_training and settings.mode != "always":
            return False
        share = settings.share.value if settings.share else 1
        return bool(settings.applied_p and share) or self.is_counted

    def last_shape(self) -> tuple[int, ...]:
        """That of the last call's data, or () before the first. Waits for pending calls."""
        self._wait()
        return tuple(json.loads(native.DropblockGetLastShape(self._handle)))

    @property
    def progress(self) -> Progress:
        """Reading and assigning both wait for pending calls."""
        self._wait()
        return self._progress_so_far()

    @progress.setter
    def progress(self, new: Progress) -> None:
        self._wait()
        calls, replicas = (itertools.chain(*each.items()) for each in (new.calls, new.replicas))
        arrays = *_array(calls), *_array(replicas), *_array(new.contexts)
        native.DropblockSetProgress(self._handle, new.first_call, *arrays, new.by_device)

    def number_replicas_by(self, contexts: Iterable[Any]) -> None:
        """From now on, a context's replica is its place in this list."""
        keys = list(map(key_of, contexts))
        if not self.is_imported and (not keys or keys != self._progress_so_far().contexts):
            self.progress = replace(self.progress, contexts=keys, replicas={})

    def number_replica_by_device(self, ctx: Any) -> None:
        """For an executor, which is never told of the others."""
        key, known = key_of(ctx), self._progress_so_far()
        is_taken = ctx.device_id in known.replicas.values()
        if key not in (*known.replicas, *known.contexts) and not is_taken:
            progress = self.progress
            progress.replicas[key] = ctx.device_id
            progress.calls.setdefault(ctx.device_id, progress.first_call)
            self.progress = progress

    def keep_for_node(self, is_portable: bool) -> None:
        """Call this once a node has the record's number."""
        with lock:
            _kept[self] = _kept.get(self, False) or is_portable
            if len(_kept) > _sweep_at:
                _sweep()

    def _wait(self) -> None:
        if native.DropblockRecordHasViews(self._handle):
            mx.nd.waitall()

    def _progress_so_far(self) -> Progress:
        first, calls, replicas, *rest = json.loads(native.DropblockGetProgress(self._handle))
        return Progress(first, dict(calls), dict(replicas), *rest)

    def __reduce__(self) -> Any:
        """A copy is a new record, with a number of its own."""
        state = {name: getattr(self, name) for name in _COPIED}
        return Record, (), (state, dict(vars(self.settings)), vars(self.progress))

    def __setstate__(self, state: tuple[dict[str, Any], ...]) -> None:
        attributes, settings, progress = state
        vars(self).update(attributes)
        self.assign(**settings)
        self.progress = Progress(**progress)

    def __del__(self, free: Any = native.DropblockFreeRecord) -> None:
        free(self._handle)


# Pickles hold these names.
_COPIED = (
    *("options", "prefix", "recipe"),
    *("is_sequence", "is_imported", "is_added", "is_fused", "is_assigned"),
)
_numbers = itertools.count(1)
_living: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
_kept: dict[Record, bool] = {}  # for the sake of a node, with whether any such node is portable
_sweep_at = _FEWEST_TO_SWEEP = 1024


def last_number() -> int:
    """Records that are made from now on have higher ones."""
    return next(_numbers)


def exist() -> bool:
    return bool(_living)


def living() -> list[Record]:
    with lock:
        return list(_living.values())


def find(number: str | None) -> Record | None:
    """The record for a node's ``__record__``."""
    return _living.get(int(number)) if number else None


def named_in(text: str) -> list[Record]:
    """The records of the nodes in a graph's JSON, each once, in the order of the graph."""
    numbers = re.findall(r'"__record__": "(\d+)"', text)
    return [record for record in map(find, dict.fromkeys(numbers)) if record]


def followed_by(symbol: Any) -> list[Record]:
    return named_in(symbols.to_json(symbol.handle))


def _sweep() -> None:
    """Let go of the records whose nodes are gone. MXNet does not tell when that happens."""
    global _sweep_at
    unused = set(_kept)
    if any(_kept.values()):  # A portable node cannot hold its record in the library.
        found = instances.search_heap(mx.sym.Symbol, Record)
        # If gc.freeze() has hidden a record, it may have hidden that record's symbols too.
        unused &= {each for each in found if isinstance(each, Record)}
        whole = [each for each in found if getattr(each, "handle", None)]
        unused.difference_update(followed_by(mx.sym.Group(whole)) if whole else ())
    for record in unused:
        if not native.DropblockRecordIsHeld(record._handle):
            del _kept[record]
    _sweep_at = max(2 * len(_kept), _FEWEST_TO_SWEEP)


def _current_cpu() -> int:
    ctx = mx.current_context()
    return 0 if ctx.device_type == "gpu" else int(ctx.device_id)


# The public library API calls every CPU context device 0.
_CURRENT_CPU = ctypes.CFUNCTYPE(ctypes.c_int)(_current_cpu)
native.DropblockSetCurrentCpuGetter(_CURRENT_CPU)
