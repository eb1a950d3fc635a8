"""Moves a schedule from an Estimator or from ``Module.fit``."""

from __future__ import annotations

import inspect
import math
from typing import Any

from mxnet import metric as metrics
from mxnet.gluon.contrib import estimator as events

from .._graph import records
from .._runtime import checks
from .._runtime.library import warn
from .adaptive import AdaptiveSchedule
from .ramps import Ramp
from .schedules import Schedule

_SCORES = (
    *(metrics.Accuracy, metrics.TopKAccuracy, metrics.F1),
    *(metrics.MCC, metrics.PCC, metrics.PearsonCorrelation),
)
_ERRORS = (
    *(metrics.Loss, metrics.CrossEntropy, metrics.NegativeLogLikelihood, metrics.Perplexity),
    *(metrics.MAE, metrics.MSE, metrics.RMSE),
)


def _first(metric: Any) -> Any:
    while isinstance(metric, metrics.CompositeEvalMetric) and metric.metrics:
        metric = metric.metrics[0]
    if not isinstance(metric, _SCORES + _ERRORS):
        raise ValueError(
            f"ScheduleHandler cannot tell whether the metric {metric.name!r}, a "
            f"{type(metric).__name__}, should be high or low. Put an accuracy or a loss of "
            "mx.metric first, or call schedule.update yourself"
        )
    return metric


def _check_alike(training: Any, validation: Any) -> None:
    if type(training) is not type(validation):
        raise ValueError(
            "ScheduleHandler needs the same first metric in training and in validation, got "
            f"{type(training).__name__} and {type(validation).__name__}"
        )


def _error_of(metric: Any) -> float:
    """Over the whole epoch, though a Speedometer resets the metric's recent part."""
    value = float(metric.get_global()[1])
    if isinstance(metric, _SCORES):
        return 0.0 if value > 1 else 1 - value  # a correlation can be rounded past 1
    return math.log(value) if isinstance(metric, metrics.Perplexity) else value


def _validators_of_fit() -> list[Any]:
    """An Estimator keeps neither its validation data nor its handlers, so ask the running `fit`."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not events.Estimator.fit.__code__:
        frame = frame.f_back
    handlers = frame.f_locals["event_handlers"] if frame else ()
    return [each for each in handlers if isinstance(each, events.ValidationHandler)]


class ScheduleHandler(events.TrainBegin, events.BatchEnd, events.EpochEnd):
    """Steps a schedule after each batch, or updates an `AdaptiveSchedule` after each validation.

    It is an event handler for ``gluon.contrib.estimator``, and a ``batch_end_callback`` for
    ``Module.fit``. There an `AdaptiveSchedule` also needs `eval_end` as the ``eval_end_callback``.
    The figures are those of the first metric, which must be an accuracy or a loss of ``mx.metric``.
    """

    _validations = 0  # that the Estimator had made by the last update
    _training: tuple[Any, float] | None = None  # a Module's metric and error, until they are used
    _has_met_module = False

    def __init__(self, schedule: Schedule) -> None:
        checks.instance("schedule", schedule, Schedule, "a Schedule")
        self._schedule = schedule

    def train_begin(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self._schedule, AdaptiveSchedule):
            _check_alike(_first(estimator.train_metrics[0]), _first(estimator.val_metrics[0]))
            if not _validators_of_fit():
                raise ValueError(
                    f"{self._schedule!r} needs validation data, but fit got val_data=None"
                )
            self._validations = 0

    def batch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self._schedule, (AdaptiveSchedule, Ramp)):
            trainer = getattr(estimator, "trainer", None)
            if trainer:  # it has counted this batch already
                self._schedule._warn_if_restarting(trainer.optimizer.num_update - 1)
            self._schedule.step()

    def epoch_end(self, estimator: Any, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self._schedule, AdaptiveSchedule):
            return
        validations = sum(
            each.current_epoch // (each.epoch_period or math.inf)
            + each.current_batch // (each.batch_period or math.inf)
            for each in _validators_of_fit()
        )
        if validations > self._validations:
            self._validations = validations
            self._schedule.update(
                training_error=_error_of(_first(estimator.train_metrics[0])),
                validation_error=_error_of(_first(estimator.val_metrics[0])),
            )

    def __call__(self, batch: Any) -> None:
        schedule, epoch = self._schedule, getattr(batch, "epoch", 0)
        if not self._has_met_module and getattr(batch, "locals", None):
            self._has_met_module = True
            self._warn_if_unused(batch.locals.get("self"))
        if isinstance(schedule, AdaptiveSchedule):
            if self._training and batch.nbatch == 0 and not schedule._has_moved:
                schedule._warn_of_neglect()
            # Read now, as validation may reset this very metric.
            metric = _first(batch.eval_metric)
            self._training = metric, _error_of(metric)
        elif not isinstance(schedule, Ramp):
            if epoch > 0:
                schedule._warn_of_restart(f"fit began at epoch {epoch}", "to the batches so far")
            schedule.step()

    def _warn_if_unused(self, module: Any) -> None:
        symbol = getattr(module, "symbol", None)
        layers = records.followed_by(symbol) if symbol is not None else []
        if layers and not any(each.settings.schedule is self._schedule for each in layers):
            warn(
                f"no layer of this Module has {self._schedule!r}, so it changes no rate. After "
                "Module.load, set layer.schedule for each of dropblock_layers(module)"
            )

    def eval_end(self, batch: Any) -> None:
        """The ``eval_end_callback`` of ``Module.fit``. Only an `AdaptiveSchedule` needs it."""
        if not isinstance(self._schedule, AdaptiveSchedule):
            return
        if not self._training:
            self._schedule._warn_of_neglect()
            return
        (training, error), validation = self._training, _first(batch.eval_metric)
        _check_alike(training, validation)
        self._schedule.update(training_error=error, validation_error=_error_of(validation))
