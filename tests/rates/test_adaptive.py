"""AdaptiveSchedule, in a loop of one's own, an Estimator and Module.fit."""

import copy
import json
import logging
import pickle

from mxnet_dropblock import AdaptiveSchedule, ScheduleHandler, load_state, save_state

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib import estimator

from support.ramps import FROZEN, SHAPE, build, differentiate, probe, rates_of, train, trainer_for

pytestmark = pytest.mark.filterwarnings("error:.*AdaptiveSchedule")


def shares(schedule, *ratios):
    found = []
    for ratio in ratios:
        schedule.update(training_error=ratio / 2, validation_error=0.5)
        found.append(schedule.share)
    return found


def test_the_rule():
    rising = shares(AdaptiveSchedule(), *[0.95] * 3, *[0.25] * 4, *[0.85] * 3)
    assert rising == pytest.approx([0, 0, 0, 0, 0.075, 0.15, 0.225, 0.3, 0.285, 0.27])
    assert shares(AdaptiveSchedule(goal=0.5, gain=0.1), *[0.25] * 4) == pytest.approx(
        [0, 0, 0.5, 0.525]
    )


def test_an_underfit_net_gets_nothing():
    assert shares(AdaptiveSchedule(), *[0.9] * 100) == [0] * 100


def test_the_share_falls_fast_once_training_is_no_better():
    assert shares(AdaptiveSchedule(), *[0] * 5, *[1.2] * 4)[-5:] == [1, 1, 0.5, 0.25, 0.125]


@pytest.mark.parametrize("freak", [0, 50])
@pytest.mark.parametrize("epoch", range(6))
def test_one_freak_figure_changes_nothing(freak, epoch):
    ratios = [0.6] * 8
    steady = shares(AdaptiveSchedule(), *ratios)
    ratios[epoch] = freak
    assert shares(AdaptiveSchedule(), *ratios) == steady


def test_a_run_that_saved_only_its_weights_catches_up():
    assert shares(AdaptiveSchedule(), 0.1, 0.1, 0.1)[-1] == pytest.approx(1 - 0.1 / 0.75)


@pytest.mark.parametrize(
    "form", [np.float32, np.array, lambda x: mx.nd.array([[x]]), lambda x: mx.np.array(x)]
)
def test_a_figure_may_be_an_array_of_one_element(form):
    schedule = AdaptiveSchedule()
    for _ in range(3):
        schedule.update(training_error=form(0.375), validation_error=form(1))
    assert schedule.share == 0.5


@pytest.mark.parametrize("bad", [-1, "0.3", None, True, [0.3], np.ones(2), 1j])
@pytest.mark.parametrize("name", ["training_error", "validation_error"])
def test_a_bad_figure_is_refused_and_changes_nothing(name, bad):
    schedule = AdaptiveSchedule()
    shares(schedule, *[0.375] * 3)
    with pytest.raises(ValueError, match=f"{name} must be one number from 0 up.* got "):
        schedule.update(**{"training_error": 0.1, "validation_error": 0.5, name: bad})
    assert (schedule.share, schedule.position) == (0.5, 3)


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf")])
def test_a_figure_that_is_not_finite_earns_a_warning(bad):
    schedule = AdaptiveSchedule()
    shares(schedule, *[0.375] * 3)
    with pytest.warns(UserWarning, match=f"validation_error is {bad}.* keeps its share of 0.5"):
        schedule.update(training_error=0.1, validation_error=bad)
    assert (schedule.share, schedule.position) == (0.5, 3)


def test_errors_of_0_are_no_evidence():
    schedule = AdaptiveSchedule()
    for training in (0, 0, 0.1, 0):
        schedule.update(training_error=training, validation_error=0)
    assert schedule.share == 0


@pytest.mark.parametrize(
    "call",
    [
        lambda schedule: schedule.update(0.1, 0.5),
        lambda schedule: schedule.step(),
        lambda schedule: schedule.follow(None),
        lambda schedule: setattr(schedule, "position", 5),
    ],
)
def test_only_an_update_by_keyword_moves_it(call):
    with pytest.raises(TypeError, match="update"):
        call(AdaptiveSchedule())


def adaptive_net(*more):
    schedule = AdaptiveSchedule()
    return build(probe(ramp=None, schedule=schedule), *more), schedule


def test_the_masks_follow_and_no_graph_is_rebuilt(ctx, hybridize):
    net, schedule = adaptive_net()
    outputs = [differentiate(hybridize(net))]
    graph = net._cached_op
    for _ in range(2):
        shares(schedule, *[0.375] * 3)
        outputs.append(differentiate(net))
    assert rates_of(outputs) == [0, 0.2, 0.2675] and net._cached_op is graph


def test_states_copies_and_pickles_carry_on_exactly(tmp_path):
    (net, schedule), (other, loaded), file = adaptive_net(), adaptive_net(), tmp_path / "state"
    shares(schedule, 0.7, 0.3, 0.61, 0.2)
    save_state(net, file)
    load_state(other, file)
    copies = loaded, copy.deepcopy(net)[1].schedule, pickle.loads(pickle.dumps(schedule))
    assert [shares(each, 0.4, 0.9) for each in copies] == [shares(schedule, 0.4, 0.9)] * 3


