"""Small networks that several test files use, and ways of running them."""

import collections
import json

from mxnet_dropblock import CosineSchedule, DropBlock, LinearSchedule, describe_dropblock
from mxnet_dropblock._graph.graph import Graph
from mxnet_dropblock._passes import fusing

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from support import reference
from support.helpers import array, gluoncv_module, in_training, noise

SHAPE = (16, 16, 14, 14)


def chain(*blocks, **options):
    net = nn.HybridSequential(**options)
    net.add(*blocks)
    return net


def convolutions(*makers, prefix="net_", params=None):
    """Three convolutions, whose names sort after a layer's, and then what each maker returns."""
    net = nn.HybridSequential(prefix, params)
    with net.name_scope():
        for index in range(3):
            net.add(nn.Conv2D(16, 1, in_channels=16, use_bias=False, prefix=f"stage{index}_"))
        net.add(*(make() for make in makers))
    return net


def wrapped(net):
    """As GluonCV's SSD and FPN take a backbone."""
    data = mx.sym.var("data")
    return chain(gluon.SymbolBlock(net(data), data, params=net.collect_params()))


def small_resnet(version, unit):
    kinds = getattr(vision, f"ResNetV{version}"), getattr(vision, f"{unit}V{version}")
    return kinds[0](kinds[1], [1, 2, 2], [8, 8, 16, 32], classes=5, thumbnail=True)


def ready(net, **hybridize):
    """The net, initialized, hybridized and run once."""
    net.initialize()
    net.hybridize(**hybridize)
    net(mx.nd.ones(SHAPE))
    return net


def count_nodes(symbol):
    """In the graph that runs: the fused nodes, and the layers outside them."""
    found = collections.Counter(n.operator for _, n in Graph.of(fusing.to_run(symbol)).walk())
    return found[fusing.OPERATOR], found["GPUDropblock"]


def zeros_in(output):
    return (output.asnumpy() == 0).mean()


def dropped(net):
    """The fraction of its output that is zero in training."""
    return (in_training(net, mx.nd.ones(SHAPE)) == 0).mean()


def dropped_by(executor):
    return zeros_in(executor.forward(is_train=True, data=mx.nd.ones(SHAPE))[0])


def about(fraction):
    return pytest.approx(fraction, abs=0.03)


def train(net, trainer):
    """Takes a step, and returns the first block's weight."""
    with autograd.record():
        loss = net(mx.nd.ones(SHAPE)).square().mean()
    loss.backward()
    trainer.step(1)
    return net[0].weight.data().asnumpy()


def with_states(first=None):
    """Layers with and without seeds and schedules. tests/golden/net-v1.json is of this net."""
    linear = LinearSchedule(8)
    inner = chain(DropBlock(0), DropBlock(0.2, 2, seed=2), DropBlock(0, schedule=linear))
    net = chain(first or nn.Activation("relu"), DropBlock(0.3, 3, seed=1, schedule=linear), inner)
    net.add(DropBlock(0.1, 1, seed=3, schedule=CosineSchedule(12)))
    return net


IMAGES = noise((4, 3, 16, 16))
FIRST_KEPT = reference.mask((4, 16, 16, 16), reference.sequence_key(1, 0), p=0.25)


def half_way():
    """A net half way up its schedule, whose first mask on IMAGES is FIRST_KEPT."""
    schedule = LinearSchedule(2)
    layer = DropBlock(0.5, 3, seed=1, schedule=schedule)
    net = chain(nn.Conv2D(16, 3, padding=1), nn.BatchNorm(), layer)
    net.initialize(mx.init.Xavier())
    schedule.step()
    return net


def zoo_units_in_one_container():
    units = (vision.BasicBlockV2(8 * factor, 2, downsample=True) for factor in (2, 3, 4))
    return chain(nn.Conv2D(8, 3, padding=1), *units)


def from_gluoncv(module, name, **options):
    return getattr(gluoncv_module(f"model_zoo.{module}"), name)(**options)


def graph_of(net):
    return json.loads(net(mx.sym.var("data")).tojson())["nodes"]


def places(net):
    """For each layer in the graph's order: the operators before and after it."""
    nodes = graph_of(net)
    readers = {entry[0]: node["op"] for node in nodes for entry in node["inputs"]}
    return [
        (nodes[node["inputs"][0][0]]["op"], readers.get(index))
        for index, node in enumerate(nodes)
        if node["op"].endswith("GPUDropblock")
    ]


def train_a_step(net, data):
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1e-3})
    with autograd.record():
        loss = net(array(data)).square().mean()
    loss.backward()
    trainer.step(1)
    assert np.isfinite(loss.asscalar())


def rows(model, **options):
    return [row.split() for row in describe_dropblock(model, **options).splitlines()[1:]]
