"""Ramps in a Symbol, under a Module or a bare executor."""

from mxnet_dropblock import dropblock_layers, insert_dropblock

import mxnet as mx
import pytest

from support.ramps import FROZEN, SHAPE, probe, rates_of, run_batches, symbol_with

pytestmark = pytest.mark.filterwarnings("error:DropBlock|fit begins")


def started(module, **options):
    module.bind([("data", SHAPE)])
    module.init_params(mx.init.Constant(1 / 8))
    module.init_optimizer(optimizer_params={**FROZEN, **options})
    return module


@pytest.mark.parametrize("count", [1, 2])
def test_two_modules_take_turns_with_one_symbol(count):
    symbol, contexts = symbol_with(probe()), [mx.cpu(index) for index in range(count)]
    one = started(mx.mod.Module(symbol, label_names=None, context=contexts))
    other = started(mx.mod.Module(symbol, label_names=None), begin_num_update=2)
    assert not symbol.list_auxiliary_states() and dropblock_layers(other)[0].rate == 0.2
    assert run_batches(one, [None] * 2) == [0, 0.1]
    assert run_batches(other, [None] * 2) == [0.2, 0.3]
    assert run_batches(one, [None]) == [0.2]


def test_a_new_bucket_joins_the_ramp(ctx):
    module = mx.mod.BucketingModule(lambda _: (symbol_with(probe()), ["data"], []), 0, context=ctx)
    assert run_batches(started(module), [0, 1, 0, 2]) == [0, 0.1, 0.2, 0.3]
    assert [layer.rate for layer in dropblock_layers(module)] == [0.4] * 3


def test_a_fit_that_would_restart_the_ramp_warns():
    def fit(**options):
        scores = mx.sym.flatten(symbol_with(lambda x: x).get_children())
        symbol = insert_dropblock(
            mx.sym.SoftmaxOutput(scores, name="softmax"), 0.4, after="c", ramp=8
        )
        batches = mx.io.NDArrayIter(mx.nd.ones(SHAPE), mx.nd.zeros(4), batch_size=4)
        module = mx.mod.Module(symbol)
        module.fit(batches, begin_epoch=3, num_epoch=4, optimizer_params=options)
        return dropblock_layers(module)[0].rate

    assert fit(begin_num_update=3) == pytest.approx(0.2)
    with pytest.warns(UserWarning, match="epoch 3.*begin_num_update"):
        assert fit() == pytest.approx(0.05)


def test_an_executor_has_no_optimizer(ctx):
    executor = probe()(mx.sym.var("data")).simple_bind(ctx, data=SHAPE)
    with pytest.warns(UserWarning, match="no optimizer"):
        assert rates_of(executor.forward(is_train=True, data=mx.nd.ones(SHAPE))) == [0.4]
