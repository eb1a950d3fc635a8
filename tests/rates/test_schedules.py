"""Schedules: their curves, and the rate that each call then sees."""

import copy
import logging
import math
import pickle

from mxnet_dropblock import (
    CompoundSchedule,
    CosineSchedule,
    DropBlock,
    LinearSchedule,
    Schedule,
    ScheduleHandler,
)
from mxnet_dropblock._runtime.library import native

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn
from mxnet.gluon.contrib.estimator import Estimator

from support.helpers import array, assert_same_bits, in_training, noise

SHAPE = (4, 16, 12, 12)


def probe(p, schedule):
    """A layer whose output on ones is 1 / (1 - rate), which gives the exact rate away."""
    return DropBlock(p, 2, normalize="expected", schedule=schedule)


def ones(ctx=None):
    return mx.nd.ones(SHAPE, ctx, "float64")


def rate_of(output):
    return np.float32(1 - 1 / output.max())


def rate(p, share):
    return np.float32(p) * np.float32(share)


def shares(schedule, count):
    seen = []
    for _ in range(count):
        seen.append(schedule.share)
        schedule.step()
    return seen


def build(*middle):
    net = nn.HybridSequential("net_")
    with net.name_scope():
        net.add(nn.Conv2D(16, 1, in_channels=16), *middle)
    return net


def test_curves():
    assert shares(LinearSchedule(4, start=2), 8) == [0, 0, 0, 0.25, 0.5, 0.75, 1, 1]
    assert shares(CosineSchedule(3, 1), 6) == pytest.approx([0, 0, 0.25, 0.75, 1, 1])
    assert shares(CompoundSchedule(4), 6) == [0, 1 / 4, 5 / 8, 29 / 32, 1, 1]
    assert shares(CompoundSchedule(1.5), 4) == pytest.approx([0, 2 / 3, 1, 1])
    assert shares(Schedule(lambda position: position % 2), 4) == [0, 1, 0, 1]


@pytest.mark.parametrize("kind", [LinearSchedule, CosineSchedule, CompoundSchedule])
def test_setting_the_position_resumes(kind):
    unbroken, schedule = shares(kind(500), 600), kind(500)
    for schedule.position in (40, 7, 599, 0, 250):
        assert schedule.share == unbroken[schedule.position]
    for twin in (copy.deepcopy(schedule), pickle.loads(pickle.dumps(schedule))):
        assert shares(twin, 9) == unbroken[250:259]
    assert schedule.position == 250
    schedule.position = 2**62
    assert schedule.share == 1


