"""Calls in which no layer drops anything, which leave out the operator."""

import gc
import weakref

from mxnet_dropblock import DropBlock, LinearSchedule, add_dropblock
from mxnet_dropblock._patches import cached
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from support.helpers import array, assert_same_bits, in_training, noise, operators_in
from support.nets import chain, rows

DATA = np.abs(noise((4, 8, 16, 16))) + 1


def net_with_layer(p=0.5, **options):
    net = chain(nn.Activation("relu"), nn.HybridLambda(lambda F, x: 2 * x))
    (layer,) = add_dropblock(net, p, 3, after=net[0], **options)
    return net, layer


def dropped(output):
    return (output == 0).mean()


@pytest.mark.parametrize("trains", [False, True])
def test_only_the_first_call_runs_the_operator(hybridize, trains, tmp_path):
    net, _ = net_with_layer(0 if trains else 0.5)
    hybridize(net)

    def call():
        with autograd.pause(trains):
            assert_same_bits(net(array(DATA)).asnumpy(), 2 * DATA)

    assert ["GPUDropblock" in str(operators_in(call, tmp_path)) for _ in range(3)] == [
        True,
        False,
        False,
    ]


CHANGES = {
    "p": lambda layer: setattr(layer, "p", 0.5),
    "a step": lambda layer: layer.schedule.step(),
    "no schedule": lambda layer: setattr(layer, "schedule", None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_reaches_the_very_next_call(ctx, hybridize, change):
    net, layer = net_with_layer(0) if change == "p" else net_with_layer(schedule=LinearSchedule(1))
    hybridize(net)
    with autograd.train_mode():
        outputs = [net(array(DATA)) for _ in range(3)]
        CHANGES[change](layer)
        outputs.append(net(array(DATA)))
        layer.p = 0
        outputs.append(net(array(DATA)))
    found = [dropped(each.asnumpy()) for each in outputs]
    assert found == pytest.approx([0, 0, 0, 0.5, 0], abs=0.04)


def test_so_does_a_change_of_mode(ctx, hybridize):
    net, layer = net_with_layer()
    hybridize(net)
    assert [dropped(net(array(DATA)).asnumpy()) for _ in range(3)] == [0, 0, 0]
    layer.mode = "always"
    assert dropped(net(array(DATA)).asnumpy()) == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("changed", range(3))
def test_a_change_of_any_one_of_several_like_layers_is_noticed(hybridize, changed):
    net = hybridize(chain(*(DropBlock(0, 3) for _ in range(3))))
    assert [dropped(in_training(net, array(DATA))) for _ in range(3)] == [0, 0, 0]
    net[changed].p = 0.5
    assert dropped(in_training(net, array(DATA))) == pytest.approx(0.5, abs=0.04)


def test_a_layer_with_a_count_is_never_left_out(hybridize):
    layer = hybridize(DropBlock(block_size=2, count=1))
    assert {dropped(in_training(layer, array(DATA))) for _ in range(3)} == {4 / 256}


def test_each_backward_pass_belongs_to_its_own_forward_pass(ctx, hybridize):
    net, layer = net_with_layer(0, normalize="none")
    hybridize(net)
    inputs, outputs = [array(DATA) for _ in range(4)], []
    for x, p in zip(inputs, (0, 0, 0.5, 0)):
        x.attach_grad()
        layer.p = p
        with autograd.record():
            outputs.append(net(x))
    gc.collect()
    for x, y in zip(inputs, outputs):
        y.backward()
        np.testing.assert_array_equal(x.grad.asnumpy(), 2 * (y.asnumpy() != 0))


def test_a_lone_layer_returns_a_new_array_and_adds_its_gradient(ctx, hybridize):
    layer, x = hybridize(DropBlock(0)), array(DATA)
    x.attach_grad("add")
    for _ in range(3):
        with autograd.record():
            y = layer(x)
        y.backward()
        layer(x)[:] = 0
    assert_same_bits(x.asnumpy(), DATA)
    assert (x.grad.asnumpy() == 3).all()


def test_the_map_that_is_described_is_that_of_the_last_call(hybridize):
    net, _ = net_with_layer()
    hybridize(net)
    for side in (8, 8, 8, 12, 12, 8):
        net(mx.nd.ones((2, 3, side, side)))
        assert rows(net)[0][2] == f"{side}x{side}"


@pytest.mark.parametrize(
    ("shape", "dtype", "cause"), [((2, 3), "float32", "dimensions"), (DATA.shape, "int32", "int32")]
)
def test_a_bad_input_is_refused_though_nothing_drops(hybridize, shape, dtype, cause):
    layer = hybridize(DropBlock())
    for _ in range(3):
        layer(array(DATA))
    # After a failure, a static graph of MXNet's gives an error of its own.
    for message in (cause, None):
        with pytest.raises(mx.MXNetError, match=message):
            layer(mx.nd.ones(shape, dtype=dtype))


def test_so_is_a_new_block_that_does_not_fit_the_input():
    layer = DropBlock()
    for _ in range(3):
        layer(array(DATA))
    layer.block_size = 3, 3, 3
    with pytest.raises(mx.MXNetError, match="block_size"):
        layer(array(DATA))


def test_a_seeded_layer_numbers_the_contexts_that_it_only_predicts_on(hybridize):
    net, layer = net_with_layer(seed=1)
    hybridize(net)
    for device in (2, 2, 2, 1):
        net(array(DATA, mx.cpu(device)))
    assert layer._record.progress.replicas == {4: 0, 2: 1}


def test_a_seeded_net_gives_the_same_bits_in_its_first_call_as_in_later_ones(hybridize):
    net = chain(vision.resnet18_v2().features[:7], nn.Dropout(0.5))
    add_dropblock(net, 0, seed=1)
    net.initialize(mx.init.Xavier())
    hybridize(net)
    x = array(noise((2, 3, 32, 32)))

    def train():
        mx.random.seed(1)
        return in_training(net, x)

    net.infer_shape(x)
    for parameter in net.collect_params().values():
        parameter._finish_deferred_init()
    assert_same_bits(train(), train())


def test_sparse_data_comes_out_dense_in_every_call(hybridize):
    layer = hybridize(DropBlock())
    assert {layer(array(DATA).tostype("row_sparse")).stype for _ in range(3)} == {"default"}


def test_the_hooks_of_an_added_layer_see_every_call():
    (net, layer), seen = net_with_layer(), []
    layer.register_forward_hook(lambda *_: seen.append(True))
    for _ in range(3):
        net(array(DATA))
    assert len(seen) == 3


def test_a_static_net_keeps_the_memory_of_one_graph(monkeypatch):
    living = weakref.WeakSet()

    class Noted(cached._MxnetCachedOp):
        def __init__(self, *args):
            super().__init__(*args)
            living.add(self)

    monkeypatch.setattr(cached, "_MxnetCachedOp", Noted)
    net, _ = net_with_layer()
    net.hybridize(static_alloc=True)
    counts = []
    for trains in (False, False, True, False, False):
        with autograd.pause(trains):
            net(array(DATA))
        counts.append(len(living))
    assert counts == [1, 1, 0, 0, 0]


@pytest.mark.skipif(not WHY_PORTABLE, reason="only the portable path has a form for eager calls")
def test_a_recorded_graph_does_not_keep_the_mode_of_its_calls():
    x = array(DATA)
    x.attach_grad()
    with autograd.record():
        y = mx.nd.GPUDropblock(2 * x, 0.5, 3)
    symbol = autograd.get_symbol(y)
    executor = symbol.bind(mx.cpu(), [x])
    found = [dropped(executor.forward(trains)[0].asnumpy()) for trains in (False, True)]
    assert found == pytest.approx([0, 0.5], abs=0.04)
