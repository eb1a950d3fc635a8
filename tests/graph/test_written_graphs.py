"""A written graph stands alone, and a loaded one gets layers of its own."""

import json
import pickle

from mxnet_dropblock import (
    AdaptiveSchedule,
    DropBlock,
    LinearSchedule,
    add_dropblock,
    dropblock_layers,
    strip_dropblock,
    upgrade_symbol,
)

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support import reference
from support.helpers import GOLDEN, in_training, run_python, runnable
from support.nets import SHAPE, about, chain, convolutions, dropped, dropped_by, ready, train
from support.steering import shares

DATA = mx.sym.var("data")


def through_export(net, folder):
    net.export(str(folder / "net"))
    return mx.sym.load(str(folder / "net-symbol.json"))


def through_save(net, folder):
    net(DATA).save(str(folder / "net.json"))
    return mx.sym.load(str(folder / "net.json"))


ROUTES = {
    "export": through_export,
    "save": through_save,
    "tojson": lambda net, _: mx.sym.load_json(net._cached_graph[1].tojson()),
    "pickle": lambda net, _: pickle.loads(pickle.dumps(net(DATA))),
}


def kept(call, **options):
    return reference.mask(SHAPE, reference.sequence_key(5, call), **options)


@pytest.mark.parametrize("route", ROUTES)
def test_it_holds_the_values_of_its_moment_and_follows_no_layer(ctx, tmp_path, route):
    layer, x = DropBlock(0.1, 3, seed=5, schedule=LinearSchedule(4)), mx.nd.ones(SHAPE)
    net = ready(chain(layer), static_alloc=True)
    layer.p, layer.block_size, layer.mode, layer.schedule.position = 0.5, 2, "always", 2
    for _ in range(3):
        net(x)
    loaded = gluon.SymbolBlock(ROUTES[route](net, tmp_path), DATA)
    layer.p, layer.mode, layer.schedule.position = 0.9, "training", 4
    in_training(net, x)
    for call in (3, 4):
        np.testing.assert_array_equal(loaded(x).asnumpy() != 0, kept(call, p=0.25, block_size=2))
    assert dropblock_layers(loaded)[0].schedule is None
    np.testing.assert_array_equal(in_training(net, x) != 0, kept(4, p=0.9, block_size=2))


def test_the_text_names_no_record_and_is_stable():
    text = chain(DropBlock(0.3, seed=1), DropBlock(0.3))(DATA).tojson()
    assert "__record__" not in text and "__revision__" not in text
    assert mx.sym.load_json(text).tojson() == text


def test_a_layer_used_twice_is_one_layer_after_loading():
    layer = DropBlock(0.25, 3, seed=5, normalize="none")
    twins = [DropBlock(0, prefix="twin_") for _ in range(2)]
    loaded = gluon.SymbolBlock(mx.sym.load_json(chain(layer, layer, *twins)(DATA).tojson()), DATA)
    assert len(dropblock_layers(loaded)) == 3
    expected = kept(0, p=0.25) & kept(1, p=0.25)
    np.testing.assert_array_equal(in_training(loaded, mx.nd.ones(SHAPE)), expected)


def test_a_bare_layers_graph_stands_alone_too(ctx):
    layer = DropBlock(0.3, 3)
    symbol = layer(DATA)
    untouched = symbol.tojson()
    layer.p = 0.1
    loaded = [mx.sym.load_json(text) for text in (untouched, symbol.tojson())]
    layer.p = 0.6
    assert [dropped_by(each.simple_bind(ctx, data=SHAPE)) for each in loaded] == about([0.3, 0.1])


def test_stripping_and_upgrading_know_a_layers_node():
    layer = DropBlock(0.3, 3)
    symbol = chain(layer)(DATA)
    assert dropped(gluon.SymbolBlock(upgrade_symbol(symbol), DATA)) == about(0.3)
    layer.mode = "always"
    with pytest.raises(ValueError, match="mode='always'"):
        strip_dropblock(symbol)
    layer.mode = "training"
    assert "Dropblock" not in strip_dropblock(symbol).tojson()


@pytest.mark.parametrize("name", ["frozen", "portable-frozen"])
def test_the_golden_graph_carries_on(ctx, name):
    loaded = gluon.SymbolBlock(runnable(mx.sym.load(str(GOLDEN / f"{name}-v2-symbol.json"))), DATA)
    for call in (6, 8):
        expected = kept(call, p=0.25, block_size=(2, 3)) & kept(call + 1, p=0.25, block_size=(2, 3))
        np.testing.assert_array_equal(in_training(loaded, mx.nd.ones(SHAPE)), expected)


def rising_layers():
    """A ramp, and a schedule a quarter of the way up. The golden files of version 3 hold these."""
    schedule = LinearSchedule(4)
    schedule.step()
    layers = (
        DropBlock(0.4, 3, ramp=4, prefix="a_"),
        DropBlock(0.2, 3, schedule=schedule, prefix="b_"),
    )
    return convolutions(lambda: layers[0], lambda: layers[1])


def test_training_does_not_change_the_text_of_a_ramp():
    net = ready(convolutions(lambda: DropBlock(0.4, 3, ramp=4)))
    before, trainer = net(DATA).tojson(), gluon.Trainer(net.collect_params(), "sgd")
    for _ in range(2):
        train(net, trainer)
    assert net._cached_graph[1].tojson() == before == mx.sym.load_json(before).tojson()


