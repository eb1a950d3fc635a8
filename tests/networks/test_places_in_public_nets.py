"""Places in nets with repeated parts, extra levels, attention masks or rounds of heads."""

import re
import warnings

from mxnet_dropblock import add_dropblock, describe_dropblock, dropblock_places

import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from support.graphs import (
    DATA,
    S,
    attention_module,
    attention_net,
    classifier,
    conv,
    enlarged,
    layer,
    places,
    pose_net,
    trunk,
    unit,
)
from support.nets import chain, rows

pytestmark = pytest.mark.filterwarnings("error:.*get no DropBlock")


def activated(stride=1):
    return nn.Conv2D(8, 3, stride, 1, activation="relu")


class Pyramid(gluon.HybridBlock):
    def __init__(self):
        super().__init__()
        self.stages = chain(*(chain(activated(2), activated()) for _ in range(3)))
        self.smooth = chain(activated(), activated(), activated())
        self.head = nn.Conv2D(2, 3, 1, 1)

    def hybrid_forward(self, F, x):
        maps = []
        for stage in self.stages:
            maps.append(x := stage(x))
        for at in (1, 0):
            maps[at] = maps[at] + F.UpSampling(maps[at + 1], scale=2, sample_type="nearest")
        return [self.head(smooth(each)) for smooth, each in zip(self.smooth, maps)]


class TwoViews(gluon.HybridBlock):
    def __init__(self, net, view):
        super().__init__()
        self.net, self.view = net, view

    def hybrid_forward(self, F, x):
        return [self.net(x), self.net(self.view(F, x))]


