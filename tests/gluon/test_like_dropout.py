"""Whatever works with `gluon.nn.Dropout` works with the layer. Dropout is each test's control."""

import copy
import pickle

from mxnet_dropblock import DropBlock, LinearSchedule

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from support.helpers import assert_same_bits
from support.nets import (
    SHAPE,
    about,
    chain,
    convolutions,
    dropped,
    dropped_by,
    ready,
    train,
    wrapped,
    zeros_in,
)

DATA = mx.sym.var("data")


def with_everything(p=0.3, **options):
    schedule = LinearSchedule(1)
    schedule.step()
    return DropBlock(p, 3, seed=1, schedule=schedule, **options)


MAKERS = {
    "Dropout": lambda p=0.3, **options: nn.Dropout(p, **options),
    "DropBlock": lambda p=0.3, **options: DropBlock(p, 3, **options),
    "seeded-and-scheduled": with_everything,
}


@pytest.fixture(params=MAKERS)
def make(request, ctx):
    return MAKERS[request.param]


def test_it_has_no_parameters_and_no_inputs(make):
    net, plain = convolutions(make), convolutions()
    assert list(net.collect_params()) == list(plain.collect_params())
    assert net(DATA).list_inputs() == plain(DATA).list_inputs()
    assert chain(make(), prefix="")(DATA).list_inputs() == ["data"]


def test_optimizer_states_go_to_the_same_weights(make, tmp_path):
    nets, settings = (convolutions(), convolutions(lambda: make(0))), dict(momentum=0.9)
    for net in nets:
        net.initialize()
    trainers = [gluon.Trainer(net.collect_params(), "sgd", settings) for net in nets]
    trainers[0].set_learning_rate(50)
    train(nets[0], trainers[0])
    nets[0].save_parameters(str(tmp_path / "weights"))
    trainers[0].save_states(str(tmp_path / "states"))
    nets[1].load_parameters(str(tmp_path / "weights"), mx.current_context())
    trainers[1].load_states(str(tmp_path / "states"))
    np.testing.assert_allclose(*map(train, nets, trainers), rtol=1e-5, atol=1e-7)


def test_a_wrapped_backbone_takes_plain_checkpoints_both_ways(make, hybridize, tmp_path):
    plain, net, file = wrapped(convolutions()), wrapped(convolutions(make)), str(tmp_path / "net")
    plain.initialize()
    plain.save_parameters(file)
    net.load_parameters(file, mx.current_context())
    assert dropped(hybridize(net)) == about(0.3)
    net.save_parameters(file)
    plain.load_parameters(file)


def test_a_symbol_block_over_a_bare_layer(make):
    block = gluon.SymbolBlock(make()(DATA * 2), DATA)
    assert not block.collect_params().keys()
    assert dropped(block) == about(0.3)


def test_an_export_trains_from_scratch(make, tmp_path):
    ready(convolutions(make)).export(str(tmp_path / "net"))
    assert len(mx.nd.load(str(tmp_path / "net-0000.params"))) == 3
    imported = gluon.SymbolBlock.imports(str(tmp_path / "net-symbol.json"), "data")
    imported.initialize()
    assert dropped(imported) == about(0.3)


def test_writing_to_all_parameters(make, hybridize):
    net = hybridize(convolutions(make))
    net.initialize()
    dropped(net)
    for parameter in net.collect_params().values():
        parameter.data()[:] = 0.01
        parameter.set_data(parameter.data() * 2)
        assert parameter.grad() is not None
    assert dropped(net) == about(0.3)


def test_twins_copies_and_unregistered_layers(make, hybridize):
    first, layer, loose = convolutions(make), make(), [make()]
    towers = chain(first, convolutions(make, params=first.collect_params()))
    nets = [
        towers,
        chain(layer, copy.deepcopy(layer), copy.copy(layer)),
        nn.HybridLambda(lambda F, x: loose[0](x)),
        nn.HybridLambda(lambda F, x: make()(x)),
    ]
    for net in nets:
        net.initialize()
        assert dropped(hybridize(net)) > 0.25


def test_a_layer_that_the_graph_leaves_out(make, recwarn):
    net = chain(nn.Conv2D(4, 3))
    net[0].spare = make()
    assert ready(net)(mx.nd.ones(SHAPE)).shape == (16, 4, 12, 12)
    assert not [each for each in recwarn if "not used" in str(each.message)]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_of_nets_that_hold_a_graph(make, duplicate):
    inferred = convolutions(make)
    inferred.hybridize()
    inferred.infer_shape(mx.nd.ones(SHAPE))
    for net in (inferred, wrapped(convolutions(make))):
        net.initialize()
        assert dropped(duplicate(net)) == about(0.3)


