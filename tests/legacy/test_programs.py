"""Programs that were written against the first release."""

from mxnet_dropblock import DropBlock, add_dropblock

import mxnet as mx
import pytest

from support.nets import SHAPE, about, chain, dropped_by, zeros_in

DATA = mx.sym.var("data")


def test_a_symbol_program_fills_a_layers_rate_itself(ctx):
    executor = DropBlock(0.1, 3)(DATA).simple_bind(ctx, data=SHAPE)
    for p in (0.3, 0):
        executor.aux_arrays[0][:] = p
        assert dropped_by(executor) == about(p)


@pytest.mark.parametrize("nested", [False, True])
def test_a_symbol_program_fills_what_is_listed(ctx, nested):
    net = chain(DropBlock(0.2, 3)) if nested else DropBlock(0.2, 3)
    executor = net(DATA).simple_bind(ctx, data=SHAPE)
    assert list(executor.aux_dict) == list(net.collect_params())
    for name, array in executor.aux_dict.items():
        array[:] = net.collect_params()[name].data()
    assert dropped_by(executor) == about(0.2)


def test_a_net_gives_an_offered_rate_but_does_not_list_it():
    net = chain(DropBlock(0.25, 3))
    (name,) = net[0](DATA).list_auxiliary_states()
    assert name == f"{net[0].prefix}rate" and not net.collect_params().keys()
    assert net.collect_params()[name].data().asscalar() == 0.25
    with pytest.raises(KeyError):
        net.collect_params()["other_rate"]


def test_a_module_sets_an_offered_rate(ctx):
    module = mx.mod.Module(DropBlock(0.2, 3)(DATA), label_names=None, context=ctx)
    module.bind([("data", SHAPE)])
    module.init_params()
    for p in (0.2, 0.4):
        module.forward(mx.io.DataBatch([mx.nd.ones(SHAPE)]), is_train=True)
        assert zeros_in(module.get_outputs()[0]) == about(p)
        module.set_params({}, {name: mx.nd.array([0.4]) for name in module.get_params()[1]})


def test_apply_reaches_a_layer_behind_a_block():
    net, seen = chain(mx.gluon.nn.Activation("relu")), []
    (layer,) = add_dropblock(net, after=["0"])
    net.apply(seen.append)
    assert seen == [layer, net[0], net]
