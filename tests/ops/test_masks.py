"""Masks as values: DropblockGenMask, DropblockDoMask, and packing."""

import json

from mxnet_dropblock import gen_mask, pack_mask, unpack_mask

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from support import reference
from support.cases import CASES, SEED
from support.helpers import (
    DTYPES,
    GOLDEN,
    array,
    assert_same_bits,
    differentiate,
    in_training,
    noise,
)

SHAPE = (3, 5, 9, 7)
DATA = noise(SHAPE)
KEPT = reference.mask(SHAPE, 1, p=0.3)
PACKED = reference.pack(KEPT)


class SharedMask(gluon.HybridBlock):
    def hybrid_forward(self, F, branch, shortcut):
        mask = F.DropblockGenMask(branch, 0.3, 3, "training")
        return F.DropblockDoMask(branch, mask) + F.DropblockDoMask(shortcut, mask)


class GivenMask(gluon.HybridBlock):
    def hybrid_forward(self, F, x, mask):
        return sum(F.DropblockDoMask(x, mask) for _ in range(10))


@pytest.mark.parametrize("case", CASES)
def test_the_halves_make_the_whole(every_strategy, case):
    shape, options = CASES[case]
    drawing = {key: value for key, value in options.items() if key != "normalize"}
    applying = {key: value for key, value in options.items() if key in ("normalize", "p")}
    dtype = DTYPES[list(CASES).index(case) % 3]
    data, head = noise(shape, dtype), noise(shape, dtype, 1)

    def halves(x):
        return mx.nd.DropblockDoMask(x, mx.nd.DropblockGenMask(x, seed=SEED, **drawing), **applying)

    whole = differentiate(lambda x: mx.nd.GPUDropblock(x, seed=SEED, **options), data, head)
    for actual, expected in zip(differentiate(halves, data, head, train_mode=False), whole):
        assert_same_bits(actual, expected)
    assert_same_bits(gen_mask(shape, seed=SEED, **drawing).asnumpy(), reference.pack(whole[0] != 0))


def test_the_golden_packed_mask(ctx):
    golden = json.loads((GOLDEN / "packed-mask-v1.json").read_text())
    packed = np.frombuffer(bytes.fromhex(golden["packed"]), np.uint8)
    kept = np.array([[int(cell) for cell in row] for row in golden["rows"]], "float32")
    assert_same_bits(gen_mask(golden["shape"], **golden["options"]).asnumpy(), packed)
    assert_same_bits(pack_mask(kept).asnumpy(), packed)
    assert_same_bits(unpack_mask(array(packed), kept.shape).asnumpy(), kept)


@pytest.mark.parametrize("dtype", [*DTYPES, "uint8", "int32", "int64"])
def test_packing(ctx, dtype):
    packed = pack_mask(array(KEPT.astype(dtype)))
    assert packed.context == ctx
    assert_same_bits(packed.asnumpy(), PACKED)
    assert_same_bits(pack_mask(KEPT).asnumpy(), PACKED)
    if dtype in DTYPES:
        assert_same_bits(unpack_mask(packed, SHAPE, dtype).asnumpy(), KEPT.astype(dtype))


def test_gen_mask_takes_a_context_and_reads_no_values(ctx):
    assert gen_mask(SHAPE, ctx=mx.cpu(1)).context == mx.cpu(1)
    mask = mx.nd.DropblockGenMask(mx.nd.zeros(SHAPE, dtype="int32"), keep_prob=0.7, seed=1)
    assert_same_bits(mask.asnumpy(), PACKED)


def test_without_a_seed_mxnets_generator_governs(steady_generator):
    x, runs = array(DATA), []
    for _ in range(2):
        mx.random.seed(5)
        runs.append([mx.nd.DropblockGenMask(x, 0.3).asnumpy().tobytes() for _ in range(3)])
        mx.nd.DropblockGenMask(x, 0)  # neither of these uses up random state
        mx.nd.DropblockGenMask(x, 0.3, mode="training")
    assert runs[0] == runs[1] and len(set(runs[0])) == 3
    mx.random.seed(5)
    mx.nd.DropblockGenMask(x, 0)
    mx.nd.DropblockGenMask(x, 0.3, mode="training")
    assert mx.nd.DropblockGenMask(x, 0.3).asnumpy().tobytes() == runs[0][0]


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("normalize", ["batch", "sample", "expected", "none"])
def test_rate_zero_is_the_identity(ctx, layout, normalize):
    data = DATA.copy()
    data.view("u4").flat[:2] = 0x7F800001, 0xFFC12345  # NaNs that arithmetic would change
    mask = gen_mask(SHAPE, 0, layout=layout)
    assert_same_bits(mask.asnumpy(), reference.pack(np.ones(SHAPE, bool)))
    assert_same_bits(mx.nd.DropblockDoMask(array(data), mask, normalize, p=0).asnumpy(), data)


def test_do_mask_in_training_mode_only(ctx):
    def apply(x):
        return mx.nd.DropblockDoMask(x, array(PACKED), "expected", "training", p=0.3)

    assert_same_bits(apply(array(DATA)).asnumpy(), DATA)
    assert_same_bits(in_training(apply, array(DATA)), reference.apply(DATA, KEPT, 0.3, "expected"))


