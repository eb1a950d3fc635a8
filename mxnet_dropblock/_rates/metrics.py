"""Turns MXNet's metrics into the training and validation errors that an AdaptiveSchedule needs.

A *figure* is the number that a metric reports. For a *score*, such as an accuracy, a higher figure
is better. For an *error*, such as a loss, a lower figure is better.
"""

from __future__ import annotations

import copy
import math
from typing import Any

import numpy as np
from mxnet import metric as metrics

_ACCURACIES = metrics.Accuracy, metrics.TopKAccuracy
_SCORES = (*_ACCURACIES, metrics.F1, metrics.MCC, metrics.PCC, metrics.PearsonCorrelation)
_ERRORS = (
    *(metrics.Loss, metrics.CrossEntropy, metrics.NegativeLogLikelihood, metrics.Perplexity),
    *(metrics.MAE, metrics.MSE, metrics.RMSE),
)
_HIGHEST_FRACTION = 1.001  # Rounding can take a correlation past 1.


def first_of(metric: Any) -> Any:
    """Returns the metric itself, or the first part of a composite metric.

    Raises ValueError if that metric is neither a known score nor a known error.
    """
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


def count_of(metric: Any) -> Any:
    """Returns the number of samples in a metric, or 0 if a subclass counts them in its own way."""
    count = getattr(metric, "num_inst", 0)
    return count if isinstance(count, (int, float, np.number)) else 0


def figure_of(metric: Any) -> float:
    """Returns what the metric's ``get`` reports, over the whole epoch if the metric has kept that.

    A Speedometer resets the sums that ``get`` reads, but not the epoch's totals. ``get_global``
    reads those totals, but it is wrong for a subclass with its own ``update`` or ``get``.
    """
    total = getattr(metric, "global_num_inst", 0)
    if count_of(metric) < total:
        metric = copy.copy(metric)
        metric.num_inst = total
        if isinstance(metric, metrics.PCC):
            metric.lcm = metric.gcm
        else:
            metric.sum_metric = metric.global_sum_metric
    figure = float(metric.get_name_value()[0][1])
    if isinstance(metric, _ACCURACIES) and count_of(metric):
        # If a subclass merely restates the accuracy, as a percentage or as an error rate, return
        # the plain accuracy, so that `as_errors` reads the figure the right way round.
        accuracy = float(metric.sum_metric / metric.num_inst)
        restated = 100 * accuracy, 1 - accuracy, 100 * (1 - accuracy)
        if any(math.isclose(figure, each, rel_tol=1e-5, abs_tol=1e-8) for each in restated):
            return accuracy
    return figure


def as_errors(metric: Any, *figures: float) -> list[float]:
    """Converts figures that `metric` has reported into errors, which are 0 for a perfect net.

    If any figure of a score is clearly above 1, all the figures are read as percentages.
    """
    if isinstance(metric, _SCORES):
        best = 100 if any(each > _HIGHEST_FRACTION for each in figures) else 1
        return [0.0 if each > best else 1 - each / best for each in figures]
    if isinstance(metric, metrics.Perplexity):
        return list(map(math.log, figures))
    return list(figures)


class ValidationWatch:
    """Tells from an Estimator's validation metrics whether it has validated again.

    Comparing figures is not enough, as two validations can give equal figures. So `mark_as_read`
    replaces each metric's count of samples with an equal float object, and remembers that object.
    Any later reset or update of the metric puts another object there, which `has_news` detects.
    """

    def __init__(self, watched: list[Any]) -> None:
        self._watched, self._first = watched, first_of(watched[0])
        self.mark_as_read()

    def mark_as_read(self) -> None:
        self._counts = [float(count_of(each)) for each in self._watched]
        for metric, count in zip(self._watched, self._counts):
            if count:
                metric.num_inst = count
        self._figure = self._own_figure()

    def _own_figure(self) -> float | None:
        """Returns the first metric's figure if that metric keeps no count in `num_inst`.

        Only a changed figure can show that such a metric was updated. Returns None if the metric
        does keep that count, or has no figure yet.
        """
        if count_of(self._first):
            return None
        try:
            figure = figure_of(self._first)
        except ZeroDivisionError:  # A user's metric may divide by zero while it is empty.
            return None
        return None if math.isnan(figure) else figure

    def has_news(self) -> bool:
        """Whether a validation has filled the metrics since the last `mark_as_read`."""
        pairs = zip(map(count_of, self._watched), self._counts)
        if any(count and count is not marked for count, marked in pairs):
            return True
        return self._own_figure() not in (None, self._figure)
