"""after=, and the table of the names that it takes."""

from mxnet_dropblock import DropBlock, add_dropblock, dropblock_layers, dropblock_places
from mxnet_dropblock._networks.finding import layer_paths

import mxnet as mx
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support import units
from support.helpers import array, in_training, noise
from support.nets import about, chain, dropped, ready, small_resnet, wrapped
from support.units import UNITS, Net, convolution, staged


def resnet():
    with mx.name.NameManager():
        return small_resnet(1, "BasicBlock")


def paths(net):
    return [place.path.replace(".dropblock", "") for place in layer_paths(net)]


def marked(model):
    return [row.split()[0] for row in dropblock_places(model).splitlines() if "* stage" in row]


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        ("resnetv10_stage3_relu1", ["features.3.1.body.2"]),
        ("resnetv10_stage3_relu1_fwd", ["features.3.1.body.2"]),
        ("resnetv10_stage3_activation0_output", ["features.3.0"]),
        ("*stage3*relu*", ["features.3.0.body.2", "features.3.1.body.2"]),
        ("features.[12].0", ["features.1.0", "features.2.0"]),
        (["features.3.1.body.2", "*stage3*relu*"], ["features.3.0.body.2", "features.3.1.body.2"]),
        ("features.3.1:shortcut", ["features.3.1.shortcut_dropblock"]),
        (nn.Activation, [f"features.{unit}.body.2" for unit in (1.0, 2.0, 2.1, 3.0, 3.1)]),
    ],
    ids=str,
)
def test_what_after_takes(after, expected):
    net = resnet()
    layers = add_dropblock(net, after=after)
    assert paths(net) == expected and len(layers) == len(expected)


def test_a_class_or_a_pattern_passes_over_what_cannot_be_dropped():
    for after in (nn.Activation, "*relu*", "?"):
        assert len(add_dropblock(units.plain(), after=after)) == 5  # not the one on a 1x1 map


@pytest.mark.parametrize(
    "make", [resnet, units.flat, units.plain, lambda: wrapped(staged(UNITS["squeezed"]))]
)
def test_the_marked_names_give_the_default_layers(make):
    with mx.name.NameManager():
        net = make()
    with mx.name.NameManager():
        twin = make()
    names = marked(net)
    assert len(add_dropblock(net)) == len(add_dropblock(twin, after=names)) == len(names) > 0
    graphs = (each(mx.sym.var("data")).get_internals() for each in (net, twin))
    one, other = ([each.attr("op_name") for each in graph] for graph in graphs)
    assert one == other
    assert not marked(net) and "no default: net already has DropBlock" in dropblock_places(net)


def test_each_name_in_the_table_is_taken():
    rows = [row.split() for row in dropblock_places(resnet()).splitlines()[1:]]
    assert [
        "features.3.1.body.2",
        "resnetv10_stage3_relu1",
        "Activation",
        "*",
        "stage",
        "3",
    ] in rows
    for row in rows[-12:]:
        assert len(add_dropblock(resnet(), after=row[0])) == 1


def test_a_block_for_each_stage_or_place():
    def sizes(block_size, **options):
        return [
            each.block_size
            for each in add_dropblock(units.plain(), block_size=block_size, **options)
        ]

    assert sizes([(5, 5), (3,)]) == [(5, 5), (5, 5), (3,), (3,)]
    assert sizes([(1, 2), (2, 3), (3, 4)], after="[012]") == [(1, 2), (2, 3), (3, 4)]
    with pytest.warns(UserWarning, match=r"\[5, 3\] gives one size for each axis"):
        assert sizes([5, 3], p=[0.1, 0.2]) == [(5, 3)] * 4
    with pytest.raises(ValueError, match=r"block_size must be one block or 2 of them"):
        sizes([(5, 5)] * 3)


def several(self, F, x):
    left, right = self.pair(x)
    for block in self.steps:
        left = block(left)
    return self.dense(left + right)


def awkward():
    pair = Net(lambda self, F, x: (self.inner(x), x), inner=convolution())
    return Net(several, pair=pair, steps=convolution(), dense=nn.Dense(3), spare=convolution())


@pytest.mark.parametrize(
    ("after", "message"),
    [
        ("pair", "'pair', a Net, returns several arrays"),
        (
            "steps",
            "'steps', a HybridSequential, which is never called, as its parent calls its children",
        ),
        ("dense", "'dense', a Dense, returns 2 dimensions"),
        ("stepz.2", "got 'stepz.2'; did you mean 'steps.2'"),
        ("*nothing*", r"got '\*nothing\*'; .*dropblock_places"),
        (nn.Dropout, "gives a feature map, or its name, got Dropout"),
        ("*_plus*", "the output of a Gluon block.* got '.*_plus"),
        (7, "must be a Gluon block of the net.* got 7"),
    ],
)
def test_what_cannot_run_is_refused(after, message):
    net = awkward()
    before = repr(net)
    with pytest.raises(ValueError, match=message):
        add_dropblock(net, after=["steps.0", after])
    assert repr(net) == before and not dropblock_layers(net)


def test_a_block_that_only_the_program_may_call_earns_a_warning():
    net = awkward()
    with pytest.warns(UserWarning, match=r"output does not depend on \['spare'\]"):
        add_dropblock(net, 0.5, 1, after="spare")
    net.initialize()
    assert (in_training(net.spare, array(noise((8, 8, 16, 16)))) == 0).mean() == about(0.75)


def test_a_block_that_runs_only_in_training(recwarn):
    def code(self, F, x):
        return self.extra(x) if mx.autograd.is_training() else x

    net = Net(code, extra=nn.Activation("relu"))
    add_dropblock(net, 0.3, 3, after="extra")
    assert dropped(net) == about(0.3) and not [w for w in recwarn if w.category is UserWarning]


def test_behind_a_symbol_block_that_is_the_root(ctx, tmp_path):
    data = mx.sym.var("data")
    net = ready(gluon.SymbolBlock(mx.sym.relu(data, name="last"), data))
    (layer,) = add_dropblock(net, 0.3, 3, after=net)
    assert net.dropblock is layer and paths(net) == ["dropblock"] and dropped(net) == about(0.3)
    net.export(str(tmp_path / "net"))
    symbol = mx.sym.load(str(tmp_path / "net-symbol.json"))
    assert symbol.list_outputs() == ["last_output"]
    assert dropped(gluon.SymbolBlock(symbol, data)) == about(0.3)


def test_a_place_beside_a_layer_of_the_nets_own_is_left_alone():
    net = chain(convolution(), DropBlock(), convolution())
    add_dropblock(net, after="*relu*")
    assert paths(net) == ["1", "2.2"]
