"""insert_dropblock, and add_dropblock inside a SymbolBlock."""

from mxnet_dropblock import (
    LinearSchedule,
    ScheduleHandler,
    add_dropblock,
    describe_dropblock,
    dropblock_layers,
    insert_dropblock,
    remove_dropblock,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon, sym

from support import units
from support.helpers import array, gluoncv_module, in_training, noise
from support.nets import count_nodes

DATA = noise((4, 8, 16, 16))


def conv(x, name, stride=1, kernel=3, width=8):
    size = {"kernel": (kernel,) * 2, "stride": (stride,) * 2, "pad": (kernel // 2,) * 2}
    return sym.Convolution(x, num_filter=width, name=f"{name}_conv", **size)


def step(x, name, stride=1):
    return sym.relu(sym.BatchNorm(conv(x, name, stride), name=f"{name}_bn"), name=name)


def unit(x, name, stride=1, projects=False, width=8):
    shortcut = conv(x, f"{name}_side", stride, 1, width) if projects or stride > 1 else x
    branch = conv(step(x, f"{name}1", stride), f"{name}2", width=width)
    return sym.elemwise_add(branch, shortcut, name=name)


def through(*layers):
    """Each is a function, a name, and further arguments."""
    tensors = [sym.var("data")]
    for function, *arguments in layers:
        tensors.append(function(tensors[-1], *arguments))
    return tensors[1:]


def enlarged(x):
    return sym.UpSampling(x, scale=2, sample_type="nearest")


def dilated():
    return through(
        (unit, "a", 2),
        (unit, "b", 1, True, 16),
        (unit, "c", 1, False, 16),
        (unit, "d", 1, True, 32),
    )[-1]


def long_skip():
    first, _, last = through((step, "stem"), (unit, "a"), (unit, "b"))
    return first + conv(last, "tail")


def nested():
    first, *_, last = through((step, "stem"), (step, "a"))
    return first + conv(last + step(last, "b"), "c")


def pyramid(block):
    _, fine, coarse = through((block, "a", 2), (block, "b", 2), (block, "c", 2))
    top = conv(coarse, "lateral", kernel=1)
    merged = conv(fine, "side", kernel=1) + enlarged(top)
    return sym.Group([block(merged, "head"), step(conv(top, "extra", 2), "extra_head")])


def single_shot():
    maps = through(*((step, name, 2) for name in "abcde"))[1:]
    return sym.concat(*(sym.flatten(conv(x, f"{x.name}_head")) for x in maps))


def regions():
    features = through((unit, "a", 2), (unit, "b", 2))[-1]
    pooled = sym.contrib.ROIAlign(features, sym.var("boxes"), (14, 14), 0.25)
    return unit(unit(pooled, "c", 2), "head", 1, True, 16)


def composite():
    x = conv(step(sym.var("data"), "a"), "b", 2)
    hard_swish = sym.elemwise_mul(x, sym.clip(x + 3, 0, 6) / 6, name="b")
    attended = hard_swish * sym.sigmoid(conv(hard_swish, "attention"))
    return sym.sigmoid(conv(attended, "prediction"))


def old_classifier():
    x = through((step, "a"), (step, "b", 2))[-1]
    return step(sym.Pooling(x, (8, 8), "avg"), "classifier")


def of_units(*names):
    return {name + part for name in names for part in ("1", "2_conv", "_shortcut")}


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (dilated, of_units("b", "c", "d")),
        (long_skip, of_units("a", "b")),
        (nested, {"a", "b", "c_conv", "_plus1_shortcut"}),
        (lambda: pyramid(unit), of_units("b", "c")),
        (lambda: pyramid(step), {"b", "c"}),
        (single_shot, {"b", "c"}),
        (regions, of_units("b", "c")),
        (composite, {"a", "b"}),
        (old_classifier, {"a", "b"}),
    ],
)
def test_the_default_places(make, expected):
    with mx.name.NameManager():
        symbol = make()
    result = insert_dropblock(symbol, recipe="paper")
    assert {layer.name[: -len("_dropblock")] for layer in dropblock_layers(result)} == expected
    assert result.list_inputs() == symbol.list_inputs()
    assert result.list_outputs() == symbol.list_outputs() and not dropblock_layers(symbol)


def classifier():
    features = through((step, "stem"), (unit, "a", 2), (unit, "b", 2))[-1]
    return sym.SoftmaxOutput(sym.FullyConnected(features, num_hidden=3, name="fc"), name="softmax")


def test_a_checkpoint_under_module_fit(ctx, tmp_path):
    data, prefix = mx.io.NDArrayIter(DATA, np.arange(4) % 3, 2), str(tmp_path / "net")
    plain, schedule = mx.mod.Module(classifier(), context=ctx), LinearSchedule(4)
    plain.bind(data.provide_data, data.provide_label)
    plain.init_params(mx.init.Xavier())
    plain.save_checkpoint(prefix, 0)

    loaded, weights, states = mx.model.load_checkpoint(prefix, 0)
    symbol = insert_dropblock(loaded, 0.4, 2, schedule, recipe="paper")
    assert count_nodes(symbol) == (4, 0)
    module, handler = mx.mod.Module(symbol, context=ctx), ScheduleHandler(schedule)
    module.fit(data, num_epoch=3, arg_params=weights, aux_params=states, batch_end_callback=handler)
    rows = [row.split()[-2:] for row in describe_dropblock(symbol).splitlines()[1:]]
    assert rows == [["0.1", "5"]] * 3 + [["0.4", "5"]] * 3  # the first step's rate is 0

    module.save_checkpoint(prefix, 1)
    assert [each.p for each in dropblock_layers(mx.sym.load(f"{prefix}-symbol.json"))][-1] == 0.4
    plain.set_params(*mx.model.load_checkpoint(prefix, 1)[1:])
    np.testing.assert_allclose(*(each.predict(data).asnumpy() for each in (plain, module)), 1e-3)


def test_an_imported_model(ctx, hybridize, tmp_path):
    source, x, prefix = units.flat(), array(DATA), str(tmp_path / "net")
    source.initialize(mx.init.Xavier())
    source.hybridize()
    expected = source(x).asnumpy()
    source.export(prefix)

    def load():
        files = f"{prefix}-symbol.json", "data", f"{prefix}-0000.params"
        return hybridize(gluon.SymbolBlock.imports(*files, ctx))

    net = load()
    net(x)
    layers = add_dropblock(net, 0.3, 2, seed=1, recipe="paper")
    assert len(layers) == 6 and count_nodes(net._cached_graph[1]) == (4, 0)
    np.testing.assert_allclose(net(x).asnumpy(), expected, atol=1e-4)
    net.export(prefix)
    dropped = in_training(net, x)
    np.testing.assert_allclose(in_training(load(), x), dropped, atol=1e-4)
    assert remove_dropblock(net) == layers and np.abs(in_training(net, x) - dropped).max() > 0.1


@pytest.mark.parametrize("outputs", [1, 2])
def test_removing_from_a_symbol_block_leaves_its_graph_as_it_was(outputs):
    first = step(sym.var("data"), "a")
    net = gluon.SymbolBlock([step(first, "b"), first][:outputs], sym.var("data"))
    before = net._cached_graph[1].tojson()
    for _ in range(2):
        assert len(add_dropblock(net, 0.2, 3, after=["b", "a"][:outputs])) == outputs
        assert len(remove_dropblock(net)) == outputs and net._cached_graph[1].tojson() == before


def test_the_neck_of_a_feature_pyramid(ctx):
    data = sym.var("data")
    maps = sym.Group(through((unit, "a", 2), (unit, "b", 2)))
    neck = gluoncv_module("nn.feature").FPNFeatureExpander(maps, ["a", "b"], [8, 8], inputs=[data])
    net = units.Net(lambda self, F, x: self.neck(x), neck=neck)
    layers = add_dropblock(net, 0.5, 1, after="P*_conv1")
    net.initialize()
    with mx.autograd.train_mode():
        shares = [(each.asnumpy() == 0).mean() for each in net(array(DATA))]
    assert len(layers) == 2 and shares == pytest.approx([0.5, 0.5], abs=0.1)


@pytest.mark.parametrize(
    ("symbol", "options", "message"),
    [
        (lambda: "net-symbol.json", {}, "symbol must be a Symbol, got 'net-symbol.json'"),
        (lambda: sym.relu(sym.var("data")), {}, "this Symbol has no residual unit"),
        (classifier, {"after": "stem_cnov"}, "a node of the symbol.* did you mean 'stem_conv'"),
        (classifier, {"after": "fc"}, "gives a feature map, or its name, got 'fc'"),
        (classifier, {"after": ["stem", "stem_output"]}, "has no DropBlock yet"),
        (lambda: insert_dropblock(classifier()), {}, "already has DropBlock"),
    ],
)
def test_refusals(symbol, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        insert_dropblock(symbol(), **options)
