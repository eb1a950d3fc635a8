"""Nets whose outputs show the rate of a ramp, and loops that train them."""

from mxnet_dropblock import DropBlock

import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from support.nets import chain

SHAPE = (4, 8, 8, 8)
FROZEN = {"learning_rate": 0}


def probe(**options):
    """Its largest output on ones is 1 / (1 - rate), which gives the exact rate away."""
    return DropBlock(0.4, 2, normalize="expected", **{"ramp": 4, **options})


def build(*layers, ctx=None):
    net = chain(nn.Conv2D(8, 1, in_channels=8, use_bias=False), *layers)
    net.initialize(mx.init.Constant(1 / 8), ctx)
    return net


def trainer_for(net, **options):
    return gluon.Trainer(net.collect_params(), "sgd", {**FROZEN, **options})


def rates_of(outputs):
    return pytest.approx([1 - 1 / each.asnumpy().max() for each in outputs], abs=1e-6)


def differentiate(net, ctx=None):
    with autograd.record():
        y = net(mx.nd.ones(SHAPE, ctx))
    y.backward()
    return y


def train(net, trainer, steps=1):
    """The rate of each step. Nothing is read until all have been asked for."""
    outputs = []
    for _ in range(steps):
        outputs.append(differentiate(net))
        if trainer:
            trainer.step(1)
    return rates_of(outputs)


def symbol_with(layer):
    x = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=8, no_bias=True, name="c")
    return mx.sym.make_loss(layer(x))


def run_batches(module, keys):
    outputs = []
    for key in keys:
        shapes = [mx.io.DataDesc("data", SHAPE)]
        module.forward_backward(mx.io.DataBatch([mx.nd.ones(SHAPE)], [], None, None, key, shapes))
        module.update()
        outputs.append(module.get_outputs()[0].copy())
    return rates_of(outputs)
