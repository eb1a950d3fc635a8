"""The default places in unfamiliar graphs. A docstring names real nets of that kind."""

import warnings

from mxnet_dropblock import (
    add_dropblock,
    dropblock_layers,
    dropblock_places,
    insert_dropblock,
)
from mxnet_dropblock._graph.graph import Graph
from mxnet_dropblock._passes import fusing

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support.graphs import DATA, S, classifier, conv, enlarged, layer, places, pooled, trunk, unit
from support.helpers import in_training
from support.nets import chain, zoo_units_in_one_container

pytestmark = pytest.mark.filterwarnings("error:.*get no DropBlock")


def as_block(symbol, initializer=None):
    net = gluon.SymbolBlock(symbol, DATA)
    net.initialize(initializer or mx.init.Normal(0.2))
    return net


@pytest.mark.parametrize("swaps", [False, True])
def test_the_layout_follows_transposes(swaps):
    """Files from keras-mxnet."""
    x = DATA
    for name in "ab":
        x = conv(S.transpose(x, (0, 3, 1, 2)), name, 12, stride=2)
        x = S.relu(S.swapaxes(x, 1, 3) if swaps else S.transpose(x, (0, 2, 3, 1)))
    net = as_block(x, mx.init.One())
    add_dropblock(net, block_size=5, count=1, stages=[2])
    dropped = in_training(net, mx.nd.ones((2, 40, 40, 3))) == 0
    assert set(dropped.sum((1, 2)).ravel()) == {25}


def test_channels_in_the_middle_are_reported():
    x = S.relu(S.transpose(conv(trunk(), "d", stride=2), (0, 2, 1, 3)))
    with pytest.warns(UserWarning, match=r"\['d_conv'\] get no DropBlock"):
        assert places(S.FullyConnected(x, num_hidden=2)) == ["b", "c"]


def test_a_correction_to_the_image_is_no_unit():
    """VDSR."""
    x = layer(layer(DATA, "a"), "b")
    assert places(S.relu(DATA + conv(x, "correction", 3)), "paper") == ["a", "b"]


def test_the_input_gets_no_layer_on_a_first_units_shortcut():
    x = unit(unit(unit(DATA, "a"), "b"), "c")
    assert [name for name in places(x, "paper") if ":" in name] == [
        "b_sum:shortcut",
        "c_sum:shortcut",
    ]


def test_class_scores_get_no_layer():
    """SqueezeNet and darknet_ref. Features that are merely pooled are no scores."""
    assert places(pooled(layer(trunk(), "scores", kernel=1))) == ["b", "c"]
    assert places(S.softmax(layer(trunk(), "scores"), axis=1)) == ["b", "c"]
    features = S.relu(S.BatchNorm(conv(trunk(), "d", kernel=1)), name="d")
    assert places(pooled(features)) == ["b", "c", "d"]


def test_units_with_two_paths_in_and_out():
    """DPN."""
    x = layer(DATA, "stem")
    for stage in "abc":
        both = conv(x, f"{stage}_projection", 12, stride=2, kernel=1)
        summed, grown = S.slice_axis(both, 1, 0, 8), S.slice_axis(both, 1, 8, None)
        for index in range(3):
            inner = layer(x, f"{stage}{index}", stride=1 if index else 2)
            summed = summed + conv(inner, f"{stage}{index}_sum")
            grown = S.concat(grown, conv(inner, f"{stage}{index}_new", 4))
            x = S.concat(summed, grown)
    assert [name for name in places(classifier(x)) if len(name) == 2] == [
        f"{stage}{index}" for stage in "bc" for index in range(3)
    ]


def test_a_shortcut_that_is_padded_with_zeros():
    """PyramidNet."""
    x = layer(DATA, "stem")
    for name, width in zip("ab", (10, 12)):
        branch = conv(layer(x, name, width), f"{name}_end", width)
        x = S.concat(x, S.zeros_like(S.slice_axis(branch, 1, 0, 2))) + branch
    assert places(classifier(x)) == ["a", "a_end_conv", "b", "b_end_conv"]


