"""Recipes, and the call that has none."""

from mxnet_dropblock import (
    AdaptiveSchedule,
    LinearSchedule,
    Schedule,
    add_dropblock,
    describe_dropblock,
    dropblock_layers,
    dropblock_places,
    fuse_dropblock,
    insert_dropblock,
    load_state,
    save_state,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet.gluon.model_zoo import vision

from support.helpers import gluoncv_module, in_training
from support.nets import small_resnet

pytestmark = [pytest.mark.one_path, pytest.mark.filterwarnings("error:.*DropBlock")]
S = mx.sym


def deep_resnet(units):
    return vision.ResNetV2(vision.BasicBlockV2, [units] * 3, [8, 8, 16, 32], thumbnail=True)


def table(model):
    """Each layer's place and settings."""
    places = [row.split()[0] for row in describe_dropblock(model).splitlines()[1:]]
    layers = dropblock_layers(model)
    return [(place, each.p, each.block_size, each.seed) for place, each in zip(places, layers)]


def with_layers(net, **options):
    add_dropblock(net, **options)
    return net


@pytest.mark.parametrize(
    ("options", "p", "ramp", "rate"),
    [
        ({}, 0.1, 40_000, 0),
        ({"schedule": AdaptiveSchedule()}, 0.3, None, 0),
        ({"ramp": 20_000}, 0.05, 20_000, 0),
        ({"schedule": LinearSchedule(3000, start=1000)}, 0.01, None, 0),
        ({"schedule": Schedule(lambda _: 1)}, 0.05, None, 0.05),
        ({"p": 0.2}, 0.2, None, 0.2),
        ({"keep_prob": 0.75}, 0.25, None, 0.25),
        ({"count": 1}, None, None, None),
    ],
)
def test_a_call_with_no_recipe_is_auto(options, p, ramp, rate):
    net = vision.resnet18_v1()
    in_symbol = dropblock_layers(insert_dropblock(net(S.var("data")), **options))
    for layers in (in_symbol, add_dropblock(net, **options)):
        assert (len(layers), layers[-1].p, layers[-1].ramp, layers[-1].rate) == (8, p, ramp, rate)
        assert len({layer.schedule for layer in layers}) == 1
    assert table(net) == table(with_layers(vision.resnet18_v1(), recipe="auto", **options))


def test_named_places_keep_the_layers_own_defaults():
    (layer,) = add_dropblock(deep_resnet(1), after="features.2")
    assert (layer.rate, layer.block_size, layer.schedule) == (0.1, 7, None)


def test_shortcuts_can_be_asked_for():
    assert len(add_dropblock(deep_resnet(9), shortcuts=True)) == 54
    assert len(add_dropblock(deep_resnet(9), recipe="paper")) == 54


def test_auto_leaves_the_shortcuts_alone():
    net = deep_resnet(9)
    assert dropblock_places(net, recipe="auto").count("* stage") == 36
    layers = add_dropblock(net, 0.2, recipe="auto", ramp=100)
    assert [layer.p for layer in layers] == [0.05] * 18 + [0.2] * 18
    assert {layer.ramp for layer in layers} == {100}
    assert not [place for place, *_ in table(net) if "shortcut" in place or "downsample" in place]


@pytest.mark.parametrize(
    ("make", "ramp", "p"),
    [
        (lambda: deep_resnet(1), 80_000, 0.0016),  # 32 channels
        (vision.resnet18_v1, 100, 0.001),
        (vision.resnet18_v1, 7_800, 0.0195),
        (vision.vgg11, 80_000, 0.1),
        (vision.vgg11, 0, 0.05),
    ],
)
def test_autos_rate_grows_with_the_run_and_the_width(make, ramp, p):
    symbol = insert_dropblock(make()(mx.sym.var("data")), recipe="auto", ramp=ramp)
    for layers in (add_dropblock(make(), recipe="auto", ramp=ramp), dropblock_layers(symbol)):
        assert (layers[0].p, layers[-1].p) == (p / 4, p)


def test_the_callers_arguments_win():
    def added(recipe, **options):
        return add_dropblock(deep_resnet(1), recipe=recipe, ramp=0, **options)

    assert len(added("auto", shortcuts=True, stages=[3])) == 3
    assert len(added("neck", after="features.2")) == 1
    assert added("neck", after="features.2")[0].block_size == 3
    assert added("neck", after="features.2", block_size=7)[0].block_size == 7
    assert added("neck", after="features.2", block_fraction=0.5)[0].block_size is None
    assert added("auto", keep_prob=0.75)[-1].p == 0.25
    assert added("auto", count=2)[-1].count == 2
    assert added("auto", block_size=2, edges="centered")[-1].edges == "centered"
    layers = added("stochastic-depth", p=0.2, stages=[2, 3], normalize="batch")
    assert [(layer.p, layer.normalize) for layer in layers] == [(0, "batch"), (0.2, "batch")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "best"}, "recipe must be one of 'auto', 'paper', .* got 'best'"),
        ({"recipe": ["auto"]}, r"recipe must be one of .* got \['auto'\]"),
        ({"recipe": "auto", "ramp": -1}, "ramp must be .* got -1"),
        ({"ramp": 5, "schedule": LinearSchedule(5)}, "give schedule or ramp"),
        ({"recipe": "neck"}, "recipe='neck' needs a neck .* this ResNetV2 has none"),
        ({"recipe": "stochastic-depth", "shortcuts": True}, "got shortcuts=True"),
    ],
)
def test_a_bad_call_changes_nothing(options, message):
    net = deep_resnet(1)
    before = repr(net)
    with pytest.raises(ValueError, match=message):
        add_dropblock(net, **options)
    assert repr(net) == before and not dropblock_layers(net)


