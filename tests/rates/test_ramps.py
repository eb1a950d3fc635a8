"""Ramps in Gluon: each call drops by the number of steps that have trained its net."""

import _thread
import gc
import threading
import weakref

from mxnet_dropblock import (
    DropBlock,
    LinearSchedule,
    ScheduleHandler,
    add_dropblock,
    dropblock_layers,
)

import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from support.helpers import assert_same_bits, noise, run_python, run_script
from support.nets import chain, small_resnet
from support.ramps import FROZEN, SHAPE, build, differentiate, probe, rates_of, train, trainer_for

pytestmark = pytest.mark.filterwarnings("error:DropBlock")


def test_the_rate_rises_with_the_updates(ctx, hybridize):
    net = hybridize(build(probe()))
    assert train(net, trainer_for(net), 6) == [0, 0.1, 0.2, 0.3, 0.4, 0.4]


def test_each_call_sees_its_own_step_however_late_it_runs(ctx, hybridize):
    """With no update between them, only the ramp keeps these calls in order."""
    net = hybridize(chain(nn.Conv2D(8, 1, in_channels=8, use_bias=False), probe(ramp=100)))
    net.initialize(mx.init.Constant(1 / 8))
    optimizer, outputs = trainer_for(net).optimizer, []
    slow = mx.nd.ones((64, 8, 64, 64))
    for updates in range(100):
        optimizer.num_update = updates
        x = slow if updates % 2 else mx.nd.ones(SHAPE)
        with autograd.train_mode():
            outputs.append(net(x).max())
    assert rates_of(outputs) == [0.004 * updates for updates in range(100)]


def test_that_holds_with_several_of_mxnets_workers():
    test = f"{__file__}::test_each_call_sees_its_own_step_however_late_it_runs"
    options = "-k", "cpu", "-p", "no:cacheprovider"
    printed = run_python(
        "-m", "pytest", test, *options, environment={"MXNET_CPU_WORKER_NTHREADS": "4"}
    )
    assert "4 passed" in printed.stdout


def test_a_ramp_trains_as_a_linear_schedule_does(hybridize):
    def weights(**rise):
        mx.random.seed(0)
        net = small_resnet(1, "BasicBlock")
        add_dropblock(net, 0.3, 3, recipe="paper", seed=1, **rise)
        net.initialize()
        trainer = gluon.Trainer(hybridize(net).collect_params(), "sgd")
        if "schedule" in rise:
            rise["schedule"].follow(trainer)
        for _ in range(4):
            with autograd.record():
                loss = net(mx.nd.array(noise((4, 3, 16, 16)))).square()
            loss.backward()
            trainer.step(4)
        return net.output.weight.data().asnumpy()

    assert_same_bits(weights(ramp=3), weights(schedule=LinearSchedule(3)))


def test_a_step_waits_for_nothing(monkeypatch, hybridize):
    net = hybridize(build(probe(), probe()))
    trainer, waits = trainer_for(net), []
    train(net, trainer)
    for name in [name for name in vars(mx.base._LIB) if "Wait" in name or "SyncCopy" in name]:
        monkeypatch.setattr(mx.base._LIB, name, lambda *_, name=name: waits.append(name) or 0)
    monkeypatch.setattr(mx.nd, "waitall", lambda: waits.append("waitall"))
    for _ in range(2):
        differentiate(net)
        trainer.step(1)
    assert not waits and net[1].rate == pytest.approx(0.3)


@pytest.mark.parametrize("form", [lambda p: p, lambda p: dict(p.items()), lambda p: [*p.values()]])
@pytest.mark.parametrize("is_trainer_first", [False, True])
def test_it_finds_a_trainer_however_that_was_made(hybridize, form, is_trainer_first):
    inner = chain(nn.Activation("relu"))
    net = build(inner)
    if not is_trainer_first:
        inner.add(probe())
    trainer = gluon.Trainer(form(net.collect_params()), "sgd", {**FROZEN, "begin_num_update": 1})
    if is_trainer_first:
        layer = probe()
        assert layer.rate == 0
        inner.add(layer)
    assert train(hybridize(net), trainer, 2) == [0.1, 0.2]


def test_it_finds_a_net_that_the_garbage_collector_hides():
    net = small_resnet(2, "BasicBlock")
    net.initialize()
    gc.freeze()
    try:
        layers = add_dropblock(net, 0.4, recipe="auto", ramp=4)
        trainer_for(net, begin_num_update=1)
        assert layers[-1].rate == pytest.approx(0.1)
    finally:
        gc.unfreeze()


