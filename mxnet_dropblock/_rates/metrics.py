"""Turns MXNet's metrics into the two errors that an AdaptiveSchedule needs."""

from __future__ import annotations

import copy
import math
from typing import Any

from mxnet import metric as metrics

_SCORES = (
    *(metrics.Accuracy, metrics.TopKAccuracy, metrics.F1),
    *(metrics.MCC, metrics.PCC, metrics.PearsonCorrelation),
)
_ERRORS = (
    *(metrics.Loss, metrics.CrossEntropy, metrics.NegativeLogLikelihood, metrics.Perplexity),
    *(metrics.MAE, metrics.MSE, metrics.RMSE),
)
_HIGHEST_FRACTION = 1.001  # Rounding can take a correlation past 1.


def first_of(metric: Any) -> Any:
    """Returns the metric, or the first part of a composite one. Its kind must be known."""
    while isinstance(metric, metrics.CompositeEvalMetric) and metric.metrics:
        metric = metric.metrics[0]
    if not isinstance(metric, _SCORES + _ERRORS):
        raise ValueError(
            f"ScheduleHandler cannot tell whether the metric {metric.name!r}, a "
            f"{type(metric).__name__}, should be high or low. Put an accuracy or a loss of "
            "mx.metric first, or call schedule.update yourself"
        )
    return metric


def check_alike(training: Any, validation: Any) -> None:
    if type(training) is not type(validation):
        raise ValueError(
            "ScheduleHandler needs the same first metric in training and in validation, got "
            f"{type(training).__name__} and {type(validation).__name__}"
        )


def figure_of(metric: Any) -> float:
    """Returns what the metric's ``get`` reports, over the whole epoch if the metric has kept that.

    A Speedometer resets the sums that ``get`` reads, but not the epoch's totals. ``get_global``
    reads those totals, but it is wrong for a subclass with its own ``update`` or ``get``.
    """
    total = getattr(metric, "global_num_inst", 0)
    if total and metric.num_inst < total:
        metric = copy.copy(metric)
        metric.num_inst = total
        if isinstance(metric, metrics.PCC):
            metric.lcm = metric.gcm
        else:
            metric.sum_metric = metric.global_sum_metric
    return float(metric.get_name_value()[0][1])


def as_errors(metric: Any, *figures: float) -> list[float]:
    """Returns the figures of such a metric in a form that is 0 for a perfect net."""
    if isinstance(metric, _SCORES):
        best = 100 if any(each > _HIGHEST_FRACTION for each in figures) else 1
        return [0.0 if each > best else 1 - each / best for each in figures]
    if isinstance(metric, metrics.Perplexity):
        return list(map(math.log, figures))
    return list(figures)
