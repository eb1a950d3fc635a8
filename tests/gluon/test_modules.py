"""A layer that is called on a Symbol serves a Module as Dropout does."""

from mxnet_dropblock import DropBlock, dropblock_layers, insert_dropblock, load_state, save_state

import mxnet as mx
import numpy as np
import pytest
from mxnet.contrib import quantization

from support.helpers import noise
from support.nets import SHAPE, about, small_resnet, zeros_in

S = mx.sym
DATA = S.var("data")


def features():
    return S.sigmoid(S.Convolution(DATA, kernel=(1, 1), num_filter=16, name="conv"), name="map")


def bound(symbol, ctx=None):
    module = mx.mod.Module(symbol, label_names=None, context=ctx or mx.cpu())
    module.bind([("data", SHAPE)])
    return module


def started(symbol, ctx=None):
    module = bound(symbol, ctx)
    module.init_params(mx.init.One())
    return module


def output_of(module, size=14):
    shape = (*SHAPE[:2], size, size)
    batch = mx.io.DataBatch([mx.nd.ones(shape)], bucket_key=size, provide_data=[("data", shape)])
    module.forward(batch, is_train=True)
    return module.get_outputs()[0]


def test_weights_load_both_ways(ctx):
    plain, module = started(features(), ctx), bound(DropBlock(0.2, 3)(features()), ctx)
    module.set_params(*plain.get_params())
    assert zeros_in(output_of(module)) == about(0.2)
    plain.set_params(*module.get_params())


def test_a_checkpoint_holds_the_rate_of_its_moment(ctx, tmp_path):
    layer = DropBlock(0, 3, prefix="drop_")
    first = started(layer(features()), ctx)
    output_of(first, 10)
    layer.p = 0.3
    first.save_checkpoint(str(tmp_path / "net"), 1)
    symbol, weights, states = mx.model.load_checkpoint(str(tmp_path / "net"), 1)
    rebuilt = DropBlock(0.3, 3, prefix="drop_")(features())
    assert rebuilt.list_auxiliary_states() == list(states)
    for module in (bound(rebuilt, ctx), bound(symbol, ctx)):
        module.set_params(weights, states)
        assert zeros_in(output_of(module)) == about(0.3)


def test_an_assignment_reaches_new_buckets_whenever_it_comes(ctx):
    layer = DropBlock(0.1, 3)
    module = mx.mod.BucketingModule(lambda _: (layer(features()), ["data"], []), 14, context=ctx)
    module.bind([("data", SHAPE)])
    layer.p = 0.3
    module.init_params()
    assert zeros_in(output_of(module, 13)) == about(0.3)
    layer.p = 0.6
    module.set_params(*module.get_params())
    assert [zeros_in(output_of(module, size)) for size in (14, 13, 12)] == about([0.6] * 3)


def test_layers_with_one_prefix_have_rates_of_their_own():
    x = features()
    module = started(S.Group([DropBlock(p, 3, prefix="drop_")(x) for p in (0.1, 0.4)]))
    output_of(module)
    assert list(map(zeros_in, module.get_outputs())) == about([0.1, 0.4])


@pytest.mark.parametrize(
    "drop",
    [lambda x: DropBlock(0.3, 3, seed=1)(x), lambda x: S.GPUDropblock(x, 0.3)],
    ids=["layer", "operator"],
)
def test_forced_mirroring_has_the_right_gradient(ctx, drop):
    with mx.AttrScope(force_mirroring="True"):
        symbol = S.square(drop(2 * DATA))
    executor, data = symbol.simple_bind(ctx, data=SHAPE), noise(SHAPE)
    output = executor.forward(is_train=True, data=data)[0].asnumpy()
    executor.backward(mx.nd.ones(SHAPE))
    assert (output == 0).mean() == about(0.3)
    np.testing.assert_allclose(executor.grad_dict["data"].asnumpy(), 2 * output / data, rtol=1e-5)


@pytest.mark.parametrize("is_by_hand", [False, True])
def test_quantize_model_calibrates_as_for_the_plain_net(monkeypatch, is_by_hand):
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "NONE")
    plain = small_resnet(1, "BasicBlock").features(DATA)
    weights = started(plain).get_params()

    def ranges(symbol):
        options = {"calib_data": mx.io.NDArrayIter(noise(SHAPE), batch_size=16), "label_names": []}
        quantized = quantization.quantize_model(symbol, *weights, calib_mode="naive", **options)[0]
        return quantized.tojson().count("min_calib_range")

    if is_by_hand:
        assert ranges(S.relu(DropBlock()(plain))) == ranges(S.relu(plain)) > 0
    else:
        assert ranges(insert_dropblock(plain, recipe="paper")) == ranges(plain) > 0


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(1, 1), (0, 1), (2, 0)])
@pytest.mark.parametrize("loads_first", [False, True])
def test_a_state_carries_on_on_any_device(tmp_path, saved_on, loaded_on, loads_first):
    def symbol():
        return insert_dropblock(features(), 0.3, 3, after="map", seed=1)

    saver, unbroken = (started(symbol(), mx.cpu(device)) for device in (saved_on, loaded_on))
    for module in (saver, unbroken):
        output_of(module)
    save_state(saver, tmp_path / "state.json")
    model = symbol() if loads_first else started(symbol(), mx.cpu(loaded_on))
    load_state(model, tmp_path / "state.json")
    resumed = started(model, mx.cpu(loaded_on)) if loads_first else model
    assert (output_of(resumed) == output_of(unbroken)).min() == 1


def test_so_does_a_state_of_the_second_release_from_device_1(tmp_path):
    symbol, file = insert_dropblock(features(), 0.3, 3, after="map", seed=1), tmp_path / "state"
    (layer,) = dropblock_layers(symbol)
    entry = f'{{"[0]": {{"seed": {layer.seed}, "calls": [0, 5]}}}}'
    file.write_text(f'{{"format": "mxnet_dropblock.net", "version": 1, "layers": {entry}}}')
    load_state(symbol, file)
    output_of(started(symbol))
    assert layer._record.progress.calls[0] == 6


def test_an_optimized_symbol_can_be_loaded(ctx):
    symbol = insert_dropblock(S.relu(features(), name="last"), after="last")
    optimized = symbol.simple_bind(ctx, data=SHAPE).get_optimized_symbol()
    assert len(dropblock_layers(S.load_json(optimized.tojson()))) == 1


def test_a_fused_addition_still_infers_the_shape_of_a_variable(ctx):
    symbol = insert_dropblock(features() + S.var("offset"), after="map")
    assert symbol.simple_bind(ctx, data=SHAPE).arg_dict["offset"].shape == SHAPE
