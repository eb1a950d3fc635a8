"""The schedule that chooses the drop rate from a run's training and validation errors.

A *figure* is one of those two errors. The *ratio* is the training error over the validation error.
"""

from __future__ import annotations

import math
import statistics
from typing import Any

import mxnet as mx
import numpy as np

from .._portable import ordering
from .._runtime import checks
from .._runtime.library import warn
from .._runtime.threads import lock
from .mistakes import MistakeFinder
from .schedules import Schedule

_WINDOW = 3  # The median of this many ratios ignores one freak figure.
_LEARNING_UPDATES = 5  # the number of updates from which the reference is learned
# A few lucky validation images can make the early ratios high, which must not raise the rate much.
_HIGHEST_LEARNED_REFERENCE = 1.5
_HIGHEST_RATIO = 1e12  # A quotient can overflow, and JSON has no infinity.
_FIGURE = "one number from 0 up, such as an error rate or a loss"


def _figure(name: str, given: Any, is_first: bool) -> float:
    """Returns `given` as a float.

    A negative figure is refused only at the first update. Some losses fall below 0 in mid-run,
    and an exception would then end that run.
    """
    value = given.asnumpy() if isinstance(given, mx.nd.NDArray) else given
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if not checks.is_number(value) or (is_first and -math.inf < float(value) < 0):
        raise checks.refusal(name, _FIGURE, given)
    return float(value)


def _learned_reference(first_ratios: list[float]) -> float:
    """Returns the ratio that this run can be expected to reach without overfitting."""
    ratio = statistics.median(first_ratios[-_WINDOW:])
    # Where the validation data is harder, its error falls more slowly than the training error. A
    # ratio below 1 thus keeps falling in a healthy run, and the cube allows for that.
    reference = min(ratio, ratio**3, _HIGHEST_LEARNED_REFERENCE)
    # A net may overfit within the learning updates, and its reference would then be too low for
    # any dropping. The run's first ratios come before the overfitting, so the reference is at least
    # a quarter of the higher of the first two, where a ratio above 1 counts as 1. The higher one is
    # taken because a first validation often gives a freak figure.
    return max(reference, min(max(first_ratios[:2]), 1) / 4)