VIEWS = {
    "the same": lambda F, x: x,
    "flipped": lambda F, x: F.flip(x, 3),
    "halved": lambda F, x: F.Pooling(x, kernel=(2, 2), stride=(2, 2)),
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_pyramid_that_runs_twice_drops_in_both_runs(view):
    net = TwoViews(Pyramid(), VIEWS[view])
    net.initialize()
    layers = add_dropblock(net, 0.3, seed=1)
    assert [row[0] for row in rows(net)] == [f"net.smooth.{at}.act.dropblock" for at in range(3)]
    with autograd.record():
        net(mx.nd.ones((1, 3, 64, 64)))
    assert [each._record.progress.next_call() for each in layers] == [2, 2, 2]


def test_in_a_symbol_each_run_of_a_pyramid_gets_its_own_layers():
    first, second = TwoViews(Pyramid(), VIEWS["flipped"])(DATA)
    assert len(places(S.Group([*first, *second]))) == 2 * len(places(S.Group(first))) == 6


@pytest.mark.one_path
def test_a_wrapper_does_not_hide_where_yolos_neck_begins():
    def starred(net):
        return [row.split()[0] for row in dropblock_places(net).splitlines() if "* level" in row]

    zoo = pytest.importorskip("gluoncv").model_zoo
    net = zoo.get_model("yolo3_mobilenet0.25_voc", pretrained_base=False)
    assert len(starred(net)) == 3
    assert starred(TwoViews(net, VIEWS["flipped"])) == [f"net.{each}" for each in starred(net)]


def five_levels(extra_level, repeats):
    x, maps = DATA, []
    for name in "abc":
        x = unit(unit(conv(x, f"to_{name}", stride=2), f"{name}0"), f"{name}1")
        maps.append(conv(x, f"lateral_{name}", kernel=1))
    for name in "de":
        maps.append(x := extra_level(x, name))
    for index in range(repeats):
        for at in (3, 2, 1, 0):
            maps[at] = layer(maps[at] + enlarged(maps[at + 1]), f"merge{index}{at}")
        for at in range(1, 5 if repeats > 1 else 1):
            reduced = S.Pooling(maps[at - 1], kernel=(2, 2), stride=(2, 2))
            maps[at] = layer(maps[at] + reduced, f"back{index}{at}")
    return S.Group([conv(x, f"{head}{at}") for at, x in enumerate(maps) for head in "pq"])


EXTRA_LEVELS = {
    "strided": lambda x, name: layer(x, name, stride=2),
    "widened": lambda x, name: conv(
        layer(layer(x, f"{name}_wide", kernel=1), name, stride=2), f"{name}_end", kernel=1
    ),
    "pooled": lambda x, name: S.Pooling(layer(x, name, kernel=1), kernel=(2, 2), stride=(2, 2)),
}


@pytest.mark.parametrize("repeats", [1, 3])
@pytest.mark.parametrize("extra", EXTRA_LEVELS)
def test_each_merge_of_five_levels_gets_a_layer(extra, repeats):
    """EfficientDet. Its extra levels are no stages of the backbone."""
    net = five_levels(EXTRA_LEVELS[extra], repeats)
    assert sorted(places(net)) == [f"merge0{at}" for at in range(4)]
    assert {"b0", "b1", "c0", "c1"} <= set(places(net, "paper"))


def units_among(names):
    return sorted(name for name in names if not name.endswith("_conv") and ":" not in name)


LAST_TWO_STAGES = ["c_first", "c_mask0", "c_trunk", "d_first"]


@pytest.mark.parametrize("is_gated", [True, False])
def test_a_detour_to_smaller_maps_stays_in_its_stage(is_gated):
    """The residual attention nets."""
    net = classifier(attention_net(is_gated)[-1])
    assert units_among(places(net)) == LAST_TWO_STAGES
    assert {name[0] for name in places(net, stages=[1])} == {"a"}


def test_so_it_does_under_a_decoder():
    *skips, x = attention_net()
    for at, skip in enumerate(reversed(skips)):
        x = layer(S.concat(skip, enlarged(x)), f"decoder{at}")
    assert units_among(places(conv(x, "scores"))) == LAST_TWO_STAGES


def test_each_of_a_stack_of_hourglasses_gets_layers():
    x, predictions = unit(conv(DATA, "stem", stride=2), "first"), []
    for name in "ab":
        x = attention_module(x, name, 3, is_gated=False)
        predictions.append(conv(x, f"{name}_scores", 3, kernel=1))
        x = S.concat(x, predictions[-1])
    assert units_among(places(S.Group(predictions))) == ["a_mask1", "a_mask2", "b_mask1", "b_mask2"]


def losses(predictions):
    return S.Group(
        [S.MakeLoss(S.square(x - S.var(f"{x.name}_label"))) for each in predictions for x in each]
    )


OUTPUTS = {
    "losses": losses,
    "all rounds": lambda predictions: S.Group([x for each in predictions for x in each]),
    "the last round": lambda predictions: S.concat(*predictions[-1]),
}


@pytest.mark.parametrize("outputs", OUTPUTS)
@pytest.mark.parametrize(
    "options",
    [{}, {"heads": "a"}, {"head": unit}, {"reads_features": False}],
    ids=["two heads", "one head", "residual heads", "predictions alone"],
)
def test_rounds_of_heads_get_no_layer(outputs, options):
    """OpenPose, and the convolutional pose machines."""
    assert places(OUTPUTS[outputs](pose_net(trunk(), **options))) == ["b", "c"]


def test_nor_do_residual_rounds_on_a_residual_backbone():
    features = unit(conv(unit(conv(DATA, "stem"), "a"), "to_b", stride=2), "b")
    assert units_among(places(losses(pose_net(features, head=unit)))) == ["a", "b"]


def test_features_that_a_backbone_returns_are_no_predictions():
    early = conv(trunk(), "d")
    x = layer(S.relu(early, name="d"), "e")
    for name in "fg":
        x = S.concat(x, conv(layer(x, name), f"{name}_new"))
    assert places(S.Group([early, x])) == list("bcdefg")


@pytest.mark.one_path
@pytest.mark.parametrize("name", ["octresnet10_ad2", "octresnet20_ad2_cifar10", "scnet50"])
def test_auto_takes_no_sum_with_a_shortcut(name):
    def on_sums(recipe):
        net = pytest.importorskip("gluoncv2.model_provider").get_model(name)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*get no DropBlock")
            add_dropblock(net, recipe=recipe)
        return re.findall(r"features\.\d+\.\d+\.activ", describe_dropblock(net))

    assert on_sums("paper")
    assert not on_sums("auto")
