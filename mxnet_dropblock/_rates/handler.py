"""Moves a schedule from an Estimator or from ``Module.fit``."""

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

    An Estimator keeps neither its validation data nor its handlers, so only the running call can
    tell. This serves only to refuse such a fit before it trains.
    """
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != events.Estimator.__module__:
        frame = frame.f_back
    handlers = frame.f_locals.get("event_handlers") if frame else None
    return bool(handlers and not any(isinstance(h, events.ValidationHandler) for h in handlers))


def _update(schedule: AdaptiveSchedule, metric: Any, training: float) -> None:
    """`metric` is the one of the validation that has just ended."""
    training, validation = metrics.as_errors(metric, training, metrics.figure_of(metric))
    schedule.update(training_error=training, validation_error=validation)


class ScheduleHandler(
    events.TrainBegin, events.EpochBegin, events.BatchEnd, events.EpochEnd, events.TrainEnd
):
    """Steps a schedule after each batch, or updates an `AdaptiveSchedule` after each validation.

    It is an event handler for ``gluon.contrib.estimator``, and a ``batch_end_callback`` for
    ``Module.fit``. There an `AdaptiveSchedule` also needs `eval_end` as the ``eval_end_callback``.
    The figures are those of the first metric, which must be an accuracy or a loss of ``mx.metric``.
    """

    _validations: metrics.ValidationWatch | None = None  # an Estimator's
    _is_first_batch = True  # of a Module
    _training: tuple[Any, float] | None = None  # a Module's metric, and its latest figure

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
        """By now a CheckpointHandler has loaded its files, wherever it is among the handlers."""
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
            # After a validation in mid-epoch the update is sure to come, and needs no reminder.
            if not schedule._has_moved and self._validations and self._validations.has_news():
                schedule._has_moved = True
        elif not isinstance(schedule, Ramp) and schedule not in clocks.followers_of(trainer):
            if trainer:  # It has counted this batch already.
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
            # With no Module, this is a Gluon loop, where a followed Trainer does the stepping.
            if epoch > 0:
                schedule._warn_of_restart(f"fit began at epoch {epoch}", "to the batches so far")
            schedule.step()

    def _read_training_figure(self, schedule: AdaptiveSchedule, batch: Any) -> None:
        """This runs at every batch, as the validation may reset this very metric."""
        if self._training and batch.nbatch == 0 and not schedule._has_moved:
            schedule.mistakes.report_missing_updates(schedule)
        metric = metrics.first_of(batch.eval_metric)
        figure = metrics.figure_of(metric)
        # A metric with no totals has no figure just after a Speedometer has reset it.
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
        """The ``eval_end_callback`` of ``Module.fit``. Only an `AdaptiveSchedule` needs it."""
        schedule = self._schedule
        if not isinstance(schedule, AdaptiveSchedule):
            return
        if not self._training:
            schedule.mistakes.report_missing_updates(schedule)
            return
        (training_metric, figure), metric = self._training, metrics.first_of(batch.eval_metric)
        metrics.check_alike(training_metric, metric)
        _update(schedule, metric, figure)
