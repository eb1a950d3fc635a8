"""Seeded layers and DropBlockStates: sequences of masks, and saving a place in them."""

import json
from concurrent.futures import ThreadPoolExecutor

from mxnet_dropblock import DropBlock, DropBlockStates, load_state, save_state

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from support import reference
from support.cases import SEED
from support.helpers import (
    DTYPES,
    GOLDEN,
    array,
    assert_gradient_matches,
    assert_same_bits,
    differentiate,
    import_golden,
    in_training,
    noise,
)

SHAPE = (2, 8, 10, 10)
DATA = noise(SHAPE)


def kept(call, replica=0, seed=SEED, p=0.25):
    return reference.mask(SHAPE, reference.sequence_key(seed, call, replica), p=p)


def assert_draws(block, calls, replica=0, ctx=None, dtype="float32"):
    with autograd.train_mode():
        outputs = [block(array(DATA.astype(dtype), ctx)) for _ in calls]
    for call, output in zip(calls, outputs):
        np.testing.assert_array_equal(output.asnumpy() != 0, kept(call, replica))


def seeded(**options):
    return DropBlock(0.25, 3, seed=SEED, **options)


def test_a_layers_sequence_is_fixed_by_its_seed(every_strategy, hybridize):
    layer = hybridize(seeded())
    assert_draws(layer, range(3))
    # Neither prediction nor a rate of 0 takes a mask. Under static_shape, MXNet would give a
    # pending call the mode of the next.
    layer(array(DATA)).wait_to_read()
    layer.p = 0
    in_training(layer, array(DATA))
    layer.p = 0.25
    mx.random.seed(9)
    head = noise(SHAPE, seed=1)
    output, gradient = differentiate(layer, DATA, head)
    assert_same_bits(output, reference.apply(DATA, kept(3)))
    assert_gradient_matches(DATA, output, head, gradient)
    layer.hybridize(False)
    assert_draws(layer, [4])


@pytest.mark.parametrize("start", [254, 2**16 - 1, 2**32 - 1])
def test_the_count_carries(ctx, hybridize, start, tmp_path):
    layer, file = hybridize(seeded()), tmp_path / "state.json"
    save_state(layer, file)
    file.write_text(file.read_text().replace("[]", f"[{start}]"))
    load_state(layer, file)
    assert_draws(layer, range(start, start + 3))
    save_state(layer, file)
    assert json.loads(file.read_text())["layers"][""]["calls"] == [start + 3]


def test_the_sequence_survives_moves_casts_and_reinitializing(ctx, hybridize):
    layer = hybridize(seeded())
    layer.initialize(ctx=mx.cpu(3))
    assert_draws(layer, [0], ctx=mx.cpu(3))
    layer.collect_params().reset_ctx(ctx)
    assert_draws(layer, [1])
    layer.cast("float16")
    layer.initialize(ctx=ctx, force_reinit=True)
    assert_draws(layer, [2], dtype="float16")


def test_a_layer_used_twice_takes_two_masks(ctx, hybridize):
    layer, net = seeded(normalize="none"), nn.HybridSequential()
    net.add(layer, layer)
    hybridize(net)
    for call in (0, 2):
        output, gradient = differentiate(net, DATA)
        np.testing.assert_array_equal(gradient, kept(call) & kept(call + 1))
        np.testing.assert_array_equal(output, gradient * DATA)


def test_a_seeded_layer_in_foreach(ctx, hybridize):
    class Loop(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.layer = seeded(normalize="none")

        def hybrid_forward(self, F, x):
            return F.contrib.foreach(lambda step, _: (self.layer(step), []), x, [])[0]

    net = hybridize(Loop())
    for call in (0, 2):
        _, gradient = differentiate(net, np.stack([DATA, DATA]))
        np.testing.assert_array_equal(gradient, [kept(call), kept(call + 1)])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["seeded-v1", "portable-v1"])
def test_the_golden_export_carries_on(ctx, name, dtype):
    layer = import_golden(name, ctx)
    layer.cast(dtype)
    assert_draws(layer, range(4350, 4354), dtype=dtype)


@pytest.mark.native
def test_an_export_carries_on_and_its_replicas_differ(tmp_path):
    layer, path, contexts = seeded(), str(tmp_path / "layer"), [mx.cpu(0), mx.cpu(1)]
    layer.hybridize(static_alloc=True, static_shape=True)
    assert_draws(layer, range(3))
    layer.export(path)
    imported = gluon.SymbolBlock.imports(
        f"{path}-symbol.json", "data", f"{path}-0000.params", contexts
    )
    for replica, ctx in enumerate(contexts):
        assert_draws(imported, [3, 4], replica, ctx)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("normalize", ["batch", "sample"])
