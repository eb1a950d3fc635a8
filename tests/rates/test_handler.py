"""ScheduleHandler with an AdaptiveSchedule, in an Estimator and in Module.fit."""

import logging

from mxnet_dropblock import AdaptiveSchedule, ScheduleHandler

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib import estimator

from support.ramps import FROZEN, SHAPE, build, probe, trainer_for
from support.steering import shares

pytestmark = pytest.mark.filterwarnings("error:.*(AdaptiveSchedule|Recording)")

# A net with equal scores says 0, which is right for three training images and one of the others.
TRAINING_LABELS, VALIDATION_LABELS = np.float32([1, 0, 0, 0]), np.float32([1, 1, 1, 0])
FIGURES = [(0.25, 0.75)] * 3


class Recording(AdaptiveSchedule):
    """Keeps the figures that it is given."""

    def __init__(self, **keywords):
        super().__init__(**keywords)
        self.figures = []

    def update(self, *, training_error, validation_error):
        self.figures.append((training_error, validation_error))
        super().update(training_error=training_error, validation_error=validation_error)


class OwnUpdate(mx.metric.Accuracy):
    """Like most metrics that users write, it keeps no totals for the epoch."""

    def update(self, labels, scores):
        for label, score in zip(labels, scores):
            self.sum_metric += (score.argmax(1) == label).sum().asscalar()
            self.num_inst += len(label)


class Percent(mx.metric.Accuracy):
    def get(self):
        name, value = super().get()
        return name, 100 * value


class ErrorRate(mx.metric.Accuracy):
    def get(self):
        name, value = super().get()
        return name, 1 - value


class OwnCounts(mx.metric.Loss):
    """It never counts in `num_inst`, and its figure rises by 1 at each reset."""

    resets = 0

    def reset(self):
        super().reset()
        self.resets, self.losses = self.resets + 1, []

    def update(self, _, losses):
        self.losses.append(self.resets)

    def get(self):
        return self.name, sum(self.losses) / len(self.losses)


def loader(labels):
    return gluon.data.DataLoader(gluon.data.ArrayDataset(np.ones(SHAPE, "f"), labels), 2)


def make_estimator(schedule, metric=None, kind=estimator.Estimator):
    net = build(probe(ramp=None, schedule=schedule), nn.Dense(2, weight_initializer="zeros"))
    loss = gluon.loss.SoftmaxCrossEntropyLoss()
    fitter = kind(net, loss, metric, trainer=trainer_for(net), context=mx.cpu())
    fitter.logger.setLevel(logging.ERROR)
    return fitter


def fit_estimator(*how, epochs=3, validation=VALIDATION_LABELS, **periods):
    schedule = Recording(reference=1)
    fitter = make_estimator(schedule, *how)
    handlers, data = [ScheduleHandler(schedule)], None if validation is None else loader(validation)
    if periods:
        handlers.append(estimator.ValidationHandler(data, fitter.evaluate, **periods))
    fitter.fit(loader(TRAINING_LABELS), data, epochs, handlers)
    return schedule


@pytest.mark.parametrize("metric", [lambda: None, OwnUpdate, Percent, ErrorRate])
def test_an_estimator_steers_it(metric):
    schedule = fit_estimator(metric())
    assert schedule.figures == FIGURES and schedule.share == pytest.approx(1 - 1 / 2.7)


def test_an_estimator_steers_it_by_a_loss():
    figures = fit_estimator(mx.metric.Loss(), epochs=1).figures
    np.testing.assert_allclose(figures, [[np.log(2)] * 2], 1e-5)


def test_each_epoch_with_a_validation_makes_one_update():
    assert fit_estimator(epochs=5, epoch_period=2).position == 2
    assert fit_estimator(OwnCounts(), epochs=5, epoch_period=2).position == 2
    assert fit_estimator(epochs=12, epoch_period=None, batch_period=3).position == 8


def test_an_estimator_whose_fit_is_wrapped_steers_it(monkeypatch):
    original = estimator.Estimator.fit
    monkeypatch.setattr(estimator.Estimator, "fit", lambda *args: original(*args))
    assert fit_estimator().figures == FIGURES
    with pytest.raises(ValueError, match="needs validation data"):
        fit_estimator(validation=None)


def test_an_estimator_with_a_fit_of_its_own_steers_it():
    class OwnFit(estimator.Estimator):
        def fit(self, training, validation, epochs, handlers):
            (handler,) = handlers
            handler.train_begin(self)
            for _ in range(epochs):
                self.train_metrics[0].reset()
                for batch in training:
                    _, labels, scores, _ = self.batch_processor.fit_batch(self, batch)
                    self.train_metrics[0].update(labels, scores)
                self.evaluate(validation)
                handler.epoch_end(self)

    assert fit_estimator(None, OwnFit).figures == FIGURES


def test_an_estimator_that_cannot_steer_it_is_refused():
    with pytest.raises(ValueError, match="needs validation data"):
        fit_estimator(validation=None)
    with pytest.raises(ValueError, match="'training mine', a CustomMetric, should be high or low"):
        fit_estimator(mx.metric.CustomMetric(lambda *_: 0, "mine"))