def odd_unit(x):
    """As in AirNet, it enlarges a map, and so is not recognised."""
    small = layer(layer(x, "odd"), "small", stride=2)
    return S.relu(x + conv(S.UpSampling(small, scale=2, sample_type="nearest"), "end"), name="sum")


def test_a_unit_that_is_not_recognised_takes_the_plain_rule():
    net = classifier(odd_unit(unit(unit(unit(layer(DATA, "stem"), "a"), "b"), "c")))
    assert places(net)[-2:] == ["odd", "small"]
    with pytest.warns(UserWarning, match=r"\['odd', 'small'\] get no DropBlock"):
        assert len(places(net, "stochastic-depth")) == 3


def test_its_sum_counts_as_a_shortcut():
    net = classifier(odd_unit(layer(DATA, "stem")))
    assert places(net, "paper") == [*places(net), "sum"] == ["stem", "odd", "small", "sum"]


def test_a_convolution_between_units_gets_no_layer():
    """DarkNet-53."""
    x = DATA
    for stage in "abc":
        x = unit(unit(layer(x, f"{stage}_down", stride=2), f"{stage}0"), f"{stage}1")
    assert [name for name in places(classifier(x)) if "_" not in name] == ["b0", "b1", "c0", "c1"]


def test_a_plain_backbone_under_a_residual_head():
    """Lightweight OpenPose."""
    x = DATA
    for stage in "abc":
        x = layer(layer(x, f"{stage}0", stride=2), f"{stage}1")
    assert places(conv(unit(x, "head"), "heatmaps", kernel=1)) == ["b0", "b1", "c0", "c1"]


def test_units_at_two_resolutions_are_no_head():
    """Fast-SCNN."""
    x = DATA
    for stage in "abcde":
        x = layer(x, stage, stride=2)
    x = unit(unit(layer(unit(x, "e0"), "f", stride=2), "f0"), "f1")
    assert [name for name in places(conv(x, "scores")) if "_" not in name] == ["e0", "f0", "f1"]


def test_a_detector_that_flattens_its_predictions_is_no_classifier():
    """SSD with one map from its backbone. Its extra layers are no stage."""
    features = unit(layer(unit(layer(DATA, "a", stride=2), "a0"), "b", stride=2), "b0")
    extra = layer(features, "extra", stride=2)
    scores = [S.flatten(conv(x, f"scores{at}")) for at, x in enumerate([features, extra])]
    assert [name for name in places(S.concat(*scores)) if "_" not in name] == ["a0", "b0"]


def test_a_classifier_that_reduces_the_map_is_no_stage():
    """MSDNet."""
    x = DATA
    for stage in "ab":
        for index in range(12):
            x = layer(x, f"{stage}{index}", stride=1 if index else 2)
    x = layer(layer(x, "head0", stride=2), "head1", stride=2)
    assert {name[0] for name in places(classifier(x))} == {"a", "b"}


def pyramid():
    fine = layer(layer(DATA, "a", stride=2), "b", stride=2)
    top = layer(layer(layer(fine, "c", stride=2), "d"), "top", kernel=1)
    merged = layer(fine, "lateral", kernel=1) + S.UpSampling(top, scale=2, sample_type="nearest")
    levels = top, layer(merged, "smooth")
    return S.Group([conv(x, f"{head}{at}") for at, x in enumerate(levels) for head in "pq"])


def test_a_pyramids_laterals_belong_to_its_neck():
    """RetinaFace."""
    assert places(pyramid(), "paper") == ["b", "c", "d"]
    assert places(pyramid(), "neck") == ["top", "smooth"]


