"""Graphs on their way out, to plain MXNet and ONNX, and in, from the earlier operator."""

import json

from mxnet_dropblock import (
    DropBlock,
    LinearSchedule,
    add_dropblock,
    export_without_dropblock,
    strip_dropblock,
    upgrade_symbol,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.model_zoo import vision

from support.helpers import (
    array,
    assert_same_bits,
    import_golden,
    in_training,
    noise,
    run_python,
    runnable,
)

DATA = noise((2, 3, 16, 16))
X = mx.sym.var("data")
PLAIN_MXNET = """
import sys, numpy as np
vars(np).setdefault("bool", bool)
import mxnet as mx
symbol, parameters, data = sys.argv[1:]
net = mx.gluon.SymbolBlock.imports(symbol, "data", parameters)
np.save(data, net(mx.nd.array(np.load(data))).asnumpy())
assert "mxnet_dropblock" not in sys.modules
"""


class Loop(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.first, self.last = DropBlock(0.2, 2, seed=1), DropBlock(0.2, 2)
        self.convolution = nn.Conv1D(4, 3, in_channels=16)

    def hybrid_forward(self, F, x):
        def step(frame, states):
            return self.last(self.convolution(self.first(frame))), []

        return F.contrib.foreach(step, x, [])[0]


def resnet(**options):
    net = vision.ResNetV2(vision.BasicBlockV2, [1, 2], [8, 8, 16], classes=5, thumbnail=True)
    add_dropblock(net, 0.2, 3, LinearSchedule(1), seed=1, **options)
    return net


def ready(net):
    """Returns the prediction, after a pass in training mode."""
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    in_training(net, array(DATA))
    return net(array(DATA)).asnumpy()


def operators(symbol):
    return [node["op"] for node in json.loads(symbol.tojson())["nodes"] if node["op"] != "null"]


@pytest.mark.parametrize("build", [resnet, Loop, DropBlock])
@pytest.mark.one_path
def test_the_export_loads_without_the_package(ctx, tmp_path, build):
    net, data = build(), tmp_path / "data.npy"
    expected = ready(net)
    files = export_without_dropblock(net, tmp_path / "net", epoch=3)
    assert files == (f"{tmp_path}/net-symbol.json", f"{tmp_path}/net-0003.params")
    np.save(data, DATA)
    run_python("-c", PLAIN_MXNET, *files, data)
    np.testing.assert_allclose(np.load(data), expected, atol=2e-3 * expected.std())
    assert "Dropblock" in net._cached_graph[1].tojson()


def test_a_layer_in_always_mode_stops_the_export(tmp_path):
    net = nn.HybridSequential()
    net.add(DropBlock(), DropBlock(0.5, mode="always", prefix="sampler_"))
    with pytest.raises(RuntimeError, match="hybridize"):
        export_without_dropblock(net, tmp_path / "net")
    ready(net)
    with pytest.raises(ValueError, match=r"cannot remove sampler_fwd: .*mode='always'"):
        export_without_dropblock(net, tmp_path / "net")
    with pytest.raises(ValueError, match=r"path must be in a folder that exists, got .*no/net"):
        export_without_dropblock(net, "/no/net")
    assert not list(tmp_path.iterdir())
    assert (net(array(DATA)).asnumpy() == 0).any()


def test_an_imported_net_exports_only_once_it_has_run(tmp_path):
    net = import_golden("seeded-v1", mx.cpu())
    with pytest.raises(RuntimeError, match="run once"):
        export_without_dropblock(net, tmp_path / "net")
    net(array(DATA))
    symbol, _ = export_without_dropblock(net, tmp_path / "net")
    assert mx.sym.load(symbol).list_inputs() == ["data"]


def test_stripping_leaves_the_rest_of_the_graph():
    hidden = mx.sym.Dropblock(mx.sym.GPUDropblock(mx.sym.amp_cast(X, dtype="float32"), p=0.2))
    symbol = mx.sym.relu(hidden, name="last")
    stripped = strip_dropblock(symbol)
    assert "amp_cast" in stripped.tojson(remove_amp_cast=False)
    assert (operators(stripped), stripped.list_outputs()) == (["relu"], ["last_output"])
    assert len(operators(symbol)) > 2
    assert strip_dropblock(stripped).tojson() == stripped.tojson()


def test_stripping_the_mask_output_and_the_halves():
    fused = mx.sym.GPUDropblock(X, output_mask=True)
    halves = [
        mx.sym.DropblockDoMask(X, mx.sym.DropblockGenMask(X, mode="training")),
        mx.sym.DropblockDoMask(X, mx.sym.DropblockGenMask(X), mode="training"),
    ]
    symbol = mx.sym.Group([fused[0], fused[1] * 2, fused[1], *halves])
    stripped = strip_dropblock(symbol)
    assert "Dropblock" not in "".join(operators(stripped))
    for actual, expected in zip(*(each.eval(data=array(DATA)) for each in (stripped, symbol))):
        assert_same_bits(actual.asnumpy(), expected.asnumpy())
    with pytest.raises(ValueError, match="cannot remove apply"):
        strip_dropblock(mx.sym.DropblockDoMask(X, mx.sym.var("mask"), name="apply"))
    with pytest.raises(TypeError, match=r"symbol must be a Symbol, got 'net\.json'"):
        strip_dropblock("net.json")


@pytest.mark.parametrize("route", ["export", "objects"])
def test_onnx(tmp_path, route):
    runtime, onnx = pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
    pytest.importorskip("onnx.mapping", reason="this onnx is too new for mx.onnx")
    net, model = resnet(), str(tmp_path / "net.onnx")
    expected = ready(net)
    net.export(str(tmp_path / "net"))
    sources = f"{tmp_path}/net-symbol.json", f"{tmp_path}/net-0000.params"
    if route == "objects":
        sources = net(X), {name: each.data() for name, each in net.collect_params().items()}
    mx.onnx.export_model(*sources, [DATA.shape], [np.float32], model)
    (actual,) = runtime.InferenceSession(model).run(None, {"data": DATA})
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert not [each.name for each in onnx.load(model).graph.input if "dropblock" in each.name]

    with pytest.raises(ValueError, match="mode='always'"):
        mx.onnx.export_model(
            mx.sym.Dropblock(X, mode="always"), {}, [DATA.shape], [np.float32], model
        )


@pytest.mark.parametrize(
    "drop",
    [
        lambda x: DropBlock()(x),
        lambda x: mx.sym.elemwise_mul(*mx.sym.GPUDropblock(x, output_mask=True)),
        lambda x: mx.sym.DropblockDoMask(x, mx.sym.DropblockGenMask(x, mode="training")),
    ],
    ids=["last layer", "mask output", "packed mask"],
)
def test_onnx_passes_the_data_through(tmp_path, drop):
    runtime, model = pytest.importorskip("onnxruntime"), str(tmp_path / "net.onnx")
    pytest.importorskip("onnx.mapping", reason="this onnx is too new for mx.onnx")
    mx.onnx.export_model(drop(mx.sym.relu(X)), {}, [DATA.shape], [np.float32], model)
    (actual,) = runtime.InferenceSession(model).run(None, {"data": DATA})
    np.testing.assert_array_equal(actual, np.maximum(DATA, 0))


def test_onnx_keeps_a_mask_that_is_an_output_or_refuses_it(tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), str(tmp_path / "net.onnx")
    pytest.importorskip("onnx.mapping", reason="this onnx is too new for mx.onnx")

    def outputs(symbol):
        mx.onnx.export_model(symbol, {}, [DATA.shape], [np.float32], model)
        return runtime.InferenceSession(model).run(None, {"data": DATA})

    both, ones = mx.sym.GPUDropblock(mx.sym.relu(X), output_mask=True), np.ones_like(DATA)
    np.testing.assert_array_equal(outputs(both), [np.maximum(DATA, 0), ones])
    np.testing.assert_array_equal(outputs(both[1]), [ones])
    packed = mx.sym.DropblockGenMask(X, mode="training")
    with pytest.raises(ValueError, match="source of a packed mask"):
        outputs(mx.sym.Group([mx.sym.DropblockDoMask(X, packed), packed]))


def test_upgrading_gives_each_earlier_operator_its_own_meaning(ctx):
    nodes = [{"op": "null", "name": "data", "inputs": []}]
    for name, p in (("GPUDropblock", "0.9"), ("Dropblock", "0.3")):
        attributes = {"p": p, "block_size": "(3,)", "mode": "always"}
        nodes.append({"op": name, "name": name, "attrs": attributes, "inputs": [[0, 0, 0]]})
    earlier = {"nodes": nodes, "arg_nodes": [0], "heads": [[1, 0, 0], [2, 0, 0]]}
    earlier["attrs"] = {"mxnet_version": ["int", 10400]}
    upgraded = upgrade_symbol(mx.sym.load_json(json.dumps(earlier)))
    outputs = runnable(upgraded).eval(ctx, data=mx.nd.ones((16, 32, 20, 20)))
    assert [(y.asnumpy() == 0).mean() for y in outputs] == pytest.approx([0.1, 0.3], abs=0.02)
    assert upgrade_symbol(upgraded).tojson() == upgraded.tojson()
