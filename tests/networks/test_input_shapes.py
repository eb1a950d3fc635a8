"""describe_dropblock, given the shape of an input."""

from mxnet_dropblock import (
    add_dropblock,
    describe_dropblock,
)

import mxnet as mx
import pytest
from mxnet.gluon.model_zoo import vision

from support.nets import rows

pytestmark = pytest.mark.filterwarnings("error:.*get no DropBlock")


@pytest.mark.parametrize("shape", [(3, 64, 96), (5, 3, 64, 96)])
def test_the_maps_are_known_before_the_net_has_run(shape):
    net = vision.resnet18_v1()
    add_dropblock(net, block_size=4, recipe="paper")
    symbol = net(mx.sym.var("data"))
    expected = [rows(each, input_shape=shape) for each in (net, symbol)]
    assert {tuple(row[2:4]) for row in expected[0]} == {("4x6", "4x4"), ("2x3", "2x3(whole)")}
    net.initialize()
    net(mx.nd.ones((1, *shape[-3:])))
    assert [rows(each) for each in (net, symbol)] == expected


@pytest.mark.parametrize("shape", [(3, 1, 1), (3, 0, 64), "64", (3, 64)])
def test_a_shape_that_does_not_fit_is_refused(shape):
    net = vision.vgg11()
    add_dropblock(net)
    with pytest.raises(ValueError, match="input_shape"):
        describe_dropblock(net, shape)