def test_a_region_proposal_network_is_a_head():
    """Faster R-CNN on VGG."""
    features = trunk()
    rpn = layer(features, "rpn")
    scores, offsets = conv(rpn, "scores", 24, kernel=1), conv(rpn, "offsets", 48, kernel=1)
    regions = S.contrib.Proposal(scores, offsets, S.var("image_info"))
    x = S.ROIPooling(features, regions, pooled_size=(7, 7), spatial_scale=1 / 8)
    assert places(S.FullyConnected(x, num_hidden=4)) == ["b", "c"]


SPELLINGS = {
    "PReLU": lambda x: S.maximum(x, 0) + 0.25 * S.minimum(x, 0),
    "Keras's PReLU": lambda x: S.broadcast_add(S.relu(x), -0.25 * S.relu(-x)),
    "maximum": lambda x: S.maximum(x, 0.1 * x),
    "where": lambda x: S.where(x > 0, x, 0.1 * x),
    "mish": lambda x: x * S.tanh(S.log1p(S.exp(x))),
    "GELU": lambda x: 0.5 * x * (1 + S.tanh(0.8 * (x + 0.044715 * x**3))),
    "maxout": lambda x: S.maximum(*S.split(x, 2)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_activation_of_several_nodes_is_dropped_as_one(name):
    net = as_block(trunk(lambda x, _: SPELLINGS[name](x)))
    assert len(add_dropblock(net, 0.4, 2)) == 2
    output = in_training(net, mx.nd.random.normal(shape=(256, 3, 32, 32)))
    assert (output == 0).mean() == pytest.approx(0.4, abs=0.04)


def test_an_unknown_activation_is_reported_by_its_whole_name():
    name = "a_convolution_with_a_name_that_is_longer_than_most"
    symbol = classifier(S.sin(conv(trunk(), name, stride=2)))
    with pytest.warns(UserWarning, match=rf"\['{name}_conv'\] get no DropBlock"):
        assert places(symbol) == ["b", "c"]
    assert f"'{name}_conv'" in dropblock_places(symbol).splitlines()[-1]


def test_a_place_behind_a_shuffle_is_listed():
    """CondenseNet."""
    symbol = trunk(lambda x, name: S.relu(S.take(x, S.arange(8), axis=1), name=name))
    starred = [row.split()[0] for row in dropblock_places(symbol).splitlines() if "*" in row]
    assert starred == places(symbol) == ["b", "c"]


def test_convolutions_in_a_loop_are_reported():
    steps, _ = S.contrib.foreach(lambda x, _: (layer(x, "inner"), []), S.stack(trunk()), [])
    with pytest.warns(UserWarning, match="foreach.* get no DropBlock"):
        places(steps)


@mx.operator.register("BatchNormAddRelu")
class FusedNorm(mx.operator.CustomOpProp):
    """Has the inputs of NVIDIA's operator. It is never run."""

    def list_arguments(self):
        return ["data", "gamma", "beta", "addend"]


@mx.operator.register("BatchNormThatActivates")
class ActivatingNorm(mx.operator.CustomOpProp):
    def __init__(self, act_type):
        super().__init__()


def test_activations_that_are_part_of_a_normalization():
    """NVIDIA's ResNet-50."""

    def activated(x, name, stride=1):
        x = conv(x, name, stride=stride)
        return S.Custom(x, op_type="BatchNormThatActivates", act_type="relu", name=name)

    x = activated(DATA, "stem")
    for name in "abc":
        branch = conv(activated(x, name, 2), f"{name}_end")
        shortcut = S.BatchNorm(conv(x, f"{name}_projection", stride=2, kernel=1))
        x = S.Custom(data=branch, addend=shortcut, op_type="BatchNormAddRelu", name=f"{name}_sum")
    expected = [[name, f"{name}_end_conv", f"{name}_sum:shortcut"] for name in "bc"]
    assert places(classifier(x), "paper") == [*expected[0], *expected[1]]


@pytest.mark.one_path
@pytest.mark.parametrize(
    ("name", "layers"),
    [("dpn68", 42), ("pyramidnet110_a48_cifar10", 72), ("msdnet22", 138), ("darknet_ref", 2)],
)
def test_real_nets(name, layers):
    net = pytest.importorskip("gluoncv2.model_provider").get_model(name)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*slice_axis.*no Gluon block returns")  # DPN's
        assert len(add_dropblock(net, recipe="auto", ramp=0)) == layers


@pytest.mark.one_path
def test_a_deeper_graph_is_walked_no_more_often(monkeypatch):
    def visits(depth):
        x, seen, nodes = layer(DATA, "stem"), [], Graph.nodes
        for index in range(depth):
            x = unit(x, f"u{index}")
        with monkeypatch.context() as patch:
            patch.setattr(Graph, "nodes", lambda graph: seen.append(found := nodes(graph)) or found)
            fusing.to_run(insert_dropblock(x, recipe="paper"))
        return np.sum([len(each) for each in seen])

    assert visits(80) < 4.5 * visits(20)


def test_units_in_one_container_are_staged_by_their_maps_as_in_a_symbol():
    net = zoo_units_in_one_container()
    in_symbol = dropblock_layers(insert_dropblock(net(DATA), 0.2))
    for layers in (in_symbol, add_dropblock(net, 0.2)):
        assert [each.p for each in layers] == [0.05, 0.05, 0.2, 0.2]


def test_a_projection_that_keeps_the_width_and_the_map_starts_no_stage():
    """d2l's RegNet. A dilated net keeps the map, but not the width."""
    x = layer(DATA, "stem")
    for name, width, stride in zip("abcdef", (8, 8, 16, 16, 24, 24), (2, 1, 2, 1, 1, 1)):
        branch = conv(layer(x, name, width, stride), f"{name}_end", width)
        x = S.relu(branch + conv(x, f"{name}_side", width, stride, 1))
    assert [name for name in places(classifier(x)) if len(name) == 1] == list("cdef")


def test_no_layer_goes_into_a_head_that_enlarges_its_own_prediction():
    fine = layer(layer(DATA, "a", stride=2), "b", stride=2)
    coarse = layer(fine, "c", stride=2)
    main = conv(layer(S.concat(fine, enlarged(coarse)), "decoder"), "main", kernel=1)
    side = conv(layer(coarse, "side_head"), "side", kernel=1)
    assert places(S.Group([enlarged(main), enlarged(side)])) == ["b", "c"]


def test_nor_into_the_only_head_of_a_gluon_net():
    def part(stride, *more):
        return chain(nn.Conv2D(8, 3, stride, 1, activation="relu"), *more)

    head = part(1, nn.Conv2D(4, 1), nn.HybridLambda(lambda F, x: enlarged(x)))
    net = chain(part(2), part(2), part(2), head)
    add_dropblock(net)
    assert [len(dropblock_layers(each)) for each in net] == [0, 1, 1, 0]


def test_two_resolutions_side_by_side_both_get_layers():
    """Octave convolutions, with a residual unit on each path."""
    high = layer(DATA, "stem")
    low = layer(high, "first", stride=2)
    for stage in "12":
        high, low = layer(high, f"to_high{stage}", stride=2), layer(low, f"to_low{stage}", stride=2)
        high, low = (
            unit(unit(high, f"a{stage}"), f"high{stage}"),
            unit(unit(low, f"b{stage}"), f"low{stage}"),
        )
        high, low = (
            S.relu(conv(high, f"hh{stage}") + enlarged(conv(low, f"lh{stage}"))),
            S.relu(conv(low, f"ll{stage}") + conv(high, f"hl{stage}", stride=2)),
        )
    joined = S.concat(S.Pooling(high, kernel=(2, 2), stride=(2, 2)), low)
    with pytest.warns(UserWarning, match="hl1_conv"):  # it lies between the units
        assert {"a2", "high2", "b2", "low2"} <= set(places(classifier(joined)))
