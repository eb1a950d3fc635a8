"""Faults that other DropBlock and dropout layers have had."""

from mxnet_dropblock import DropBlock

import mxnet as mx
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from support import reference
from support.helpers import DTYPES, assert_same_bits, differentiate, drop, noise, run_script


def assert_whole_blocks(output, size):
    """The zeros must be exactly a union of squares that lie inside the plane."""
    dropped = output == 0
    fits = sliding_window_view(dropped, (size, size), (2, 3)).all((-1, -2))
    assert dropped.any()
    np.testing.assert_array_equal(reference.cover(fits, (size, size)) > 0, dropped)


def fraction_dropped(block, shape=(16, 64, 14, 14), training=True):
    with mx.autograd.record(train_mode=training):
        return (block(mx.nd.ones(shape)).asnumpy() == 0).mean()


@pytest.mark.parametrize("scope", [mx.autograd.record, mx.autograd.pause])
def test_a_single_small_plane_is_dropped(ctx, scope):
    x = mx.nd.ones((1, 1, 10, 10))
    with scope():
        calls = [mx.nd.GPUDropblock(x, p=0.2, block_size=3, mode="always") for _ in range(2000)]
    outputs = np.concatenate([y.asnumpy() for y in calls])
    fractions = (outputs == 0).mean((1, 2, 3))
    assert abs(fractions.mean() - 0.2) < 5 * fractions.std() / 2000**0.5
    assert_whole_blocks(outputs, 3)
    np.testing.assert_allclose(outputs.mean((1, 2, 3)), 1, rtol=1e-5)


def test_the_first_call_of_a_process_drops(ctx):
    printed = run_script(f"""
        y = mx.nd.GPUDropblock(mx.nd.ones((64, 64, 10, 10), mx.{ctx}), p=0.2, mode="always")
        print((y.asnumpy() == 0).mean())
        """)
    assert float(printed) == pytest.approx(0.2, abs=0.01)


def test_float16_counts_do_not_overflow(ctx):
    output = drop(np.ones((2, 1024, 14, 14), np.float16), p=0.1)
    assert np.isfinite(output).all()
    assert output.mean(dtype=np.float64) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("size", [2, 4, 6])
def test_even_blocks_are_whole_and_centred(ctx, size):
    output = drop((10_000, 3, 10, 10), p=0.1, block_size=size)
    assert_whole_blocks(output, size)
    frequency = (output == 0).mean((0, 1))
    bound = 5 * np.sqrt(2 * frequency.max() / 30_000)
    for flipped in (frequency[::-1], frequency[:, ::-1], frequency.T):
        assert abs(frequency - flipped).max() < bound


def test_oblong_maps_hold_whole_blocks(ctx):
    assert_whole_blocks(drop((64, 64, 4, 5), p=0.1), 3)


def test_a_block_as_large_as_the_map_drops_whole_planes(ctx):
    fractions = (drop((64, 256, 7, 7), p=0.1, block_size=7) == 0).mean((2, 3))
    assert set(fractions.ravel()) == {0, 1}
    assert abs(fractions.mean() - 0.1) < 5 * (0.1 * 0.9 / fractions.size) ** 0.5


@pytest.mark.parametrize("size", [8, 9, 2**40])
def test_a_block_larger_than_the_map_is_clipped(ctx, size):
    expected = drop((2, 8, 7, 7), p=0.1, block_size=7, seed=1)
    assert (expected == 0).any()
    assert_same_bits(drop((2, 8, 7, 7), p=0.1, block_size=size, seed=1), expected)


def test_overlapping_blocks_leave_zero_and_one_scale(ctx):
    zero, scale = np.unique(drop((8, 64, 5, 5), p=0.5, block_size=2))
    assert zero == 0 and scale == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("normalize", ["batch", "sample", "expected", "none"])
def test_dropping_everything_gives_zeros(ctx, normalize):
    data = np.ones((1, 2, 3, 3), np.float32)
    for result in differentiate(lambda x: mx.nd.GPUDropblock(x, p=1, normalize=normalize), data):
        assert_same_bits(result, np.zeros_like(data))