def test_a_net_that_a_recipe_does_not_fit_is_refused():
    with pytest.raises(ValueError, match="'stochastic-depth' needs residual units"):
        dropblock_places(vision.vgg11(), recipe="stochastic-depth")


@pytest.mark.parametrize("name", ["resnet18_v1", "resnet50_v2", "mobilenetv2_0.25"])
def test_stochastic_depth_rises_over_all_units(name):
    net = vision.get_model(name)
    symbol = insert_dropblock(net(S.var("data")), 0.3, recipe="stochastic-depth")
    units = symbol.tojson().count('"elemwise_add"')
    for layers in (add_dropblock(net, 0.3, recipe="stochastic-depth"), dropblock_layers(symbol)):
        assert [layer.p for layer in layers] == pytest.approx(np.linspace(0, 0.3, units))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_stochastic_depth_drops_a_branch_for_whole_samples(rank):
    x = S.var("data")
    stem = S.Convolution(x, kernel=(1,) * rank, num_filter=4, no_bias=True, name="stem")
    branch = S.Convolution(stem, kernel=(1,) * rank, num_filter=4, no_bias=True, name="conv")
    net = mx.gluon.SymbolBlock(insert_dropblock(stem + branch, 0.5, recipe="stochastic-depth"), x)
    net.initialize(mx.init.Constant(1 / 4))
    samples = in_training(net, mx.nd.ones((64, 4, *[9] * rank))).reshape(64, -1)
    assert set(samples.min(1)) == {1, 3} and (samples.min(1) == samples.max(1)).all()


def test_stochastic_depth_takes_a_unit_with_squeeze_and_excitation():
    net = gluoncv_module("model_zoo").get_model("se_resnet18_v1")
    assert len(add_dropblock(net, recipe="stochastic-depth")) == 8


def starred(model):
    return [
        row.split()[0] for row in dropblock_places(model, recipe="neck").splitlines() if "*" in row
    ]


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("yolo3_darknet53_voc", [f"yolo_blocks.{level}.body.1.2" for level in range(3)]),
        ("yolo3_mobilenet1.0_voc", [f"yolo_blocks.{level}.body.1.2" for level in range(3)]),
        ("faster_rcnn_fpn_resnet50_v1b_coco", [f"P{level}_conv1" for level in range(2, 6)]),
    ],
)
def test_the_neck_of_a_detector(name, places):
    net = gluoncv_module("model_zoo").get_model(name, pretrained_base=False)
    assert sorted(starred(net)) == places
    assert [layer.block_size for layer in add_dropblock(net, recipe="neck")] == [3] * len(places)
    with pytest.raises(ValueError, match="already has DropBlock in its neck"):
        add_dropblock(net, recipe="neck")
    assert add_dropblock(net, recipe="paper", ramp=10)

    net = gluoncv_module("model_zoo").get_model(name, pretrained_base=False)
    assert dropblock_places(net).count("* level") == len(places)
    layers = add_dropblock(net, schedule=AdaptiveSchedule())
    assert [(layer.p, layer.block_size) for layer in layers] == [(0.3, 3)] * len(places)


@pytest.mark.parametrize("name", ["ssd_300_mobilenet0.25_voc", "center_net_resnet18_v1b_voc"])
def test_auto_takes_the_backbone_where_no_neck_feeds_several_levels(name):
    net = gluoncv_module("model_zoo").get_model(name, pretrained_base=False)
    assert {layer.block_size for layer in add_dropblock(net)} == {7}


def test_a_level_with_only_heads_behind_it_is_dropped_before_them():
    def conv(x, name, kernel=3, stride=1, **weights):
        shape = {"kernel": (kernel,) * 2, "pad": (kernel // 2,) * 2, "stride": (stride,) * 2}
        x = S.Convolution(x, num_filter=4, no_bias=True, name=f"{name}_conv", **shape, **weights)
        return S.identity(x, name=name) if kernel == 1 else S.relu(x, name=name)

    fine = conv(conv(S.var("data"), "c1"), "c2", stride=2)
    top = conv(conv(fine, "c3", stride=2), "top", 1)
    merged = S.UpSampling(top, scale=2, sample_type="nearest") + conv(fine, "lateral", 1)
    levels, shared = (top, conv(merged, "smooth")), S.var("head_weight")
    heads = [conv(level, f"head{at}", weight=shared) for at, level in enumerate(levels)]
    assert sorted(starred(S.Group(heads))) == ["smooth", "top"]


def test_a_module_stands_for_its_symbol(tmp_path):
    plain = S.SoftmaxOutput(small_resnet(2, "BasicBlock")(S.var("data")), name="softmax")
    assert dropblock_places(mx.mod.Module(plain)) == dropblock_places(plain)
    schedule = LinearSchedule(8)
    symbol = insert_dropblock(plain, recipe="auto", schedule=schedule)
    sequence = mx.mod.SequentialModule().add(mx.mod.Module(symbol))
    buckets = mx.mod.BucketingModule(lambda _: (symbol, ["data"], ["softmax_label"]), 0)
    for module in (mx.mod.Module(symbol), sequence, buckets):
        assert dropblock_layers(module) == dropblock_layers(symbol)
        assert describe_dropblock(fuse_dropblock(module)) == describe_dropblock(symbol)
        schedule.position = 3
        save_state(module, tmp_path / "state.json")
        schedule.position = 0
        load_state(module, tmp_path / "state.json")
        assert schedule.position == 3


def test_a_bound_modules_plain_operator_cannot_become_a_layer():
    module = mx.mod.Module(S.GPUDropblock(S.var("data"), 0.1, name="drop"), label_names=None)
    module.bind([("data", (2, 2, 4, 4))])
    with pytest.raises(ValueError, match=r"'drop'.*before you bind"):
        dropblock_layers(module)
