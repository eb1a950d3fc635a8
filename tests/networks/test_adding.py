"""add_dropblock, on the model zoos' own networks."""

import copy
import gc
import pickle

from mxnet_dropblock import (
    DropBlock,
    LinearSchedule,
    add_dropblock,
    load_state,
    remove_dropblock,
    save_state,
)
from mxnet_dropblock._gluon.blocks import walk

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib.nn import HybridConcurrent
from mxnet.gluon.model_zoo import vision

from support import reference
from support.helpers import array, assert_same_bits, in_training, noise
from support.nets import (
    about,
    chain,
    dropped,
    from_gluoncv,
    places,
    ready,
    small_resnet,
    train_a_step,
    wrapped,
)

DATA = noise((2, 3, 32, 32))


# How to build each, and the layers expected in its last two stages.
NETS = {
    "resnet18_v1": (vision.resnet18_v1, 6, 6),
    "resnet18_v2": (vision.resnet18_v2, 6, 6),
    "resnet50_v1": (vision.resnet50_v1, 24, 12),
    "resnet50_v2": (vision.resnet50_v2, 24, 12),
    "thumbnail_v1": (lambda: small_resnet(1, "Bottleneck"), 8, 8),
    "thumbnail_v2": (lambda: small_resnet(2, "BasicBlock"), 6, 6),
    "cifar_resnet20_v1": (lambda: from_gluoncv("cifarresnet", "cifar_resnet20_v1"), 9, 9),
    "cifar_resnet20_v2": (lambda: from_gluoncv("cifarresnet", "cifar_resnet20_v2"), 9, 9),
    "se_resnet18_v1": (lambda: from_gluoncv("resnet", "se_resnet18_v1"), 6, 6),
    "se_resnet18_v2": (lambda: from_gluoncv("resnet", "se_resnet18_v2"), 6, 6),
    "resnet18_v1b": (lambda: from_gluoncv("resnetv1b", "resnet18_v1b"), 6, 6),
    "resnet50_v1d": (lambda: from_gluoncv("resnetv1b", "resnet50_v1d"), 24, 12),
}


@pytest.mark.parametrize("name", NETS)
@pytest.mark.one_path
def test_checkpoints_and_predictions_stay(tmp_path, name):
    build, earlier, last = NETS[name]
    plain, net, file = build(), build(), str(tmp_path / "net.params")
    plain.initialize(mx.init.Xavier())
    plain.hybridize()
    expected = plain(array(DATA)).asnumpy()
    plain.save_parameters(file)

    layers = add_dropblock(net, 0.2, recipe="paper")
    assert [layer.p for layer in layers] == [0.05] * earlier + [0.2] * last
    assert len(places(net)) == len(layers)
    net.load_parameters(file)
    net.hybridize()
    np.testing.assert_allclose(net(array(DATA)).asnumpy(), expected, 1e-4, 1e-5 * expected.std())
    train_a_step(net, DATA)
    net.save_parameters(file)
    plain.load_parameters(file)


ADD = "elemwise_add"


@pytest.mark.native
def test_the_places_in_each_kind_of_unit():
    def in_last_stage(net, **options):
        last = len(net.layer4) + 2 if hasattr(net, "layer4") else 3
        add_dropblock(net, stages=[last], recipe="paper", **options)
        return sorted(places(net))

    inner, end = ("Activation", "Convolution"), ("BatchNorm", ADD)
    v1 = sorted([inner] * 4 + [end] * 3 + [("Activation", ADD)])
    assert in_last_stage(small_resnet(1, "Bottleneck")) == v1
    assert in_last_stage(small_resnet(1, "BasicBlock"), shortcuts=False) == [inner, inner, end, end]
    v2 = sorted([("BatchNorm", "Activation")] * 4 + [("Convolution", ADD)] * 3 + [(ADD, ADD)])
    assert in_last_stage(small_resnet(2, "Bottleneck")) == v2
    assert in_last_stage(from_gluoncv("resnetv1b", "resnet18_v1b")) == v1[:1] * 2 + v1[4:]


def test_a_v2_identity_drops_the_shortcut_alone(ctx, hybridize):
    net = small_resnet(2, "BasicBlock")
    net.initialize()
    unit, x = net.features[4][1], array(noise((4, 32, 8, 8)))
    branch = in_training(unit, x) - x.asnumpy()
    *others, shortcut = add_dropblock(
        hybridize(net), 0.3, 2, stages=[3], normalize="none", seed=1, recipe="paper"
    )
    for layer in others:
        layer.p = 0
    kept = reference.mask(x.shape, reference.sequence_key(shortcut.seed, 0), p=0.3, block_size=2)
    np.testing.assert_allclose(in_training(unit, x), branch + kept * x.asnumpy(), atol=1e-4)


