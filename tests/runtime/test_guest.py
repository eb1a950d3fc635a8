"""The package in other people's nets, beside other people's tools."""

import copy
import types

from mxnet_dropblock import (
    DropBlock,
    add_dropblock,
    describe_dropblock,
    dropblock_places,
    fuse_dropblock,
    insert_dropblock,
    remove_dropblock,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support.helpers import in_training
from support.nets import SHAPE, about, chain, dropped, small_resnet, wrapped

S = mx.sym


class Halve(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        self.assign(out_data[0], req[0], in_data[0] / 2)

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.assign(in_grad[0], req[0], out_grad[0] / 2)


@mx.operator.register("halve")
class HalveProp(mx.operator.CustomOpProp):
    """Any keyword that it was handed would end the process."""

    def __init__(self):
        super().__init__()

    def create_operator(self, ctx, shapes, dtypes):
        return Halve()


@pytest.mark.parametrize("wrap", [lambda net: net, wrapped], ids=["block", "SymbolBlock"])
def test_a_net_with_a_python_operator(wrap, hybridize):
    convolutions = (nn.Conv2D(16, 3, stride, 1, activation="relu") for stride in (1, 2))
    plain = chain(*convolutions, nn.HybridLambda(lambda F, x: F.Custom(x, op_type="halve")))
    plain.initialize(mx.init.One())
    symbol = insert_dropblock(plain(S.var("data")), 0.3, 2)
    net = wrap(plain)
    assert "* stage" in dropblock_places(net) and len(add_dropblock(net, 0.3, 2)) == 2
    for model in (net, symbol):
        assert "7x7" in describe_dropblock(model, input_shape=SHAPE)
    assert dropped(hybridize(net)) == about(0.3)


def cap(block):
    block.hybrid_forward = lambda F, x: F.clip(x, 0, 6)


def wrap_code(block):
    before = block.hybrid_forward
    block.hybrid_forward = lambda F, x: F.clip(before(F, x), 0, 6)


def cap_forward(block):
    block.forward = lambda x: x.clip(0, 6)


@pytest.mark.parametrize("tool", [cap, wrap_code, cap_forward])
@pytest.mark.parametrize("is_tool_first", [False, True])
def test_a_tool_assigns_a_blocks_code(hybridize, tool, is_tool_first):
    net, x = chain(nn.Conv2D(16, 1), nn.Activation("relu")), mx.nd.ones(SHAPE)
    net.initialize(mx.init.One())
    if is_tool_first:
        tool(net[1])
    add_dropblock(net, 0.3, 2, after="1", normalize="none")
    if not is_tool_first:
        tool(net[1])
    y = in_training(hybridize(net), x)
    assert (y == 0).mean() == about(0.3) and y.max() == 6
    assert remove_dropblock(net) and (in_training(net, x) == 6).all()


def test_a_tool_assigns_the_code_of_a_unit_with_a_layer_on_its_shortcut(hybridize):
    net, x = small_resnet(2, "BasicBlock"), mx.nd.random.normal(shape=(2, 32, 4, 4))
    add_dropblock(net, 0.3, 2, recipe="paper", seed=1)
    net.initialize()
    unit = net.features[4][1]
    unit(x)
    control = copy.deepcopy(unit)

    def doubled(self, F, x):
        return 2 * type(self).hybrid_forward(self, F, x)

    unit.hybrid_forward = types.MethodType(doubled, unit)
    np.testing.assert_allclose(
        in_training(hybridize(unit), x), 2 * in_training(control, x), 1e-4, 1e-5
    )
    remove_dropblock(net)
    np.testing.assert_allclose(unit(x).asnumpy(), 2 * control(x).asnumpy(), 1e-4, 1e-5)


@pytest.mark.parametrize("name", ["original", "symbol", "wrapper"])
def test_an_input_may_have_any_name(name):
    for symbol in (DropBlock(ramp=5)(S.var(name)), S.var(name) * 1):
        assert symbol.list_inputs() == [name]
        executor = symbol.simple_bind(mx.cpu(), **{name: (1, 1, 4, 4)})
        assert executor.forward(**{name: mx.nd.ones((1, 1, 4, 4))})[0].sum() == 16


@pytest.mark.parametrize("prefix", ["a\x1bb_", "\b\f\t\n_", "\\u001b\\b_"])
def test_a_name_may_hold_a_control_character(prefix):
    net = nn.HybridSequential(prefix=prefix)
    with net.name_scope():
        net.add(nn.Conv2D(16, 1), nn.Activation("relu"))
    net.initialize(mx.init.One())
    add_dropblock(net, 0.3, 2)
    net.hybridize()
    assert dropped(net) == about(0.3)


@pytest.mark.parametrize("bounds", [(float("nan"), 1), (-1, float("nan"))])
def test_a_clip_takes_a_bound_of_nan_as_none(bounds):
    data, x = S.var("data"), mx.nd.random.normal(0, 3, SHAPE)
    net = gluon.SymbolBlock(fuse_dropblock(DropBlock(0)(S.clip(data, *bounds))), data)
    net.hybridize()
    np.testing.assert_array_equal(in_training(net, x), x.clip(*bounds).asnumpy())
