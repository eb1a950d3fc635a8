"""add_dropblock on nets that it knows only by their graphs."""

import copy
import pickle

from mxnet_dropblock import (
    add_dropblock,
    describe_dropblock,
    dropblock_layers,
    insert_dropblock,
    load_state,
    remove_dropblock,
    save_state,
)
from mxnet_dropblock._gluon.blocks import walk

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.contrib import quantization
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import HybridConcurrent

from support import units
from support.helpers import array, differentiate, gluoncv_module, in_training, noise, run_script
from support.nets import chain, count_nodes, small_resnet, wrapped
from support.units import UNITS, Net, convolution, staged

DATA = noise((2, 8, 16, 16))
SEEDED = {"recipe": "paper", "p": 0.3, "block_size": 2, "seed": 5}
NETS = {
    **{name: lambda make=make: staged(make) for name, make in UNITS.items()},
    "flat": units.flat,
    "plain": units.plain,
}


def initialized(net, data=DATA):
    net.initialize(mx.init.Xavier())
    net(array(data))
    return net


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3 * np.abs(expected).max())


def maps_seen(model):
    return [row.split()[-4] for row in describe_dropblock(model).splitlines()[1:]]


@pytest.mark.parametrize("name", NETS)
def test_a_net_trains_as_its_symbol_does(ctx, hybridize, name):
    """In a graph, each layer goes exactly on its edge. In a block it must come to the same."""
    net, data = initialized(NETS[name]()), mx.sym.var("data")
    symbol = insert_dropblock(net(data), **SEEDED)
    exact = gluon.SymbolBlock(symbol, data, net.collect_params())
    layers = add_dropblock(hybridize(net), **SEEDED)
    assert len(layers) == (4 if name == "plain" else 6) == len(dropblock_layers(symbol))
    for _ in range(2):
        head = noise(net(array(DATA)).shape, seed=1)
        for actual, expected in zip(*(differentiate(each, DATA, head) for each in (net, exact))):
            assert_close(actual, expected)
    assert set(maps_seen(net)) == {"8x8", "4x4"}
    assert count_nodes(net(data))[1] == (2 if name == "squeezed" else 0) + 2 * (name == "scaled")


@pytest.mark.parametrize("name", NETS)
@pytest.mark.one_path
def test_nothing_else_changes(tmp_path, name):
    net, x, file = initialized(NETS[name]()), array(DATA), tmp_path / "state.json"
    predicted, text = net(x).asnumpy(), repr(net)
    keys = list(net._collect_params_with_prefix()), list(net.collect_params())
    attributes = [set(vars(block)) for _, block in walk(net)]
    layers = add_dropblock(net, **SEEDED)
    assert keys == (list(net._collect_params_with_prefix()), list(net.collect_params()))
    assert repr(net).count("DropBlock(") == len(layers) and set(dropblock_layers(net)) == {*layers}
    assert_close(net(x).asnumpy(), predicted)

    save_state(net, file)
    twins = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    expected = in_training(net, x)
    load_state(net, file)
    for each in (net, *twins):
        assert_close(in_training(each, x), expected)
    assert remove_dropblock(net) == layers and repr(net) == text
    assert [set(vars(block)) for _, block in walk(net)] == attributes


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("unit", ["BasicBlock", "Bottleneck"])
@pytest.mark.one_path
def test_the_graph_shows_the_places_of_the_first_release(version, unit):
    net, data = initialized(small_resnet(version, unit)), mx.sym.var("data")
    exact = gluon.SymbolBlock(insert_dropblock(net(data), **SEEDED), data, net.collect_params())
    add_dropblock(net, **SEEDED)
    assert_close(in_training(net, array(DATA)), in_training(exact, array(DATA)))


@pytest.mark.parametrize("is_hybridized", [False, True])
def test_a_net_that_is_written_for_arrays(ctx, is_hybridized):
    net = initialized(staged(units.Imperative, nn.Sequential))
    net.hybridize(is_hybridized)
    layers = add_dropblock(net, 0, stages=[3], recipe="paper")
    before = in_training(net, array(DATA))
    assert len(layers) == 3 and type(net[5]) is units.Imperative
    for layer in layers:
        layer.p = 0.5
        assert np.abs(in_training(net, array(DATA)) - before).max() > 0.01
        layer.p = 0


def test_an_addend_drops_the_shortcut_when_only_the_branch_is_hybridized():
    net = initialized(units.flat())
    add_dropblock(net, **SEEDED)
    twin = copy.deepcopy(net)
    twin.bodies.hybridize()
    output = twin(array(DATA))
    assert type(output) is mx.nd.NDArray
    assert_close(in_training(twin, array(DATA)), in_training(net, array(DATA)))


