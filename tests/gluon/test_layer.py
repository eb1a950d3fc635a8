"""The Gluon layer among other layers: parameters, checkpoints, export and training."""

import copy

from mxnet_dropblock import DropBlock
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from support.helpers import (
    array,
    assert_gradient_matches,
    assert_same_bits,
    differentiate,
    import_golden,
    noise,
)

DATA = noise((8, 4, 16, 16))


def build(middle=None, prefix="net_"):
    net = nn.HybridSequential(prefix)
    with net.name_scope():
        net.add(nn.Conv2D(32, 3), middle or DropBlock(0.2, 3))
    return net


def fraction_dropped(net, data=None):
    with autograd.train_mode():
        return (net(array(DATA) if data is None else data).asnumpy() == 0).mean()


def about(fraction):
    return pytest.approx(fraction, abs=0.025)


def train_a_step(net, trainer, contexts):
    with autograd.record():
        outputs = [net(array(DATA, context)) for context in contexts]
    autograd.backward(outputs)
    trainer.step(1000)
    return [(output.asnumpy() == 0).mean() for output in outputs]


def test_defaults_and_repr():
    assert repr(DropBlock()) == "DropBlock(p=0.1, block_size=7)"
    layer = DropBlock(keep_prob=0.75, block_size=(2, 3), mode="always", layout="NHWC")
    assert repr(layer) == "DropBlock(p=0.25, block_size=(2, 3), mode=always, layout=NHWC)"


@pytest.mark.parametrize("p", [0.1, 0.7])
@pytest.mark.parametrize("normalize", ["sample", "none"])
def test_the_layer_is_the_operator(ctx, hybridize, p, normalize):
    options = dict(
        block_size=(2, 3), axes=(1,), layout="NHWC", normalize=normalize, calibrate=False
    )
    outputs = []
    layer = hybridize(DropBlock(p, **options))
    operator = nn.HybridLambda(lambda F, x: F.GPUDropblock(x, p, **options))
    # On the portable path, a graph takes its random numbers in another way than an eager call does.
    for function in (layer, hybridize(operator) if WHY_PORTABLE else operator):
        mx.random.seed(3)
        outputs.append(differentiate(function, DATA)[0])
    assert_same_bits(*outputs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": 1.5}, "p must be .* got 1.5"),
        ({"p": "0.1"}, "p must be .* got '0.1'"),
        ({"p": float("nan")}, "p must be .* got nan"),
        ({"keep_prob": -1}, "keep_prob must be .* got -1"),
        ({"p": 0.1, "keep_prob": 0.9}, "p=0.1 and keep_prob=0.9"),
        ({"block_size": 0}, "block_size must be .* got '0'"),
        ({"mode": "train"}, "mode must be .* got 'train'"),
    ],
)
def test_bad_arguments_are_refused_at_construction(options, message):
    with pytest.raises(ValueError, match=message):
        DropBlock(**options)


def test_a_bad_assignment_leaves_the_rate():
    layer = DropBlock(0.2)
    with pytest.raises(ValueError, match=r"p must be .* got 2"):
        layer.p = 2
    assert layer.p == 0.2


def test_each_call_sees_the_rate_assigned_before_it(ctx, hybridize):
    layer, x, outputs = hybridize(DropBlock(0, 1, "always")), mx.nd.ones((16, 64, 16, 16)), []
    rates = [0.1, 0.4, 0, 0.8] * 5
    with autograd.record():
        for layer.p in rates:
            outputs.append(layer(x))
    assert [(y.asnumpy() == 0).mean() for y in outputs] == about(rates)


def test_deferred_initialization(ctx, hybridize):
    net = build()
    net.add(nn.Conv2D(2, 1, use_bias=False), DropBlock(0.3, 2))
    net.initialize(ctx=ctx)
    trainer = gluon.Trainer(net.collect_params(), "sgd")
    assert train_a_step(hybridize(net), trainer, [ctx]) == [pytest.approx(0.3, abs=0.08)]
    assert net[2].weight.shape == (2, 32, 1, 1)


def test_checkpoints_are_those_of_a_net_without_the_layer(ctx, hybridize, tmp_path):
    file, plain = str(tmp_path / "net.params"), build(nn.Dropout(0.5))
    plain.initialize()
    expected = plain(array(DATA)).asnumpy()
    plain.save_parameters(file)

    net = build()
    net.load_parameters(file, mx.cpu(1))  # never initialized
    assert net.collect_params().list_ctx() == [mx.cpu(1)]
    net.collect_params().reset_ctx(ctx)
    np.testing.assert_allclose(hybridize(net)(array(DATA)).asnumpy(), expected, atol=1e-6)
    assert train_a_step(net, gluon.Trainer(net.collect_params(), "sgd"), [ctx]) == about([0.2])
    net.save_parameters(file)
    assert set(mx.nd.load(file)) == {"0.weight", "0.bias"}