def test_repr():
    layer = DropBlock(seed=3, schedule=LinearSchedule(10, 2))
    assert repr(layer).endswith("seed=3, schedule=LinearSchedule(steps=10, start=2), rate=0)")
    assert repr(CompoundSchedule(1e6)) == "CompoundSchedule(constant=1e+06)"
    assert repr(Schedule(math.tanh)) == "Schedule(tanh)"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LinearSchedule(0), "steps must be .* got 0"),
        (lambda: CosineSchedule(2.5), "steps must be .* got 2.5"),
        (lambda: LinearSchedule(5, -1), "start must be .* got -1"),
        (lambda: CompoundSchedule(float("nan")), "constant must be .* got nan"),
        (lambda: Schedule(0.5), "curve must be .* got 0.5"),
        (lambda: Schedule(lambda _: None), r"curve\(0\) must be .* got None"),
        (lambda: setattr(LinearSchedule(5), "position", -2), "position must be .* got -2"),
        (lambda: LinearSchedule(5).follow("sgd"), "trainer must be .* got 'sgd'"),
        (lambda: ScheduleHandler(7), "schedule must be .* got 7"),
        (lambda: DropBlock(schedule=100), "schedule must be .* got 100"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_a_bad_share_leaves_the_schedule_where_it_was():
    schedule = Schedule(lambda position: 0.75 * position)
    schedule.step()
    with pytest.raises(ValueError, match=r"curve\(2\) must be .* got 1.5"):
        schedule.step()
    assert (schedule.position, schedule.share) == (1, 0.75)


def test_each_call_sees_its_own_step_while_the_engine_lags(ctx, hybridize):
    first, second = LinearSchedule(37, start=3), CosineSchedule(11)
    net = gluon.contrib.nn.HybridConcurrent(axis=0)
    net.add(probe(0.3, first), probe(0.7, first), probe(0.2, second))
    hybridize(net)(ones())
    graph, x, outputs, expected = net._cached_op, ones(), [], []
    busy = mx.nd.ones((64, 64, 64, 64))
    for _ in range(20):
        mx.nd.GPUDropblock(busy, mode="always", out=busy)
    for step in range(45):
        with autograd.record():
            outputs.append(net(x))
            expected.append(
                [rate(layer.p, layer.schedule.share) for layer in net._children.values()]
            )
            first.step()
        if step % 3 == 0:
            second.step()
        if step == 20:
            net[0].p = 0.1
    assert [list(map(rate_of, np.split(y.asnumpy(), 3))) for y in outputs] == expected
    assert net._cached_op is graph


@pytest.mark.native
@pytest.mark.parametrize("layers", [1, 40])
def test_a_step_is_one_call_of_the_library_and_never_waits(monkeypatch, layers):
    schedule, net = LinearSchedule(10), nn.HybridSequential()
    net.add(*(DropBlock(schedule=schedule) for _ in range(layers)))
    net.hybridize(static_alloc=True)
    inputs = [ones(mx.cpu(0)), ones(mx.cpu(1))]
    for x in inputs:
        net(x)

    calls = []
    for library in (mx.base._LIB, native):
        for name in [name for name in vars(library) if name.startswith(("MX", "Dropblock"))]:
            original = getattr(library, name)
            monkeypatch.setattr(
                library, name, lambda *a, name=name, f=original: calls.append(name) or f(*a)
            )
    schedule.step()
    # The garbage collector may free an earlier test's graph at any time.
    made = [name for name in calls if "Free" not in name]
    assert made == ["DropblockShareWaitNeeded", "DropblockAssignShare"]
    calls.clear()
    for x in 2 * inputs:
        net(x)
    assert calls.count("MXImperativeInvokeEx") == 0
    assert not [name for name in calls if "Wait" in name or "Sync" in name]


@pytest.mark.parametrize("update_on_kvstore", [False, True])
def test_training_on_two_contexts_is_as_with_rates_set_by_hand(hybridize, update_on_kvstore):
    contexts, data = [mx.cpu(0), mx.cpu(1)], noise(SHAPE)

    def train(schedule):
        mx.random.seed(1)
        net = hybridize(build(DropBlock(0.5, 3, schedule=schedule)))
        net.initialize(ctx=contexts)
        settings = {"learning_rate": 1e-4, "momentum": 0.9, "wd": 0.1}
        trainer = gluon.Trainer(
            net.collect_params(), "sgd", settings, "device", None, update_on_kvstore
        )
        if schedule:
            schedule.follow(trainer)
        stores = set()
        for step in range(6):
            if not schedule:
                net[1].p = 0.5 * min(step / 4, 1)
            with autograd.record():
                outputs = [net(array(data, ctx)) for ctx in contexts]
            autograd.backward(outputs)
            trainer.step(1)
            stores.add(trainer._kvstore)
            for y in outputs:
                assert (y.asnumpy() == 0).mean() == pytest.approx(min(step / 8, 0.5), abs=0.07)
        assert len(stores) == 1  # a new kvstore would have lost the momentum
        return net[0].weight.data(contexts[1]).asnumpy()

    assert_same_bits(train(LinearSchedule(4)), train(None))


def test_following_a_trainer():
    net, schedule = nn.Dense(1, in_units=1), LinearSchedule(10)
    net.initialize()
    first, second = (gluon.Trainer(net.collect_params(), "sgd") for _ in range(2))

    def steps_taken(update):
        before = schedule.position
        update(1, ignore_stale_grad=True)
        return schedule.position - before

    schedule.follow(first)
    schedule.follow(first)
    assert [steps_taken(each) for each in (first.step, first.update, second.step)] == [1, 1, 0]
    schedule.follow(second)
    assert [steps_taken(each) for each in (first.step, second.step)] == [0, 1]
    schedule.follow(None)
    assert steps_taken(second.step) == 0


@pytest.mark.filterwarnings("ignore:No trainer")
@pytest.mark.parametrize("is_following", [False, True])
def test_the_estimators_handler_makes_one_step_for_each_batch(caplog, is_following):
    caplog.set_level(logging.ERROR)
    schedule = LinearSchedule(100)
    net = build(DropBlock(schedule=schedule), nn.Dense(2))
    net.initialize()
    net.hybridize()
    data = gluon.data.DataLoader(gluon.data.ArrayDataset(noise(SHAPE), np.zeros(4, "f")), 2)
    estimator = Estimator(net, gluon.loss.SoftmaxCrossEntropyLoss(), context=mx.cpu())
    schedule.follow(estimator.trainer if is_following else None)
    estimator.fit(data, val_data=data, epochs=3, event_handlers=[ScheduleHandler(schedule)])
    assert schedule.position == 6
    ScheduleHandler(schedule)(None)
    assert schedule.position == (6 if is_following else 7)


@pytest.mark.filterwarnings("ignore:save_params is deprecated")
@pytest.mark.parametrize("save", ["save_parameters", "save_params"])
def test_checkpoints_go_both_ways(hybridize, tmp_path, save):
    file, schedule = str(tmp_path / "net.params"), LinearSchedule(4)
    net, plain = hybridize(build(DropBlock(seed=1, schedule=schedule))), build()
    plain.initialize()
    getattr(plain, save)(file)
    schedule.position = 3
    net.load_parameters(file)
    in_training(net, array(noise(SHAPE)))
    getattr(net, save)(file)
    plain.load_parameters(file)
    assert len(mx.nd.load(file)) == 2 and schedule.share == 0.75


def test_an_exported_net_fine_tunes_at_its_rate(ctx, tmp_path):
    schedule, path = LinearSchedule(8), str(tmp_path / "net")
    net = build(probe(0.4, schedule), DropBlock(0, schedule=schedule))
    net.initialize(mx.init.Constant(1 / 16))
    net.cast("float64")
    net.hybridize()
    net(ones())
    schedule.position = 5
    net.export(path)

    imported = gluon.SymbolBlock.imports(f"{path}-symbol.json", "data", f"{path}-0000.params", ctx)
    trainer = gluon.Trainer(imported.collect_params(), "sgd", {"learning_rate": 1e-3, "wd": 50})
    for _ in range(3):
        with autograd.record():
            y = imported(ones())
        with autograd.predict_mode():
            ratio = y.asnumpy() / imported(ones()).asnumpy()
        assert rate_of(ratio) == rate(0.4, 5 / 8)
        y.backward()
        trainer.step(1e4)

    other = LinearSchedule(8)
    rebuilt = build(probe(0.4, other), DropBlock(0, schedule=other))
    rebuilt.cast("float64")
    rebuilt.collect_params().load(f"{path}-0000.params", ctx)
    assert other.share == 0


def test_an_executor_takes_the_rate_from_an_auxiliary_state(ctx):
    symbol = mx.sym.GPUDropblock(mx.sym.var("x"), use_rate=True, normalize="expected", name="drop")
    executor = symbol.bind(
        ctx, {"x": ones()}, {"x": ones()}, aux_states={"drop_rate": mx.nd.zeros(1)}
    )
    for p in (0.1, 0, 0.6):
        executor.aux_dict["drop_rate"][:] = p
        assert rate_of(executor.forward(is_train=True)[0].asnumpy()) == np.float32(p)


def test_more_rates_than_a_device_remembers(ctx):
    graph = mx.nd.CachedOp(
        mx.sym.GPUDropblock(mx.sym.var("x"), use_rate=True, mode="always", seed=1)
    )
    x, rates = mx.nd.ones((2, 8, 9, 9)), [rate / 64 for rate in range(1, 21)]
    for p in rates + rates[::-1]:
        expected = mx.nd.GPUDropblock(x, p, mode="always", seed=1)
        assert_same_bits(graph(x, mx.nd.full(1, p)).asnumpy(), expected.asnumpy())


def test_a_schedule_that_is_never_stepped_is_reported_once(hybridize):
    forgotten, by_epoch, idle = (LinearSchedule(steps) for steps in (1, 2, 3))
    by_epoch.position = 0
    net = hybridize(build(probe(0.1, forgotten), probe(0.1, by_epoch)))
    net.initialize()
    in_training(probe(0.1, idle), ones())
    trainer, x = gluon.Trainer(net.collect_params(), "sgd"), mx.nd.ones((1, 16, 2, 2))
    with pytest.warns(UserWarning, match=r"steps=1\) is still at position 0.*follow") as caught:
        for _ in range(205):
            with autograd.record():
                y = net(x)
            y.backward()
            trainer.step(1)
    assert sum("position" in str(each.message) for each in caught) == 1


def module_with(schedule):
    symbol = mx.sym.SoftmaxOutput(build(probe(0.1, schedule), nn.Dense(2))(mx.sym.var("data")))
    batches = mx.io.NDArrayIter(
        mx.nd.ones((200, 16, 2, 2)), {f"{symbol.name}_label": np.zeros(200)}
    )
    return mx.mod.Module(symbol, label_names=[f"{symbol.name}_label"]), batches


def test_a_module_reports_a_schedule_that_is_never_stepped():
    module, batches = module_with(LinearSchedule(10))
    with pytest.warns(UserWarning, match="still at position 0 after 200 steps"):
        module.fit(batches, num_epoch=1)


@pytest.mark.filterwarnings("error:.*starts at position 0")
def test_a_handler_warns_of_a_resumed_run_unless_the_position_was_set():
    def with_module(schedule):
        module, batches = module_with(schedule)
        module.fit(
            batches, begin_epoch=2, num_epoch=3, batch_end_callback=ScheduleHandler(schedule)
        )

    def with_estimator(schedule):
        net = build(probe(0.1, schedule), nn.Dense(2))
        net.initialize()
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"begin_num_update": 7})
        data = gluon.data.DataLoader(gluon.data.ArrayDataset(noise(SHAPE), np.zeros(4, "f")), 2)
        loss = gluon.loss.SoftmaxCrossEntropyLoss()
        estimator = Estimator(net, loss, trainer=trainer, context=mx.cpu())
        estimator.fit(data, epochs=1, event_handlers=[ScheduleHandler(schedule)])

    for fit, evidence in ((with_module, "epoch 2"), (with_estimator, "taken 7 steps")):
        with pytest.warns(UserWarning, match=f"{evidence}.*schedule.position"):
            fit(LinearSchedule(10))
        restored = LinearSchedule(10)
        restored.position = 7
        fit(restored)
