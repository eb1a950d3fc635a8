"""Each usual mistake with an AdaptiveSchedule is reported once, and an ordinary run never is."""

import copy
import warnings

from mxnet_dropblock import AdaptiveSchedule, load_state, save_state

import mxnet as mx
import pytest

from support.ramps import SHAPE, train, trainer_for
from support.steering import RUNS, adaptive_net, shares_after

EVERY_RUN = {name: pairs for group in RUNS.values() for name, pairs in group.items()}


def copy_of(net):
    twin = copy.deepcopy(net)
    twin.initialize(force_reinit=True)  # Autograd does not know the copies of parameters.
    return twin


def warnings_of(net, schedule, pairs, steps=2):
    """Trains and validates for each pair, and updates the schedule unless that pair is None."""
    trainer = trainer_for(net)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for pair in pairs:
            train(net, trainer, steps)
            net(mx.nd.ones(SHAPE))
            shares_after(schedule, [pair] if pair else [])
    return [str(each.message) for each in caught if each.category is UserWarning]


@pytest.mark.parametrize("name", EVERY_RUN)
def test_an_ordinary_run_gets_no_warning(name):
    assert warnings_of(*adaptive_net(), EVERY_RUN[name][:12]) == []


@pytest.mark.parametrize(
    "pairs",
    [
        [(4, 50), (3.6, 3.7), (3.3, 3.3)],  # BatchNorm's statistics are young in the first epoch.
        [(900, 9), (8, 7), (6, 6)],  # A detector's loss is huge in its first steps.
        [*[None] * 4, (0.5, 0.5)] * 4,  # Only every fifth validation makes an update.
    ],
)
def test_nor_does_one_that_begins_oddly(pairs):
    assert warnings_of(*adaptive_net(), pairs) == []


def test_nor_does_a_net_that_predicts_at_every_step():
    assert warnings_of(*adaptive_net(), [None] * 20, steps=1) == []


@pytest.mark.parametrize("name", EVERY_RUN)
@pytest.mark.parametrize("best", [1, 100])
def test_accuracies_are_reported(name, best):
    pairs = [(best * (1 - a), best * (1 - b)) for a, b in EVERY_RUN[name][:8]]
    (message,) = warnings_of(*adaptive_net(), pairs)
    assert "give 1 - accuracy" in message


def test_accuracies_that_dip_a_little_are_reported_too():
    pairs = [(each, each - 0.01) for each in (0.9, 0.97, 0.98, 0.979, 0.99)]
    assert "give 1 - accuracy" in warnings_of(*adaptive_net(), pairs)[0]


@pytest.mark.parametrize("pair", [(0.4, 45), (40, 0.45), (6.4, 0.45), (0.02, 0.4)])
def test_first_figures_that_are_far_apart_are_reported(pair):
    (message,) = warnings_of(*adaptive_net(), [pair] * 8)
    assert "same units" in message and "load_state" in message and "reference=1" in message


def test_either_remedy_for_a_resumed_run_ends_that_warning(tmp_path):
    overfit = [(0.02, 0.4)] * 6
    assert warnings_of(*adaptive_net(reference=1), overfit) == []
    net, schedule = adaptive_net()
    warnings_of(net, schedule, [(0.5, 0.5)])
    save_state(net, tmp_path / "state")
    net, schedule = adaptive_net()
    load_state(net, tmp_path / "state")
    assert warnings_of(net, schedule, overfit) == []


def test_a_copy_that_the_updates_never_reach_is_reported(hybridize):
    template, schedule = adaptive_net()
    (message,) = warnings_of(hybridize(copy_of(template)), schedule, [(0.5, 0.5)] * 6)
    assert "none of its layers has trained" in message and "dropblock_layers" in message


def test_so_is_a_copy_that_takes_over_in_mid_run():
    net, schedule = adaptive_net()
    assert warnings_of(net, schedule, [(0.5, 0.5)] * 4) == []
    (message,) = warnings_of(copy_of(net), schedule, [(0.5, 0.5)] * 3)
    assert "none of its layers has trained" in message


def test_layers_that_a_script_has_set_to_0_are_reported():
    net, schedule = adaptive_net()
    net[1].p = 0
    (message,) = warnings_of(net, schedule, [(0.5, 0.5)] * 6)
    assert "has p=0" in message


def test_forgotten_updates_are_reported(hybridize):
    net, schedule = adaptive_net()
    (message,) = warnings_of(hybridize(net), schedule, [None] * 12)
    assert "has not been updated" in message


def test_so_are_those_of_a_copy_that_was_made_in_mid_run():
    net, schedule = adaptive_net()
    assert warnings_of(net, schedule, [(0.5, 0.5)] * 3) == []
    (message,) = warnings_of(copy_of(net), schedule, [None] * 12)
    assert "has not been updated" in message


def test_so_are_those_of_a_long_run_that_never_validates(monkeypatch):
    assert AdaptiveSchedule._PATIENCE > 10_000
    monkeypatch.setattr(AdaptiveSchedule, "_PATIENCE", 3)
    (message,) = warnings_of(*adaptive_net(), [None], steps=8)
    assert "has not been updated" in message
