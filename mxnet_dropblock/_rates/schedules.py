"""Schedules, which raise the drop rate as training goes on."""

from __future__ import annotations

import math
from typing import Any, Callable

import mxnet as mx

from .._graph.records import Share
from .._portable import ordering
from .._runtime import checks
from .._runtime.library import warn
from .._runtime.threads import lock
from . import clocks


class Schedule:
    """Changes the drop rate of its layers as training goes on.

    A schedule has a *position*, which each step raises by one, and a *share* from 0 to 1, which
    depends on the position. Each layer that has the schedule drops its own `p` times that share.

    A step takes effect at the next call, even inside a hybridized network, and costs the same for
    any number of layers.

    Parameters
    ----------
    curve : callable
        Maps a position, an int from 0 up, to a share from 0 to 1.
    """

    _PATIENCE = 200  # A schedule that has not moved after this many optimizer steps warns.
    _idle_steps = 0  # the optimizer steps that trained its layers before the schedule first moved

    def __init__(self, curve: Callable[[int], float]) -> None:
        if not callable(curve):
            raise checks.refusal("curve", "a function of the position", curve)
        self._curve = curve
        self._position, self._share = 0, Share(self._share_at(0))
        self._leader: object = None  # identifies the Trainer that it follows; see clocks.Followers
        # Whether it has been stepped or set. True turns off the reminders to step or resume it.
        self._has_moved = False

    @property
    def position(self) -> int:
        """The number of steps taken. Set it to resume a run."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        ordering.wait_before_change(self._share)
        with lock:
            self._move_to(position)

    @property
    def share(self) -> float:
        """The share of `p` at the current position, rounded to float32."""
        return self._share.value

    @property
    def library_share(self) -> Share:
        """The object through which the operator reads the share."""
        return self._share

    def step(self) -> None:
        """Advance the position by one."""
        ordering.wait_before_change(self._share)
        with lock:
            self._move_to(self._position + 1)

    def follow(self, trainer: Any) -> None:
        """Make the schedule step after each ``step`` or ``update`` of a ``gluon.Trainer``.

        A schedule follows one trainer at a time. After ``follow(None)`` it follows no trainer.
        """
        if trainer is None:
            self._leader = None
            return
        checks.instance("trainer", trainer, mx.gluon.Trainer, "a gluon.Trainer or None")
        self._warn_if_restarting(trainer.optimizer.num_update)
        clocks.Followers.of(trainer).add(self)

    def note_call(self, caller: Any, is_training: bool, is_recorded: bool) -> None:
        """The package calls this before each call in which the schedule's layers may drop.

        `caller` is a key that is the same for all calls of one layer, or of one graph, on one
        context. `is_recorded` says whether the call can give gradients.
        """
        if is_training and not self._has_moved:
            clocks.watch(self)

    def note_prediction(self) -> None:
        """The package calls this whenever one of the schedule's layers runs outside training."""

    def saved_state(self) -> dict[str, Any]:
        """Return the fields that `save_state` writes for this schedule."""
        return {"position": self.position}

    def check_saved_state(self, state: dict[str, Any], owner: str) -> None:
        """Raise ValueError if `state` cannot be restored. `owner` names the layer in the error."""
        self._share_at(checks.integer(f"the position of {owner}", state["position"]))

    def restore_state(self, state: dict[str, Any]) -> None:
        """Restore the fields that `load_state` has read and checked."""
        self.position = state["position"]

    def _move_to(self, position: int) -> None:
        position = checks.integer("position", position)
        self._share.assign(self._share_at(position))
        self._position, self._has_moved = position, True

    def _warn_if_restarting(self, steps: int) -> None:
        if steps > 0:
            self._warn_of_restart(f"the trainer has taken {steps} steps", f"= {steps}")

    def _warn_of_restart(self, evidence: str, how_to_set: str) -> None:
        """Warns once if the schedule has never moved, though `evidence` shows a resumed run."""
        if not self._has_moved:
            self._has_moved = True
            warn(
                f"{evidence}, but {self!r} starts at position 0. To resume, call load_state or set "
                f"schedule.position {how_to_set}; to start afresh, set it to 0"
            )

    def _note_idle_step(self) -> None:
        self._idle_steps += 1
        if self._idle_steps == self._PATIENCE and not self._has_moved:
            self._warn_of_neglect()

    def _warn_of_neglect(self) -> None:
        warn(
            f"{self!r} is still at position 0 after {self._PATIENCE} steps of the optimizer, so "
            f"its layers drop {self.share:.0%} of their p. Step it with schedule.follow(trainer), "
            "a ScheduleHandler or schedule.step(), or give the layers ramp= in its place. If you "
            "step it once an epoch, set schedule.position = 0 to turn off this warning"
        )

    def _share_at(self, position: int) -> float:
        return checks.fraction(f"curve({position})", self._curve(position))

    def _arguments(self) -> str:
        return getattr(self._curve, "__name__", repr(self._curve))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments()})"


class FiniteSchedule(Schedule):
    """The base class of the schedules that rise from 0 to 1 over a known number of steps."""

    def __init__(self, steps: int, start: int = 0) -> None:
        self._steps = checks.integer("steps", steps, least=1)
        self._start = checks.integer("start", start)
        super().__init__(self._rise)

    @property
    def end_of_rise(self) -> int:
        """The first position with a share of 1."""
        return self._start + self._steps

    def _rise(self, position: int) -> float:
        return min(max(position - self._start, 0) / self._steps, 1)

    def _arguments(self) -> str:
        return f"steps={self._steps}" + (f", start={self._start}" if self._start else "")


class LinearSchedule(FiniteSchedule):
    """Raises the rate in a straight line, as the paper does.

    Parameters
    ----------
    steps : int
        The number of steps in which the rate rises from 0 to each layer's `p`. It then stays there.
    start : int, default 0
        The last position at which nothing is dropped.
    """


class CosineSchedule(FiniteSchedule):
    """Raises the rate along half a cosine wave, so that it rises slowly at both ends.

    The parameters `steps` and `start` mean the same as in `LinearSchedule`.
    """

    def _rise(self, position: int) -> float:
        return (1 - math.cos(math.pi * super()._rise(position))) / 2


class CompoundSchedule(Schedule):
    """Raises the rate slowly, then fast, and then levels off.

    This is the curve of the earlier ``GPUDropblock``, which had to be compiled into MXNet itself.

    Parameters
    ----------
    constant : float
        Step `i`, counted from 1, shrinks the remaining distance to `p` by the fraction
        ``i / constant``. The rate reaches half of `p` after about ``1.18 * sqrt(constant)`` steps.
    """

    def __init__(self, constant: float) -> None:
        # Resuming computes the rise step by step, which would take too long for a larger constant.
        if not checks.is_number(constant) or not 0 < constant <= 1e12:
            raise checks.refusal("constant", "a number above 0 and at most 1e12", constant)
        self._constant = float(constant)
        # The last position computed and its remaining distance, from which `_rise` carries on.
        self._known = 0, 1.0
        super().__init__(self._rise)

    def _rise(self, position: int) -> float:
        step, remaining = self._known if self._known[0] <= position else (0, 1.0)
        while step < position and 1 - remaining < 1:
            step += 1
            remaining *= max(1 - step / self._constant, 0)
        self._known = step, remaining
        return 1 - remaining

    def _arguments(self) -> str:
        return f"constant={self._constant:g}"
