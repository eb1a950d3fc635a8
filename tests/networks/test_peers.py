"""Nets that have the DropBlock layers of GluonCV or of resnest."""

import copy
import pickle
import sys
import types

from mxnet_dropblock import (
    AdaptiveSchedule,
    DropBlock,
    LinearSchedule,
    add_dropblock,
    replace_gluoncv_dropblock,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from support.helpers import array, gluoncv_module, in_training, noise
from support.nets import (
    about,
    chain,
    dropped,
    from_gluoncv,
    places,
    train_a_step,
)

DATA = noise((2, 3, 32, 32))


@pytest.mark.one_path
def test_resnest50_trains_at_any_size_once_its_layers_are_ours(tmp_path):
    net, file = from_gluoncv("resnest", "resnest50", classes=10), str(tmp_path / "net.params")
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    expected = net(array(DATA)).asnumpy()
    net.save_parameters(file)

    schedule = LinearSchedule(1)
    layers = replace_gluoncv_dropblock(net, schedule)
    assert len(layers) == len(places(net)) == 27 and net.layer4[2].dropblock3 is layers[-1]
    assert {(isinstance(layer, DropBlock), repr(layer)[:29]) for layer in layers} == {
        (True, "DropBlock(p=0.1, block_size=3")
    }
    net.load_parameters(file)
    np.testing.assert_allclose(net(array(DATA)).asnumpy(), expected, 1e-4, 1e-5 * expected.std())
    schedule.step()
    for size in ((64, 64), (45, 97)):
        data = noise((2, 3, *size))
        assert (in_training(net, array(data)) != in_training(net, array(data))).any()
        train_a_step(net, data)
    with pytest.raises(ValueError, match="this ResNeSt has none"):
        replace_gluoncv_dropblock(net)


def test_the_layer_of_the_resnest_package_is_replaced_too(monkeypatch):
    module = types.ModuleType("resnest.gluon.dropblock")
    attributes = {"__module__": module.__name__, "drop_prob": 0.3, "block_size": 3}
    module.DropBlock = type("DropBlock", (gluon.HybridBlock,), attributes)
    monkeypatch.setitem(sys.modules, module.__name__, module)
    net = chain(module.DropBlock())
    assert replace_gluoncv_dropblock(net) == [net[0]] and dropped(net) == about(0.3)


def test_gluoncvs_scheduler_sets_the_rate_of_replaced_layers_and_of_their_copies():
    theirs = gluoncv_module("nn.dropblock")
    net = chain(theirs.DropBlock(0.1, 3, 8, 14, 14))
    replace_gluoncv_dropblock(net)
    net.cast("float32")
    for each in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net), net):
        assert each[0].p == 0.1
        for epoch, rate in enumerate([0.2, 0.4]):
            theirs.DropBlockScheduler(each, 0, 0.4, 2)(epoch)
            assert dropped(each) == about(rate)


@pytest.mark.parametrize(
    ("own", "options", "expected"),
    [
        ([0, 0], {"schedule": AdaptiveSchedule()}, [0.3, 0.3]),
        ([0, 0], {"ramp": 20_000}, [0.05, 0.05]),
        ([0, 0], {}, [0, 0]),
        ([0, 0.1], {"schedule": AdaptiveSchedule()}, [0, 0.1]),
        ([0, 0.1], {"p": 0.2}, [0.2, 0.2]),
    ],
)
def test_replaced_layers_that_were_all_off_get_the_rate_of_auto(own, options, expected):
    theirs = gluoncv_module("nn.dropblock")
    net = chain(gluon.nn.Conv2D(256, 1), *(theirs.DropBlock(p, 3, 256, 14, 14) for p in own))
    assert [each.p for each in replace_gluoncv_dropblock(net, **options)] == expected


@pytest.mark.one_path
def test_a_net_with_gluoncvs_layers_is_refused_by_default():
    net = from_gluoncv("resnest", "resnest50")
    message = "has 27 DropBlock layers of GluonCV.*replace_gluoncv_dropblock"
    with pytest.raises(ValueError, match=message):
        add_dropblock(net)
    with pytest.warns(UserWarning, match=message):
        assert len(add_dropblock(net, recipe="paper")) == 36