@pytest.mark.parametrize("version", [1, 2])
def test_a_net_that_has_already_run(ctx, hybridize, version):
    net, x, schedule = small_resnet(version, "BasicBlock"), array(DATA), LinearSchedule(1)
    hybridize(net).initialize(mx.init.Xavier())
    before = in_training(net, x)
    add_dropblock(net, 0.3, 3, schedule)
    np.testing.assert_allclose(in_training(net, x), before, atol=1e-4)
    schedule.step()
    assert np.abs(in_training(net, x) - before).max() > 1e-2
    train_a_step(net, DATA)


def test_stages_rates_and_seeds_can_be_chosen(tmp_path):
    def rates(*arguments, **options):
        return [
            layer.p
            for layer in add_dropblock(
                small_resnet(1, "BasicBlock"), *arguments, recipe="paper", **options
            )
        ]

    assert rates(0.4, stages=range(1, 4), shortcuts=False) == [0.1] * 6 + [0.4] * 4
    assert rates([0.3, 0.2], stages=(1, 3)) == [0.3] * 3 + [0.2] * 6
    assert rates(keep_prob=0.5, stages=[1]) == [0.5] * 3

    nets = [small_resnet(2, "BasicBlock") for _ in range(2)]
    for net in nets:
        layers = add_dropblock(net, seed=7, recipe="paper")
        assert [layer.seed for layer in layers] == [reference.sequence_key(7, i) for i in range(12)]
    save_state(nets[0], tmp_path / "state.json")
    load_state(nets[1], tmp_path / "state.json")


@pytest.mark.parametrize("version", [1, 2])
def test_the_net_can_be_copied_printed_and_summarized(capsys, version):
    net, x = small_resnet(version, "Bottleneck"), array(DATA)
    net.initialize()
    net.summary(x)
    totals = capsys.readouterr().out.partition("Parameters in")[2]
    layers = add_dropblock(net, 0.4, 3, seed=1)
    assert repr(net).count("DropBlock(p=") == len(layers)
    net.summary(x)
    printed = capsys.readouterr().out
    assert printed.count(" DropBlock-") == len(layers) and printed.endswith(totals)
    twins = copy.deepcopy(net), pickle.loads(pickle.dumps(net))
    expected = in_training(net, x)
    for twin in twins:
        assert_same_bits(in_training(twin, x), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"p": 2}, "p must be .* got 2"),
        ({"p": [0.1]}, r"p must be one number or 2 of them, got \[0.1\]"),
        ({"p": [0.1, -1]}, "p must be .* got -1"),
        ({"block_size": 0}, "block_size must be .* got '0'"),
        ({"stages": [4]}, "stages= must be an integer from 1 to 3, got 4"),
        ({"stages": [3, 2]}, r"stages must be in rising order, got \[3, 2\]"),
        ({"stages": 3}, "stages must be a list .* got 3"),
        ({"shortcuts": "no"}, "shortcuts must be .* got 'no'"),
        ({"seed": -1}, "seed must be .* got -1"),
        ({"schedule": 5}, "schedule must be .* got 5"),
        ({"mod": "always"}, "unexpected keyword argument 'mod'"),
        (
            {"after": ["features.1", "nowhere"]},
            "after= must be a Gluon block of the net.* got 'nowhere'",
        ),
        ({"after": ["features.1", "features.1"]}, "has no DropBlock yet, got 'features.1'"),
        ({"after": nn.Dense(1)}, "after= must be a Gluon block of the net"),
        ({"after": "features", "stages": [1]}, r"leave out stages and shortcuts; got stages=\[1\]"),
    ],
)
def test_a_refusal_leaves_the_net(options, message):
    net = small_resnet(2, "BasicBlock")
    before = repr(net)
    with pytest.raises((ValueError, TypeError), match=message):
        add_dropblock(net, **options)
    assert repr(net) == before and not places(net)


def test_a_second_call_and_unknown_nets_are_refused():
    net, towers = small_resnet(1, "BasicBlock"), gluon.contrib.nn.HybridConcurrent()
    towers.add(small_resnet(1, "BasicBlock"), small_resnet(2, "BasicBlock"))
    add_dropblock(net, stages=[1])
    for each, message in [
        (net, "already has DropBlock"),
        (chain(nn.Dense(4, "relu")), "HybridSequential has no residual unit.* after="),
        (mx.sym.var("data"), "use insert_dropblock"),
        (towers, r"backbones, \['0.features', '1.features'\]"),
        ("resnet50", "net must be a gluon.Block, got 'resnet50'"),
    ]:
        before = repr(each)
        with pytest.raises((ValueError, TypeError), match=message):
            add_dropblock(each)
        assert repr(each) == before


@pytest.mark.one_path
def test_after_chosen_blocks_of_another_architecture(hybridize, tmp_path):
    net, plain, file = vision.squeezenet1_1(), vision.squeezenet1_1(), str(tmp_path / "net.params")
    fire, x = net.features[3], array(noise((1, 3, 224, 224)))
    chosen = [net.features[0], fire, "features.4.1"]  # a convolution, a sequence, parallel branches
    layers = add_dropblock(hybridize(net), [0.1, 0.2, 0.3], 3, after=chosen)
    assert [layer.p for layer in layers] == [0.1, 0.2, 0.3] and isinstance(chosen[0], nn.Conv2D)
    assert len(places(net)) == 3
    net.initialize(mx.init.Xavier())
    expected = net(x).asnumpy()
    net.save_parameters(file)
    plain.load_parameters(file)
    np.testing.assert_allclose(plain(x).asnumpy(), expected, atol=1e-6)
    assert (in_training(net.features[0], x) == 0).mean() == pytest.approx(0.1, abs=0.02)
    with pytest.raises(ValueError, match="has no DropBlock yet"):
        add_dropblock(net, after=fire)