def test_a_branch_and_its_shortcut_share_a_mask(ctx, hybridize):
    block = hybridize(SharedMask())
    for shape in (SHAPE, (2, 4, 30), SHAPE):
        inputs = [mx.nd.full(shape, value) for value in (1, 2)]
        for x in inputs:
            x.attach_grad()
        with autograd.record():
            y = block(*inputs)
        y.backward()
        assert len(np.unique(y.asnumpy())) == 2 and y.asnumpy().min() == 0
        for x in inputs:
            np.testing.assert_allclose(3 * x.grad.asnumpy(), y.asnumpy(), rtol=1e-6)
        assert (block(*inputs).asnumpy() == 3).all()


def test_the_gradient_adds_up_and_outlives_the_mask(ctx, hybridize):
    block, x, mask = hybridize(GivenMask()), array(DATA), array(PACKED)
    x.attach_grad("add")
    for _ in range(2):
        mask[:] = PACKED
        with autograd.record():
            y = block(x, mask)
        mask[:] = 255
        y.backward()
    np.testing.assert_allclose(x.grad.asnumpy(), 20 * KEPT / KEPT.mean(), rtol=1e-6)


def test_an_executor_infers_the_mask_and_differentiates_the_data(ctx):
    x = mx.sym.var("x")
    given = mx.sym.DropblockDoMask(x, name="apply")
    assert given.infer_shape(x=SHAPE)[0] == [SHAPE, PACKED.shape]
    assert given.infer_type(x="float16")[0] == [np.float16, np.uint8]
    drawn = mx.sym.DropblockDoMask(data=x, mask=mx.sym.DropblockGenMask(x, p=0.3, seed=1))
    executor = mx.sym.load_json(drawn.tojson()).simple_bind(ctx, x=SHAPE)
    executor.forward(is_train=True, x=DATA)
    executor.backward(array(DATA))
    for result in (executor.outputs[0], executor.grad_dict["x"]):
        assert_same_bits(result.asnumpy(), reference.apply(DATA, KEPT))


def test_masks_at_odd_addresses_and_with_stray_padding(ctx):
    buffer = mx.nd.full(PACKED.size + 2, 7, dtype="uint8")
    mask = mx.nd.DropblockGenMask(array(DATA), 0.3, seed=1, out=buffer[1 : 1 + PACKED.size])
    assert buffer.asnumpy().tolist() == [7, *PACKED, 7]
    mask[:] = PACKED | ~reference.pack(np.ones(SHAPE, bool))
    for normalize in ("batch", "sample"):
        y = mx.nd.DropblockDoMask(array(DATA), mask, normalize)
        assert_same_bits(y.asnumpy(), reference.apply(DATA, KEPT, normalize=normalize))


def test_empty_arrays(ctx):
    with mx.np_shape():
        mask = gen_mask((0, 3, 4, 4))
        assert mask.shape == pack_mask(np.ones((0, 3))).shape == (0,)
        assert unpack_mask(mask, (0, 3, 4, 4)).asnumpy().shape == (0, 3, 4, 4)


def do_mask(mask=PACKED, data=DATA, **options):
    return mx.nd.DropblockDoMask(array(data), array(mask), **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: do_mask(PACKED[:-1]), r"DoMask: the mask .*9, 7\) must .*\(128,\), got \(127,\)"),
        (lambda: do_mask(PACKED.reshape(2, -1)), r"mask .* got \(2, 64\)"),
        (lambda: do_mask(PACKED.astype("float32")), "mask must be uint8, got float32"),
        (lambda: do_mask(data=DATA.astype("int32")), "data must be float16.* got int32"),
        (lambda: do_mask(normalize="expected"), "normalize='expected' needs the p"),
        (lambda: do_mask(block_size=3), "unknown argument 'block_size'"),
        (lambda: mx.nd.DropblockGenMask(mx.nd.ones((4, 4))), r"GenMask: data .* \(4, 4\)"),
        (lambda: mx.nd.DropblockGenMask(array(DATA), shape=(9, 9, 9)), r"shape=\(9, 9, 9\)"),
        (lambda: gen_mask(SHAPE, 1.5), "p must be .* got 1.5"),
        (lambda: gen_mask(SHAPE, 0.5, keep_prob=0.5), "p=0.5 and keep_prob=0.5"),
        (lambda: gen_mask(SHAPE, blocksize=3), "unknown argument 'blocksize'"),
        (lambda: gen_mask(SHAPE, ctx="gpu"), "ctx must be .* got 'gpu'"),
        (lambda: gen_mask(7), "shape must be .* got 7"),
        (lambda: gen_mask((2, -3, 4)), "shape .* got -3"),
        (lambda: gen_mask((2**20,) * 3), r"shape must be of fewer than 2\*\*31 cells"),
        (lambda: unpack_mask(array(PACKED), (2, 3)), r"mask .*\(2, 3\) .* got \(128,\)"),
        (lambda: unpack_mask(array(PACKED), SHAPE, "int8"), "dtype must be .* got 'int8'"),
        (lambda: unpack_mask([1], SHAPE), r"mask must be .* got \[1\]"),
        (lambda: pack_mask(np.array([0, 1, 0.5])), "must be 0 or 1, got 0.5"),
        (lambda: pack_mask(mx.nd.array([0, np.nan])), "must be 0 or 1, got nan"),
        (lambda: pack_mask("01"), "array must be .* got '01'"),
    ],
)
def test_refusals(ctx, call, message):
    with pytest.raises((mx.MXNetError, ValueError, TypeError), match=message):
        call()