def test_each_net_follows_the_nearest_trainer():
    generator, critic = build(probe()), build(probe())
    both = chain(generator, critic)
    both.collect_params()
    trainers = trainer_for(generator), trainer_for(critic)
    train(generator, trainers[0])
    train(critic, trainers[1], 3)
    assert [each.rate for each in dropblock_layers(both)] == pytest.approx([0.1, 0.3])


def two_parts():
    return build(chain(build(probe(ramp=8))), nn.Conv2D(8, 1, in_channels=8, use_bias=False))


def test_new_and_older_trainers_all_carry_on(hybridize):
    net = hybridize(two_parts())
    main = trainer_for(net)
    assert train(net, main, 2) == [0, 0.05]
    assert train(net, trainer_for(net[2]), 2) == [0.1, 0.15]
    trainer_for(net)  # which never steps
    assert train(net, main, 2) == [0.2, 0.25]
    assert train(net, trainer_for(net), 2) == [0.3, 0.35]


def test_a_trainer_that_has_stopped_holds_the_ramp_back_for_ten_steps(hybridize):
    net = hybridize(two_parts())
    body, head = trainer_for(net[1]), trainer_for(net[2])
    assert train(net, body, 2) == [0, 0.05]
    assert train(net, head, 13) == [*[0.1] * 11, 0.15, 0.2]
    # Once the body's Trainer has come back from such a pause, the ramp waits as long for it.
    assert train(net, body) == [0.25] and train(net, head, 15) == [*[0.3] * 14, 0.35]


@pytest.mark.parametrize("order", [1, -1])
def test_two_trainers_that_share_out_a_net_count_once(hybridize, order):
    net = hybridize(two_parts())
    body, head = trainer_for(net[:2]), trainer_for(net[2])
    assert train(net, head, 2) == [0, 0.05]
    outputs = []
    for _ in range(3):
        outputs.append(differentiate(net))
        for trainer in (body, head)[::order]:
            trainer.step(1)
    assert rates_of(outputs) == [0.1, 0.15, 0.2]


@pytest.mark.parametrize("has_container", [False, True])
def test_a_generator_ignores_its_critics_steps(has_container):
    generator, critic = build(probe(ramp=8)), build(probe(ramp=8))
    both = chain(generator, critic) if has_container else lambda x: critic(generator(x))
    trainers = trainer_for(generator), trainer_for(critic)
    for which in [0, 1, 1, 1] * 2:
        differentiate(both)
        trainers[which].step(1)
    # In one container, the critic cannot tell that the first step is not its own.
    assert [generator[1].schedule.position, critic[1].schedule.position] == [2, 6 + has_container]


def test_a_ramp_that_is_added_later_starts_at_0():
    net = build(nn.Activation("relu"))
    trainer = trainer_for(net)
    train(net, trainer, 3)
    net.add(probe())
    assert train(net, trainer, 2) == [0, 0.1]


def test_a_ramp_that_is_also_given_a_stepper_counts_once():
    net = build(probe(ramp=8))
    trainer, handler = trainer_for(net), ScheduleHandler(net[1].schedule)
    train(net, trainer)
    handler(None)
    net[1].schedule.follow(trainer)
    assert train(net, trainer, 2) == [0.05, 0.1]


def test_a_thread_that_threading_did_not_start():
    net, other, rates, done = build(probe()), build(probe()), [], threading.Event()
    trainer = trainer_for(net, begin_num_update=1)

    def work():
        rates.extend([train(net, trainer, 2), train(other, None, 2)])
        done.set()

    _thread.start_new_thread(work, ())
    assert done.wait(60) and rates == [[0.1, 0.2], [0, 0.1]]


def test_a_refused_trainer_breaks_no_net():
    net = build(probe())
    with pytest.raises(ValueError, match="sdg"):
        gluon.Trainer(net.collect_params(), "sdg")
    assert isinstance(net[0].weight._trainer, gluon.Trainer)  # So the half-made one lives on.
    assert train(net, None, 2) == [0, 0.1]


def test_a_record_does_not_keep_its_net_alive():
    net = build(probe())
    layer, weight = net[1], weakref.ref(net[0].weight)
    train(net, trainer_for(net))
    del net
    gc.collect()
    assert weight() is None and layer.rate == 0.1


