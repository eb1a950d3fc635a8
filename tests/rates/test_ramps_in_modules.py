"""Ramps in a Symbol, under a Module or a bare executor."""

from mxnet_dropblock import dropblock_layers, insert_dropblock

import mxnet as mx
import pytest
from mxnet.contrib.svrg_optimization.svrg_module import SVRGModule

from support.ramps import FROZEN, SHAPE, probe, rates_of, run_batches, symbol_with

pytestmark = pytest.mark.filterwarnings("error:DropBlock")


def started(module, **options):
    module.bind([("data", SHAPE)])
    module.init_params(mx.init.Constant(1 / 8))
    module.init_optimizer(optimizer_params={**FROZEN, **options})
    return module


@pytest.mark.parametrize("count", [1, 2])
def test_two_modules_take_turns_with_one_symbol(count):
    symbol, contexts = symbol_with(probe(ramp=8)), [mx.cpu(index) for index in range(count)]
    one = started(mx.mod.Module(symbol, label_names=None, context=contexts), begin_num_update=1)
    other = started(mx.mod.Module(symbol, label_names=None))
    assert run_batches(one, [None] * 2) == [0.05, 0.1]
    assert run_batches(other, [None] * 2) == [0.15, 0.2]
    assert run_batches(one, [None]) == [0.25]


def test_a_new_bucket_joins_the_ramp(ctx):
    module = mx.mod.BucketingModule(lambda _: (symbol_with(probe()), ["data"], []), 0, context=ctx)
    assert run_batches(started(module), [0, 1, 0, 2]) == [0, 0.1, 0.2, 0.3]
    assert [layer.rate for layer in dropblock_layers(module)] == [0.4] * 3


@pytest.mark.filterwarnings("ignore:Optimizer created manually")
@pytest.mark.parametrize("has_one_optimizer", [False, True])
def test_an_update_of_a_sequential_module_is_one_step(has_one_optimizer):
    layer, whole = probe(ramp=8), mx.mod.SequentialModule()
    first = layer(symbol_with(lambda x: x).get_children())
    second = mx.sym.make_loss(
        mx.sym.broadcast_mul(mx.sym.var("x"), mx.sym.var("x_gamma", shape=[1]))
    )
    whole.add(mx.mod.Module(first, label_names=None))
    whole.add(mx.mod.Module(second, ["x"], None), auto_wiring=True)
    whole.bind([("data", SHAPE)])
    whole.init_params(mx.init.Constant(1 / 8))
    optimizer = mx.optimizer.SGD(**FROZEN) if has_one_optimizer else "sgd"
    whole.init_optimizer(optimizer=optimizer, optimizer_params=FROZEN)
    assert run_batches(whole, [None] * 3) == [0, 0.05, 0.1] and layer.schedule.position == 3


def classifier():
    scores = mx.sym.flatten(symbol_with(lambda x: x).get_children())
    return insert_dropblock(mx.sym.SoftmaxOutput(scores, name="softmax"), after="c", ramp=100)


def batches():
    return mx.io.NDArrayIter(mx.nd.ones(SHAPE), mx.nd.zeros(4), batch_size=2)


@pytest.mark.parametrize(
    ("position", "options", "expected"),
    [(None, {}, [8, 10]), (None, {"begin_num_update": 5}, [7, 9]), (0, {}, [2, 4])],
)
def test_a_fit_that_begins_at_a_later_epoch(position, options, expected):
    module, seen = mx.mod.Module(classifier()), []
    schedule = dropblock_layers(module)[0].schedule
    if position is not None:
        schedule.position = position
    module.fit(
        batches(),
        begin_epoch=3,
        num_epoch=5,
        optimizer_params=options,
        epoch_end_callback=lambda *_: seen.append(schedule.position),
    )
    assert seen == expected
    module.fit(batches(), begin_epoch=5, num_epoch=6)
    assert schedule.position == expected[-1] + 2
    mx.mod.Module(module.symbol).fit(
        batches(), num_epoch=1, optimizer_params={"begin_num_update": 50}
    )
    assert schedule.position == 52


@pytest.mark.filterwarnings("ignore:Optimizer created manually")
def test_an_svrg_module():
    module = SVRGModule(classifier(), update_freq=1)
    module.fit(batches(), num_epoch=2)
    assert dropblock_layers(module)[0].schedule.position == 4


def test_a_bare_executor_counts_the_calls_that_can_train(ctx):
    symbol, x = probe()(mx.sym.var("data")), mx.nd.ones(SHAPE)
    executor, idle = (symbol.simple_bind(ctx, each, data=SHAPE) for each in ("write", "null"))
    outputs = []
    for _ in range(3):
        outputs.append(executor.reshape(data=SHAPE).forward(is_train=True, data=x)[0].copy())
        executor.forward(is_train=False), idle.forward(is_train=True)
    assert rates_of(outputs) == [0, 0.1, 0.2]
