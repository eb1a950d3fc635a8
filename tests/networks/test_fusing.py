"""Whole networks run fused, and look unfused."""

import collections
import json
import pickle
import re

from mxnet_dropblock import (
    DropBlock,
    add_dropblock,
    export_without_dropblock,
    fuse_dropblock,
    strip_dropblock,
)
from mxnet_dropblock._passes import fusing
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from support.helpers import array, run_script
from support.nets import IMAGES, chain, count_nodes, ready, small_resnet, wrapped
from support.units import Net

DATA = mx.sym.var("data")


def operators_run(net, x):
    """The names of the nodes that a call really runs."""
    names = set()
    net.register_op_hook(lambda _, operator, __: names.add(operator.decode()))
    net(x).wait_to_read()
    net.register_op_hook(None)
    return " ".join(names)


@pytest.mark.parametrize("version", [1, 2])
def test_every_layer_of_a_resnet_is_fused(version):
    net = vision.get_resnet(version, 50)
    assert len(add_dropblock(net, recipe="paper")) == 36 and count_nodes(net(DATA)) == (27, 0)


@pytest.mark.parametrize("shortcuts", [True, False])
@pytest.mark.parametrize(
    ("version", "unit"), [(1, "BasicBlock"), (1, "Bottleneck"), (2, "Bottleneck")]
)
def test_a_training_step_is_the_same(ctx, monkeypatch, version, unit, shortcuts):
    def step(switch):
        monkeypatch.setenv("MXNET_DROPBLOCK_FUSE", switch)
        mx.random.seed(1)
        np.random.seed(1)
        net = small_resnet(version, unit)
        add_dropblock(net, 0.2, 2, seed=1, shortcuts=shortcuts)
        net.initialize(mx.init.Xavier())
        net.hybridize(static_alloc=True, static_shape=True)
        with autograd.record():
            y = net(array(IMAGES))
        y.backward()
        parameters = [each for each in net.collect_params().values() if each.grad_req != "null"]
        return [each.asnumpy() for each in (y, *(each.grad() for each in parameters))]

    # cuDNN's gradients vary from run to run. oneDNN picks kernels by layout, and a bare shortcut
    # or the portable path can leave a tensor in another one than MXNet's addition does.
    is_exact = ctx.device_type == "cpu" and shortcuts and not WHY_PORTABLE
    tolerance = 0 if is_exact else 1e-3
    for fused, unfused in zip(step("1"), step("0")):
        np.testing.assert_allclose(fused, unfused, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("channels", [16, 12])
@pytest.mark.parametrize(
    "activation",
    [lambda: nn.LeakyReLU(0.125), lambda: nn.HybridLambda(lambda F, x: F.clip(x, 0, 0.5))],
    ids=["leaky", "clip"],
)
def test_other_activations_between_convolutions(ctx, activation, channels):
    """On the CPU, these tensors are in oneDNN's layouts."""

    def step(prepare):
        mx.random.seed(1)
        convolution = lambda: nn.Conv2D(channels, 3, padding=1)  # noqa: E731
        first, second = (
            chain(convolution(), activation(), DropBlock(0.3, 2, seed=s)) for s in (1, 2)
        )
        unit = Net(lambda self, F, x: x + self.branch(x), branch=second)
        net = prepare(chain(first, unit, convolution()))
        net.initialize(mx.init.Xavier())
        net.hybridize(static_alloc=True)
        x = array(IMAGES)
        x.attach_grad()
        with autograd.record():
            y = net(x)
        y.backward()
        return count_nodes(net(DATA)), y.asnumpy(), x.grad.asnumpy()

    (counts, *fused), (_, *unfused) = step(fuse_dropblock), step(lambda net: net)
    assert counts == (2, 0)
    for actual, expected in zip(fused, unfused):
        tolerance = 1e-5 if ctx.device_type == "cpu" else 1e-2  # convolutions may round otherwise
        np.testing.assert_allclose(actual, expected, atol=tolerance)


@pytest.mark.parametrize("name", ["mobilenetv2_0.25", "densenet121"])
@pytest.mark.one_path
def test_every_layer_of_other_nets_is_fused(name):
    net = vision.get_model(name)
    layers = add_dropblock(net, recipe="auto", ramp=1)
    assert count_nodes(net(DATA)) == (len(layers), 0)


@pytest.mark.one_path
def test_a_resnet_under_amp_is_fused_whole():
    printed = run_script(
        """
        from mxnet.contrib import amp
        from support.nets import count_nodes
        amp.init()
        for version in (1, 2):
            net = mx.gluon.model_zoo.vision.get_resnet(version, 50)
            mxnet_dropblock.add_dropblock(net)
            symbol = net(mx.sym.var("data"))
            print("amp_multicast" in symbol.tojson(remove_amp_cast=False), *count_nodes(symbol))
        """
    )
    assert printed.split() == ["True", "27", "0"] * 2


def test_onednns_own_fusion_comes_first():
    net, x = small_resnet(1, "Bottleneck"), array(IMAGES)
    add_dropblock(net, recipe="paper")
    net.initialize()
    expected = net(x).asnumpy()
    net.optimize_for(x, backend="MKLDNN")
    graph = net._cached_graph[1]
    assert "_sg_mkldnn_conv" in graph.tojson() and count_nodes(graph)[0] == 4
    np.testing.assert_allclose(net(x).asnumpy(), expected, rtol=1e-4, atol=1e-7)


def by_hand():
    return chain(nn.Conv2D(4, 1), nn.Activation("relu"), DropBlock(0.3, 3), nn.Conv2D(4, 1))


@pytest.mark.filterwarnings("ignore:register_op_hook")
@pytest.mark.parametrize("wrap", [lambda net: net, wrapped], ids=["block", "SymbolBlock"])
def test_a_net_that_has_run_is_fused_in_place(wrap, monkeypatch):
    net, x = ready(wrap(by_hand())), mx.nd.ones((1, 16, 8, 8))
    assert fusing.OPERATOR not in operators_run(net, x)
    assert fuse_dropblock(net) is net and fusing.OPERATOR in operators_run(net, x)
    net.hybridize()
    assert count_nodes(pickle.loads(pickle.dumps(net))(DATA)) == (1, 0)
    monkeypatch.setenv("MXNET_DROPBLOCK_FUSE", "0")
    assert fusing.OPERATOR not in operators_run(net, x)


@pytest.mark.one_path
def test_a_module_runs_the_fused_graph():
    net = small_resnet(1, "BasicBlock")
    add_dropblock(net)
    module = mx.mod.Module(net(DATA), label_names=None)
    module.bind([("data", IMAGES.shape)])
    assert fusing.OPERATOR in module._exec_group.execs[0].debug_str()


def test_what_is_written_holds_no_fused_node(tmp_path):
    net = ready(by_hand())
    net.export(str(tmp_path / "before"))
    fuse_dropblock(net)
    export_without_dropblock(net, tmp_path / "plain")
    x = mx.nd.ones((1, 16, 8, 8))
    x.attach_grad()
    with autograd.record():
        y = net(x)
    net.export(str(tmp_path / "after"))
    before, after = ((tmp_path / f"{n}-symbol.json").read_text() for n in ("before", "after"))
    assert after == before and "fused" not in autograd.get_symbol(y).tojson()
    stripped = json.loads(strip_dropblock(fuse_dropblock(net(DATA))).tojson())
    assert [node["op"] for node in stripped["nodes"]].count("Activation") == 1
    imported = gluon.SymbolBlock.imports(str(tmp_path / "after-symbol.json"), "data")
    assert count_nodes(fuse_dropblock(imported)(DATA)) == (1, 0)


@pytest.mark.native
@pytest.mark.parametrize("version", [1, 2])
def test_a_resnet_plans_next_to_no_more_memory(version):
    def megabytes(with_layers):
        net = vision.get_resnet(version, 50)
        if with_layers:
            add_dropblock(net)
        plan = net(DATA).simple_bind(mx.cpu(), data=(4, 3, 224, 224)).debug_str()
        return int(re.search(r"Total (\d+) MB allocated", plan).group(1))

    assert megabytes(True) <= 1.01 * megabytes(False)


@pytest.mark.skipif(not WHY_PORTABLE, reason="only the portable path needs built-in operators")
def test_layers_share_the_portable_paths_operators():
    def operators(net):
        plan = net(DATA).simple_bind(mx.cpu(), data=(1, 3, 64, 64)).debug_str()
        return collections.Counter(re.findall(r"Op:(\w+)", plan))

    net = vision.resnet50_v1()
    plain = operators(net)
    add_dropblock(net, recipe="auto", ramp=1)
    added = operators(net) - plain
    assert [added[op] for op in ("Dropout", "BlockGrad", "_grad_add", "add_n")] == [1, 4, 0, 0]


def test_an_error_names_the_argument():
    net = fuse_dropblock(chain(nn.Activation("relu"), DropBlock(0.1, (2, 2, 2))))
    net.hybridize()
    with pytest.raises(mx.MXNetError, match=r"GPUDropblock: block_size.*\(2, 2, 2\)"):
        net(mx.nd.ones((1, 2, 8, 8)))
    with pytest.raises(TypeError, match=r"model must be a gluon\.Block, a Symbol or a Module"):
        fuse_dropblock("net")


@pytest.mark.one_path
def test_a_bad_switch_is_refused():
    with pytest.raises(AssertionError, match="MXNET_DROPBLOCK_FUSE must be 0 or 1, got 'off'"):
        run_script("", MXNET_DROPBLOCK_FUSE="off")
