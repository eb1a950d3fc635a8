"""Notices the usual mistakes in the use of an AdaptiveSchedule, and warns of each once.

The *figures* are the training error and the validation error that the user gives to ``update``.
Their *ratio* is the training error over the validation error.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from .._graph import records
from .._runtime.library import warn
from . import clocks

_UPDATES_WITHOUT_TRAINING = 3
_VALIDATIONS_WITHOUT_UPDATE = 8
_UPDATES_THAT_SHOW_A_RISE = 5
# A first ratio outside these limits suggests that the figures have different units. The upper limit
# is wider, because an early training error is a mean over an epoch in which the net was still poor.
_LOWEST_USUAL_RATIO, _HIGHEST_USUAL_RATIO = 1 / 5, 8

_HOW_TO_RESUME = (
    "call load_state, or give AdaptiveSchedule(reference=1) if the training data and the "
    "validation data are alike"
)


class MistakeFinder:
    """Watches how one AdaptiveSchedule is used in this process. It warns, but changes no rate."""

    def __init__(self) -> None:
        self._updates = 0
        self._has_trained = False  # whether one of the schedule's layers has ever run in training
        self._idle_updates = 0  # the updates since the layers last trained; see _check_training
        self._steps_at_last_update = clocks.steps_so_far
        self._first_figures: list[tuple[float, float]] = []
        self._validations = 0  # the validations seen before the schedule's first update
        self._steps_at_last_prediction = 0
        self._reported: set[str] = set()

    def _report(self, mistake: str, message: str) -> None:
        if mistake not in self._reported:
            self._reported.add(mistake)
            warn(message)

    def note_training(self) -> None:
        self._has_trained, self._idle_updates = True, 0

    def note_update(
        self, schedule: Any, training: float, validation: float, is_learning: bool
    ) -> None:
        """Counts an update of the schedule, and runs the checks that are due.

        `is_learning` says that the schedule had no reference before this update.
        """
        self._updates += 1
        # A schedule that was loaded or copied in mid-run has not seen the run's first figures.
        if schedule.position == self._updates <= _UPDATES_THAT_SHOW_A_RISE:
            self._first_figures.append((training, validation))
            if self._updates == 2:
                self._check_units(schedule, is_learning)
            if self._updates == _UPDATES_THAT_SHOW_A_RISE:
                self._check_direction(schedule)
        if self._updates == _UPDATES_WITHOUT_TRAINING and self._has_trained:
            self._check_rates(schedule)
        self._check_training(schedule)

    def _check_rates(self, schedule: Any) -> None:
        layers = [each.settings for each in records.living() if each.settings.schedule is schedule]
        if layers and not any(each.p for each in layers):
            warn(
                f"every layer with {schedule!r} has p=0, so none can drop. If the script calls "
                "GluonCV's set_drop_prob, call replace_gluoncv_dropblock after that"
            )

    def _check_training(self, schedule: Any) -> None:
        """Warns if the schedule gets several updates while none of its layers trains.

        Until the layers first train, every update counts towards the warning. After that, an update
        counts only if some Trainer or Module has stepped, which suggests that another net trains.
        """
        if not self._has_trained or clocks.steps_so_far != self._steps_at_last_update:
            self._idle_updates += 1
        self._steps_at_last_update = clocks.steps_so_far
        # The first update after the layers have trained is counted too, though it is no mistake.
        # So the limit is one higher once they have trained.
        if self._idle_updates == _UPDATES_WITHOUT_TRAINING + self._has_trained:
            self.report_other_net(
                f"{schedule!r} has had several updates, but none of its layers has trained "
                "meanwhile. If the net that trains is a copy, update its own schedule, "
                "dropblock_layers(net)[0].schedule. If that net was loaded from a symbol file, set "
                "layer.schedule for each of dropblock_layers(net)"
            )

    def _check_units(self, schedule: Any, is_learning: bool) -> None:
        """Warns if the two figures are so far apart that they seem to have different units.

        Both of the first two updates must show the gap, as one freak figure is common. A low ratio
        is accepted if the user gave the reference, since a resumed run may be overfitting already.
        """
        ratios = [a / b if b else 1 for a, b in self._first_figures]
        is_too_low = is_learning and max(ratios) < _LOWEST_USUAL_RATIO
        if is_too_low or min(ratios) > _HIGHEST_USUAL_RATIO:
            training, validation = self._first_figures[0]
            self._report(
                "units",
                f"{schedule!r} began with training_error={training:.3g} and "
                f"validation_error={validation:.3g}, which are many times apart, so it may never "
                "raise the rate. Give both in the same units. If this is a resumed run, "
                f"{_HOW_TO_RESUME}",
            )

    def _check_direction(self, schedule: Any) -> None:
        """Warns if both figures have risen over the first updates, as accuracies would.

        The training figure must rise steadily. The validation figure is noisier, so it only has to
        end higher than it began.
        """
        training, validation = zip(*self._first_figures)
        rise, largest_dip = training[-1] - training[0], -np.diff(training).min()
        if rise > 10 * max(largest_dip, 0) and validation[0] < validation[-1]:
            self._report(
                "accuracies",
                f"training_error and validation_error have both risen since the first update of "
                f"{schedule!r}, as accuracies do. It needs errors, so give 1 - accuracy",
            )

    def note_prediction(self, schedule: Any, steps: int) -> None:
        """Counts validations, and warns if there are many before the schedule's first update.

        The schedule calls this when one of its layers runs outside training. `steps` is the number
        of optimizer steps that have trained its layers so far.
        """
        # A net that predicts at every step, as in self-training, is not being validated.
        if steps - self._steps_at_last_prediction > 1:
            self._validations += 1
        self._steps_at_last_prediction = steps
        if self._validations == _VALIDATIONS_WITHOUT_UPDATE:
            self.report_missing_updates(schedule)

    def report_other_net(self, message: str) -> None:
        """Reports that the net which trains does not have the schedule."""
        self._report("other net", message)

    def report_missing_updates(self, schedule: Any) -> None:
        self._report(
            "no update",
            f"{schedule!r} has not been updated, so its layers keep the rate that they began with. "
            "After each validation, call update(training_error=..., validation_error=...). An "
            "Estimator needs a ScheduleHandler, and a validation that fills its val_metrics. "
            "Module.fit needs eval_data, a ScheduleHandler as batch_end_callback, and that "
            "handler's eval_end as eval_end_callback",
        )

    def check_resume(self, schedule: Any, evidence: str) -> None:
        """Warns if a resumed run has a new schedule that must still learn its reference.

        `evidence` begins the warning, and says what shows that the run was resumed.
        """
        if schedule.position == 0 and schedule.reference is None:
            self._reported.add("units")  # The warning about units would name the same remedy.
            self._report(
                "resume",
                f"{evidence}, but {schedule!r} is new, so it will treat any overfitting so far as "
                f"normal for this run. To resume, {_HOW_TO_RESUME}",
            )
