"""Records, which hold the values of a layer that can change while its graphs run.

A layer's node may be copied into many graphs. Each copy holds only the number of the layer's
record, in the attribute ``__record__``, and is said to *follow* that record. The values are in the
C++ library (src/ops/records.h), which queues each change behind the calls that were made before it.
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
    """Rounds a rate as the operator does. The masks that a seed gives depend on this rounding."""
    return float(np.float32(value))


def is_mirroring() -> bool:
    """Whether executors run nodes again during the backward pass, in order to save memory."""
    return os.environ.get("MXNET_BACKWARD_DO_MIRROR", "0") not in ("", "0")


def wait_for_pending_calls() -> None:
    """Waits for all calls. A change needs this on the portable path, where it cannot be queued."""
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
    """The fraction of their `p` that a schedule's layers drop.

    The records of all those layers hold the same Share, so one assignment reaches them all.
    """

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
    """The values of a layer that can be assigned."""

    p: float = 0.0  # The rate as the user gave it.
    applied_p: float = 0.0  # The same rate as the operator takes it.
    # The block size is None in a layer that has a block_fraction.
    block_size: int | tuple[int, ...] | None = DROPBLOCK.value({}, "block_size")
    mode: str = DROPBLOCK.value({}, "mode")
    schedule: Any = None
    share: Share | None = None  # The share of `schedule`.
    # The ramp as the user gave it. If it is above 0, `schedule` is a Ramp of that many steps.
    ramp: int | None = None
    # A layer that was loaded from a graph may have been written part of the way up a schedule. This
    # is then the full p that its rate was rising to.
    scheduled_p: float | None = None
    revision: int = 0  # The number of times that p has been assigned.

    @property
    def block(self) -> tuple[int, ...]:
        return (self.block_size,) if isinstance(self.block_size, int) else self.block_size or ()

    @property
    def applied_rate(self) -> float:
        return to_float32(self.applied_p * self.share.value) if self.share else self.applied_p


@dataclass
class Progress:
    """The number of masks that each replica has drawn, and which context is which replica.

    A *replica* is the copy of a net that runs on one context. The fields are those of ``Progress``
    in src/ops/records.h.
    """

    first_call: int = 0
    calls: dict[int, int] = field(default_factory=dict)
    replicas: dict[int, int] = field(default_factory=dict)
    contexts: list[int] = field(default_factory=list)
    by_device: bool = False

    def calls_by_replica(self, others: int) -> list[int]:
        """Returns the counts as a list. A replica that this process has not met gets `others`."""
        count = max(self.calls, default=-1) + 1
        return [self.calls.get(replica, others) for replica in range(count)]

    def masks_drawn(self) -> int:
        return sum(self.calls.values())

    def next_call(self) -> int:
        """Returns the number of the next mask of the replica that has drawn the most."""
        return max(self.calls.values(), default=self.first_call)


class Record:
    """All of a layer's state. If a graph outlives its layer, the layer is made anew from this."""

    _handle = None  # Ctrl-C can end the constructor before it has set this.

    def __init__(self) -> None:
        self.number = next(_numbers)
        self._handle = native.DropblockCreateRecord(self.number)
        self.layer: Callable[[], Any] = lambda: None  # A weak reference to the layer.
        self.settings = Settings()
        self.options: dict[str, Any] = {}  # The operator's arguments that never change.
        self.prefix = ""  # The prefix of the layer's name.
        self.is_sequence = False  # Whether a seed fixes a sequence of masks, and not just one mask.
        self.is_imported = False  # Whether the record was made for a node of an existing graph.
        self.is_added = False  # Whether add_dropblock made the layer.
        self.recipe: str | None = None  # The recipe that chose the layer's place.
        self.is_fused = False  # Whether fuse_dropblock was called on the layer.
        self.is_assigned = False  # Whether the settings may differ from the node's attributes.
        # A description of the input of the layer's last eager call, for _gluon/idling.py.
        self.accepted_input: Any = None
        with lock:
            _living[self.number] = self

    def assign(self, **changes: Any) -> None:
        """Change some settings, for all later calls."""
        global _assignments
        if native.DropblockRecordNeedsWait(self._handle):
            wait_for_pending_calls()
        with lock:
            self.settings = new = replace(self.settings, **changes)
            _assignments += 1
            self.accepted_input = None  # A new block may not fit that input.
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
        """Stores the operator's assignable arguments in `settings`, and the rest in `options`."""
        self.options = dict(arguments)
        self.assign(block_size=self.options.pop("block_size", None), mode=self.options.pop("mode"))

    @property
    def is_counted(self) -> bool:
        """Whether the layer drops a fixed number of blocks, and so has no rate."""
        return "count" in self.options

    def drops(self, is_training: bool) -> bool:
        """Whether a call that is made now, in this mode, may drop anything."""
        settings = self.settings
        if not is_training and settings.mode != "always":
            return False
        share = settings.share.value if settings.share else 1
        return bool(settings.applied_p and share) or self.is_counted

    def last_shape(self) -> tuple[int, ...]:
        """Waits for pending calls, and returns the last call's data shape, or () if none ran."""
        self._wait()
        return tuple(json.loads(native.DropblockGetLastShape(self._handle)))

    @property
    def progress(self) -> Progress:
        """The layer's counts of masks. Reading and assigning them both wait for pending calls."""
        self._wait()
        return self._progress_so_far()

    @progress.setter
    def progress(self, new: Progress) -> None:
        self._wait()
        calls, replicas = (itertools.chain(*each.items()) for each in (new.calls, new.replicas))
        arrays = *_array(calls), *_array(replicas), *_array(new.contexts)
        native.DropblockSetProgress(self._handle, new.first_call, *arrays, new.by_device)

    def number_replicas_by(self, contexts: Iterable[Any]) -> None:
        """Makes each context's position in this list the number of its replica."""
        keys = list(map(key_of, contexts))
        if not self.is_imported and (not keys or keys != self._progress_so_far().contexts):
            self.progress = replace(self.progress, contexts=keys, replicas={})

    def number_replica_by_device(self, ctx: Any) -> None:
        """Makes a context's device number the number of its replica, if that number is free.

        An executor needs this, because it knows only its own context and has no list of them all.
        """
        key, known = key_of(ctx), self._progress_so_far()
        is_taken = ctx.device_id in known.replicas.values()
        if key not in (*known.replicas, *known.contexts) and not is_taken:
            progress = self.progress
            progress.replicas[key] = ctx.device_id
            progress.calls.setdefault(ctx.device_id, progress.first_call)
            self.progress = progress

    def keep_for_node(self, is_portable: bool) -> None:
        """Keeps the record alive for a node. Call this once the node has the record's number."""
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
        """Makes a copy or a pickle a new record, with a number of its own."""
        state = {name: getattr(self, name) for name in _COPIED}
        return Record, (), (state, dict(vars(self.settings)), vars(self.progress))

    def __setstate__(self, state: tuple[dict[str, Any], ...]) -> None:
        attributes, settings, progress = state
        vars(self).update(attributes)
        self.assign(**settings)
        self.progress = Progress(**progress)

    def __del__(self, free: Any = native.DropblockFreeRecord) -> None:
        free(self._handle)