def test_an_estimator_that_never_gets_to_a_validation_is_reported():
    with pytest.warns(UserWarning, match="has not been updated"):
        fit_estimator(epoch_period=5)


def test_a_second_fit_with_a_new_schedule_is_no_resume():
    schedule, data = Recording(), [*map(loader, (TRAINING_LABELS, VALIDATION_LABELS))]
    fitter = make_estimator(schedule)
    fitter.fit(*data, 1)
    fitter.fit(*data, 3, [ScheduleHandler(schedule)])
    assert schedule.figures == FIGURES


def test_an_estimator_that_resumes_with_a_new_schedule_is_reported(tmp_path):
    def fit(schedule, epochs):
        saving = estimator.CheckpointHandler(str(tmp_path), resume_from_checkpoint=True)
        data = map(loader, (TRAINING_LABELS, VALIDATION_LABELS))
        make_estimator(schedule).fit(*data, epochs, [ScheduleHandler(schedule), saving])

    fit(AdaptiveSchedule(), 2)
    with pytest.warns(UserWarning, match="has taken 4 steps.* is new.*load_state") as caught:
        fit(AdaptiveSchedule(), 4)
    assert sum("AdaptiveSchedule" in str(each.message) for each in caught) == 1
    fit(AdaptiveSchedule(reference=1), 6)


def classifier_with(schedule):
    features = probe(ramp=None, schedule=schedule)(mx.sym.var("data"))
    return mx.sym.SoftmaxOutput(mx.sym.FullyConnected(features, num_hidden=2), name="softmax")


def fit_module(schedule=None, symbol=None, has_eval_end=True, frequent=2, **options):
    schedule = schedule or Recording()
    handler = ScheduleHandler(schedule)
    mx.mod.Module(classifier_with(schedule) if symbol is None else symbol).fit(
        *(
            mx.io.NDArrayIter(np.ones(SHAPE), each, 1)
            for each in (TRAINING_LABELS, VALIDATION_LABELS)
        ),
        **{"num_epoch": 3, **options},
        initializer=mx.init.Zero(),
        optimizer_params=FROZEN,
        batch_end_callback=[mx.callback.Speedometer(1, frequent), handler],
        eval_end_callback=handler.eval_end if has_eval_end else None,
    )
    return schedule


@pytest.mark.parametrize("frequent", [2, 3])
@pytest.mark.parametrize(
    "metric", [lambda: "acc", mx.metric.Accuracy, lambda: ["acc", "ce"], Percent, ErrorRate]
)
def test_module_fit_steers_it_by_the_whole_epoch(metric, frequent):
    assert fit_module(eval_metric=metric(), frequent=frequent).figures == FIGURES


def test_a_metric_with_no_totals_gives_its_last_figure():
    assert fit_module(eval_metric=OwnUpdate(), frequent=50).figures == FIGURES
    # Here the Speedometer resets the metric after the last batch, before the handler reads it.
    figures = fit_module(eval_metric=OwnUpdate(), frequent=3).figures
    np.testing.assert_allclose(figures, [(1 / 3, 0.75)] * 3, 1e-6)


@pytest.mark.parametrize(
    "make", [lambda: mx.metric.PearsonCorrelation(average="micro"), mx.metric.PCC]
)
def test_a_correlation_is_read_over_the_whole_epoch(make):
    schedule, (metric, control) = Recording(), (make(), make())
    handler = ScheduleHandler(schedule)
    for number, scores in enumerate(([0, 1, 1, 1], [0, 1, 0, 1])):
        for each in (metric, control):
            each.update([mx.nd.array([0, 1, 0, 1])], [mx.nd.array(scores)])
        metric.reset_local()
        handler(mx.model.BatchEndParam(0, number, metric, None))
    handler.eval_end(mx.model.BatchEndParam(0, 2, control, None))
    assert schedule.figures == [(pytest.approx(1 - 0.6**0.5),) * 2]


def test_a_loaded_module_whose_layers_lack_the_schedule_is_reported_once():
    saved = AdaptiveSchedule(reference=1)
    shares(saved, 0.5, 0.5)
    symbol = mx.sym.load_json(classifier_with(saved).tojson())
    with pytest.warns(UserWarning, match="no layer of this Module has Recording") as caught:
        fit_module(symbol=symbol)
    assert sum("Recording" in str(each.message) for each in caught) == 1


def test_a_module_that_resumes_with_a_new_schedule_is_reported_once():
    with pytest.warns(UserWarning, match="fit began at epoch 2.* is new.*load_state") as caught:
        fit_module(begin_epoch=2, num_epoch=6)
    assert sum("Recording" in str(each.message) for each in caught) == 1
    assert fit_module(Recording(reference=1), begin_epoch=2, num_epoch=5).share > 0.5
    assert fit_module(fit_module(), begin_epoch=3, num_epoch=5).position == 5


def test_a_fit_that_cannot_steer_it_says_so():
    with pytest.warns(UserWarning, match="eval_end_callback"):
        fit_module(has_eval_end=False)
    with pytest.raises(ValueError, match="got Accuracy and CrossEntropy"):
        fit_module(validation_metric="ce")