def test_a_layer_that_would_put_an_earlier_one_out_of_the_graph_is_refused():
    class Flat(gluon.Block):
        def __init__(self):
            super().__init__()
            self.stem, self.body = convolution(), nn.Sequential()
            self.body.add(units.branch())

        def forward(self, x):
            x = self.stem(x)
            return x + self.body(x)

    net = Flat()
    layers, text = add_dropblock(net, recipe="paper"), repr(net)
    with pytest.raises(ValueError, match="an earlier layer would be left out"):
        add_dropblock(net, after="body")
    assert len(layers) == 3 and repr(net) == text


def test_a_unit_keeps_what_it_assigns_and_a_trace_leaves_nothing():
    net, calls = initialized(staged(UNITS["elemwise_add"])), []
    net[5].register_forward_hook(lambda *_: calls.append(1))
    add_dropblock(net, recipe="paper")
    assert (net[5].calls, calls) == (1, [])
    net(array(DATA))
    assert (net[5].calls, calls) == (2, [1])


def test_a_child_that_is_made_on_first_use_gets_its_usual_name():
    def code(self, F, x):
        if "late" not in self._children:
            self.late = nn.Conv2D(4, 1)
        return self.late(self.body(x))

    net = Net(code, body=units.plain())
    add_dropblock(net, recipe="paper")
    assert list(net._children) == ["body"]
    net(mx.sym.var("data"))
    assert net.late.name == f"{net.prefix}conv0"


def test_a_shortcut_that_no_block_reaches_is_named():
    def code(self, F, x):
        return F.elemwise_add(self.body(F.relu(x)), x)

    net = staged(lambda: Net(code, body=units.branch()))
    with pytest.warns(UserWarning, match=r"\['3:shortcut', '5:shortcut'\] get no DropBlock"):
        layers = add_dropblock(net, recipe="paper")
    assert len(layers) == 4 and set(dropblock_layers(net)) == set(layers)


def test_an_activation_that_is_no_block_gets_its_layer_before_it():
    net = staged(lambda: Net(units.swish, **{n: convolution(activation=None) for n in "ab"}))
    assert add_dropblock(net, stages=[3])[0] is net[5].a[1].dropblock


def test_a_shared_block_gets_one_layer_where_nothing_else_reaches():
    def code(self, F, x):
        return self.relu(self.b(self.relu(F.pad(self.a(x), "edge", (0,) * 4 + (1,) * 4))))

    net = Net(code, relu=nn.Activation("relu"), **{n: convolution(activation=None) for n in "ab"})
    assert add_dropblock(net, recipe="paper") == [net.relu.dropblock]


def test_an_output_of_the_net_is_not_dropped_for_its_activations_sake():
    def code(self, F, x):
        y = self.a(x)
        return y, F.relu(self.b(F.relu(y)))

    net = Net(code, **{name: convolution(activation=None) for name in "ab"})
    with pytest.warns(UserWarning, match=r"\['\w+relu0'\] get no DropBlock"):
        assert add_dropblock(net, recipe="paper") == [net.b[1].dropblock]


def test_layout_and_rank_come_from_the_graph():
    assert {layer.layout for layer in add_dropblock(units.plain(layout="NHWC"))} == {"NHWC"}
    assert add_dropblock(units.plain(layout="NHWC"), after="1")[0].layout == "NHWC"
    for kind, shape, seen in [(nn.Conv1D, (19,), "9"), (nn.Conv3D, (7, 19, 19), "3x9x9")]:
        net, x = chain(kind(4, 3, 2, activation="relu")), noise((2, 3, *shape))
        with pytest.raises(ValueError, match=r"block_size must be suited to .* '0.act', got .2, 2"):
            add_dropblock(net, block_size=(2, 2))
        add_dropblock(net, recipe="paper")
        in_training(initialized(net, x), array(x))
        assert maps_seen(net) == [seen]


@pytest.mark.one_path
def test_amps_casts_do_not_hide_the_units():
    printed = run_script(
        """
        from mxnet.contrib import amp
        from support import units
        amp.init()
        for net in (units.flat(), units.staged(units.UNITS["elemwise_add"])):
            symbol = mxnet_dropblock.insert_dropblock(net(mx.sym.var("data")), recipe="paper")
            mxnet_dropblock.add_dropblock(net, recipe="paper")
            print("amp_multicast" in symbol.debug_str(), end=" ")
            for model in (symbol, net):
                print(len(mxnet_dropblock.dropblock_layers(model)), end=" ")
        """
    )
    assert printed.split() == ["True", "6", "6"] * 2


def test_numpy_mode():
    def code(self, F, x):
        return F.npx.relu(self.body(x) + x)

    mx.npx.set_np()
    try:
        net = staged(lambda: Net(code, body=units.branch()))
        layers = add_dropblock(net, 0.3, 2, recipe="paper")
        net.initialize()
        for is_hybridized in (False, True):
            net.hybridize(is_hybridized)
            in_training(net, mx.np.array(DATA))
    finally:
        mx.npx.reset_np()
    assert [sum(layer._record.progress.calls.values()) for layer in layers] == [2] * 6


