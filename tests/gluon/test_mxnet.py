"""With the rest of MXNet: casts, AMP, NumPy mode, oneDNN's graph passes and other libraries."""

import pydoc
import subprocess
from pathlib import Path

from mxnet_dropblock import (
    DropBlockStates,
    add_dropblock,
    export_without_dropblock,
    gen_mask,
    pack_mask,
    unpack_mask,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.contrib import amp
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from support.helpers import array, assert_same_bits, in_training, noise, run_python, run_script
from support.nets import FIRST_KEPT, IMAGES, half_way


def require_float16_convolutions(ctx):
    if ctx.device_type == "cpu":
        pytest.skip("MXNet convolves float16 on the GPU only")


def test_a_resnet_cast_to_float16_trains(ctx, hybridize):
    require_float16_convolutions(ctx)
    net = vision.ResNetV1(vision.BasicBlockV1, [1, 2], [16, 16, 32], thumbnail=True).features[:3]
    add_dropblock(net, 0.3, 3, seed=1)
    hybridize(net).initialize(mx.init.Xavier())
    net.cast("float16")
    with autograd.record():
        y = net(array(IMAGES.astype("float16")))
    y.backward()
    gradient = net[0].weight.grad().asnumpy()
    assert y.dtype == np.float16 and np.isfinite(gradient).all() and gradient.any()


@pytest.mark.parametrize("order", ["before", "after"])
def test_amp_init_before_or_after_the_import(ctx, order):
    script = f"""
import numpy as np; vars(np).setdefault("bool", bool)
import mxnet as mx
from mxnet.contrib import amp
{"amp.init()" if order == "before" else ""}
import mxnet_dropblock
amp.init()
from support.nets import IMAGES, FIRST_KEPT, half_way
with mx.{ctx.device_type}():
    net = half_way()
    output = net(mx.sym.var("data"))
    assert output.infer_type(data="float32")[1] == [np.float16]
    for hybridize in {[False, True] if ctx.device_type == "gpu" else []}:
        net = half_way()
        net.hybridize(hybridize)
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
        amp.init_trainer(trainer)
        net[2].schedule.follow(trainer)
        with mx.autograd.record():
            y = net(mx.nd.array(IMAGES))
            with amp.scale_loss(mx.nd.cast(y, "float32").mean(), trainer) as loss:
                loss.backward()
        trainer.step(1)
        assert y.dtype == np.float16 and net[2].schedule.position == 2
        assert not y.asnumpy()[~FIRST_KEPT].any() and (y.asnumpy()[FIRST_KEPT] != 0).mean() > 0.99
print("done")
"""
    assert run_python("-c", script).stdout == "done\n"


@pytest.mark.parametrize("cast_optional_params", [False, True])
def test_amp_convert_hybrid_block(ctx, cast_optional_params):
    net = half_way()
    if ctx.device_type == "cpu":
        net = net[1:]
    net.hybridize()
    data = noise((4, 16, 16, 16)) if ctx.device_type == "cpu" else IMAGES
    expected = net(array(data)).asnumpy()
    converted = amp.convert_hybrid_block(net, ctx=ctx, cast_optional_params=cast_optional_params)
    np.testing.assert_allclose(converted(array(data)).asnumpy(), expected, atol=0.02)
    output = in_training(converted, array(data))
    assert not output[~FIRST_KEPT].any() and (output[FIRST_KEPT] != 0).mean() > 0.99


@pytest.fixture
def numpy_mode():
    mx.npx.set_np()
    yield
    mx.npx.reset_np()


def test_the_layer_in_numpy_mode(ctx, hybridize, numpy_mode, tmp_path):
    net, x = hybridize(half_way()), mx.np.array(IMAGES)
    trainer = gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=None)
    with autograd.record():
        y = net(x)
    y.backward()
    trainer.step(1000)
    assert isinstance(y, mx.np.ndarray)
    np.testing.assert_array_equal(y.asnumpy() != 0, FIRST_KEPT)
    net.save_parameters(str(tmp_path / "net.params"))
    net.load_parameters(str(tmp_path / "net.params"))

    net.hybridize()
    expected = net(x).asnumpy()
    net.export(str(tmp_path / "whole"))
    whole = f"{tmp_path}/whole-symbol.json", f"{tmp_path}/whole-0000.params"
    for symbol, parameters in (whole, export_without_dropblock(net, tmp_path / "plain")):
        imported = gluon.SymbolBlock.imports(symbol, "data", parameters, ctx)
        np.testing.assert_allclose(imported(x).asnumpy(), expected, atol=1e-5)


