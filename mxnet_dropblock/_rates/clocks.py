"""Tells schedules of the steps of Trainers and Modules.

The optimizer's own ``num_update`` cannot count those steps: it stands still where a kvstore's
servers do the updating, and for a while after its states are loaded on another device.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Iterator

import mxnet as mx

from .._runtime.threads import lock

FOLLOWERS = "_dropblock_followers"
_clocks: dict[int, Clock] = {}  # by the id of the owner, which need not be hashable
steps_so_far = 0  # of all the process's Trainers and Modules
_watched: set[Any] = set()  # schedules that have never moved, and have trained since the last step


class Followers:
    """The schedules that were told to follow a Trainer. It holds them, so a copy has its own."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._schedules: list[Any] = []
        self._token = object()  # for its schedules to hold, so that a copy of one needs no Trainer

    @staticmethod
    def of(trainer: Any) -> Followers:
        followers: Followers = vars(trainer).setdefault(FOLLOWERS, Followers(trainer))
        return followers

    def add(self, schedule: Any) -> None:
        self._schedules = [*(each for each in self if each is not schedule), schedule]
        schedule._leader = self._token

    def __iter__(self) -> Iterator[Any]:
        return (each for each in self._schedules if each._leader is self._token)

    def __getstate__(self) -> Any:
        learned = (each for each in self._trainer._params if each._grad)
        return vars(self), [(each._data, each._grad, each.grad_req) for each in learned]

    def __setstate__(self, state: Any) -> None:
        """Autograd does not know the copies of parameters, so a copied Trainer could not train."""
        vars(self).update(state[0])
        for data, gradients, request in state[1]:
            mx.autograd.mark_variables(data, gradients, request)


def followers_of(owner: Any) -> list[Any]:
    """Returns the schedules that were told to follow a Trainer."""
    return list(getattr(owner, FOLLOWERS, ()))


class Clock:
    """That of a Trainer, or of a Module's optimizer, which all its buckets share."""

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        self.parameters = frozenset(map(id, getattr(owner, "_params", ())))
        self.ramps: weakref.WeakSet[Any] = weakref.WeakSet()  # those in the nets that it trains
        self.updated_modules: set[int] = set()  # the ids of those that took part in the last step
        self._reading, self._is_stepping = self._read(owner), False
        self.resumed_at = self.count  # 0 from its next step on
        self.has_counted = self.count > 0

    @staticmethod
    def _read(owner: Any) -> tuple[Any, int]:
        """Loading a Trainer's states gives it another optimizer."""
        optimizer = owner._optimizer if isinstance(owner, mx.gluon.Trainer) else owner
        return weakref.ref(optimizer), int(optimizer.num_update)

    @property
    def count(self) -> int:
        return self._reading[1]

    def look(self) -> bool:
        """Whether the optimizer's count has been loaded or assigned since the last look or step."""
        with lock:
            owner = self._owner()
            if owner is None or self._is_stepping or self._read(owner) == self._reading:
                return False
            self._reading = self._read(owner)
            self.resumed_at, self.has_counted = self.count, self.count > 0
            return True

    def catch_up(self) -> None:
        """Tells the ramps if the optimizer's count has been loaded or assigned."""
        if self.look():
            self.resume_ramps()

    def resume_ramps(self) -> None:
        with lock:
            ramps = list(self.ramps)
        for ramp in ramps:
            ramp._resume_by(self)

    @contextlib.contextmanager
    def stepping(self, is_new_step: bool = True) -> Iterator[None]:
        """Wraps an update by the clock's owner, which may only continue the last step."""
        owner = self._owner()
        self.catch_up()
        followers = followers_of(owner)
        for schedule in followers:
            schedule._warn_if_restarting(self.count)
        updates, self._is_stepping = _updates_under_amp(owner), True
        try:
            yield
        finally:
            self._reading, self._is_stepping = self._read(owner), False
        for schedule in followers:
            schedule.step()
        if is_new_step and (updates is None or updates != _updates_under_amp(owner)):
            self._tick()

    def _tick(self) -> None:
        global steps_so_far
        with lock:
            steps_so_far += 1
            self.resumed_at, self.has_counted = 0, True
            ramps, watched = list(self.ramps), list(_watched)
            _watched.clear()
        for ramp in ramps:
            ramp._step_by(self)
        for schedule in watched:
            schedule._note_idle_step()


def _updates_under_amp(owner: Any) -> int | None:
    """AMP skips a step whose gradients overflow, and only these counts show it."""
    if not hasattr(owner, "_amp_loss_scaler") or owner._update_on_kvstore:
        return None
    by_device = owner._optimizer._all_index_update_counts.values()
    return sum(sum(counts.values()) for counts in by_device)


def clock_of(owner: Any) -> Clock:
    with lock:
        if not has_clock(owner):
            _clocks[id(owner)] = Clock(owner)
            weakref.finalize(owner, _clocks.pop, id(owner))
        return _clocks[id(owner)]


def has_clock(owner: Any) -> bool:
    return id(owner) in _clocks


def owners() -> list[Any]:
    return [clock._owner() for clock in _clocks.copy().values()]


def watch(schedule: Any) -> None:
    """Tell it of the next step, so that it can notice that nothing moves it."""
    with lock:
        _watched.add(schedule)