@pytest.mark.filterwarnings("ignore:.*none of its layers has trained")
@pytest.mark.parametrize("ratio", [0.45, 0])
def test_training_does_not_change_the_text_of_an_adaptive_layer(ratio):
    schedule = AdaptiveSchedule(reference=1)
    symbol = DropBlock(0.4, 3, schedule=schedule)(DATA)
    before = symbol.tojson()
    assert shares(schedule, *[ratio] * 3)[-1] > 0
    loaded = mx.sym.load_json(symbol.tojson())
    assert symbol.tojson() == before == loaded.tojson()
    executor, (layer,) = loaded.simple_bind(mx.cpu(), data=SHAPE), dropblock_layers(loaded)
    assert dropped_by(executor) == 0
    layer.schedule = schedule
    assert layer.p == 0.4 and dropped_by(executor) == about(0.4 * schedule.share)


@pytest.mark.filterwarnings("ignore:.*none of its layers has trained")
def test_an_adaptive_layer_that_always_drops_is_written_with_its_rate():
    schedule = AdaptiveSchedule(reference=1)
    symbol = DropBlock(0.4, 3, "always", schedule=schedule)(DATA)
    shares(schedule, *[0.45] * 3)
    assert dropblock_layers(mx.sym.load_json(symbol.tojson()))[0].rate == 0.2


@pytest.mark.parametrize("source", ["now", "rising", "portable-rising"])
def test_a_graph_keeps_what_its_rates_were_rising_to(source):
    if source == "now":
        text = rising_layers()(DATA).tojson()
    else:
        text = (GOLDEN / f"{source}-v3-symbol.json").read_text()
    loaded = mx.sym.load_json(mx.sym.load_json(text).tojson())
    ramped, scheduled = dropblock_layers(loaded)
    assert [(each.p, each.ramp) for each in (ramped, scheduled)] == [(0.4, 4), (0.05, None)]
    scheduled.schedule = LinearSchedule(2)
    scheduled.schedule.position = 2
    assert scheduled.rate == 0.2 and "__scheduled_p__" not in loaded.tojson()


def test_an_assigned_p_is_the_one_that_a_later_schedule_rises_to():
    layer = dropblock_layers(mx.sym.load_json(rising_layers()(DATA).tojson()))[1]
    layer.p = 0.3
    layer.schedule = LinearSchedule(2)
    assert layer.p == 0.3


def test_the_golden_pickle_of_a_ramp_carries_on():
    net, trainer = pickle.loads((GOLDEN / "objects-v3.pickle").read_bytes())
    assert [each.rate for each in dropblock_layers(net)] == pytest.approx([0.1, 0.05])
    trainer.optimizer.num_update += 1
    assert net[3].rate == pytest.approx(0.2)


def test_the_golden_pickle_of_a_recipe_keeps_its_layer_through_a_replacement():
    net = pickle.loads((GOLDEN / "recipe-v3.pickle").read_bytes())
    net[0].act = nn.Activation("relu")
    assert [(each.p, each.ramp) for each in dropblock_layers(net)] == [(0.25, 4)]
    assert net[0].act.dropblock.seed == reference.sequence_key(1, 0)


def test_the_golden_pickle_carries_on():
    net, layers, trainer = pickle.loads((GOLDEN / "objects-v2.pickle").read_bytes())
    assert [(each.p, each.schedule.position) for each in layers] == [(0.5, 1)]
    assert dropblock_layers(net) == layers
    trainer.step(1, ignore_stale_grad=True)
    np.testing.assert_array_equal(in_training(net, mx.nd.ones(SHAPE)) != 0, kept(1, p=0.25))


@pytest.mark.native
def test_the_library_alone_runs_a_written_graph():
    script = f"""
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
mx.library.load("{GOLDEN.parents[1]}/mxnet_dropblock/libdropblock.so", verbose=False)
net = mx.gluon.SymbolBlock.imports("{GOLDEN}/frozen-v2-symbol.json", "data")
with mx.autograd.train_mode():
    print(len({{net(mx.nd.ones({SHAPE})).asnumpy().tobytes() for _ in range(3)}}))
"""
    assert run_python("-c", script).stdout == "3\n"


def added(p=0.3):
    net = convolutions(lambda: nn.Activation("sigmoid"), prefix=None)
    return net, add_dropblock(net, p, 3, after=["3"]) if p else []


def test_block_load_follows_the_loading_blocks_layers(tmp_path):
    (first, _), (second, (layer,)) = added(0.3), added(0.1)
    ready(first).save(str(tmp_path / "net"))
    assert "__record__" not in (tmp_path / "net-model.json").read_text()
    second.load(str(tmp_path / "net"))
    assert [dropped(first), dropped(second)] == about([0.3, 0.1])
    layer.p = 0.5
    assert [dropped(first), dropped(second)] == about([0.3, 0.5])


def test_block_load_of_a_plain_nets_graph_still_drops(tmp_path):
    (plain, _), (net, _) = added(0), added(0.3)
    ready(plain).save(str(tmp_path / "net"))
    assert "ropblock" not in json.dumps(json.loads((tmp_path / "net-model.json").read_text()))
    net.load(str(tmp_path / "net"))
    assert dropped(net) == about(0.3)


def test_a_layer_that_two_loops_share_is_one_layer_after_loading():
    layer, x = DropBlock(0.25, 3, seed=5), mx.sym.stack(DATA)
    for name in ("first", "second"):
        x, _ = mx.sym.contrib.foreach(lambda step, _: (layer(step), []), x, [], name)
    assert len(dropblock_layers(mx.sym.load_json(x.tojson()))) == 1