@pytest.mark.parametrize("nested", [False, True])
def test_executors_need_nothing_but_data(make, nested):
    ctx, x = mx.current_context(), mx.nd.ones(SHAPE)
    symbol = (chain(make()) if nested else make())(DATA)
    for executor in (symbol.simple_bind(ctx, data=SHAPE), symbol.bind(ctx, [x], [x.copy()])):
        assert dropped_by(executor) == about(0.3)
        assert zeros_in(executor.forward()[0]) == 0


def test_a_module_takes_a_plain_checkpoint(make, tmp_path):
    def module_of(symbol):
        module = mx.mod.Module(symbol, label_names=None, context=mx.current_context())
        module.bind([("data", SHAPE)])
        return module

    plain, module = module_of(convolutions()(DATA)), module_of(convolutions(make)(DATA))
    plain.init_params()
    module.set_params(*plain.get_params())
    module.save_checkpoint(str(tmp_path / "net"), 0)
    symbol, *parameters = mx.model.load_checkpoint(str(tmp_path / "net"), 0)
    loaded = module_of(symbol)
    loaded.set_params(*parameters)
    for each in (module, loaded):
        each.forward(mx.io.DataBatch([mx.nd.ones(SHAPE)]), is_train=True)
        assert zeros_in(each.get_outputs()[0]) == about(0.3)


@pytest.mark.parametrize("name", MAKERS)
def test_summaries_of_a_symbol_count_no_parameter(name, capsys):
    symbol = convolutions(MAKERS[name])(DATA)
    mx.viz.print_summary(symbol, {"data": SHAPE})
    assert "Total params: 768" in capsys.readouterr().out
    assert mx.viz.plot_network(symbol, shape={"data": SHAPE}).source.count("shape=oval") == 1


def test_a_loop_exports_and_trains_on(make, tmp_path):
    layer = make()
    net = nn.HybridLambda(lambda F, x: F.contrib.foreach(lambda s, _: (layer(s), []), x, [])[0])
    ready(net).export(str(tmp_path / "net"))
    imported = gluon.SymbolBlock.imports(str(tmp_path / "net-symbol.json"), "data")
    x = mx.nd.ones(SHAPE)
    x.attach_grad()
    with autograd.record():
        y = imported(x)
    y.backward()
    assert zeros_in(y) == about(0.3) and not imported.collect_params().keys()
    assert_same_bits(x.grad.asnumpy(), y.asnumpy())


@pytest.mark.parametrize("name", MAKERS)
def test_sparse_data(name, hybridize):
    layer, x = hybridize(MAKERS[name]()), mx.nd.ones(SHAPE).tostype("row_sparse")
    with autograd.train_mode():
        assert zeros_in(layer(x)) == about(0.3)


def test_save_and_load_of_a_whole_block(make, tmp_path):
    first, second = (convolutions(make, prefix=None) for _ in range(2))
    ready(first).save(str(tmp_path / "net"))
    second.load(str(tmp_path / "net"))
    second.collect_params().reset_ctx(mx.current_context())
    assert dropped(second) == about(0.3)


def test_a_call_on_a_symbol_changes_nothing_about_the_layer(make, hybridize, tmp_path):
    net, file = convolutions(make), str(tmp_path / "net")
    twice = net[3](net[3](DATA))
    assert dropped_by(twice.simple_bind(mx.current_context(), data=SHAPE)) == about(0.51)
    hybridize(net).initialize()
    assert [dropped(net), dropped(net[3])] == about([0.3, 0.3])
    net.save_parameters(file)
    assert len(mx.nd.load(file)) == len(net.collect_params().keys()) == 3


def test_buckets_share_a_layer(make):
    layer, ctx = make(), mx.current_context()
    module = mx.mod.BucketingModule(lambda _: (layer(2 * DATA), ["data"], None), 14, context=ctx)
    module.bind([("data", SHAPE)], inputs_need_grad=True)
    module.init_params()
    for size in (14, 10, 14):
        x = mx.nd.ones((*SHAPE[:2], size, size))
        module.forward(mx.io.DataBatch([x], None, 0, None, size, [("data", x.shape)]), True)
        assert zeros_in(module.get_outputs()[0]) == about(0.3)


@pytest.mark.parametrize("kind", [nn.Dropout, DropBlock])
def test_a_subclass_runs_its_own_code_on_symbols_too(kind):
    class Shifted(kind):
        def hybrid_forward(self, F, x):
            return super().hybrid_forward(F, x + 1) - 5

    assert Shifted(0)(DATA).eval(data=mx.nd.ones(SHAPE))[0].max() == -3
