"""Fused layers keep their own settings, modes and masks."""

from concurrent.futures import ThreadPoolExecutor

from mxnet_dropblock import DropBlock, LinearSchedule, fuse_dropblock

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd

from support.fusing import (
    FORMS,
    SHAPE,
    STATIC,
    Net,
    assert_fusing_changes_nothing,
    operands,
    steps,
    two_layers,
)
from support.nets import chain

pytestmark = pytest.mark.usefixtures("separate_roundings")


@pytest.mark.parametrize("flags", [{}, STATIC], ids=["dynamic", "static"])
def test_assignments_while_running(ctx, flags):
    def run(net, inputs):
        d, e = net.layers
        d.schedule = schedule = LinearSchedule(4)
        changes = iter([("p", 0), ("p", 0.5), ("block_size", 4), ("mode", "always"), ("p", 1)] * 2)

        def change():
            schedule.step()
            setattr(e, *next(changes))

        return steps(net, inputs, modes=[True] * 4 + [False, True], between=change)

    make = lambda: two_layers(FORMS["both and relu"][0])  # noqa: E731
    assert assert_fusing_changes_nothing(make, operands(), flags, run) == (1, 0)


def test_layers_that_first_ran_in_different_threads(ctx):
    """Each thread orders its own calls, and the fused node must still see both layers' changes."""
    net = fuse_dropblock(two_layers(FORMS["both"][0], normalize="none"))
    ones = mx.nd.ones(SHAPE)
    alone = mx.nd.CachedOp(chain(net.layers[1])(mx.sym.var("data")), list(STATIC.items()))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(alone, ones).result()
    net.hybridize(**STATIC)
    outputs = []
    for step in range(40):
        net.layers[0].p, net.layers[1].p = step % 2, step // 2 % 2
        with autograd.train_mode():
            outputs.append(net(ones, 2 * ones)[0].copy())
    assert [np.unique(y.asnumpy()).tolist() for y in outputs] == [[3], [2], [1], [0]] * 10


@pytest.mark.parametrize("mode", ["training", "always"])
def test_prediction_without_recording(ctx, mode):
    def run(net, inputs):
        return [net(*inputs)[0].asnumpy() + 0 for _ in range(2)], None

    make = lambda: two_layers(FORMS["both and relu"][0], mode=mode)  # noqa: E731
    assert_fusing_changes_nothing(make, operands(), run=run)


@pytest.mark.parametrize("given", [{}, {"p": 0.5, "block_size": 3, "normalize": "batch"}], ids=str)
def test_an_operator_with_only_default_arguments_drops(ctx, given):
    symbol = fuse_dropblock(mx.sym.relu(mx.sym.GPUDropblock(mx.sym.var("data"), **given)))
    executor = symbol.bind(ctx, [mx.nd.ones((8, 16, 14, 14))])
    assert "_fused_GPUDropblock" in executor.debug_str()
    y = executor.forward(is_train=True)[0].asnumpy()
    assert ((y == 0).mean(), y.mean()) == pytest.approx((0.5, 1), abs=0.05)


def test_unseeded_layers_draw_independent_masks(ctx):
    def form(d, e, a, b):
        return [d(a) + e(b), e(a) + d(b)]

    net = fuse_dropblock(Net(form, *(DropBlock(0.5, 1, normalize="none") for _ in range(2))))
    net.hybridize(**STATIC)
    ones = mx.nd.ones((8, 16, 14, 14))
    with autograd.train_mode():
        outputs = [y.asnumpy().astype(int) for _ in range(2) for y in net(ones, 2 * ones)]
    masks = [(y & bit).ravel() for y in outputs for bit in (1, 2)]
    np.testing.assert_allclose(np.corrcoef(masks), np.eye(8), atol=0.04)
    assert [sum(layer._record.progress.calls.values()) for layer in net.layers] == [4, 4]
