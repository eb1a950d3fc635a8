"""Figures for an AdaptiveSchedule, and a net that shows its rate."""

import json

from mxnet_dropblock import AdaptiveSchedule

from support.helpers import ROOT
from support.ramps import build, probe

# Training and validation error by epoch, in six runs on CIFAR that dropped nothing. A run's name
# holds its data, its net, its epochs and its number of images.
RUNS = json.loads((ROOT / "tests/rates/figures.json").read_text())
HEALTHY = [1] * 5  # the ratios of a run's first epochs, which give it a reference of 1


def shares_after(schedule, pairs):
    """The share after each pair of a training error and a validation error."""
    found = []
    for training, validation in pairs:
        schedule.update(training_error=training, validation_error=validation)
        found.append(schedule.share)
    return found


def shares(schedule, *ratios):
    return shares_after(schedule, ((ratio / 2, 0.5) for ratio in ratios))


def adaptive_net(*more, **keywords):
    schedule = AdaptiveSchedule(**keywords)
    return build(probe(ramp=None, schedule=schedule), *more), schedule
