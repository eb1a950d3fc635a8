"""Files that the first release wrote."""

import json
import pickle

from mxnet_dropblock import (
    DropBlock,
    LinearSchedule,
    add_dropblock,
    dropblock_layers,
    load_state,
    remove_dropblock,
    upgrade_checkpoint,
)
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from support import reference
from support.helpers import GOLDEN, differentiate, import_golden, in_training, runnable
from support.nets import about, chain, dropped, wrapped

RUN = GOLDEN / "run-v1"  # a run that was stopped after four steps
EXPECTED = json.loads((RUN / "expected.json").read_text())
IMAGES = np.random.RandomState(0).normal(size=(4, 3, 12, 12))


def resnet(units=(1, 2)):
    kinds = [(vision.ResNetV1, vision.BasicBlockV1), (vision.ResNetV2, vision.BottleneckV2)]
    kind, unit = kinds[EXPECTED["version"] - 1]
    net = kind(unit, list(units), [8, 8, 16], classes=3, thumbnail=True, prefix="net_")
    add_dropblock(net, p=0.4, block_size=3, schedule=LinearSchedule(8), seed=5, recipe="paper")
    return net


def step(net, trainer=None):
    with autograd.record():
        y = net(mx.nd.array(IMAGES))
    y.backward()
    output = y.asnumpy()
    if trainer:
        trainer.step(4)
    return output


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=2e-4)


def upgraded(net, file, folder):
    upgrade_checkpoint(net, file, folder / "upgraded")
    return str(folder / "upgraded")


def test_a_run_resumes(hybridize, tmp_path):
    net = hybridize(resnet())
    net.load_parameters(str(RUN / "net.params"))
    load_state(net, RUN / "state.json")
    trainer = gluon.Trainer(net.collect_params(), EXPECTED["optimizer"])
    trainer.load_states(upgraded(net, RUN / "trainer.states", tmp_path))
    assert_close([step(net, trainer) for _ in range(2)], EXPECTED["next_steps"])


def test_a_dictionary_loads():
    net = resnet()
    net.collect_params().load(str(RUN / "dictionary.params"))
    assert_close(net(mx.nd.array(IMAGES)).asnumpy(), EXPECTED["prediction"])


def test_an_export_trains_at_its_rate():
    symbol = runnable(mx.sym.load(str(RUN / "export-symbol.json")))
    net = gluon.SymbolBlock(symbol, mx.sym.var("data"))
    net.collect_params().load(str(RUN / "export-0000.params"))
    assert_close(step(net), EXPECTED["next_steps"][0])
    assert [layer.p for layer in dropblock_layers(net)][-1] == 0.2


def test_initializing_an_export_keeps_its_rate():
    net = import_golden("seeded-v1", mx.cpu())
    net.initialize(force_reinit=True)
    assert dropped(net) == about(0.25)


def test_a_pickle_drops_on_and_has_no_hidden_parameters(hybridize):
    net = pickle.loads((RUN / "net.pickle").read_bytes())
    assert list(net.collect_params()) == list(resnet().collect_params())
    assert repr(net).count("DropBlock(") == len(dropblock_layers(net)) > 0
    twin = hybridize(pickle.loads(pickle.dumps(net)))
    for each in (net, twin):
        assert_close(in_training(each, mx.nd.array(IMAGES)), EXPECTED["next_steps"][0])
    assert remove_dropblock(net) and not dropblock_layers(net)


def test_a_wrapped_checkpoint_loads(tmp_path):
    net = wrapped(resnet())
    net.load_parameters(upgraded(net, RUN / "wrapped.params", tmp_path))
    assert_close(net(mx.nd.array(IMAGES)).asnumpy(), EXPECTED["prediction"])


@pytest.mark.parametrize("name", ["net.params", "dictionary.params", "export-0000.params"])
def test_a_file_that_needs_nothing_is_copied(tmp_path, name):
    upgraded(resnet(), RUN / name, tmp_path)
    assert (tmp_path / "upgraded").read_bytes() == (RUN / name).read_bytes()


@pytest.mark.parametrize("name", ["trainer.states", "wrapped.params"])
def test_upgrading_twice_and_in_place_does_no_harm(tmp_path, name):
    net, file = wrapped(resnet()), tmp_path / "upgraded"
    upgrade_checkpoint(net, RUN / name, file)
    once = file.read_bytes()
    upgrade_checkpoint(net, file, file)
    assert file.read_bytes() == once != (RUN / name).read_bytes()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("trainer.states", "optimizer states do not fit"),
        ("wrapped.params", "it lacks the net's parameter"),
        ("net.params", "the net has no parameter"),
        ("state.json", "neither parameters nor a Trainer's states"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, name, message):
    with pytest.raises(ValueError, match=f"cannot upgrade .*{name}: .*{message}"):
        upgraded(wrapped(resnet((2, 2))), RUN / name, tmp_path)
    assert not list(tmp_path.iterdir())


def three_layers():
    """The net of block-v1 and objects-v1.pickle, at position 2 of its schedule."""
    schedule, net = LinearSchedule(4), nn.HybridSequential()
    with net.name_scope():
        stage = nn.HybridSequential()
        with stage.name_scope():
            stage.add(nn.Conv2D(8, 1, in_channels=8))
        net.add(stage, nn.Activation("sigmoid"), DropBlock(0.25, 3, seed=1))
    add_dropblock(net, 0.5, 3, schedule, after=["0", "1"], seed=2)
    schedule.position = 2
    return net


def assert_keeps(net, call, middle_rate=0.25):
    """The sigmoid hides the first layer's zeros."""
    shape, middle_seed = (2, 8, 10, 10), reference.sequence_key(2, 1)
    kept = reference.mask(shape, reference.sequence_key(1, call), p=0.25)
    kept = kept & reference.mask(shape, reference.sequence_key(middle_seed, call), p=middle_rate)
    np.testing.assert_array_equal(in_training(net, mx.nd.ones(shape)) != 0, kept)


def test_a_saved_block_follows_the_layers_that_load_it():
    net = three_layers()
    net.load(str(GOLDEN / ("portable-block-v1" if WHY_PORTABLE else "block-v1")))
    assert len(net[0]) == 1
    assert_keeps(net, 0)
    net[1].dropblock.schedule.step()
    assert_keeps(net, 1, 0.375)


@pytest.mark.native
def test_pickled_objects_stay_joined():
    objects = pickle.loads((GOLDEN / "objects-v1.pickle").read_bytes())
    net, block = objects["net"], chain(objects["wrapped"])
    assert dropblock_layers(block) == dropblock_layers(net)
    assert list(block.collect_params()) == list(net.collect_params())
    assert_keeps(net, 1)
    objects["schedule"].follow(objects["trainer"])
    objects["trainer"].step(1, ignore_stale_grad=True)
    assert_keeps(block, 2, 0.375)
    assert len(remove_dropblock(net)) == 2


@pytest.mark.native
def test_a_saved_loop_trains_with_the_layer_that_loads_it():
    class Loop(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            with self.name_scope():
                self.layer = DropBlock(0.25, 3, normalize="none", seed=1)

        def hybrid_forward(self, F, x):
            return F.contrib.foreach(lambda step, _: (self.layer(step), []), x, [])[0]

    net, shape = Loop(), (2, 8, 10, 10)
    net.load(str(GOLDEN / "loop-v1"))
    net.layer.p = 0.5
    kept = [reference.mask(shape, reference.sequence_key(1, call), p=0.5) for call in range(2)]
    for result in differentiate(net, np.ones((2, *shape), "float32")):
        np.testing.assert_array_equal(result, kept)