class AdaptiveSchedule(Schedule):
    """Raises the drop rate while the net overfits, and lowers it otherwise.

    Each layer drops its own `p` times the schedule's *share*, which starts at 0. Call `update`
    about once an epoch, with the training error and the validation error.

    The schedule watches the *ratio* of training error to validation error. The first five updates
    learn the *reference*, which is the ratio that this run has without overfitting. From then on
    the share moves towards ``1 - ratio / (goal * reference)``, where the ratio is the median of
    the last three ratios. So the rate rises only if the gap between the two errors grows.

    Parameters
    ----------
    goal : float, default 0.9
        A number from 0 to 1. Dropping begins when the ratio falls below this fraction of the
        reference, so a higher goal drops more.
    gain : float, default 0.3
        A number from 0 to 1. The share's first move goes straight to its target. Each later update
        moves the share this fraction of the way.
    reference : float, optional
        A reference to use in place of a learned reference. Give 1 if the training data and the
        validation data are alike. With a given reference, the share first moves at the third
        update, and goes straight to its target.
    """

    _PATIENCE = 15_000  # An epoch of ImageNet has 10,000 steps of 128 images.

    def __init__(
        self, *, goal: float = 0.9, gain: float = 0.3, reference: float | None = None
    ) -> None:
        self.goal, self.gain = goal, gain
        self._reference = None if reference is None else checks.positive("reference", reference)
        # This holds every ratio until the reference is known, and then only the last three.
        self._ratios: list[float] = []
        self.mistakes = MistakeFinder()
        # `float` serves as the curve. The base class calls it only at position 0, which gives 0.
        super().__init__(float)

    @property
    def goal(self) -> float:
        """The fraction of the reference below which dropping begins. You can set it."""
        return self._goal

    @goal.setter
    def goal(self, value: float) -> None:
        self._goal = checks.fraction("goal", value)

    @property
    def gain(self) -> float:
        """The fraction of the way to its target that an update moves the share. You can set it."""
        return self._gain

    @gain.setter
    def gain(self, value: float) -> None:
        self._gain = checks.fraction("gain", value)

    @property
    def reference(self) -> float | None:
        """The ratio that counts as no overfitting, or None while it is being learned."""
        return self._reference

    def update(self, *, training_error: Any, validation_error: Any) -> None:
        """Adjust the share to the latest training error and validation error.

        Call this about once an epoch. In a distributed run, give every worker the same values.

        If either value is NaN or infinite, the schedule warns and its share stays as it is. A
        negative value raises ValueError at the first update, and is later treated like NaN.

        Parameters
        ----------
        training_error : float, or an array of one element
            The error rate or loss that the training loop measures, with augmentation and dropping.
        validation_error : float, or an array of one element
            The same measure on held-out data.
        """
        given = {"training_error": training_error, "validation_error": validation_error}
        figures = {name: _figure(name, each, not self._position) for name, each in given.items()}
        self._has_moved = True
        for name, value in figures.items():
            if not 0 <= value < math.inf:
                warn(f"{name} is {value}, so {self!r} keeps its share of {self.share:.3g}")
                return
        training, validation = figures.values()
        is_learning = self._reference is None
        ordering.wait_before_change(self._share)
        with lock:
            # A validation error of 0 is no evidence of overfitting.
            self._add_ratio(training / validation if validation else self._reference or 1.0)
        self.mistakes.note_update(self, training, validation, is_learning)

    def _add_ratio(self, ratio: float) -> None:
        """Stores a ratio, and moves the share once there are a reference and enough ratios."""
        self._position += 1
        self._ratios = [*self._ratios, min(ratio, _HIGHEST_RATIO)]
        is_first_to_act = self._position == _WINDOW
        if self._reference is None:
            if self._position < _LEARNING_UPDATES:
                return
            self._reference, is_first_to_act = _learned_reference(self._ratios), True
        self._ratios = self._ratios[-_WINDOW:]
        if len(self._ratios) == _WINDOW:
            # The target may be negative. If it stopped at 0, the share would never quite reach 0.
            limit = self._goal * self._reference
            target = 1 - statistics.median(self._ratios) / limit if limit else -1
            gain = 1 if is_first_to_act else self._gain
            self._share.assign(max(self.share + gain * (target - self.share), 0))

    @property
    def position(self) -> int:
        """The number of updates so far. It cannot be set."""
        return self._position

    @position.setter
    def position(self, position: int) -> None:
        raise self._misuse(f"position = {position!r}")

    def step(self) -> None:
        """Raises TypeError, since only `update` moves this schedule."""
        raise self._misuse("step()")

    def follow(self, trainer: Any) -> None:
        """Raises TypeError, since only `update` moves this schedule."""
        raise self._misuse("follow(trainer)")

    def _misuse(self, call: str) -> TypeError:
        return TypeError(
            f"{self!r} does not support {call}. Call update(training_error=..., "
            "validation_error=...) after each epoch, even in a resumed run"
        )

    def note_call(self, caller: Any, is_training: bool, is_recorded: bool) -> None:
        super().note_call(caller, is_training, is_recorded)
        if is_training:
            self.mistakes.note_training()

    def note_prediction(self) -> None:
        if not self._has_moved:
            self.mistakes.note_prediction(self, self._idle_steps)

    def _warn_of_neglect(self) -> None:
        self.mistakes.report_missing_updates(self)

    def saved_state(self) -> dict[str, Any]:
        with lock:
            return {
                "position": self._position,
                "share": self.share,
                "ratios": self._ratios,
                "reference": self._reference,
            }

    def check_saved_state(self, state: dict[str, Any], owner: str) -> None:
        count = checks.integer(f"the position of {owner}", state["position"])
        checks.fraction(f"the share of {owner}", state["share"])
        if state["reference"] is not None or count >= _LEARNING_UPDATES:
            checks.positive(f"the reference of {owner}", state["reference"], or_zero=True)
            count = min(count, _WINDOW)
        if not isinstance(state["ratios"], list) or len(state["ratios"]) != count:
            raise checks.refusal(f"the ratios of {owner}", f"a list of {count}", state["ratios"])
        for ratio in state["ratios"]:
            checks.positive(f"each ratio of {owner}", ratio, or_zero=True)

    def restore_state(self, state: dict[str, Any]) -> None:
        ordering.wait_before_change(self._share)
        with lock:
            self._position, self._ratios = state["position"], state["ratios"]
            self._reference = state["reference"]
            self._share.assign(state["share"])

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state for a copy, without the observations that the warnings rest on.

        A copy must find out for itself whether its layers train and whether it gets updates.
        """
        state = {**vars(self), "_has_moved": False, "_idle_steps": 0}
        del state["mistakes"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from version 0.3.0 has no reference. It gets a reference of 1, because that
        # version assumes that the training data and the validation data are alike.
        vars(self).update({"_reference": 1.0, **state}, mistakes=MistakeFinder())

    def _arguments(self) -> str:
        return f"goal={self._goal:g}, gain={self._gain:g}"

    def __str__(self) -> str:
        ratio = f"{self._ratios[-1]:.3g}" if self._ratios else "none"
        reference = "not learned yet" if self._reference is None else f"{self._reference:.3g}"
        return (
            f"{type(self).__name__} after {self._position} updates: share {self.share:.3f}, "
            f"last ratio {ratio}, reference {reference}"
        )
