"""Ramps: the share of p is min(updates / ramp, 1), by the count of the net's optimizer.

The count is read before each call, so it makes no difference how it came to change.
"""

from __future__ import annotations

import collections
import weakref
from typing import Any, Callable

import mxnet as mx

from .._runtime import ordering, records
from .._runtime.library import WHY_PORTABLE, warn
from .._runtime.records import Record, Share

_PATIENCE = 1000  # calls with no update. Several contexts and accumulation make many for each
# By optimizer. Where a kvstore's servers do the updating, the worker's own count stands still.
_updates_on_servers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class UpdateCount:
    """That of a Trainer, or of a Module's optimizer. Its layers have one share for each ramp."""

    def __init__(self, owner: Any) -> None:
        # A Trainer holds its net's weights, and may replace its optimizer. A Module's optimizer is
        # kept, as the Symbol may outlive the Module.
        is_trainer = isinstance(owner, mx.gluon.Trainer)
        self.owner: Callable[[], Any] = weakref.ref(owner) if is_trainer else lambda: owner
        self._shares: dict[int, Share] = {}
        self._idle_calls: collections.Counter[int] = collections.Counter()  # by record

    def updates(self) -> int | None:
        """None once the Trainer is gone."""
        owner = self.owner()
        if owner is None:
            return None
        optimizer = owner.optimizer if isinstance(owner, mx.gluon.Trainer) else owner
        return int(optimizer.num_update) + _updates_on_servers.get(optimizer, 0)

    def share_now(self, ramp: int) -> float:
        updates = self.updates()
        return 1.0 if updates is None else records.to_float32(min(updates / ramp, 1))

    def share_for(self, ramp: int) -> Share:
        with records.lock:
            if ramp not in self._shares:
                self._shares[ramp] = Share(self.share_now(ramp))
            return self._shares[ramp]

    def note_training(self, record: Record) -> None:
        """A count that stays at 0 would leave the net with no mask, in silence."""
        if self.updates() == 0:
            self._idle_calls[record.number] += 1
            if self._idle_calls[record.number] == _PATIENCE:
                warn(
                    f"DropBlock with ramp={record.settings.ramp} has dropped nothing in "
                    f"{_PATIENCE} calls, as its optimizer's num_update is still 0. If that does "
                    "not count this net's updates, give the layer a schedule in place of the ramp"
                )

    def catch_up(self) -> None:
        """Bring the shares up to date."""
        for ramp, share in list(self._shares.items()):
            value = self.share_now(ramp)
            if value == share.value:
                continue
            if WHY_PORTABLE and not records.is_mirroring():
                with records.lock:
                    ordering.push_change(share.handle, value)
                    share.value = value
            else:
                if share.needs_wait():
                    mx.nd.waitall()
                share.assign(value)


_counts: weakref.WeakValueDictionary[int, UpdateCount] = weakref.WeakValueDictionary()


def count_of(owner: Any) -> UpdateCount:
    with records.lock:
        count = _counts.get(id(owner))
        if count is None or count.owner() is not owner:
            count = _counts[id(owner)] = UpdateCount(owner)
        return count


def count_update_on_servers(optimizer: Any) -> None:
    _updates_on_servers[optimizer] = _updates_on_servers.get(optimizer, 0) + 1


def follow(record: Record, count: UpdateCount) -> None:
    """For a record that has a ramp."""
    record.count, share = count, count.share_for(record.settings.ramp or 1)
    if record.settings.share is not share:
        record.assign(share=share)


def updates_of(record: Record) -> int | None:
    """None if it has no optimizer to follow."""
    updates: int | None = record.count and record.count.updates()
    return updates
