"""The schedule behind ``ramp=``, which counts the steps that train its net.

A ramp finds out about steps in one of three ways:

- Usually it has joined the *clock* (see clocks.py) of each Trainer or Module that trains its net,
  and those clocks report their steps.
- If its net has no Trainer and no Module, the ramp counts the training calls of its own layers.
- If the user has called ``follow(trainer)``, the ramp has a *leader*. That Trainer then steps it
  like any other schedule, and the ramp ignores its clocks and its layers' calls.

A clock's *distance* is the number of Gluon blocks from the ramp's layer up to the first block that
holds parameters of the clock's Trainer. Where a net has several Trainers, the distance decides
whose steps count.
"""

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

# The nearest Trainer counts as stopped once farther Trainers have taken more than _FIRST_PAUSE
# steps without it. If it comes back, the limit grows to the length of that pause, but not beyond
# _LONGEST_PAUSE. A GAN's critic commonly takes 5 steps for each step of its generator, and 100
# while a WGAN warms up.
_FIRST_PAUSE, _LONGEST_PAUSE = 10, 100
# A ramp warns after this many training calls without a step. The limit is high because a loop that
# accumulates gradients makes several calls for each step.
_MOST_IDLE_CALLS = 1000


class Ramp(LinearSchedule):
    """A `LinearSchedule` that steps itself.

    It advances when a Trainer or a Module of its net takes a step. If the net has neither, the
    ramp counts the training calls of its own layers.
    """

    def __init__(self, steps: int) -> None:
        super().__init__(steps)
        self._has_moved = True  # This turns off the reminders to step or resume a schedule.
        self._is_set = False  # whether the user or load_state has ever assigned the position
        # A copy of a ramp keeps here the counts that the original's optimizers had. A Trainer that
        # was copied with it starts at such a count, and must not be taken for a resumed Trainer.
        self._copied_counts: set[int] = set()
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Resets what the ramp knows of its Trainers and calls, which a copy does not inherit."""
        # The clocks that the ramp has joined, each with its distance.
        self._clocks: weakref.WeakKeyDictionary[Clock, int] = weakref.WeakKeyDictionary()
        # The clock that last advanced the ramp. A new clock or an assigned position resets this.
        self._last_clock: weakref.ref[Clock] | None = None
        self._has_run = False  # whether a layer has run in training since a clock's step counted
        self._ignored_steps = 0  # the steps of farther Trainers since the nearest Trainer stepped
        self._usual_pause = _FIRST_PAUSE  # the number of such steps that do not advance the ramp
        self._is_restored = False  # whether load_state has given the position since the last step
        # A caller stands for one layer or one graph, on one context. While the ramp has no clock,
        # this set holds the callers that have run in the current step.
        self._callers: set[Any] = set()
        # The number of training calls that each caller has made while no clock has stepped.
        self._idle_calls: collections.Counter[Any] = collections.Counter()
        # The first flag says that _gluon/trainers.py has searched for the ramp's Trainers. The
        # second says that it has done so during a training call.
        self.was_looked_for = self.was_looked_for_in_training = False

    @property
    def position(self) -> int:
        """The number of steps that have trained the ramp's net. Set it to resume a run."""
        self._look()
        # A ramp that counts calls is not told when a step ends, so a begun step counts as taken.
        return self._position + bool(self._callers)

    @position.setter
    def position(self, position: int) -> None:
        position = checks.integer("position", position)
        self._look()
        self._is_set, self._is_restored, self._last_clock = True, False, None
        self._move_to(position)

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restores the position that `save_state` wrote.

        That position is exact. So until the next step, loading an optimizer's count of updates
        does not move the ramp.
        """
        super().restore_state(state)
        self._is_restored = True

    @property
    def steps(self) -> int:
        """The number of steps that the rise takes."""
        return self._steps

    @property
    def share(self) -> float:
        """The share of `p` that the next training call under ``autograd.record()`` drops."""
        return to_float32(self._rise(self.position))

    @property
    def is_progress_unknown(self) -> bool:
        """Whether the ramp has no Trainer, Module or assigned position to show the run's progress.

        A layer with ``mode='always'`` then drops its full `p` in prediction.
        """
        return not (self._clocks or self._is_set or self._leader)

    def step(self) -> None:
        """Advance the position by one, in addition to the steps of Trainers and Modules.

        If the ramp counts training calls, this ends the step that those calls have begun. So a
        loop that calls `step` after each batch does not count that batch twice.
        """
        self._look()
        self._move_to(self._position + 1)

    def join(self, clocks: Mapping[Clock, int]) -> None:
        """Adds clocks, each given with its distance, to those that step the ramp.

        If a new clock belongs to a resumed optimizer that has not stepped since, the ramp moves to
        that optimizer's count of updates.
        """
        new = [clock for clock in clocks if clock not in self._clocks]
        if new:
            self._move_to(self.position)  # This ends any step that the ramp counted from calls.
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
        """Joins the clock of a Module's optimizer.

        A position that was assigned since the last step is kept, whatever the optimizer's count.
        Otherwise a ramp at position 0 moves to the highest position among the clock's other ramps,
        so that a new bucket of a BucketingModule drops at the same rate as the older buckets.
        """
        if clock not in self._clocks:
            position, is_just_set = self.position, self._is_set and not self._last_clock
            others = [] if position else [each.position for each in clock.ramps]
            self.join({clock: 0})
            if is_just_set or others:
                self._move_to(position if is_just_set else max(others))

    def carry_on_from(self, other: Ramp) -> None:
        """Takes over the clocks and the position of `other`, the ramp that this one replaces."""
        if other._clocks:
            self.join(dict(other._clocks))
        self._is_set = other._is_set
        self._move_to(other.position)

    def allow_for(self, earlier_steps: int, counted: int) -> None:
        """Adds to the position the steps of the epochs before ``Module.fit``'s `begin_epoch`.

        `counted` is the number of steps that this fit has taken. Nothing is added if the position
        was assigned, or differs from `counted`, since it then includes the earlier steps already.
        """
        if not self._is_set and self.position == counted:
            self._move_to(earlier_steps + counted)

    def _move_to(self, position: int) -> None:
        self._position, self._callers = position, set()
        self._apply(self._rise(position))

    def _apply(self, share: float) -> None:
        """Sets the share for the calls that are made from now on."""
        if to_float32(share) != self._share.value:
            ordering.queue_change(self._share, share)

    def _look(self) -> None:
        """Catches up with any clock whose optimizer has had its count loaded or assigned."""
        with lock:
            changed = [clock for clock in self._clocks if clock.look()]
        for clock in changed:
            clock.resume_ramps()

    def _has_nearer_trainer(self, clock: Clock) -> bool:
        """Whether a Trainer that is nearer than `clock`, and has other parameters, has stepped.

        This happens in a GAN that is one Gluon block. A ramp in the generator has joined the
        critic's clock too, but must count only the generator's steps.
        """
        with lock:
            return any(
                distance < self._clocks[clock]
                and other.has_counted
                and other.parameters.isdisjoint(clock.parameters)
                for other, distance in self._clocks.items()
            )

    def _resume_by(self, clock: Clock) -> None:
        """Moves the position to the count of a clock whose optimizer has been resumed.

        The position stays if the ramp has a leader, if `load_state` has just restored it, or if
        a nearer Trainer decides it.
        """
        if not (self._leader or self._is_restored or self._has_nearer_trainer(clock)):
            self._move_to(clock.count)

    def _step_by(self, clock: Clock) -> None:
        """Advances the ramp by one if the step that `clock` has just taken counts.

        The steps of the nearest Trainer count. The steps of a farther Trainer count only if the
        nearest Trainer has never stepped, has stopped, or has parameters in common with it.

        Several Trainers may each hold a part of one net. They step one after the other, with no
        training call between them, and together they advance the ramp only once.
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
        # This is a new step if a layer has run since the last step, if the same clock steps again,
        # or if the nearest clock is the first to step.
        if self._has_run or last is clock or is_first:
            self._last_clock, self._has_run, self._is_restored = weakref.ref(clock), False, False
            self._move_to(self._position + 1)

    def note_call(self, caller: Any, is_training: bool, is_recorded: bool) -> None:
        """Sets the share for a call that is about to run.

        If the ramp has no clock, a training call that can give gradients also counts towards its
        position. `Schedule.note_call` describes the arguments.
        """
        self._has_run |= is_training
        self._look()
        if is_training and is_recorded and not self._leader:
            if not self._clocks:
                self._count_call(caller)
                return
            if not self._last_clock:
                self._note_idle_call(caller)
        # A net with no known progress may be a trained net that is run to sample its predictions.
        # It must then drop the full p, as Dropout would. This applies in prediction, and also in
        # training mode while the ramp has counted no call.
        position = self._position + bool(self._callers)
        is_sampling = self.is_progress_unknown and not (is_training and position)
        self._apply(1 if is_sampling else self._rise(position))

    def _count_call(self, caller: Any) -> None:
        """Counts steps from training calls, for a ramp that has no clock.

        One step has many calls: one for each context, and in a net that is not hybridized, one for
        each layer too. So a new step begins only when a caller runs for a second time.
        """
        if caller in self._callers:
            self._position, self._callers = self._position + 1, set()
        self._callers.add(caller)
        self._apply(self._rise(self._position))

    def _note_idle_call(self, caller: Any) -> None:
        """Counts a training call before any clock has stepped, and warns if there are too many."""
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