def test_checkpoint_of_a_block_whose_parameters_are_all_its_own(tmp_path):
    def convolution():
        block = nn.Conv2D(32, 3, in_channels=4)
        block.act = DropBlock(0.2, 3)
        return block

    file, first, second = str(tmp_path / "net.params"), convolution(), convolution()
    first.initialize()
    first.save_parameters(file)
    second.load_parameters(file)
    assert_same_bits(second.weight.data().asnumpy(), first.weight.data().asnumpy())
    assert fraction_dropped(second) == about(0.2)


def test_the_rate_survives_what_is_done_to_parameters(ctx, hybridize):
    net = hybridize(build())
    net.initialize(ctx=mx.cpu(1))
    assert fraction_dropped(net, array(DATA, mx.cpu(1))) == about(0.2)
    net.initialize(mx.init.Normal(), mx.cpu(2), force_reinit=True)
    net.collect_params().reset_ctx(ctx)
    net.collect_params().setattr("grad_req", "add")
    net.collect_params().zero_grad()
    assert {parameter.data().context for parameter in net.collect_params().values()} == {ctx}
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"wd": 10})
    for _ in range(3):
        assert train_a_step(hybridize(net), trainer, [ctx]) == about([0.2])


def test_cast_leaves_the_rate(ctx, hybridize):
    layer = hybridize(DropBlock(0.2, 3))
    layer.cast("float16")
    assert fraction_dropped(layer, array(noise((8, 32, 14, 14), "float16"))) == about(0.2)
    assert not layer.collect_params().keys()


@pytest.mark.parametrize("update_on_kvstore", [False, True])
def test_several_contexts(hybridize, update_on_kvstore):
    net, contexts = hybridize(build()), [mx.cpu(0), mx.cpu(1)]
    net.initialize(ctx=contexts)
    trainer = gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=update_on_kvstore)
    for net[1].p in (0.2, 0.4):
        assert train_a_step(net, trainer, contexts) == about([net[1].p] * 2)


def test_layers_with_one_prefix_and_copies_keep_their_own_rates(hybridize):
    net = nn.HybridSequential()
    net.add(DropBlock(0, 2, prefix=""), DropBlock(0.3, 2, prefix=""))
    twin = copy.deepcopy(net)
    twin[1].p = 0.1
    x = mx.nd.ones((8, 32, 14, 14))
    assert [fraction_dropped(hybridize(each), x) for each in (net, twin)] == about([0.3, 0.1])


def test_nets_that_share_weights_keep_their_own_rates(hybridize):
    def tower(p, params=None):
        net = nn.HybridSequential(params=params)
        with net.name_scope():
            net.add(nn.Conv2D(32, 3), DropBlock(p, 3))
        return net

    first = tower(0.1)
    towers = gluon.contrib.nn.HybridConcurrent(axis=0)
    towers.add(first, tower(0.3, first.collect_params()))
    towers.initialize()
    assert towers[1][0].weight is first[0].weight
    assert fraction_dropped(hybridize(towers)) == about(0.2)


def test_save_and_load_with_the_graph(tmp_path):
    first, second = (nn.HybridSequential() for _ in range(2))
    for net in (first, second):
        with net.name_scope():
            net.add(nn.Conv2D(32, 3), DropBlock(0.2, 3, seed=1))
    first.initialize()
    first.hybridize()
    first(array(DATA))
    first.save(str(tmp_path / "net"))
    second.load(str(tmp_path / "net"))
    assert fraction_dropped(second) == fraction_dropped(first) == about(0.2)


def test_a_parameter_dictionarys_file_opens_in_a_net_without_the_layer(tmp_path):
    file, net, plain = str(tmp_path / "net.params"), build(), build(nn.Dropout(0.5))
    net.initialize()
    expected = net(array(DATA)).asnumpy()
    net.collect_params().save(file)
    plain.collect_params().load(file)
    assert_same_bits(plain(array(DATA)).asnumpy(), expected)


def test_export_and_import(ctx, tmp_path):
    net, path = build(), str(tmp_path / "net")
    net.initialize()
    net.hybridize()
    expected = net(array(DATA)).asnumpy()
    net[1].p = 0.3
    net.export(path)

    files = f"{path}-symbol.json", "data", f"{path}-0000.params"
    imported = gluon.SymbolBlock.imports(*files, ctx=ctx)
    np.testing.assert_allclose(imported(array(DATA)).asnumpy(), expected, atol=1e-6)
    trainer = gluon.Trainer(imported.collect_params(), "sgd", {"wd": 10})
    for _ in range(3):
        assert train_a_step(imported, trainer, [ctx]) == about([0.3])

    rebuilt = build()
    rebuilt.collect_params().load(files[2], ctx)
    np.testing.assert_allclose(rebuilt(array(DATA)).asnumpy(), expected, atol=1e-6)
    assert rebuilt[1].p == 0.2


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_the_golden_export_opens(ctx, dtype):
    layer = import_golden("layer-v1", ctx)
    layer.cast(dtype)
    assert fraction_dropped(layer, array(noise((8, 32, 14, 14), dtype))) == about(0.25)
    if dtype == "float32":
        head = noise(DATA.shape, seed=1)
        output, gradient = differentiate(layer, DATA, head)
        assert_gradient_matches(DATA, output, head, gradient)
