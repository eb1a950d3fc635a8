"""Files that the second and third releases wrote, and today's that must go on opening."""

import json
import pickle

from mxnet_dropblock import (
    AdaptiveSchedule,
    DropBlock,
    LinearSchedule,
    add_dropblock,
    dropblock_layers,
    load_state,
    remove_dropblock,
    save_state,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from support.helpers import GOLDEN, in_training
from support.nets import about, chain, zeros_in, zoo_units_in_one_container

RUN = GOLDEN / "run-v3"  # a run with a ramp of 8 that was stopped after four steps
EXPECTED = json.loads((RUN / "expected.json").read_text())
IMAGES = np.random.RandomState(0).normal(size=(4, 3, 12, 12))
SHAPE = (16, 3, 16, 16)


def next_steps(net, trainer):
    outputs = []
    for _ in range(2):
        with autograd.record():
            y = net(mx.nd.array(IMAGES))
        y.backward()
        outputs.append(y.asnumpy())
        trainer.step(4)
    return outputs


def test_a_ramp_resumes_from_its_trainers_count(hybridize):
    kinds = {
        "auto": (vision.ResNetV1, vision.BasicBlockV1),
        "paper": (vision.ResNetV2, vision.BottleneckV2),
    }
    kind, unit = kinds[EXPECTED["recipe"]]
    net = kind(unit, [2, 2], [8, 8, 16], classes=3, thumbnail=True, prefix="net_")
    add_dropblock(hybridize(net), p=0.4, recipe=EXPECTED["recipe"], ramp=8, seed=9)
    net.load_parameters(str(RUN / "net.params"))
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    trainer.load_states(str(RUN / "trainer.states"))
    load_state(net, RUN / "state.json")
    np.testing.assert_allclose(next_steps(net, trainer), EXPECTED["next_steps"], 2e-3, 2e-4)


def test_a_pickled_ramp_takes_its_trainers_count():
    net, trainer = pickle.loads((RUN / "net.pickle").read_bytes())
    (schedule,) = {layer.schedule for layer in dropblock_layers(net)}
    assert schedule.position == 4
    trainer.step(1, ignore_stale_grad=True)
    assert schedule.position == 5


def small(version, **options):
    kind, unit = (getattr(vision, f"{name}V{version}") for name in ("ResNet", "BasicBlock"))
    net = kind(unit, [1, 2], [4, 4, 8], classes=2, thumbnail=True, prefix="net_")
    return net, add_dropblock(net, 0.4, 2, seed=3, **options)


@pytest.mark.filterwarnings("error:.*other default places")
@pytest.mark.parametrize("version", [1, 2])
def test_a_resnets_state_finds_the_layers_on_its_shortcuts(version):
    file = GOLDEN / f"resnet{version}-state-v1.json"
    net, layers = small(version, recipe="paper")
    load_state(net, file)
    assert [layer._record.progress.next_call() for layer in layers] == [1] * 9
    with pytest.raises(ValueError, match="recipe='paper'"):
        load_state(small(version)[0], file)


def test_a_state_of_a_net_that_was_staged_by_its_container():
    net, schedule = zoo_units_in_one_container(), LinearSchedule(8)
    add_dropblock(net, schedule=schedule, seed=1)
    with pytest.warns(UserWarning, match="other default places.* 4 layers that remain"):
        load_state(net, GOLDEN / "one-container-state-v1.json")
    assert schedule.position == 5


def test_a_pickled_resnet_keeps_the_layers_that_stood_for_projections():
    pickled, expected = pickle.loads((GOLDEN / "shortcuts-v3.pickle").read_bytes())
    net, x = pickle.loads(pickled), mx.nd.arange(384).reshape(2, 3, 8, 8).sin()
    assert b"_migration" not in pickle.dumps(net)
    np.testing.assert_allclose(in_training(net, x), expected, 2e-3, 2e-4)
    assert len(remove_dropblock(net)) == 9 and not dropblock_layers(net)


def dropped_by(module):
    module.forward(mx.io.DataBatch([mx.nd.ones(SHAPE)]), is_train=True)
    return zeros_in(module.get_outputs()[0])


def test_a_modules_rate_that_was_a_state_loads_with_its_value():
    symbol, weights, states = mx.model.load_checkpoint(str(RUN / "offered"), 0)
    (name,) = states
    features = mx.sym.Convolution(mx.sym.var("data"), kernel=(3, 3), num_filter=16, name="c")
    rebuilt = DropBlock(0.1, 3, prefix=name[: -len("rate")])(mx.sym.sigmoid(features))
    for graph, given in ((symbol, states), (symbol, {}), (rebuilt, states)):
        module = mx.mod.Module(graph, label_names=None)
        module.bind([("data", SHAPE)])
        module.set_params(weights, given)
        assert dropped_by(module) == about(0.3)
    module = mx.mod.Module.load(str(RUN / "offered"), 0, label_names=None)
    module.bind([("data", SHAPE)])
    assert dropped_by(module) == about(0.3)


def test_binding_fills_a_rate_that_only_the_state_holds():
    document = json.loads((RUN / "offered-symbol.json").read_text())
    del document["nodes"][-1]["attrs"]["p"]  # as if it had never been assigned
    executor = mx.sym.load_json(json.dumps(document)).simple_bind(mx.cpu(), data=SHAPE)
    assert zeros_in(executor.forward(is_train=True)[0]) == about(0.1)


def test_a_pickled_layer_loses_that_state():
    layer = pickle.loads((RUN / "offered.pickle").read_bytes())
    assert layer.p == 0.3 and b"_migration" not in pickle.dumps(layer)


@pytest.mark.parametrize(("objects", "state", "reference"), [(4, 2, 1), (5, 3, 0.9**3)])
def test_the_golden_files_of_a_ramp_and_an_adaptive_schedule(tmp_path, objects, state, reference):
    pickled, trainer = pickle.loads((GOLDEN / f"objects-v{objects}.pickle").read_bytes())
    adaptive, file = DropBlock(0.2, 2, schedule=AdaptiveSchedule()), GOLDEN / f"net-v{state}.json"
    built = chain(nn.Conv2D(2, 1), DropBlock(0.4, 2, ramp=8, seed=1), adaptive)
    load_state(built, file)
    expected = {**json.loads(file.read_text()), "version": 3}
    expected["layers"]["2"]["reference"] = reference
    for net in (built, pickled):
        assert [net[1].rate, net[2].rate] == pytest.approx([0.15, 0.1])
        save_state(net, tmp_path / "state.json")
        assert json.loads((tmp_path / "state.json").read_text()) == expected
    trainer.step(1, ignore_stale_grad=True)
    assert pickled[1].rate == pytest.approx(0.2)