class WithShapes(gluon.Block):
    def __init__(self, *children):
        super().__init__()
        for child in children:
            self.register_child(child)

    def forward(self, x):
        for child in self._children.values():
            x = child(x.reshape(x.shape))
        return x


def test_a_net_that_needs_arrays_is_searched_for_a_backbone():
    net = WithShapes(staged(UNITS["scaled"]), convolution())
    assert len(add_dropblock(net, recipe="paper")) == 6
    in_training(initialized(net), array(DATA))
    assert set(maps_seen(net)) == {"8x8", "4x4"}
    with pytest.raises(ValueError, match=r"does not run on symbols \(AttributeError.*shape"):
        add_dropblock(WithShapes(convolution(), convolution(2)))
    with pytest.warns(UserWarning, match="'0', a HybridSequential, in a net that does not run"):
        add_dropblock(WithShapes(convolution()), after="0")


def test_twin_towers_are_one_backbone_and_others_are_a_choice():
    tower = staged(UNITS["shared ReLU"])
    siamese = Net(lambda self, F, x: self.tower(x) - self.tower(-x), tower=tower)
    assert len(add_dropblock(siamese, recipe="paper")) == 6
    both = HybridConcurrent()
    both.add(units.plain(), units.plain())
    with pytest.raises(ValueError, match=r"several backbones, \['0', '1'\]"):
        add_dropblock(both)
    assert len(add_dropblock(both[1], recipe="paper")) == 4


def test_a_second_call_is_refused():
    for name in ("flat", "plain", "squeezed"):
        net = NETS[name]()
        add_dropblock(net, recipe="paper")
        with pytest.raises(ValueError, match="already has DropBlock"):
            add_dropblock(net, recipe="paper")


def test_a_resnet_that_is_held_but_run_as_a_graph():
    resnet = small_resnet(1, "BasicBlock")
    net = Net(lambda self, F, x: self.graph(x), resnet=resnet, graph=wrapped(resnet))
    add_dropblock(initialized(net), recipe="paper")
    in_training(net, array(DATA))
    assert len(maps_seen(net)) == 12 and "never" not in describe_dropblock(net)


@pytest.mark.parametrize("part", [lambda net: net.features, lambda net: net.features[:]])
def test_a_part_of_a_hybridized_net_that_has_run(ctx, hybridize, part):
    net, x = hybridize(small_resnet(2, "BasicBlock")), array(DATA)
    before = in_training(initialized(net), x)
    add_dropblock(part(net), 0.3, 2)
    assert np.abs(in_training(net, x) - before).max() > 0.01
    remove_dropblock(part(net))
    assert_close(in_training(net, x), before)


def test_a_summary_lists_a_layer_after_its_block(capsys):
    net, seen = chain(nn.Conv2D(4, 3), nn.BatchNorm(), nn.Activation("relu")), []
    (layer, _) = add_dropblock(net, after=["0", "2"])
    layer.register_forward_hook(lambda *call: seen.append(call[2]))
    net[0].register_forward_hook(lambda *call: seen.append(call[2]))
    net.initialize()
    net.summary(array(DATA))
    names = [row.split()[0] for row in capsys.readouterr().out.splitlines()[4:9]]
    assert names == ["Conv2D-1", "DropBlock-2", "BatchNorm-3", "Activation-4", "DropBlock-5"]
    assert len(net[0]._forward_hooks) == 1 and len(seen) == 2 and seen[0] is seen[1]


def test_a_quantized_net_is_that_of_the_plain_net():
    def quantized(net):
        shapes = [mx.io.DataDesc("data", DATA.shape)]
        data = mx.io.NDArrayIter(DATA, batch_size=len(DATA))
        result = quantization.quantize_net(
            net, calib_data=data, data_shapes=shapes, calib_mode="naive", ctx=mx.cpu()
        )
        names = [each.name for each in result._cached_graph[1].get_internals()]
        return len(names), sum("quantize" in name for name in names), result(array(DATA)).asnumpy()

    net = initialized(small_resnet(1, "BasicBlock"))
    *plain, expected = quantized(net)
    add_dropblock(net, recipe="paper")
    *counts, actual = quantized(net)
    assert counts == plain
    assert_close(actual, expected)


def test_a_resnet_whose_normalization_needs_arrays():
    net = gluoncv_module("model_zoo").get_model("resnet50_v1b_gn")
    assert [layer.p for layer in add_dropblock(net, 0.2)] == [0.05] * 18 + [0.2] * 9


def test_a_net_that_needs_arrays_and_calls_a_resnets_stages_itself():
    stages = small_resnet(1, "BasicBlock").features[1:4]
    net = WithShapes(*stages)
    assert len(add_dropblock(net, 0.2)) == 8
    assert [len(dropblock_layers(stage)) for stage in stages] == [0, 4, 4]
