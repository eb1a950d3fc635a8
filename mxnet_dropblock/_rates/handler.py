"""The event handler through which an Estimator or ``Module.fit`` steps or updates a schedule."""

from __future__ import annotations

import inspect
import math
from typing import Any

from mxnet.gluon.contrib import estimator as events

from .._graph import records
from .._runtime import checks
from .._runtime.library import warn
from . import clocks, metrics
from .adaptive import AdaptiveSchedule
from .ramps import Ramp
from .schedules import Schedule


def _will_never_validate() -> bool:
    """Whether MXNet's own ``Estimator.fit`` is running, and has no handler that validates.

    An Estimator keeps neither its validation data nor its handlers, so this function reads the
    local variables of the running ``fit``. The answer serves only to refuse such a fit early.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != events.Estimator.__module__:
        frame = frame.f_back
    handlers = frame.f_locals.get("event_handlers") if frame else None
    return bool(handlers and not any(isinstance(h, events.ValidationHandler) for h in handlers))


def _update(schedule: AdaptiveSchedule, metric: Any, training: float) -> None:
    """Updates the schedule from a validation that has just ended.

    `metric` is the validation's metric, and `training` is the value of that metric in training.
    """
    training, validation = metrics.as_errors(metric, training, metrics.figure_of(metric))
    schedule.update(training_error=training, validation_error=validation)


class ScheduleHandler(
    events.TrainBegin, events.EpochBegin, events.BatchEnd, events.EpochEnd, events.TrainEnd
):
    """Steps a schedule after each batch, or updates an `AdaptiveSchedule` after each validation.

    With an Estimator from ``gluon.contrib.estimator``, give the handler as one of the
    ``event_handlers``. With ``Module.fit``, give it as a ``batch_end_callback``, and for an
    `AdaptiveSchedule` also give its `eval_end` method as the ``eval_end_callback``.

    For an `AdaptiveSchedule`, the handler takes the training error and the validation error from
    the first metric. That metric must be an accuracy, a correlation, a loss or an error from
    ``mx.metric``, or a subclass of one of these.
    """

    _validations: metrics.ValidationWatch | None = None  # watches an Estimator's val_metrics
    _is_first_batch = True  # whether the handler has yet to be called as a batch_end_callback
    _training: tuple[Any, float] | None = None  # a Module's training metric, and its latest value

    def __init__(self, schedule: Schedule) -> None:
        checks.instance("schedule", schedule, Schedule, "a Schedule")
        self._schedule = schedule

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        schedule = self._schedule
        if isinstance(schedule, AdaptiveSchedule):
            firsts = (each[0] for each in (estimator.train_metrics, estimator.val_metrics))
            metrics.check_alike(*map(metrics.first_of, firsts))
            if _will_never_validate():
                raise ValueError(f"{schedule!r} needs validation data, but fit got val_data=None")
            self._validations = metrics.ValidationWatch(estimator.val_metrics)

    def epoch_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        """Warn if a resumed Estimator has a new `AdaptiveSchedule`.

        `train_begin` would be too early for this check: a CheckpointHandler that comes later among
        the handlers has not loaded its files by then.
        """
        schedule, trainer = self._schedule, getattr(estimator, "trainer", None)
        if isinstance(schedule, AdaptiveSchedule) and trainer:
            clock = clocks.clock_of(trainer)
            clock.catch_up()
            if clock.resumed_at:
                evidence = f"the trainer has taken {clock.resumed_at} steps"
                schedule.mistakes.check_resume(schedule, evidence)

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        schedule, trainer = self._schedule, getattr(estimator, "trainer", None)
        if isinstance(schedule, AdaptiveSchedule):
            # After a validation in mid-epoch, epoch_end is sure to update the schedule. So turn off
            # the schedule's warning that it has had no update.
            if not schedule._has_moved and self._validations and self._validations.has_news():
                schedule._has_moved = True
        elif not isinstance(schedule, Ramp) and schedule not in clocks.followers_of(trainer):
            if trainer:  # The Trainer's count already includes this batch.
                schedule._warn_if_restarting(trainer.optimizer.num_update - 1)
            schedule.step()

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        schedule, validations = self._schedule, self._validations
        if isinstance(schedule, AdaptiveSchedule) and validations and validations.has_news():
            validations.mark_as_read()
            training = metrics.figure_of(metrics.first_of(estimator.train_metrics[0]))
            _update(schedule, metrics.first_of(estimator.val_metrics[0]), training)

    def train_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._schedule, AdaptiveSchedule) and not self._schedule._has_moved:
            self._schedule.mistakes.report_missing_updates(self._schedule)

    def __call__(self, batch: Any) -> None:
        """Act as the ``batch_end_callback`` of ``Module.fit``."""
        schedule, epoch = self._schedule, getattr(batch, "epoch", 0)
        is_first, self._is_first_batch = self._is_first_batch, False
        module = (getattr(batch, "locals", None) or {}).get("self")
        if is_first:
            self._warn_if_unused(module)
        if isinstance(schedule, AdaptiveSchedule):
            if is_first and epoch > 0:
                schedule.mistakes.check_resume(schedule, f"fit began at epoch {epoch}")
            self._read_training_figure(schedule, batch)
        elif not isinstance(schedule, Ramp) and (module is not None or not schedule._leader):
            # A call with no Module comes from a Gluon loop. If the schedule follows a Trainer in
            # that loop, the Trainer steps the schedule, and the handler must not step it again.
            if epoch > 0:
                schedule._warn_of_restart(f"fit began at epoch {epoch}", "to the batches so far")
            schedule.step()

    def _read_training_figure(self, schedule: AdaptiveSchedule, batch: Any) -> None:
        """Stores the training metric's latest value, for `eval_end` to use.

        This runs after every batch, because the validation may reset and reuse the same metric.
        """
        if self._training and batch.nbatch == 0 and not schedule._has_moved:
            schedule.mistakes.report_missing_updates(schedule)
        metric = metrics.first_of(batch.eval_metric)
        figure = metrics.figure_of(metric)
        # A metric that keeps no totals for the epoch reports NaN just after a Speedometer has
        # reset it. The previous value is then kept.
        if not (self._training and math.isnan(figure) and not metrics.count_of(metric)):
            self._training = metric, figure

    def _warn_if_unused(self, module: Any) -> None:
        schedule, symbol = self._schedule, getattr(module, "symbol", None)
        layers = records.followed_by(symbol) if symbol is not None else []
        if layers and not any(each.settings.schedule is schedule for each in layers):
            message = (
                f"no layer of this Module has {schedule!r}, so it changes no rate. After "
                "Module.load, set layer.schedule for each of dropblock_layers(module)"
            )
            if isinstance(schedule, AdaptiveSchedule):
                schedule.mistakes.report_other_net(message)
            else:
                warn(message)

    def eval_end(self, batch: Any) -> None:
        """Update an `AdaptiveSchedule` after a validation in ``Module.fit``.

        Give this method as the ``eval_end_callback``. It does nothing for any other schedule.
        """
        schedule = self._schedule
        if not isinstance(schedule, AdaptiveSchedule):
            return
        if not self._training:
            schedule.mistakes.report_missing_updates(schedule)
            return
        (training_metric, figure), metric = self._training, metrics.first_of(batch.eval_metric)
        metrics.check_alike(training_metric, metric)
        _update(schedule, metric, figure)
