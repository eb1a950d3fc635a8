"""The fused operator's arithmetic: each type, shape and kink, NaN, and added gradients."""

from mxnet_dropblock import DropBlock, fuse_dropblock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd

from support.fusing import (
    ACTIVATIONS,
    FORMS,
    SHAPE,
    STATIC,
    assert_fusing_changes_nothing,
    operands,
    relu,
    steps,
    two_layers,
)
from support.helpers import DTYPES, array, assert_same_bits, noise

pytestmark = pytest.mark.usefixtures("separate_roundings")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((4, 24, 40, 41), {}),
        ((3, 5, 7, 9), {}),
        ((3, 5, 7, 9), {"normalize": "sample"}),
        ((4, 6, 7, 32), {"normalize": "sample", "layout": "NHWC"}),
        ((2, 8, 33), {"normalize": "expected", "axes": (1,)}),
        ((2, 4, 5, 6, 7), {"normalize": "none"}),
    ],
    ids=str,
)
@pytest.mark.parametrize("f", ACTIVATIONS)
def test_every_kernel(every_strategy, dtype, shape, options, f):
    def form(d, e, a, b):
        y = f(d(a) + e(b))
        z = e(f(mx.sym.flip(y, 0))) + d(a * 2)
        return [f(e(z)), mx.sym.flip(d(f(mx.sym.flip(b, 0))), 0) + d(y)]

    inputs = operands(shape, dtype)
    counts = assert_fusing_changes_nothing(
        lambda: two_layers(form, **options), inputs, {}, grad_req="add"
    )
    assert counts == (5, 0)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((8, 512, 28, 28), {}),  # more than a GPU's thread blocks take in one sweep
        ((4, 64, 28, 28), {"edges": "centered"}),
        ((2, 8, 24, 28, 28), {}),
        ((8, 1024, 28, 28), {}),  # too large for one launch
    ],
    ids=str,
)
@pytest.mark.gpu
@pytest.mark.parametrize(
    "every_strategy", [("gpu", "auto"), ("gpu", "small-tiles")], ids="-".join, indirect=True
)
def test_the_pass_on_a_gpu_waits_for_the_whole_mask(every_strategy, dtype, shape, options):
    def form(d, e, a, b):
        return [d(relu(a)) + e(b)]

    inputs = operands(shape, dtype)
    assert assert_fusing_changes_nothing(lambda: two_layers(form, **options), inputs) == (1, 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: mx.sym.LeakyReLU(x),
        lambda x: mx.sym.LeakyReLU(x, slope=0.1),
        lambda x: mx.sym.LeakyReLU(x, slope=1.18),
        lambda x: mx.sym.LeakyReLU(x, slope=0),
        lambda x: mx.sym.clip(x, 0, 6),
        lambda x: mx.sym.clip(x, 0.1, 1.18),
        lambda x: mx.sym.clip(x, -1, np.inf),
    ],
)
@pytest.mark.one_path
def test_kinks_are_those_of_mxnets_cpu_operators(ctx, dtype, is_first, f):
    """MXNet reads 1.18 as another float32 than the nearest."""
    kinks = np.array([0, 6, 0.1, 1.18, np.float32(0.1), np.float32(1.18), -1], dtype)
    near = [np.nextafter(kinks, np.array(way, dtype)) for way in (-9, 9)]
    # Engine threads may flush subnormal numbers to zero.
    values = np.concatenate([kinks, *(each[1:] for each in near), noise((18,), dtype)])

    def run(prepare, where):
        net = two_layers(lambda d, e, a: [d(f(a)) if is_first else f(d(a))], normalize="none")
        prepare(net).hybridize(static_alloc=True)  # It then stays fused when it predicts.
        with where:
            return steps(net, [array(np.resize(values, SHAPE))])[0]

    for actual, expected in zip(run(fuse_dropblock, ctx), run(lambda net: net, mx.cpu())):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("f", ACTIVATIONS)
@pytest.mark.parametrize("wanted", ["a", "b"])
def test_only_one_term_needs_a_gradient(ctx, f, wanted):
    def gradient(prepare):
        a, b = (mx.sym.var(name) for name in "ab")
        symbol = prepare(DropBlock(0.3, 3, seed=1)(a) + DropBlock(0.3, 3, seed=2)(f(b)))
        executor = symbol.simple_bind(ctx, {wanted: "write"}, a=SHAPE, b=SHAPE)
        executor.forward(is_train=True, **dict(zip("ab", operands())))
        executor.backward(array(noise(SHAPE)))
        return executor.grad_dict[wanted].asnumpy() + 0

    assert_same_bits(gradient(fuse_dropblock), gradient(lambda symbol: symbol))


def test_adding_to_the_gradient_of_a_term_without_a_layer(ctx):
    """Unfused, MXNet feeds the layer that accumulated gradient, as it does a Dropout."""

    def gradients(grad_req):
        net = fuse_dropblock(two_layers(lambda d, e, a, b: [relu(a + d(b))]))
        net.hybridize(**STATIC)
        return np.reshape(steps(net, operands(), grad_req)[0], (3, 3, *SHAPE))[:, 1:]

    assert_same_bits(gradients("add"), gradients("write").cumsum(0))


def test_unaligned_slices(ctx):
    size = np.prod(SHAPE)
    inputs = [array(noise(size + 1, "float16", seed))[1:].reshape(SHAPE) for seed in (1, 2)]
    assert_fusing_changes_nothing(lambda: two_layers(FORMS["both and relu"][0]), inputs, {})


def test_nan_passes_the_relu_unless_it_is_dropped(ctx):
    net = fuse_dropblock(two_layers(FORMS["relu after"][0]))
    net.hybridize()
    with autograd.train_mode():
        y = net(mx.nd.full(SHAPE, np.nan), mx.nd.ones(SHAPE))[0].asnumpy()
    assert 0 < (y == 0).mean() == 1 - np.isnan(y).mean() < 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("kind", "adds"), [("Activation", False), ("Activation", True), ("relu", True)]
)
def test_nan_is_predicted_as_without_the_layer(ctx, monkeypatch, kind, adds, dtype):
    monkeypatch.setenv("MXNET_USE_FUSION", "1")
    function = relu if kind == "relu" else lambda x: mx.sym.Activation(x, "relu")

    def predict(layer):
        x = layer(mx.sym.var("a"))
        symbol = fuse_dropblock(function(x + mx.sym.var("b") if adds else x))
        inputs = [mx.nd.full(SHAPE, np.nan, dtype=dtype) for _ in symbol.list_arguments()]
        net = mx.gluon.SymbolBlock(symbol, list(map(mx.sym.var, symbol.list_arguments())))
        net.hybridize(inline_limit=0)  # or so small a graph would run node by node
        return net(*inputs).asnumpy()

    np.testing.assert_array_equal(
        predict(lambda x: mx.sym.GPUDropblock(x, 0.1)), predict(lambda x: x)
    )