@pytest.mark.parametrize(
    "spoilt", [{"share": 2}, {"ratios": [0.5]}, {"ratios": [0.5, None, 0.5]}, {"position": -1}]
)
def test_a_spoilt_state_changes_nothing(tmp_path, spoilt):
    (net, schedule), file = adaptive_net(), tmp_path / "state"
    shares(schedule, *[0.375] * 3)
    save_state(net, file)
    state = json.loads(file.read_text())
    state["layers"]["1"].update(spoilt)
    file.write_text(json.dumps(state))
    net, schedule = adaptive_net()
    with pytest.raises(ValueError, match=r"of layer '1' must be"):
        load_state(net, file)
    assert (schedule.share, schedule.position) == (0, 0)


def test_a_schedule_that_is_never_updated_is_reported_once(monkeypatch):
    assert AdaptiveSchedule._PATIENCE > 10_000
    monkeypatch.setattr(AdaptiveSchedule, "_PATIENCE", 3)
    net, _ = adaptive_net()
    with pytest.warns(UserWarning, match="has not been updated") as caught:
        train(net, trainer_for(net), 8)
    assert sum("has not been updated" in str(each.message) for each in caught) == 1


class Recording(AdaptiveSchedule):
    """Keeps the figures that it is given."""

    def __init__(self):
        super().__init__()
        self.figures = []

    def update(self, *, training_error, validation_error):
        self.figures.append((training_error, validation_error))
        super().update(training_error=training_error, validation_error=validation_error)


# A net with equal scores says 0, which is right for three training images and one of the others.
TRAINING_LABELS, VALIDATION_LABELS = np.float32([1, 0, 0, 0]), np.float32([1, 1, 1, 0])


def loader(labels):
    return gluon.data.DataLoader(gluon.data.ArrayDataset(np.ones(SHAPE, "f"), labels), 2)


def fit_estimator(metric, epochs=3, validation=VALIDATION_LABELS, period=None):
    schedule = Recording()
    net = build(probe(ramp=None, schedule=schedule), nn.Dense(2, weight_initializer="zeros"))
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    fitter = estimator.Estimator(net, loss, metric, trainer=trainer_for(net), context=mx.cpu())
    fitter.logger.setLevel(logging.ERROR)
    handlers, data = [ScheduleHandler(schedule)], None if validation is None else loader(validation)
    if period:
        handlers.append(estimator.ValidationHandler(data, fitter.evaluate, epoch_period=period))
    fitter.fit(loader(TRAINING_LABELS), data, epochs, handlers)
    return schedule


def test_an_estimator_steers_it():
    schedule = fit_estimator(None)
    assert schedule.figures == [(0.25, 0.75)] * 3 and schedule.share == pytest.approx(5 / 9)
    np.testing.assert_allclose(fit_estimator(mx.metric.Loss(), 1).figures, [[np.log(2)] * 2], 1e-5)


def test_an_estimator_that_seldom_validates_gives_no_stale_figure():
    assert fit_estimator(None, 5, period=2).position == 2


def test_an_estimator_that_cannot_steer_it_is_refused():
    with pytest.raises(ValueError, match="needs validation data"):
        fit_estimator(None, validation=None)
    with pytest.raises(ValueError, match="'training mine', a CustomMetric, should be high or low"):
        fit_estimator(mx.metric.CustomMetric(lambda *_: 0, "mine"))


def fit_module(has_eval_end=True, **options):
    schedule = Recording()
    handler, features = (
        ScheduleHandler(schedule),
        probe(ramp=None, schedule=schedule)(mx.sym.var("data")),
    )
    symbol = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(features, num_hidden=2), name="softmax")
    mx.mod.Module(symbol).fit(
        *(
            mx.io.NDArrayIter(np.ones(SHAPE), each, 1)
            for each in (TRAINING_LABELS, VALIDATION_LABELS)
        ),
        num_epoch=3,
        initializer=mx.init.Zero(),
        optimizer_params=FROZEN,
        batch_end_callback=[mx.callback.Speedometer(1, 2), handler],
        eval_end_callback=handler.eval_end if has_eval_end else None,
        **options,
    )
    return schedule


@pytest.mark.parametrize("metric", [lambda: "acc", mx.metric.Accuracy, lambda: ["acc", "ce"]])
def test_module_fit_steers_it_by_the_whole_epoch(metric):
    assert fit_module(eval_metric=metric()).figures == [(0.25, 0.75)] * 3


@pytest.mark.parametrize("ratio", [0, 0.5, 1])
def test_a_loaded_module_whose_layers_lack_the_schedule_is_reported_once(tmp_path, ratio):
    saved = AdaptiveSchedule()
    shares(saved, *[ratio] * 3)
    features = probe(ramp=None, schedule=saved)(mx.sym.var("data"))
    symbol = mx.sym.SoftmaxOutput(mx.sym.FullyConnected(features, num_hidden=2), name="softmax")
    symbol.save(str(tmp_path / "symbol.json"))
    module = mx.mod.Module(mx.sym.load(str(tmp_path / "symbol.json")))
    data = mx.io.NDArrayIter(np.ones(SHAPE), TRAINING_LABELS, 1)
    with pytest.warns(UserWarning, match="no layer of this Module has Adaptive") as caught:
        module.fit(data, num_epoch=1, batch_end_callback=ScheduleHandler(AdaptiveSchedule()))
    assert sum("no layer" in str(each.message) for each in caught) == 1


def test_a_fit_that_cannot_steer_it_says_so():
    with pytest.warns(UserWarning, match="eval_end_callback"):
        fit_module(has_eval_end=False)
    with pytest.raises(ValueError, match="got Accuracy and CrossEntropy"):
        fit_module(validation_metric="ce")
