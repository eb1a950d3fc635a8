"""Schedules, which raise the drop rate as training goes on."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
from typing import Any, Callable

import mxnet as mx
from mxnet.gluon.contrib.estimator import BatchEnd

from . import _checks
from ._settings import Number

_serial_numbers = itertools.count()


class Schedule:
    """Sets the share of its `p` that each layer holding this schedule drops.

    A step takes effect at the next call, also inside a hybridized network, and costs the same for
    any number of layers.

    Parameters
    ----------
    curve : callable
        Maps a position, an int from 0 up, to a share from 0 to 1.
    """

    def __init__(self, curve: Callable[[int], float]) -> None:
        if not callable(curve):
            raise _checks.refusal("curve", "a function of the position", curve)
        self._curve = curve
        self._share = Number(f"dropblock_schedule{next(_serial_numbers)}_share")
        self._leader = object()
        self.position = 0

    @property
    def position(self) -> int:
        """The number of steps taken. Set it to resume a run."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        position = _checks.integer("position", position)
        self._share.assign(self._share_at(position))
        self._position = position

    @property
    def share(self) -> float:
        """The share of `p` at the current position, rounded to float32."""
        return self._share.value

    def step(self) -> None:
        """Advance the position by one."""
        self.position += 1

    def follow(self, trainer: Any) -> None:
        """Step after each ``step`` or ``update`` of a ``gluon.Trainer``.

        A schedule follows one trainer at a time, and with None it follows none.
        """
        if trainer is not None:
            _checks.instance("trainer", trainer, mx.gluon.Trainer, "a gluon.Trainer or None")
        self._leader = leader = object()
        if trainer is None:
            return
        # The optimizer's own count stands still where the servers do the updating.
        update = trainer._update

        @functools.wraps(update)
        def update_and_step(*args: Any, **kwargs: Any) -> None:
            update(*args, **kwargs)
            if self._leader is leader:
                self.step()

        trainer._update = update_and_step

    def _share_at(self, position: int) -> float:
        return _checks.fraction(f"curve({position})", self._curve(position))

    def _arguments(self) -> str:
        return getattr(self._curve, "__name__", repr(self._curve))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._arguments()})"


class _Ramp(Schedule):
    def __init__(self, steps: int, start: int = 0) -> None:
        self._steps = _checks.integer("steps", steps, least=1)
        self._start = _checks.integer("start", start)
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
            raise _checks.refusal("constant", "a number above 0 and at most 1e12", constant)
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
    """An event handler for ``gluon.contrib.estimator``: steps a schedule after each batch."""

    def __init__(self, schedule: Schedule) -> None:
        _checks.instance("schedule", schedule, Schedule, "a Schedule")
        self._schedule = schedule

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        self._schedule.step()