def test_resnets_and_masks_in_numpy_mode(ctx, hybridize, numpy_mode):
    net = vision.ResNetV2(vision.BasicBlockV2, [1, 2], [8, 8, 16], classes=5, thumbnail=True)
    add_dropblock(net, 0.3, 3)
    hybridize(net).initialize()
    x = mx.np.array(IMAGES)
    assert (in_training(net, x) != in_training(net, x)).any()

    states, mask = DropBlockStates(1), gen_mask(IMAGES.shape, seed=1)
    reserve, y = states.forward(x)
    cells = unpack_mask(mask, IMAGES.shape)
    assert_same_bits(pack_mask(cells).asnumpy(), mask.asnumpy())
    for each in (y, states.backward(x, reserve), mask, cells, pack_mask(cells)):
        assert isinstance(each, mx.np.ndarray)


@pytest.mark.skipif(not mx.runtime.Features().is_enabled("MKLDNN"), reason="MXNet has no oneDNN")
def test_optimize_for_onednn(tmp_path):
    net, x = half_way(), array(IMAGES)
    net.add(nn.Conv2D(8, 3), nn.Activation("relu"))
    net[3].initialize()
    expected = net(x).asnumpy()
    net.optimize_for(x, backend="MKLDNN")
    assert "_sg_mkldnn_conv" in net._cached_graph[1].tojson()
    np.testing.assert_allclose(net(x).asnumpy(), expected, atol=1e-5)
    symbol, parameters = export_without_dropblock(net, tmp_path / "net")
    imported = gluon.SymbolBlock.imports(symbol, "data", parameters)
    np.testing.assert_allclose(imported(x).asnumpy(), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["GPUDropblock", "DropblockGenMask", "DropblockDoMask"])
@pytest.mark.parametrize("module", [mx.nd, mx.sym], ids=["nd", "sym"])
def test_help(module, name):
    text = pydoc.render_doc(getattr(module, name), renderer=pydoc.plaintext)
    assert f"{name}(data=None, " in text and "keep_prob : float, optional" in text


OTHER_LIBRARY = """
#include <lib_api.cc>
using namespace mxnet::ext;
template <typename... Arguments> MXReturnValue Succeed(Arguments...) { return MX_SUCCESS; }
REGISTER_OP(other_op).setParseAttrs(Succeed).setInferType(Succeed).setInferShape(Succeed)
    .setForward(Succeed, "cpu");
MXReturnValue initialize(int) { return MX_SUCCESS; }
"""


def test_another_library_loaded_after_ours(tmp_path):
    folder, library = Path(mx.__file__).parent, tmp_path / "libother.so"
    if not (folder / "src/lib_api.cc").exists():
        pytest.skip("this MXNet has no lib_api.cc")
    command = ["g++", "-shared", "-fPIC", f"-I{folder}/include", f"-I{folder}/src", "-xc++", "-"]
    subprocess.run([*command, "-o", library], input=OTHER_LIBRARY, text=True, check=True)
    printed = run_script(f"""
        from support.nets import IMAGES, FIRST_KEPT, half_way, in_training
        mx.library.load("{library}", verbose=False)
        net, x = half_way(), mx.nd.array(IMAGES)
        net.hybridize()
        print(hasattr(mx.nd, "other_op"), ((in_training(net, x) != 0) == FIRST_KEPT).all())
        print((mx.nd.GPUDropblock(x, 0.2, 3, "always").asnumpy() == 0).any())
        """)
    assert printed.split() == ["True"] * 3
