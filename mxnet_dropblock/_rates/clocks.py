"""Tells schedules when a Trainer or a Module takes a step.

Each Trainer, and each Module's optimizer, is the *owner* of one *clock*. The patches in
_patches/training.py tell the clock of each step. The clock then steps the ramps of the nets that
its owner trains, and the schedules that the user told to ``follow`` the owner.

The optimizer's *count*, ``num_update``, serves only to notice that a run was resumed. It cannot
count the steps: it stands still where a kvstore's servers do the updating, and for a while after
the optimizer's states are loaded on another device.
"""

from __future__ import annotations

import contextlib
import weakref
from typing import Any, Iterator

import mxnet as mx

from .._runtime.threads import lock

FOLLOWERS = "_dropblock_followers"  # the attribute in which a Trainer holds its Followers
_clocks: dict[int, Clock] = {}  # keyed by the owner's id, as an owner need not be hashable
steps_so_far = 0  # the steps that all Trainers and Modules of this process have taken
# The schedules that have never moved, and whose layers have run in training since the last step.
_watched: set[Any] = set()


class Followers:
    """The schedules that were told to follow one Trainer.

    This object is an attribute of the Trainer, so a copy of the Trainer steps its own copies of
    the schedules.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._schedules: list[Any] = []
        # A schedule follows this Trainer for as long as its `_leader` is this token. It holds a
        # token and not the Trainer, so that copying the schedule does not copy the Trainer.
        self._token = object()

    @staticmethod
    def of(trainer: Any) -> Followers:
        """Returns the Trainer's Followers, and creates that object at the first use."""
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
        """Restores a copy, and attaches the gradients to the copied Trainer's parameters.

        Autograd does not know the copied arrays, so without this the copied Trainer could not
        train.
        """
        vars(self).update(state[0])
        for data, gradients, request in state[1]:
            mx.autograd.mark_variables(data, gradients, request)


def followers_of(owner: Any) -> list[Any]:
    """Returns the schedules that were told to follow a Trainer."""
    return list(getattr(owner, FOLLOWERS, ()))


class Clock:
    """Reports the steps of one owner to its schedules, and notices when that owner is resumed.

    The owner is a Trainer, or the optimizer of a Module. All buckets of a BucketingModule share one
    optimizer, and so they share one clock.
    """

    def __init__(self, owner: Any) -> None:
        self._owner = weakref.ref(owner)
        # The ids of a Trainer's parameters. The set is empty for a Module's optimizer.
        self.parameters = frozenset(map(id, getattr(owner, "_params", ())))
        self.ramps: weakref.WeakSet[Any] = weakref.WeakSet()  # the ramps of the owner's nets
        self.updated_modules: set[int] = set()  # the ids of the Modules updated in the latest step
        self._reading, self._is_stepping = self._read(owner), False
        # The count that the optimizer began with or was last given. The next step resets this to 0.
        self.resumed_at = self.count
        self.has_counted = self.count > 0  # whether the owner has stepped, or was resumed above 0

    @staticmethod
    def _read(owner: Any) -> tuple[Any, int]:
        """Returns a weak reference to the owner's optimizer, and that optimizer's count.

        Loading a Trainer's states gives the Trainer another optimizer. The reference reveals that
        load even if the two optimizers have the same count.
        """
        optimizer = owner._optimizer if isinstance(owner, mx.gluon.Trainer) else owner
        return weakref.ref(optimizer), int(optimizer.num_update)

    @property
    def count(self) -> int:
        """The optimizer's ``num_update`` when the clock last read it."""
        return self._reading[1]

    def look(self) -> bool:
        """Reads the optimizer's count again, and returns whether it has been loaded or assigned.

        Each such change is reported only once, so on True the caller must call `resume_ramps`.
        """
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
        """Offers the optimizer's count to each ramp as its new position."""
        with lock:
            ramps = list(self.ramps)
        for ramp in ramps:
            ramp._resume_by(self)

    @contextlib.contextmanager
    def stepping(self, is_new_step: bool = True) -> Iterator[None]:
        """Wraps an update by the clock's owner, and afterwards steps the owner's schedules.

        `is_new_step` is False for an update that only continues the last step, as when the parts
        of a SequentialModule update in turn. The ramps do not advance for such an update, nor for
        an update that AMP skips. The schedules that follow a Trainer step after every update.
        """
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
        """Reports one step to the clock's ramps, and to the schedules given to `watch`."""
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
    """Returns the total number of parameter updates that a Trainer under AMP has made.

    AMP skips a step whose gradients overflow, and the only sign is that this total stays the same.
    Returns None if the owner does not use AMP, or if its kvstore makes the updates.
    """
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
    """Registers a schedule that has never moved, so that the next clock to step notifies it.

    The schedule counts these steps, and warns if training goes on while nothing moves it.
    """
    with lock:
        _watched.add(schedule)
