"""The schedule behind ``ramp=``, which counts the steps that train its net."""

from __future__ import annotations

import collections
import weakref
from typing import Any, Mapping

from .._graph.records import to_float32
from .._portable import ordering
from .._runtime import checks
from .._runtime.library import warn
from .._runtime.threads import lock
from .clocks import Clock
from .schedules import LinearSchedule

# How many steps of other Trainers the nearest one may sit out, before it counts as stopped. A GAN's
# critic commonly takes 5 for each step of its generator, and 100 while a WGAN warms up.
_FIRST_PAUSE, _LONGEST_PAUSE = 10, 100
_MOST_IDLE_CALLS = 1000  # accumulated gradients make several for each step


class Ramp(LinearSchedule):
    """A `LinearSchedule` that steps itself.

    It follows the clock of each Trainer or Module that trains its net. Where there is none, it
    counts the training calls of its own layers.
    """

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self._has_moved = True  # it needs no reminder to be stepped
        self._is_set = False
        self._copied_counts: set[int] = set()  # in a copy: those that its position allows for
        self._start_afresh()

    def _start_afresh(self) -> None:
        """What a copy has to find out for itself."""
        # Each with the number of Gluon blocks from a layer up to the clock's parameters.
        self._clocks: weakref.WeakKeyDictionary[Clock, int] = weakref.WeakKeyDictionary()
        self._last_clock: weakref.ref[Clock] | None = None
        self._has_run = False  # in training, since its last step
        self._ignored_steps = 0  # those of farther Trainers, since the nearest one last stepped
        self._usual_pause = _FIRST_PAUSE  # the most of those after which it has come back
        self._is_restored = False  # whether load_state has given the position since the last step
        self._callers: set[Any] = set()  # with no clock: those of the step that is under way
        self._idle_calls: collections.Counter[Any] = collections.Counter()  # before any step
        self.was_looked_for = self.was_looked_for_in_training = False  # see _gluon/trainers.py

    @property
    def position(self) -> int:
        """The number of steps that have trained its net. Set it to resume a run."""
        self._look()
        return self._position + bool(self._callers)

    @position.setter
    def position(self, position: int) -> None:
        position = checks.integer("position", position)
        self._look()
        self._is_set, self._is_restored, self._last_clock = True, False, None
        self._move_to(position)

    def restore_state(self, state: dict[str, Any]) -> None:
        """A saved position is exact, so loading an optimizer's count must not move it."""
        super().restore_state(state)
        self._is_restored = True

    @property
    def steps(self) -> int:
        """The number of steps that the rise takes."""
        return self._steps

    @property
    def share(self) -> float:
        """The share of `p` that the next training call drops."""
        return to_float32(self._rise(self.position))

    @property
    def is_progress_unknown(self) -> bool:
        """Whether nothing tells how far the run has got. Prediction then drops the full `p`."""
        return not (self._clocks or self._is_set or self._leader)

    def step(self) -> None:
        """Advance the position by one, beside its own steps."""
        self._look()
        self._move_to(self._position + 1)

    def join(self, clocks: Mapping[Clock, int]) -> None:
        """Follow these clocks too. One that has just been resumed gives the position."""
        new = [clock for clock in clocks if clock not in self._clocks]
        if new:
            self._move_to(self.position)
        for clock in new:
            clock.catch_up()
        with lock:
            self._clocks.update(clocks)
            self.was_looked_for = self.was_looked_for_in_training = True
            for clock in new:
                clock.ramps.add(self)
                self._last_clock = None
        for clock in new:
            if clock.resumed_at and clock.resumed_at not in self._copied_counts:
                self._resume_by(clock)

    def join_module(self, clock: Clock) -> None:
        """A new bucket carries on with the others. A position that has just been set stays."""
        if clock not in self._clocks:
            position, is_just_set = self.position, self._is_set and not self._last_clock
            others = [] if position else [each.position for each in clock.ramps]
            self.join({clock: 0})
            if is_just_set or others:
                self._move_to(position if is_just_set else max(others))

    def carry_on_from(self, other: Ramp) -> None:
        """Take the place of a ramp of another length."""
        if other._clocks:
            self.join(dict(other._clocks))
        self._is_set = other._is_set
        self._move_to(other.position)

    def allow_for(self, earlier_steps: int, counted: int) -> None:
        """Unless it knows of them, as it does if it was set or has more than the `counted` ones."""
        if not self._is_set and self.position == counted:
            self._move_to(earlier_steps + counted)

    def _move_to(self, position: int) -> None:
        self._position, self._callers = position, set()
        self._apply(self._rise(position))

    def _apply(self, share: float) -> None:
        if to_float32(share) != self._share.value:
            ordering.queue_change(self._share, share)

    def _look(self) -> None:
        with lock:
            changed = [clock for clock in self._clocks if clock.look()]
        for clock in changed:
            clock.resume_ramps()

    def _has_nearer_trainer(self, clock: Clock) -> bool:
        """Whether a Trainer with other parameters, nearer to the layers, has stepped.

        That is so in a GAN that is one Gluon block, where each half must count only its own steps.
        """
        with lock:
            return any(
                distance < self._clocks[clock]
                and other.has_counted
                and other.parameters.isdisjoint(clock.parameters)
                for other, distance in self._clocks.items()
            )

    def _resume_by(self, clock: Clock) -> None:
        if not (self._leader or self._is_restored or self._has_nearer_trainer(clock)):
            self._move_to(clock.count)

    def _step_by(self, clock: Clock) -> None:
        """Advances the ramp if this clock's step counts.

        The nearest Trainer counts, and a farther one does once the nearest has stopped. Trainers
        that share out a net step in turn, with no call between them, and so they count once.
        """
        if self._has_nearer_trainer(clock):
            self._ignored_steps += 1
        else:
            self._usual_pause = min(max(self._usual_pause, self._ignored_steps), _LONGEST_PAUSE)
            self._ignored_steps = 0
        if self._leader or 0 < self._ignored_steps <= self._usual_pause:
            return
        with lock:
            last = self._last_clock and self._last_clock()
            is_first = not last and self._clocks[clock] == min(self._clocks.values())
        if self._has_run or last is clock or is_first:
            self._last_clock, self._has_run, self._is_restored = weakref.ref(clock), False, False
            self._move_to(self._position + 1)

    def note_call(self, caller: Any, is_training: bool, is_recorded: bool) -> None:
        self._has_run |= is_training
        self._look()
        if is_training and is_recorded and not self._leader:
            if not self._clocks:
                self._count_call(caller)
                return
            if not self._last_clock:
                self._note_idle_call(caller)
        # Sampling from a trained net, in either mode, must drop as Dropout would.
        position = self._position + bool(self._callers)
        is_sampling = self.is_progress_unknown and not (is_training and position)
        self._apply(1 if is_sampling else self._rise(position))

    def _count_call(self, caller: Any) -> None:
        """An eager net's layers, and all contexts, share a step. It ends when one comes again."""
        if caller in self._callers:
            self._position, self._callers = self._position + 1, set()
        self._callers.add(caller)
        self._apply(self._rise(self._position))

    def _note_idle_call(self, caller: Any) -> None:
        self._idle_calls[caller] += 1
        if self._idle_calls[caller] == _MOST_IDLE_CALLS and self._position == 0:
            warn(
                f"DropBlock with ramp={self._steps} has dropped nothing in {_MOST_IDLE_CALLS} "
                "training calls, as its net's Trainer or Module has not stepped. If you update "
                "the weights yourself, call layer.schedule.step() each time"
            )

    def __getstate__(self) -> dict[str, Any]:
        kept = "_curve", "_steps", "_start", "_share", "_leader", "_has_moved", "_is_set"
        state = {"_position": self.position, **{name: vars(self)[name] for name in kept}}
        counts = {clock.count for clock in self._clocks} or self._copied_counts
        return {**state, "_copied_counts": counts}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    def __repr__(self) -> str:
        return f"LinearSchedule({self._arguments()})"
