"""Files that version 0.3.0 wrote, in a run whose AdaptiveSchedule had raised the rate."""

import json
import pickle

from mxnet_dropblock import AdaptiveSchedule, add_dropblock, dropblock_layers, load_state

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon.model_zoo import vision

from support.helpers import GOLDEN, gluoncv_module, in_training
from support.steering import shares

RUN = GOLDEN / "run-v4"
EXPECTED = json.loads((RUN / "expected.json").read_text())
IMAGES = np.random.RandomState(0).normal(size=(4, 3, 16, 16))


class Unit(gluon.HybridBlock):
    """The class of the pickled net's own units."""

    def hybrid_forward(self, F, x):
        return self.branch(x) + (F.identity(x) if self.halves else x)


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return Unit if module == "stored_adaptive" else super().find_class(module, name)


def assert_as_stored(found, key):
    np.testing.assert_allclose(found, EXPECTED[key], 2e-3, 2e-4)


def assert_goes_on(net, schedule):
    assert_as_stored(schedule.share, "share")
    assert_as_stored(in_training(net, mx.nd.array(IMAGES)), "dropped")
    assert schedule.reference == 1 and min(shares(schedule, *[0.2] * 10)) >= EXPECTED["share"]


def test_a_saved_state_goes_on_with_a_reference_of_1():
    width, schedule = EXPECTED["width"], AdaptiveSchedule()
    shape = vision.BasicBlockV1, [1, 2], [width, width, 2 * width]
    net = vision.ResNetV1(*shape, classes=3, thumbnail=True, prefix="net_")
    add_dropblock(net, schedule=schedule, seed=4)
    net.load_parameters(str(RUN / "net.params"))
    load_state(net, RUN / "state.json")
    assert_goes_on(net, schedule)


def test_a_pickle_goes_on_with_each_kind_of_splice():
    """Its second net holds a SymbolBlock with layers, which must run on either path."""
    gluoncv_module("nn.dropblock")
    with (RUN / "nets.pickle").open("rb") as file:
        net, schedule, spliced = Unpickler(file).load()
    assert_goes_on(net, schedule)
    assert_as_stored(in_training(spliced, mx.nd.array(IMAGES)).mean((2, 3)), "spliced")


def test_its_graphs_keep_their_rate():
    files = str(RUN / "export-symbol.json"), "data", str(RUN / "export-0000.params")
    net = gluon.SymbolBlock.imports(*files)
    assert_as_stored(net(mx.nd.array(IMAGES)).asnumpy(), "prediction")
    for model in (net, mx.sym.load(str(RUN / "module-symbol.json"))):
        assert dropblock_layers(model)[-1].rate == pytest.approx(0.3 * EXPECTED["share"])
