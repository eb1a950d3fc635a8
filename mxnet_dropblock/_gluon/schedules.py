"""Schedules, which raise the drop rate as training goes on."""

from __future__ import annotations

import math
import numbers
from typing import Any, Callable, Iterable

import mxnet as mx
from mxnet.gluon.contrib.estimator import BatchEnd

from .._runtime import checks, records
from .._runtime.library import warn

_PATIENCE = 200  # the optimizer's steps, before a schedule that stands still is reported
_unmoved: set[Schedule] = set()  # those whose layers have trained since the last of those steps


def note_training(schedules: Iterable[Schedule | None]) -> None:
    _unmoved.update(each for each in schedules if each and not each._has_moved)


def note_update() -> None:
    while _unmoved:
        _unmoved.pop()._warn_if_forgotten()


class _SteppingUpdate:
    """Takes the place of one Trainer's ``_update``, and steps the schedules that follow it.

    The optimizer's own count would not serve: it stands still where the servers do the updating.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._hidden = trainer, vars(trainer).get("_update")
        self.schedules: list[Schedule] = []
        self.token = object()  # for its schedules to hold, so that a copy of one needs no Trainer
        trainer._update = self

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.schedules = [each for each in self.schedules if each._leader is self.token]
        trainer = self._trainer
        # Its states may have been loaded since `follow`. A kvstore has counted this step already.
        earlier_steps = trainer.optimizer.num_update - bool(trainer._update_on_kvstore)
        for schedule in self.schedules:
            schedule._warn_if_restarting(earlier_steps)
        (self._hidden or type(trainer)._update.__get__(trainer))(*args, **kwargs)
        for schedule in self.schedules:
            schedule.step()

    def __getstate__(self) -> Any:
        learned = (each for each in self._trainer._params if each._grad)
        return vars(self), [(each._data, each._grad, each.grad_req) for each in learned]

    def __setstate__(self, state: Any) -> None:
        """Autograd does not know the copies of parameters, so a copied Trainer could not train."""
        vars(self).update(state[0])
        for data, gradients, request in state[1]:
            mx.autograd.mark_variables(data, gradients, request)


class Schedule:
    """Sets the share of its `p` that each layer holding this schedule drops.

    A step takes effect at the next call, also inside a hybridized network, and costs the same for
    any number of layers.

    Parameters
    ----------
    curve : callable
        Maps a position, an int from 0 up, to a share from 0 to 1.
    """

    _idle_steps = 0

    def __init__(self, curve: Callable[[int], float]) -> None:
        if not callable(curve):
            raise checks.refusal("curve", "a function of the position", curve)
        self._curve = curve
        self._position, self._share = 0, records.Share(self._share_at(0))
        self._leader: object = None
        self._has_moved = False

    @property
    def position(self) -> int:
        """The number of steps taken. Set it to resume a run."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        self._share.prepare_to_assign()
        with records.lock:
            self._move_to(position)

    @property
    def share(self) -> float:
        """The share of `p` at the current position, rounded to float32."""
        return self._share.value

    def step(self) -> None:
        """Advance the position by one."""
        self._share.prepare_to_assign()
        with records.lock:
            self._move_to(self._position + 1)

    def follow(self, trainer: Any) -> None:
        """Step after each ``step`` or ``update`` of a ``gluon.Trainer``.

        A schedule follows one trainer at a time, and with None it follows none.
        """
        if trainer is None:
            self._leader = None
            return
        checks.instance("trainer", trainer, mx.gluon.Trainer, "a gluon.Trainer or None")
        self._warn_if_restarting(trainer.optimizer.num_update)
        update = trainer._update
        if not isinstance(update, _SteppingUpdate):
            update = _SteppingUpdate(trainer)
        self._leader = update.token
        if self not in update.schedules:
            update.schedules.append(self)

    def _move_to(self, position: int) -> None:
        position = checks.integer("position", position)
        self._share.assign(self._share_at(position))
        self._position, self._has_moved = position, True

    def _warn_if_restarting(self, steps: int) -> None:
        if steps > 0:
            self._warn_of_restart(f"the trainer has taken {steps} steps", f"= {steps}")

    def _warn_of_restart(self, evidence: str, position: str) -> None:
        if not self._has_moved:
            self._has_moved = True
            warn(
                f"{evidence}, but {self!r} starts at position 0. To resume, call load_state or set "
                f"schedule.position {position}; to start afresh, set it to 0"
            )

    def _warn_if_forgotten(self) -> None:
        self._idle_steps += 1
        if self._idle_steps == _PATIENCE and not self._has_moved:
            warn(
                f"{self!r} is still at position 0 after {_PATIENCE} steps of the optimizer, so its "
                f"layers drop {self.share:.0%} of their p. Step it with schedule.follow(trainer), "
                "a ScheduleHandler or schedule.step(), or give the layers ramp= in its place. If "
                "it counts epochs, set schedule.position = 0 to quiet this"
            )

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_has_moved" not in state:  # from the first release
            self._share, self._has_moved = state["_share"].share, self._position > 0

    def _share_at(self, position: int) -> float:
        return checks.fraction(f"curve({position})", self._curve(position))

    def _arguments(self) -> str:
        return getattr(self._curve, "__name__", repr(self._curve))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments()})"