def test_planes_do_not_share_masks(ctx):
    planes = drop((8, 64, 14, 14), p=0.1).reshape(512, -1) == 0
    # One plane in ten has no block, and a few with a single block coincide.
    assert len(np.unique(planes, axis=0)) > 380


@pytest.mark.parametrize("first", [False, True])
def test_hybridizing_does_not_freeze_the_mode(ctx, hybridize, first):
    layer = hybridize(DropBlock(0.1, 3))
    for training in (first, not first, first):
        assert fraction_dropped(layer, training=training) == pytest.approx(0.1 * training, rel=0.1)


def test_a_new_rate_is_followed_without_a_rebuild(ctx, hybridize):
    layer = DropBlock(0, 3)
    net = mx.gluon.nn.HybridSequential()
    net.add(layer)
    assert fraction_dropped(hybridize(net)) == 0
    graph, flags = net._cached_op, list(net._flags)
    for p in (0.1, 0.3, 0):
        layer.p = p
        assert fraction_dropped(net) == pytest.approx(p, rel=0.1)
    assert net._cached_op is graph and net._flags == flags


def test_one_layer_serves_several_sizes(ctx, hybridize):
    layer = hybridize(DropBlock(0.1, 3))
    for shape in [(16, 64, 28, 28), (16, 64, 14, 14), (50, 30, 99), (16, 64, 28, 28)]:
        assert fraction_dropped(layer, shape) == pytest.approx(0.1, rel=0.1)


def test_reseeding_repeats_the_masks(ctx, hybridize):
    layer, data = hybridize(DropBlock(0.1, 3)), noise((4, 8, 14, 14))
    runs = []
    for _ in range(2):
        mx.random.seed(7)
        runs.append(np.array([differentiate(layer, data)[0] for _ in range(6)]))
    assert_same_bits(*runs)
    assert len(np.unique(runs[0], axis=0)) == 6


@pytest.mark.native
def test_calls_that_drop_nothing_use_no_random_state(ctx, hybridize):
    layer, idle = hybridize(DropBlock(0.1, 3)), hybridize(DropBlock(0, 3))
    data, outputs = noise((4, 8, 14, 14)), []
    for calls in range(5):
        mx.random.seed(7)
        for _ in range(calls):
            layer(mx.nd.array(data))
            differentiate(idle, data)
        outputs.append(differentiate(layer, data)[0])
    assert len(np.unique(outputs, axis=0)) == 1


def test_rate_zero_is_the_input_bit_for_bit(ctx):
    # Any bits at all, signalling NaNs among them.
    data = np.random.RandomState(0).randint(2**32, size=(10, 100, 100, 100), dtype=np.uint32)
    assert_same_bits(drop(data.view(np.float32), p=0), data.view(np.float32))


def test_channels_last_cells_stay_in_place(ctx):
    data = np.arange(1, 211, dtype=np.float32).reshape(2, 5, 7, 3)
    output = drop(data, p=0.1, layout="NHWC", normalize="none", seed=1)
    np.testing.assert_array_equal(output[output != 0], data[output != 0])
    assert_whole_blocks(np.moveaxis(output, -1, 1), 3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.native
def test_backward_keeps_a_bit_per_cell(dtype):
    internals = mx.sym.GPUDropblock(mx.sym.var("data", dtype=dtype), p=0.1).get_internals()
    assert len(internals) == 2  # the state is hidden
    graph = internals[1].tojson().replace('"heads": [[1, 0, 0]]', '"heads": [[1, 1, 0]]')
    state = mx.sym.load_json(graph)
    ((size,),) = state.infer_shape(data=(128, 1024, 14, 14))[1]
    assert state.infer_type()[1] == [np.int32]
    assert 0 <= 4 * size - 128 * 1024 * 14 * 14 / 8 < 200


@pytest.mark.native
def test_mirroring_is_refused_by_name(ctx, monkeypatch):
    net = mx.sym.sin(mx.sym.GPUDropblock(mx.sym.sin(mx.sym.var("data")), p=0.1))
    monkeypatch.setenv("MXNET_BACKWARD_DO_MIRROR", "1")
    with pytest.raises(RuntimeError, match="MXNET_BACKWARD_DO_MIRROR=1"):
        net.simple_bind(ctx, data=(2, 3, 8, 8))