class Representatives:
    """Picks one record from each group of a graph's records that are alike for a call.

    Before each call, the package asks which schedules the layers have and whether any layer drops.
    A net has dozens of layers, but they mostly agree in all that decides the answers: the schedule,
    the mode, and whether they have a `count` or a `p` above 0.
    """

    def __init__(self, followed: list[Record]) -> None:
        self._followed = followed
        self._picked: tuple[int | None, list[Record]] = None, []

    def get(self) -> list[Record]:
        """Returns the first record of each group, in the graph's order."""
        assignments, picked = self._picked
        if assignments != _assignments:
            assignments = _assignments  # Another thread may assign while we pick.
            by_kind: dict[Any, Record] = {}
            for each in self._followed:
                settings = each.settings
                kind = settings.schedule, settings.mode, bool(settings.applied_p), each.is_counted
                by_kind.setdefault(kind, each)
            picked = list(by_kind.values())
            self._picked = assignments, picked
        return picked


_assignments = 0  # The number of times that any record's settings have been assigned.
# Pickles hold these names.
_COPIED = (
    *("options", "prefix", "recipe"),
    *("is_sequence", "is_imported", "is_added", "is_fused", "is_assigned"),
)
_numbers = itertools.count(1)
_living: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()
# The records that are kept alive for their nodes, each with whether any of its nodes is portable.
_kept: dict[Record, bool] = {}
_sweep_at = _FEWEST_TO_SWEEP = 1024


def last_number() -> int:
    """Returns a number above that of every record so far, and below that of every later record."""
    return next(_numbers)


def exist() -> bool:
    return bool(_living)


def living() -> list[Record]:
    with lock:
        return list(_living.values())


def find(number: str | None) -> Record | None:
    """Returns the record that a node's ``__record__`` names, or None if there is no such record."""
    return _living.get(int(number)) if number else None


def named_in(text: str) -> list[Record]:
    """Returns the records that the nodes in a graph's JSON follow, each once, in graph order."""
    numbers = re.findall(r'"__record__": "(\d+)"', text)
    return [record for record in map(find, dict.fromkeys(numbers)) if record]


def followed_by(symbol: Any) -> list[Record]:
    return named_in(symbols.to_json(symbol.handle))


def _sweep() -> None:
    """Releases the records whose nodes are gone. MXNet does not report when it frees a node."""
    global _sweep_at
    unused = set(_kept)
    if any(_kept.values()):
        # The library cannot tell that a portable node uses a record, so we search all Symbols.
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


# MXNet's library API reports every CPU context as device 0. So on the portable path, the library
# asks Python for the number of the current context.
_CURRENT_CPU = ctypes.CFUNCTYPE(ctypes.c_int)(_current_cpu)
native.DropblockSetCurrentCpuGetter(_CURRENT_CPU)