def test_after_a_plain_block_that_its_parent_keeps_in_a_list():
    class Net(gluon.Block):
        def __init__(self):
            super().__init__()
            self.steps = [nn.Lambda("relu")]
            self.register_child(self.steps[0])

        def forward(self, x):
            return self.steps[0](x)

    net = Net()
    add_dropblock(net, 0.5, 1, after=net.steps)
    assert (in_training(net, mx.nd.ones((8, 8, 20, 20))) == 0).mean() == pytest.approx(
        0.5, abs=0.03
    )


@pytest.mark.parametrize("kind", [nn.HybridSequential, nn.Sequential, HybridConcurrent])
def test_a_layer_behind_a_container_is_no_child_of_it(kind):
    container, net = kind(), nn.Sequential()
    container.add(nn.Activation("relu"), nn.Activation("sigmoid"))
    net.add(container)
    expected = net(array(DATA)).asnumpy()
    (layer,) = add_dropblock(net, 0.3, 3, after=["0"])
    assert type(container) is kind and len(container) == 2 and container.dropblock is layer
    assert isinstance(container[-1], nn.Activation)
    assert_same_bits(net(array(DATA)).asnumpy(), expected)
    assert dropped(net) == about(0.3)
    container.add(nn.Conv2D(4, 1))
    assert list(container._collect_params_with_prefix()) == ["2.weight", "2.bias"]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.one_path
def test_removing_undoes_adding(ctx, hybridize, version):
    net, x = small_resnet(version, "BasicBlock"), array(DATA)
    hybridize(net).initialize(mx.init.Xavier())
    before, text = in_training(net, x), repr(net)
    attributes = [set(vars(block)) for _, block in walk(net)]
    for _ in range(2):
        layers = add_dropblock(net, 0.3, 3) + add_dropblock(net, after=["features.2"])
        assert np.abs(in_training(net, x) - before).max() > 1e-2
        assert remove_dropblock(net) == layers
        np.testing.assert_allclose(in_training(net, x), before, atol=1e-4)
        assert repr(net) == text and not places(net)
        assert [set(vars(block)) for _, block in walk(net)] == attributes


def test_removing_reaches_a_wrapped_backbone_and_leaves_a_nets_own_layers():
    backbone = chain(nn.Activation("relu"), DropBlock(0.1, 3))
    layers = add_dropblock(backbone, 0.5, 3, after=["0"])
    net = ready(wrapped(backbone))
    assert dropped(net) == about(0.55)
    assert remove_dropblock(net) == layers and remove_dropblock(net) == []
    assert dropped(net) == about(0.1)


def test_two_calls_with_one_seed_make_no_twins_and_their_earlier_state_loads(tmp_path):
    net, file = chain(nn.Conv2D(4, 1), nn.Conv2D(4, 1)), tmp_path / "state.json"
    (first,), (second,) = (add_dropblock(net, after=block, seed=1) for block in net)
    assert first.seed != second.seed
    save_state(net, file)
    text = file.read_text().replace('"version": 3', '"version": 1')
    file.write_text(text.replace(str(second.seed), str(first.seed)).replace("[]", "[3]"))
    load_state(net, file)
    assert second._record.progress.next_call() == 3


def test_adding_makes_no_subclass_and_needs_no_heap():
    subclasses = []

    class Registered(mx.gluon.Block):
        def __init_subclass__(cls):
            subclasses.append(cls)

    class Net(Registered):
        def forward(self, x):
            return mx.nd.flatten(self.body(x))

    net = Net()
    net.body = chain(nn.Conv2D(16, 1, activation="sigmoid"))
    ready(net)
    gc.freeze()
    try:
        add_dropblock(net, 0.3, 3, after="body.0")
    finally:
        gc.unfreeze()
    assert subclasses == [Net] and dropped(net) == about(0.3)


def test_a_shortcuts_mask_stays_off_the_branch_of_a_unit_that_overrides_forward(hybridize):
    class Unit(nn.HybridBlock):
        def forward(self, x):
            return super().forward(x)

        def hybrid_forward(self, F, x):
            return self.body(x) + x

    net, unit = nn.Sequential(), Unit()
    unit.body = chain(nn.Conv2D(8, 1, activation="relu"), nn.Conv2D(8, 1))
    net.add(nn.Conv2D(8, 1), unit)
    net.initialize(mx.init.One())
    add_dropblock(net, 0.5, 3, after="1:shortcut", normalize="none")
    assert set(in_training(hybridize(net), mx.nd.ones((4, 8, 12, 12))).ravel()) == {512, 520}
