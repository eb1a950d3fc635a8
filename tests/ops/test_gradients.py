"""Modes and gradients, in every way that MXNet can run an operator."""

import re

from mxnet_dropblock import DropBlock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from support import reference
from support.helpers import (
    DTYPES,
    array,
    assert_gradient_matches,
    assert_same_bits,
    differentiate,
    noise,
)

SHAPE = (4, 16, 12, 12)
DATA, HEAD = noise(SHAPE), noise(SHAPE, seed=1)


def operator(**options):
    return gluon.nn.HybridLambda(lambda F, x: F.GPUDropblock(x, **options))


BLOCKS = {"layer": lambda: DropBlock(0.2, 3), "operator": lambda: operator(p=0.2)}


def seeded_factor(seed):
    """What the operator multiplies by at p 0.2."""
    return reference.apply(np.ones(SHAPE, np.float32), reference.mask(SHAPE, seed, p=0.2))


@pytest.mark.parametrize("mode", ["training", "always"])
@pytest.mark.parametrize(
    ("scope", "training"),
    [
        (autograd.predict_mode, False),
        (autograd.train_mode, True),
        (autograd.record, True),
        (lambda: autograd.record(train_mode=False), False),
        (autograd.pause, False),
    ],
)
def test_mode_decides_whether_to_drop(ctx, hybridize, mode, scope, training):
    for block in (operator(p=0.2, mode=mode), DropBlock(0.2, 3, mode)):
        with scope():
            output = hybridize(block)(array(DATA)).asnumpy()
        if training or mode == "always":
            assert (output == 0).mean() == pytest.approx(0.2, abs=0.06)
        else:
            assert_same_bits(output, DATA)


@pytest.mark.parametrize("backward_training", [False, True])
def test_gradient_follows_its_own_forward_call(ctx, hybridize, backward_training):
    block, x = hybridize(DropBlock(0.2, 3)), array(DATA)
    x.attach_grad()
    for training in (True, False, True, False):
        block.p = 0.2
        with autograd.record(train_mode=training):
            y = block(x)
        block.p = 0 if training else 0.9
        y.backward(array(HEAD), train_mode=backward_training)
        if training:
            assert_gradient_matches(DATA, y.asnumpy(), HEAD, x.grad.asnumpy())
        else:
            assert_same_bits(x.grad.asnumpy(), HEAD)


def test_several_calls_before_their_backward(ctx, hybridize):
    block, inputs = hybridize(DropBlock(0.2, 3)), [array(DATA) for _ in range(3)]
    with autograd.record():
        outputs = [x.attach_grad() or block(x) for x in inputs]
    for x, y in zip(inputs, outputs):
        y.backward(array(HEAD))
        assert_gradient_matches(DATA, y.asnumpy(), HEAD, x.grad.asnumpy())


def test_backward_twice_on_a_retained_graph(ctx, hybridize):
    block, x = hybridize(DropBlock(0.2, 3)), array(DATA)
    x.attach_grad()
    with autograd.record():
        y = block(x)
    for head in (HEAD, DATA):
        y.backward(array(head), retain_graph=True)
        assert_gradient_matches(DATA, y.asnumpy(), head, x.grad.asnumpy())


def test_nested_blocks_and_a_layer_used_twice(ctx, hybridize):
    layer, inner, net = DropBlock(0.1, 3), gluon.nn.HybridSequential(), gluon.nn.HybridSequential()
    inner.add(layer, DropBlock(0.1, 2), operator(p=0.1))
    net.add(inner, layer)
    output, gradient = differentiate(hybridize(net), DATA, HEAD)
    assert_gradient_matches(DATA, output, HEAD, gradient)
    assert (output == 0).mean() == pytest.approx(1 - 0.9**4, abs=0.05)


def test_identical_nodes_draw_their_own_masks(ctx, hybridize):
    twice = gluon.nn.HybridLambda(lambda F, x: F.GPUDropblock(x, p=0.2) - F.GPUDropblock(x, p=0.2))
    assert differentiate(hybridize(twice), DATA)[0].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("normalize", ["batch", "sample"])
def test_grad_req_add(every_strategy, dtype, training, normalize):
    shape, options = (3, 7, 11, 13), dict(p=0.2, seed=4, normalize=normalize)
    x, head = array(noise(shape, dtype)), noise(shape, dtype, seed=1)
    x.attach_grad("add")
    for _ in range(3):
        with autograd.record(train_mode=training):
            y = mx.nd.GPUDropblock(x, **options)
        y.backward(array(head))
    once = reference.apply(head, reference.mask(shape, **options), **options) if training else head
    np.testing.assert_allclose(x.grad.asnumpy(), 3 * once, rtol=3 * np.finfo(dtype).eps)