class _Ramp(Schedule):
    def __init__(self, steps: int, start: int = 0) -> None:
        self._steps = checks.integer("steps", steps, least=1)
        self._start = checks.integer("start", start)
        super().__init__(self._rise)

    def _rise(self, position: int) -> float:
        return min(max(position - self._start, 0) / self._steps, 1)

    def _arguments(self) -> str:
        return f"steps={self._steps}" + (f", start={self._start}" if self._start else "")


class LinearSchedule(_Ramp):
    """Raises the rate in a straight line, as the paper does.

    Parameters
    ----------
    steps : int
        How many positions the rise from 0 to each layer's `p` takes. The rate then stays there.
    start : int, default 0
        The last position at which nothing is dropped.
    """


class CosineSchedule(_Ramp):
    """Like `LinearSchedule`, but along half a cosine wave: slowly at both ends."""

    def _rise(self, position: int) -> float:
        return (1 - math.cos(math.pi * super()._rise(position))) / 2


class CompoundSchedule(Schedule):
    """The earlier in-tree operator's curve.

    Parameters
    ----------
    constant : float
        Step `i`, counted from 1, shrinks the remaining distance to `p` by the share
        ``i / constant``. Half of it is gone after about ``1.18 * sqrt(constant)`` steps.
    """

    def __init__(self, constant: float) -> None:
        real = isinstance(constant, numbers.Real) and not isinstance(constant, bool)
        if not real or not 0 < constant <= 1e12:  # beyond that, resuming would take too long
            raise checks.refusal("constant", "a number above 0 and at most 1e12", constant)
        self._constant = float(constant)
        self._known = 0, 1.0  # a position and its remaining distance, to carry on from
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


class ScheduleHandler(BatchEnd):
    """Steps a schedule after each batch.

    It is an event handler for ``gluon.contrib.estimator``, and a ``batch_end_callback`` for
    ``Module.fit``.
    """

    def __init__(self, schedule: Schedule) -> None:
        checks.instance("schedule", schedule, Schedule, "a Schedule")
        self._schedule = schedule

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        trainer = getattr(estimator, "trainer", None)
        if trainer:  # it has counted this batch already
            self._schedule._warn_if_restarting(trainer.optimizer.num_update - 1)
        self._schedule.step()

    def __call__(self, batch: Any) -> None:
        epoch = getattr(batch, "epoch", 0)
        if epoch > 0:
            self._schedule._warn_of_restart(f"fit began at epoch {epoch}", "to the batches so far")
        self._schedule.step()