def test_states_draw_the_seeds_sequence(ctx, dtype, normalize):
    states, data, head = DropBlockStates(SEED), noise(SHAPE, dtype), noise(SHAPE, dtype, 1)
    results = [states.forward(array(data), 0.25, 3, normalize=normalize) for _ in range(3)]
    for call, (reserve, y) in enumerate(results):
        assert_same_bits(y.asnumpy(), reference.apply(data, kept(call), normalize=normalize))
        gx = states.backward(array(head), reserve)
        assert_same_bits(gx.asnumpy(), reference.apply(head, kept(call), normalize=normalize))


def test_states_at_rate_zero_change_nothing(ctx):
    states = DropBlockStates(1)
    reserve, y = states.forward(array(DATA), 0, 3)
    assert_same_bits(y.asnumpy(), DATA)
    assert_same_bits(states.backward(y, reserve).asnumpy(), DATA)
    assert states.get_state() == DropBlockStates(1).get_state()


def test_states_leave_mxnets_generator_alone_and_can_be_recorded(steady_generator):
    def draw():
        return mx.nd.GPUDropblock(array(DATA), mode="always").asnumpy()

    expected = draw()
    mx.random.seed(0)
    output, gradient = differentiate(lambda x: DropBlockStates().forward(x)[1], DATA, DATA)
    assert_same_bits(gradient, output)
    assert_same_bits(draw(), expected)


def test_each_thread_has_states_of_its_own(ctx):
    def work(seed):
        states, x = DropBlockStates(seed), array(DATA, ctx)
        return [states.forward(x, 0.25)[1].asnumpy() != 0 for _ in range(10)]

    with ThreadPoolExecutor(4) as pool:
        for seed, masks in enumerate(pool.map(work, range(4))):
            np.testing.assert_array_equal(masks, [kept(call, seed=seed) for call in range(10)])


def test_the_golden_stream_carries_on(ctx):
    golden, states = json.loads((GOLDEN / "stream-v1.json").read_text()), DropBlockStates()
    states.set_state(golden)
    assert json.loads(json.dumps(states.get_state())) == golden
    np.testing.assert_array_equal(states.forward(array(DATA), 0.25)[1].asnumpy() != 0, kept(1000))
    assert states.get_state() == {**golden, "calls": 1001}
    assert reference.sequence_key(SEED, 1000) == 0x3B2A16BC57F35322


def test_where_a_missing_seed_comes_from(monkeypatch):
    monkeypatch.delenv("MXNET_DROPBLOCK_SEED", raising=False)
    assert DropBlockStates().get_state() != DropBlockStates().get_state()
    monkeypatch.setenv("MXNET_DROPBLOCK_SEED", "42")
    assert [DropBlockStates(seed).get_state()["seed"] for seed in (None, 0)] == [42, 0]
    monkeypatch.setenv("MXNET_DROPBLOCK_SEED", "4.2")
    with pytest.raises(ValueError, match=r"MXNET_DROPBLOCK_SEED must be .* got '4.2'"):
        DropBlockStates()


STATE = DropBlockStates(1).get_state()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, _: s.set_state({**STATE, "version": 2}), "version must be 1 .* got 2"),
        (lambda s, _: s.set_state({**STATE, "format": "x"}), "format must be .* got 'x'"),
        (lambda s, _: s.set_state({**STATE, "seed": 2**64}), "seed must be .* got 1844"),
        (lambda s, _: s.set_state({**STATE, "calls": -1}), "calls must be .* got -1"),
        (lambda s, _: s.set_state({**STATE, "more": 1}), "keys format, version, seed, calls"),
        (lambda s, _: s.set_state("{}"), "state must be a dictionary .* got '{}'"),
        (lambda s, _: s.forward(DATA), "x must be an NDArray"),
        (lambda s, _: s.forward(array(DATA), 2), "p must be .* got 2"),
        (lambda s, _: s.forward(array(DATA), 0.1, 0), "block_size must be .* got '0'"),
        (lambda s, r: s.backward(array(DATA[:1]), r), r"gy's shape .* got \(1, 8, 10, 10\)"),
        (lambda s, r: s.backward(array(DATA, mx.cpu(1)), r), r"gy's context .* got cpu\(1\)"),
        (lambda s, _: s.backward(array(DATA), None), "reserve must be .* got None"),
        (lambda *_: DropBlockStates(-1), "seed must be .* got -1"),
        (lambda *_: DropBlock(seed=1.5), "seed must be .* got 1.5"),
    ],
)
def test_a_refusal_leaves_the_stream_where_it_was(call, message):
    states = DropBlockStates(7)
    reserve, _ = states.forward(array(DATA))
    with pytest.raises((ValueError, TypeError, mx.MXNetError), match=message):
        call(states, reserve)
    assert states.get_state() == {**STATE, "seed": 7, "calls": 1}