@pytest.mark.parametrize("request_", ["write", "add", "null"])
def test_grad_req_in_a_cached_graph(ctx, hybridize, request_):
    block = gluon.nn.HybridLambda(lambda F, x, z: F.GPUDropblock(x, p=0.2, seed=1) + z)
    x, z, gradient = array(DATA), array(DATA), mx.nd.ones(SHAPE)
    autograd.mark_variables([x], [gradient], request_)
    z.attach_grad()
    hybridize(block)
    for _ in range(2):
        with autograd.record():
            y = block(x, z)
        y.backward(array(HEAD))
    once = HEAD * seeded_factor(1)
    expected = {"write": once, "add": 1 + 2 * once, "null": 1}[request_]
    np.testing.assert_allclose(gradient.asnumpy(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    "request_", ["write", "add", pytest.param("null", marks=pytest.mark.native)]
)
def test_executor(ctx, request_):
    net = mx.sym.GPUDropblock(mx.sym.var("data"), p=0.2)
    gradient = mx.nd.zeros(SHAPE)
    executor = net.bind(ctx, [array(DATA)], [gradient], request_)
    expected = np.zeros(SHAPE)
    for training in (False, True, True, False):
        output = executor.forward(is_train=training)[0].asnumpy()
        assert (output == 0).any() == training
        executor.backward(array(HEAD))
        once = HEAD * output / DATA
        expected = {"write": once, "add": expected + once, "null": expected}[request_]
        np.testing.assert_allclose(gradient.asnumpy(), expected, rtol=1e-5)


def ten_consumers(F, x):
    return F.add_n(*(F.GPUDropblock(x, p=0.2, seed=seed) for seed in range(10)))


def test_an_input_with_ten_consumers(ctx, hybridize):
    block = hybridize(gluon.nn.HybridLambda(lambda F, x: ten_consumers(F, x * 1)))
    for _ in range(2):
        gradient = differentiate(block, DATA, HEAD)[1]
        np.testing.assert_allclose(gradient, HEAD * sum(map(seeded_factor, range(10))), rtol=1e-5)


def test_an_input_with_ten_consumers_in_an_executor(ctx):
    executor = ten_consumers(mx.sym, mx.sym.var("data") * 1).simple_bind(ctx, data=SHAPE)
    executor.forward(is_train=True, data=array(DATA))
    executor.backward(array(HEAD))
    expected = HEAD * sum(map(seeded_factor, range(10)))
    np.testing.assert_allclose(executor.grad_arrays[0].asnumpy(), expected, rtol=1e-5)


class AmongConvolutions(gluon.HybridBlock):
    """oneDNN gives a convolution's output, and its input's gradient, a blocked layout."""

    def __init__(self, branches, by_operator):
        super().__init__()
        self.branches, self.by_operator = branches, by_operator

    def hybrid_forward(self, F, x, weight, factor):
        def convolve(data, scale):
            return F.Convolution(
                data, weight * scale, kernel=(3, 3), pad=(1, 1), num_filter=16, no_bias=True
            )

        def drop(data):
            return F.GPUDropblock(data, p=0.2, seed=1) if self.by_operator else data * factor

        x = convolve(x, 1)
        parts = [
            convolve(drop(x) if kind == "d" else x, 1 + i / 10)
            for i, kind in enumerate(self.branches)
        ]
        return F.add_n(*parts, 0 * factor)


@pytest.mark.parametrize("branches", ["d", "dc", "cd", "cccdccdccc", "dccccccccd", "d" * 10])
def test_onednn_layouts(ctx, hybridize, branches):
    weight, factor = array(noise((16, 16, 3, 3)) / 20), array(seeded_factor(1))
    ours, plain = hybridize(AmongConvolutions(branches, True)), AmongConvolutions(branches, False)
    expected = differentiate(lambda x: plain(x, weight, factor), DATA, HEAD)
    for _ in range(2):
        actual = differentiate(lambda x: ours(x, weight, factor), DATA, HEAD)
        for got, wanted in zip(actual, expected):
            np.testing.assert_allclose(got, wanted, atol=5e-3 * abs(wanted).max())


@pytest.mark.parametrize("training", [False, True])
def test_in_place_between_convolutions(ctx, hybridize, training):
    def build(middle):
        net = gluon.nn.HybridSequential()
        convolution = gluon.nn.Conv2D(16, 3, padding=1, use_bias=False)
        net.add(convolution, middle, convolution)
        net.initialize(mx.init.Constant(array(noise((16, 16, 3, 3)) / 20)))
        return net

    factor = array(seeded_factor(1)) if training else 1
    plain = build(gluon.nn.HybridLambda(lambda F, x: x * factor))
    ours = hybridize(build(operator(p=0.2, seed=1)))
    expected = differentiate(plain, DATA, HEAD, training)
    for _ in range(2):
        for got, wanted in zip(differentiate(ours, DATA, HEAD, training), expected):
            np.testing.assert_allclose(got, wanted, atol=5e-3 * abs(wanted).max())


@pytest.mark.parametrize("normalize", ["batch", "sample"])
def test_numeric_gradient(ctx, normalize):
    def function(x):
        return mx.nd.GPUDropblock(x * x, p=0.3, seed=2, mode="always", normalize=normalize)

    shape, step = (2, 2, 5, 5), 1e-5
    data, head = noise(shape, "float64"), noise(shape, "float64", seed=1)
    numeric = [
        ((function(array(data + d)) - function(array(data - d))).asnumpy() * head).sum()
        / (2 * step)
        for d in step * np.eye(data.size).reshape(-1, *shape)
    ]
    gradient = differentiate(function, data, head)[1]
    assert (gradient == 0).any()
    np.testing.assert_allclose(gradient.ravel(), numeric, rtol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_dropped_cells_are_zero_whatever_they_held(every_strategy, dtype, value):
    data = np.full((3, 5, 11, 13), value, dtype)
    kept = reference.mask(data.shape, 1, p=0.3)
    for result in differentiate(lambda x: mx.nd.GPUDropblock(x, p=0.3, seed=1), data, data):
        np.testing.assert_array_equal(result, np.where(kept, data, 0))


def test_gradient_with_the_mask_as_an_output(ctx, hybridize):
    block = hybridize(operator(p=0.2, output_mask=True))
    output, gradient = differentiate(lambda x: mx.nd.multiply(*block(x)), DATA, HEAD)
    assert_gradient_matches(DATA, output, HEAD, gradient)
    mask, gradient = differentiate(lambda x: block(x)[1], DATA, HEAD)
    assert set(mask.ravel()) == {0, 1} and not gradient.any()


def test_a_graph_that_reads_only_the_mask(ctx, hybridize):
    def masked(F, x):
        x = x * 1
        return x * F.GPUDropblock(x, p=0.2, seed=1, output_mask=True)[1]

    output, gradient = differentiate(hybridize(gluon.nn.HybridLambda(masked)), DATA, HEAD)
    np.testing.assert_array_equal(output, DATA * (seeded_factor(1) != 0))
    np.testing.assert_array_equal(gradient, HEAD * (seeded_factor(1) != 0))


@pytest.mark.parametrize("build", BLOCKS.values(), ids=BLOCKS)
def test_inside_foreach(ctx, hybridize, build):
    block = gluon.nn.HybridLambda(
        lambda F, x: F.contrib.foreach(lambda step, _: (block.inner(step), []), x, [])[0]
    )
    block.inner = build()
    data, head = noise((3, *SHAPE)), noise((3, *SHAPE), seed=1)
    output, gradient = differentiate(hybridize(block), data, head)
    assert_gradient_matches(data, output, head, gradient)
    assert len(np.unique(output == 0, axis=0)) == 3


@pytest.mark.parametrize("build", BLOCKS.values(), ids=BLOCKS)
def test_module(ctx, build):
    module = mx.mod.Module(build()(mx.sym.var("data")), label_names=None, context=ctx)
    module.bind([("data", SHAPE)], inputs_need_grad=True)
    module.init_params()
    batch = mx.io.DataBatch([array(DATA)])
    module.forward(batch, is_train=True)
    module.backward([array(HEAD)])
    output, gradient = module.get_outputs()[0].asnumpy(), module.get_input_grads()[0].asnumpy()
    assert_gradient_matches(DATA, output, HEAD, gradient)
    module.forward(batch, is_train=False)
    assert_same_bits(module.get_outputs()[0].asnumpy(), DATA)


def planned_megabytes(ctx, middle):
    net = mx.sym.var("data")
    for _ in range(8):
        net = mx.sym.Convolution(net, kernel=(3, 3), pad=(1, 1), num_filter=40)
        net = mx.sym.Activation(middle(net, p=0.1), "relu")
    plan = net.simple_bind(ctx, data=(16, 40, 64, 64)).debug_str()
    return int(re.search(r"Total (\d+) MB allocated", plan).group(1))


def test_a_second_derivative_is_refused(ctx):
    x = mx.nd.ones((1, 1, 4, 4))
    x.attach_grad()
    with mx.autograd.record():
        (gradient,) = mx.autograd.grad(mx.nd.GPUDropblock(x, 0.2), [x], create_graph=True)
    with pytest.raises(mx.MXNetError, match="non-differentiable"):
        gradient.backward()


@pytest.mark.native
def test_planned_memory_is_well_below_dropouts(ctx):
    ours = planned_megabytes(ctx, mx.sym.GPUDropblock)
    assert ours <= 0.7 * planned_megabytes(ctx, mx.sym.Dropout)
