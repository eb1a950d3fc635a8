"""The schedule that lets the run choose the rate."""

from __future__ import annotations

import math
import numbers
import statistics
from typing import Any

import mxnet as mx
import numpy as np

from .._portable import ordering
from .._runtime import checks
from .._runtime.library import warn
from .._runtime.threads import lock
from .schedules import Schedule

_WINDOW = 3  # updates. Their median ignores one freak figure


def _figure(name: str, given: Any) -> float:
    value = given.asnumpy() if isinstance(given, mx.nd.NDArray) else given
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if (
        isinstance(value, bool)
        or not isinstance(value, numbers.Real)
        or -math.inf < float(value) < 0
    ):
        raise checks.refusal(name, "one number from 0 up, such as an error rate or a loss", given)
    return float(value)


class AdaptiveSchedule(Schedule):
    """Raises the rate while the net overfits, and lowers it otherwise. It starts at 0.

    Each `update` takes the median of the last three ratios of training error to validation error,
    and adds ``gain * (goal - ratio)`` to the share, or halves the share if that ratio is 1 or more.
    The third update is the first to act, and goes straight to ``1 - ratio / goal``, so that a run
    which is resumed from its weights alone catches up.

    Parameters
    ----------
    goal : float, default 0.75
        The ratio to steer towards, 0 to 1. A higher one drops more.
    gain : float, default 0.15
        How fast the share moves, 0 to 1.
    """

    _PATIENCE = 15_000  # an epoch of ImageNet has 10,000 steps of 128 images

    def __init__(self, *, goal: float = 0.75, gain: float = 0.15) -> None:
        self._goal, self._gain = checks.fraction("goal", goal), checks.fraction("gain", gain)
        self._ratios: list[float] = []
        super().__init__(float)  # which is asked only for the share at position 0

    def update(self, *, training_error: Any, validation_error: Any) -> None:
        """Call this about once an epoch, with the same figures on every worker.

        Parameters
        ----------
        training_error : float, or an array of one element
            As the training loop measures it, with augmentation and dropping. A loss will do.
        validation_error : float, or an array of one element
            The same measure on held-out data. If either is NaN or infinite, the share stays.
        """
        given = {"training_error": training_error, "validation_error": validation_error}
        figures = {name: _figure(name, value) for name, value in given.items()}
        self._has_moved = True
        for name, value in figures.items():
            if not math.isfinite(value):
                warn(f"{name} is {value}, so {self!r} keeps its share of {self.share:.3g}")
                return
        training, validation = figures.values()
        ordering.wait_before_change(self._share)
        with lock:
            ratio = training / validation if training < validation else 1.0
            self._ratios = [*self._ratios, ratio][-_WINDOW:]
            self._position += 1
            if len(self._ratios) == _WINDOW:
                self._share.assign(min(max(self._next_share(), 0), 1))

    def _next_share(self) -> float:
        ratio = statistics.median(self._ratios)
        if self._position == _WINDOW:
            return 1 - ratio / self._goal if ratio < self._goal else 0
        moved = self.share + self._gain * (self._goal - ratio)
        return min(moved, self.share / 2) if ratio == 1 else moved

    @property
    def position(self) -> int:
        """The number of updates so far."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        raise self._misuse(f"position = {position!r}")

    def step(self) -> None:
        """Refused: `update` moves this schedule."""
        raise self._misuse("step()")

    def follow(self, trainer: Any) -> None:
        """Refused: `update` moves this schedule."""
        raise self._misuse("follow(trainer)")

    def _misuse(self, call: str) -> TypeError:
        return TypeError(
            f"{self!r} takes no {call}. Call update(training_error=..., validation_error=...) "
            "after each epoch, also in a resumed run"
        )

    def _state(self) -> dict[str, Any]:
        with lock:
            return {"position": self._position, "share": self.share, "ratios": self._ratios}

    def _check_state(self, state: dict[str, Any], owner: str) -> None:
        count = min(checks.integer(f"the position of {owner}", state["position"]), _WINDOW)
        checks.fraction(f"the share of {owner}", state["share"])
        if not isinstance(state["ratios"], list) or len(state["ratios"]) != count:
            raise checks.refusal(f"the ratios of {owner}", f"a list of {count}", state["ratios"])
        for ratio in state["ratios"]:
            checks.fraction(f"each ratio of {owner}", ratio)

    def _restore(self, state: dict[str, Any]) -> None:
        ordering.wait_before_change(self._share)
        with lock:
            self._position, self._ratios = state["position"], state["ratios"]
            self._share.assign(state["share"])

    def _warn_of_neglect(self) -> None:
        self._has_moved = True
        warn(
            f"{self!r} has not been updated, so its layers keep the rate that they began with. "
            "After each epoch, call update(training_error=..., validation_error=...). Module.fit "
            "needs eval_data, a ScheduleHandler as batch_end_callback, and that handler's eval_end "
            "as eval_end_callback"
        )

    def _arguments(self) -> str:
        return f"goal={self._goal:g}, gain={self._gain:g}"