def test_accumulated_batches_are_one_update(hybridize):
    net, outputs = hybridize(build(probe())), []
    net.collect_params().setattr("grad_req", "add")
    trainer = trainer_for(net)
    for _ in range(2):
        outputs += [differentiate(net) for _ in range(3)]
        trainer.step(3)
    assert rates_of(outputs) == [0] * 3 + [0.1] * 3


@pytest.mark.one_path
def test_a_step_that_amp_skips_does_not_count():
    printed = run_script("""
        from mxnet.contrib import amp
        amp.init()
        net = mx.gluon.nn.HybridSequential()
        net.add(mx.gluon.nn.Conv2D(2, 1), mxnet_dropblock.DropBlock(0.4, 2, ramp=4))
        net.initialize()
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=False)
        amp.init_trainer(trainer)
        overflows = iter([False, True, False])
        trainer._amp_loss_scaler.has_overflow = lambda _: next(overflows)  # its own needs a GPU
        for _ in range(3):
            with mx.autograd.record():
                y = net(mx.nd.ones((2, 2, 4, 4)))
            y.backward()
            trainer.step(1)
            print(f"{net[1].rate:.1f}")
    """)
    assert printed.split() == ["0.1", "0.1", "0.2"]


def test_with_no_trainer_it_counts_its_training_calls_on_one_context(hybridize):
    contexts, first = [mx.cpu(0), mx.cpu(1)], probe()
    twins = gluon.contrib.nn.HybridConcurrent(axis=0)
    twins.add(first, probe(ramp=None, schedule=first.schedule))
    net = hybridize(build(twins, ctx=contexts))
    for rate in (0, 0.1, 0.2):
        assert first.rate == rate
        outputs = [half for ctx in contexts for half in differentiate(net, ctx).split(2, axis=0)]
        assert rates_of(outputs) == [rate] * 4
        with autograd.train_mode():
            assert rates_of([net(mx.nd.ones(SHAPE))]) == [rate + 0.1]
    assert trainer_for(net) and first.schedule.position == 3


def test_prediction_with_no_optimizer_drops_the_full_p_unless_the_position_is_set(hybridize):
    net, x = hybridize(build(probe(mode="always"))), mx.nd.ones(SHAPE)
    assert net[1].rate == 0.4 and rates_of([net(x), differentiate(net), net(x)]) == [0.4, 0, 0.4]
    net[1].schedule.position = 2
    assert rates_of([net(x)]) == [0.2]


def test_an_untrained_ramp_samples_at_the_full_p_in_training_mode(hybridize):
    net = hybridize(build(probe()))
    with autograd.train_mode():
        assert rates_of([net(mx.nd.ones(SHAPE))]) == [0.4]
    assert train(net, None, 2) == [0, 0.1]


def test_a_trainer_that_never_steps_is_reported():
    net = build(probe())
    trainer = trainer_for(net)
    net.hybridize()
    with pytest.warns(UserWarning, match=r"has not stepped.*schedule\.step"), autograd.record():
        for _ in range(1000):
            net(mx.nd.ones(SHAPE))
    assert trainer.optimizer.num_update == 0


def test_a_ramp_can_be_assigned(hybridize):
    net = hybridize(build(probe(ramp=0)))
    layer, trainer = net[1], trainer_for(net)
    assert train(net, trainer) == [0.4]
    layer.ramp = 4
    assert train(net, trainer, 2) == [0, 0.1]
    layer.ramp = 8
    assert repr(layer).endswith("ramp=8, rate=0.1)") and train(net, trainer, 2) == [0.1, 0.15]
    layer.schedule = LinearSchedule(2)
    with pytest.raises(ValueError, match="schedule or ramp"):
        layer.ramp = 4
    layer.ramp, layer.schedule = None, LinearSchedule(2)
    layer.ramp = None
    assert train(net, trainer) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ramp": -1}, "ramp must be an integer .* got -1"),
        ({"ramp": 0.5}, "ramp must be an integer .* got 0.5"),
        ({"ramp": True}, "ramp must be an integer .* got True"),
        ({"ramp": 0, "schedule": LinearSchedule(2)}, "schedule=Linear.* and ramp=0"),
        ({"ramp": 5, "count": 1}, "ramp=5 and count=1"),
    ],
)
def test_a_bad_ramp_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        DropBlock(**options)
