"""dropblock_layers and describe_dropblock."""

import gc

from mxnet_dropblock import (
    DropBlock,
    LinearSchedule,
    add_dropblock,
    describe_dropblock,
    dropblock_layers,
)

import mxnet as mx
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support.helpers import array, import_golden, in_training, noise
from support.nets import (
    SHAPE,
    about,
    chain,
    dropped,
    dropped_by,
    ready,
    small_resnet,
    wrapped,
    zeros_in,
)

DATA = mx.sym.var("data")


class Backwards(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.spare, self.last, self.first = DropBlock(), DropBlock(), DropBlock()
        self.convolution = nn.Conv2D(4, 1)

    def hybrid_forward(self, F, x):
        return self.last(self.convolution(self.first(x)))


@pytest.mark.parametrize("has_run", [False, True])
def test_layers_come_in_the_order_of_the_graph(has_run):
    net, outer = Backwards(), nn.Sequential()
    outer.add(ready(net) if has_run else net, DropBlock())
    assert dropblock_layers(net) == [net.first, net.last, net.spare]
    assert dropblock_layers(outer) == [net.first, net.last, outer[1], net.spare]
    assert dropblock_layers(net(DATA)) == dropblock_layers(wrapped(net)) == [net.first, net.last]


def test_looking_leaves_no_mark():
    net, calls = Backwards(), []
    net.convolution.register_forward_hook(lambda *_: calls.append(1))
    dropblock_layers(net)
    assert not calls
    net.cast("float64")
    net.initialize()
    assert net(mx.nd.ones(SHAPE, dtype="float64")).shape == (16, 4, 14, 14) and calls


def test_a_block_that_cannot_be_traced_gives_its_children_in_order():
    net = chain(DropBlock(), nn.HybridLambda(lambda F, x: x.reshape(x.shape)), DropBlock())
    assert dropblock_layers(net) == [net[0], net[2]]


@pytest.mark.parametrize("version", [1, 2])
def test_the_layers_of_a_resnet_are_those_added(version):
    net = small_resnet(version, "Bottleneck")
    assert dropblock_layers(net) == []
    layers = add_dropblock(net)
    assert dropblock_layers(net) == layers


def test_a_layer_that_only_a_graph_holds_comes_back():
    schedule = LinearSchedule(1)
    net = ready(wrapped(chain(DropBlock(0.3, (2, 3), seed=1, schedule=schedule))))
    gc.collect()
    (layer,) = dropblock_layers(net)
    assert (layer.p, layer.block_size, layer.seed, layer.schedule) == (0.3, (2, 3), 1, schedule)
    assert dropblock_layers(net) == [layer]
    layer.schedule, layer.mode = None, "always"
    assert zeros_in(net(mx.nd.ones(SHAPE))) == about(0.3)


@pytest.mark.parametrize("options", [{"p": 0.3}, {"keep_prob": 0.7, "seed": 1}, {"p": 0}])
def test_an_operator_becomes_a_layer(ctx, options):
    def symbol():
        return mx.sym.Dropblock(DATA, mode="always", layout="NHWC", **options)

    bare, net = symbol(), ready(chain(gluon.SymbolBlock(symbol(), DATA)))
    layers = dropblock_layers(bare) + dropblock_layers(net)
    executor, schedule = bare.simple_bind(ctx, data=SHAPE), LinearSchedule(2)
    assert [(each.p, each.layout) for each in layers] == [
        (about(options.get("p", 0.3)), "NHWC")
    ] * 2
    for layer in layers:
        layer.p, layer.schedule, layer.mode = 0.4, schedule, "training"
    for expected in (0, 0.2, 0.4):
        assert [dropped_by(executor), dropped(net)] == about([expected] * 2)
        schedule.step()
    assert zeros_in(net(mx.nd.ones(SHAPE))) == 0
    assert dropblock_layers(mx.sym.load_json(bare.tojson()))[0].p == 0.4


@pytest.mark.parametrize("name", ["layer-v1", "seeded-v1", "portable-v1"])
def test_an_export_of_the_first_release_has_layers(ctx, name, tmp_path):
    net = import_golden(name, ctx)
    (layer,) = dropblock_layers(net)
    assert layer.p == 0.25 and dropped(net) == about(0.25)
    layer.p = 0.5
    assert dropped(net) == about(0.5)
    net.export(str(tmp_path / "net"))
    files = f"{tmp_path}/net-symbol.json", "data", f"{tmp_path}/net-0000.params"
    assert dropped(gluon.SymbolBlock.imports(*files, ctx)) == about(0.5)


def test_the_table(ctx, hybridize):
    net, schedule = nn.HybridSequential("net_"), LinearSchedule(4)
    with net.name_scope():
        net.add(DropBlock(0.2, 7, schedule=schedule), nn.Activation("relu"))
        net.add(wrapped(DropBlock(0.1, (2, 20), layout="NHWC"))[0])
        net[1].spare = DropBlock()
    hybridize(net)
    for _ in range(3):
        in_training(net, array(noise((2, 6, 5, 9))))
        schedule.step()
    assert [line.split() for line in describe_dropblock(net).splitlines()] == [
        ["place", "layer", "map", "block", "rate", "masks"],
        ["0", "net_dropblock0", "5x9", "5x7", "0.15", "2"],
        ["2[0]", "net_dropblock1", "6x5", "2x5", "0.1", "3"],
        ["1.spare", "net_dropblock2", "never", "ran", "7", "0.1", "0"],
    ]
    assert describe_dropblock(DATA) == "no DropBlock layers"


@pytest.mark.parametrize("function", [dropblock_layers, describe_dropblock])
def test_something_else_is_refused(function):
    with pytest.raises(
        TypeError, match=r"model must be a gluon\.Block, a Symbol or a Module, got 'net'"
    ):
        function("net")
