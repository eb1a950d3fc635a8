"""A ramp in a Gluon net that is resumed, copied or imported."""

import copy
import logging
import pickle

from mxnet_dropblock import (
    LinearSchedule,
    load_state,
    save_state,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib import estimator

from support.helpers import noise
from support.ramps import FROZEN, SHAPE, build, differentiate, probe, rates_of, train, trainer_for

pytestmark = pytest.mark.filterwarnings("error:DropBlock")


def test_states_resume_on_another_device(tmp_path):
    """MXNet's own count stalls there."""
    net, file = build(probe(ramp=8)), str(tmp_path / "states")
    trainer = trainer_for(net)
    train(net, trainer, 3)
    trainer.save_states(file)
    with mx.cpu(1):
        net = build(probe(ramp=8))
        trainer = trainer_for(net)
        for _ in range(2):  # the second time it rolls back, to the count that the optimizer has
            trainer.load_states(file)
            assert train(net, trainer, 3) == [0.15, 0.2, 0.25]


def test_the_position_is_set_without_the_optimizer(tmp_path):
    net, other = build(probe(ramp=8)), build(probe(ramp=8))
    trainer = trainer_for(net, begin_num_update=1)
    assert isinstance(net[1].schedule, LinearSchedule)
    net[1].schedule.position = 4
    assert train(net, trainer, 2) == [0.2, 0.25] and trainer.optimizer.num_update == 3
    save_state(net, tmp_path / "state.json")
    load_state(other, tmp_path / "state.json")
    assert train(other, trainer_for(other)) == [0.3]
    assert copy.deepcopy(net)[1].schedule.position == 6


@pytest.mark.parametrize("order", [1, -1])
def test_a_saved_position_stands_whenever_the_trainers_states_load(tmp_path, order):
    net, states, state = build(probe(ramp=8)), str(tmp_path / "states"), tmp_path / "state.json"
    for trainer in (trainer_for(net), trainer_for(net)):
        train(net, trainer, 2)
    trainer.save_states(states)
    save_state(net, state)
    net = build(probe(ramp=8))
    trainer = trainer_for(net)
    for load in [lambda: trainer.load_states(states), lambda: load_state(net, state)][::order]:
        load()
    assert train(net, trainer, 2) == [0.2, 0.25]
    trainer.load_states(states)  # Once the run has gone on, this rolls it back.
    assert train(net, trainer) == [0.1]


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_follows_its_own_trainer(twin):
    net = build(probe())
    trainer = trainer_for(net)
    train(net, trainer)
    other, its_trainer = twin((net, trainer))
    train(net, trainer, 2)
    assert other[1].rate == pytest.approx(0.1) and its_trainer.optimizer.num_update == 1
    other.initialize(mx.init.Constant(1 / 8), force_reinit=True)
    assert train(other, trainer_for(other), 2) == [0.1, 0.2]
    assert train(net, trainer) == [0.3]


@pytest.mark.parametrize("update_on_kvstore", [False, True])
def test_it_resumes_from_a_trainers_states_on_two_contexts(hybridize, tmp_path, update_on_kvstore):
    contexts, file = [mx.cpu(0), mx.cpu(1)], str(tmp_path / "states")

    def start():
        net = hybridize(build(probe(), ctx=contexts))
        parameters = net.collect_params()
        return net, gluon.Trainer(parameters, "sgd", FROZEN, update_on_kvstore=update_on_kvstore)

    def step(net, trainer):
        outputs = [differentiate(net, ctx) for ctx in contexts]
        trainer.step(1)
        return rates_of(outputs)

    net, trainer = start()
    assert [step(net, trainer) for _ in range(2)] == [[0, 0], [0.1, 0.1]]
    trainer.save_states(file)
    net, trainer = start()
    trainer.load_states(file)
    assert [step(net, trainer) for _ in range(2)] == [[0.2, 0.2], [0.3, 0.3]]


def test_an_estimator_resumes_from_its_checkpoint(tmp_path):
    def fit(epochs):
        net = build(probe(ramp=8), nn.Dense(2, in_units=512))
        data = gluon.data.DataLoader(gluon.data.ArrayDataset(noise(SHAPE), np.zeros(4, "f")), 2)
        saver = estimator.CheckpointHandler(str(tmp_path), resume_from_checkpoint=True)
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        fitter = estimator.Estimator(net, loss, context=mx.cpu())
        fitter.logger.setLevel(logging.ERROR)
        fitter.fit(data, epochs=epochs, event_handlers=[saver])
        return net[1].rate, fitter.trainer.optimizer.num_update

    assert fit(1) == (pytest.approx(0.1), 2)
    rate, updates = fit(3)
    assert updates > 4 and rate == pytest.approx(0.05 * updates)


def test_an_imported_net_follows_its_new_trainer(hybridize, tmp_path):
    net, path = build(probe()), str(tmp_path / "net")
    net.hybridize()
    train(net, trainer_for(net), 3)
    net.export(path)
    symbol = mx.sym.load(f"{path}-symbol.json")
    for expected in ([0, 0.1], [0.2, 0.3]):  # the second block has the first one's layer
        loaded = hybridize(gluon.SymbolBlock(symbol, mx.sym.var("data")))
        loaded.initialize(mx.init.Constant(1 / 8))
        assert train(loaded, trainer_for(loaded), 2) == expected
