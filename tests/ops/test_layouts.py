"""Data in oneDNN's layouts, in which a convolution on the CPU leaves its results."""

from mxnet_dropblock import DropBlock, DropBlockStates, fuse_dropblock

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from support import reference
from support.helpers import array, assert_same_bits, differentiate, noise, run_script

SHAPES = [(3, 32, 37), (3, 48, 9, 11), (2, 16, 3, 6, 5), (8, 64, 28, 28)]


def reordered(F, x, shape, wanted=True):
    """The same values, through a convolution. Their gradient comes back in that layout too."""
    channels, kernel = shape[1], (1,) * (len(shape) - 2)
    weight = F.BlockGrad(F.eye(channels).reshape((channels, channels, *kernel)))
    return (
        F.Convolution(x, weight, kernel=kernel, num_filter=channels, no_bias=True) if wanted else x
    )


@pytest.mark.parametrize(("data_too", "gradient_too"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("options", [{}, {"normalize": "sample"}, {"layout": "last"}], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_mask_is_that_of_any_layout(shape, options, data_too, gradient_too):
    options = {"p": 0.2, "block_size": 2, "seed": 3, **options}
    if "layout" in options:
        options["layout"] = f"N{'DHW'[5 - len(shape) :]}C"
    data, head, kept = noise(shape), noise(shape, seed=1), reference.mask(shape, **options)

    def function(x):
        y = mx.nd.GPUDropblock(reordered(mx.nd, x, shape, data_too), **options)
        return reordered(mx.nd, y, shape, gradient_too)

    for actual, given in zip(differentiate(function, data, head), (data, head)):
        assert_same_bits(actual, reference.apply(given, kept, **options))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_gradient_of_a_global_pooling(shape):
    options, cells = {"p": 0.2, "block_size": 2, "seed": 3}, np.prod(shape[2:])
    head = noise((*shape[:2], *[1] * (len(shape) - 2)), seed=1)

    def function(x):
        y = mx.nd.GPUDropblock(reordered(mx.nd, x, shape), **options)
        return mx.nd.Pooling(y, pool_type="avg", global_pool=True)

    spread = np.broadcast_to(head / cells, shape).astype("float32")
    expected = reference.apply(spread, reference.mask(shape, **options), **options)
    np.testing.assert_allclose(differentiate(function, noise(shape), head)[1], expected, rtol=1e-6)


def test_masks_as_values_and_slices():
    shape, options = SHAPES[1], {"p": 0.2, "block_size": 2, "seed": 3}
    data, kept = noise(shape), reference.mask(shape, **options)
    x, expected = reordered(mx.nd, array(data), shape), reference.apply(data, kept, **options)
    x.wait_to_read()
    y, mask = mx.nd.GPUDropblock(x, mode="always", output_mask=True, **options)
    assert_same_bits(mask.asnumpy(), kept.astype("float32"))
    room = mx.nd.ones((5, *shape[1:]))
    mx.nd.GPUDropblock(x, mode="always", out=room[1:4], **options)
    halves = mx.nd.DropblockDoMask(x, mx.nd.DropblockGenMask(x, **options))
    for each in (y, room[1:4], halves):
        assert_same_bits(each.asnumpy(), expected)
    assert_same_bits(mx.nd.GPUDropblock(x[1:], **options).asnumpy(), data[1:])
    assert_same_bits(mx.nd.GPUDropblock(x, mode="always", out=x, **options).asnumpy(), expected)


def test_an_output_that_numpy_shares_stays_plain():
    shape, shared = SHAPES[1], np.zeros(SHAPES[1], "float32")
    out = mx.nd.from_numpy(shared, zero_copy=True)
    mx.nd.GPUDropblock(reordered(mx.nd, array(noise(shape)), shape), out=out).wait_to_read()
    assert_same_bits(shared, noise(shape))


class Unit(gluon.HybridBlock):
    """Each of the four tensors around relu(layer(a) + layer(b)) can be reordered."""

    def __init__(self, shape, wanted):
        super().__init__()
        self.shape, self.wanted = shape, wanted
        self.left, self.right = DropBlock(0.3, 2, seed=1), DropBlock(0.2, 2, seed=2)

    def hybrid_forward(self, F, x):
        a, b = (reordered(F, y, self.shape, w) for y, w in zip((x * 2, F.flip(x, 0)), self.wanted))
        y = F.relu(self.left(a) + self.right(b))
        first, second = (reordered(F, y, self.shape, wanted) for wanted in self.wanted[2:])
        return F.stack(first, second * 2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("wanted", ["1111", "1100", "0011", "1011", "0110", "1101"])
def test_a_fused_unit_in_any_mix_of_layouts(wanted, training):
    shape, results = SHAPES[1], []
    for net in (fuse_dropblock(Unit(shape, [w == "1" for w in wanted])), Unit(shape, [False] * 4)):
        net.hybridize(static_alloc=True, static_shape=True)
        for step in range(2):
            head = noise((2, *shape), seed=step + 1)
            results.append(differentiate(net, noise(shape), head, training))
    for fused, plain in zip(results[:2], results[2:]):
        np.testing.assert_array_equal(fused[0], plain[0])
        np.testing.assert_array_equal(fused[1], plain[1])


@pytest.mark.parametrize("layer_first", [True, False])
def test_built_in_operators_can_add_to_our_gradient(layer_first):
    """They cannot add to one in oneDNN's layout, which is what a convolution hands us."""
    shape, x = SHAPES[1], mx.sym.var("x") * 1
    dropped = reordered(mx.sym, mx.sym.GPUDropblock(x, p=0), shape)
    others = [mx.sym.flip(x, 3) * k if k % 2 else x * k for k in range(1, 10)]
    total = mx.sym.add_n(*([dropped, *others] if layer_first else [*others, dropped]))
    graph = mx.nd.CachedOp(total, [("static_alloc", True), ("static_shape", True)])
    for _ in range(2):
        assert (differentiate(graph, noise(shape))[1] == 1 + sum(range(1, 10))).all()


@pytest.mark.native
@pytest.mark.one_path
def test_a_resnet_reorders_no_more_than_without_layers():
    printed = run_script(
        """
        from mxnet.gluon.model_zoo import vision
        x = mx.nd.ones((2, 3, 16, 16))
        for p in (None, 0.1, 0):
            net = vision.ResNetV1(vision.BasicBlockV1, [1, 2], [16, 16, 32], thumbnail=True)
            if p is not None:
                mxnet_dropblock.add_dropblock(net, p, 3)
            net.initialize()
            net.hybridize(static_alloc=True, static_shape=True)
            with mx.autograd.record():
                y = net(x)
            y.backward()
            net(x)
            mx.nd.waitall()
            print("NEXT", flush=True)
        """,
        DNNL_VERBOSE="1",
    )
    plain, *ours = (part.count(",reorder,") for part in printed.split("NEXT")[:3])
    assert "convolution" in printed and max(ours) <= plain


@pytest.mark.parametrize("channel_block", [0, 5, 2**30, 2**32 + 1])
def test_backward_refuses_a_state_in_an_impossible_layout(channel_block):
    states = DropBlockStates(1)
    reserve, y = states.forward(mx.nd.ones((2, 16, 9, 9)), 0.3, 3)
    words = reserve.state.asnumpy()
    words.view(np.uint64)[-1] = channel_block
    reserve.state[:] = words
    with pytest.raises(mx.MXNetError, match=f"state must .* channel block of {channel_block}"):
        states.backward(y, reserve)
        mx.nd.waitall()
