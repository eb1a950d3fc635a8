"""A rising rate changes between the right calls, and makes nothing wait that need not."""

import contextlib
import ctypes
import threading

from mxnet_dropblock import LinearSchedule
from mxnet_dropblock._runtime import ordering

import mxnet as mx
import pytest
from mxnet import autograd

from support.ramps import SHAPE, build, differentiate, probe, rates_of, trainer_for


@contextlib.contextmanager
def held_up(array):
    """Within it, MXNet runs nothing that reads `array`, and goes on with the rest."""
    has_ended, was_in_time = threading.Event(), []
    hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(
        lambda *_: was_in_time.append(has_ended.wait(30))
    )
    idle_cpu, written = (ctypes.c_int * 2)(1, 7), mx.base.c_handle_array([array])
    mx.base._LIB.MXEnginePushSyncND(hold, None, None, idle_cpu, None, 0, written, 1, None, 0, b"")
    try:
        yield
    finally:
        has_ended.set()
        array.wait_to_read()
    assert was_in_time == [True], "something waited for the array"


# On the portable path, a schedule's step waits.
@pytest.fixture(params=["ramp", pytest.param("schedule", marks=pytest.mark.native)])
def rising(request, ctx, hybridize):
    """A net on two contexts, and its Trainer. The rate is 0.1, and each step adds as much."""
    rise = {"ramp": None, "schedule": LinearSchedule(4)} if request.param == "schedule" else {}
    net = hybridize(build(probe(**rise), ctx=[ctx, mx.cpu(1)]))
    trainer = trainer_for(net, begin_num_update=1)
    if rise:
        rise["schedule"].position = 1
        rise["schedule"].follow(trainer)
    for each in (ctx, mx.cpu(1)):
        differentiate(net, each).wait_to_read()
    return net, trainer


def test_steps_are_queued_behind_a_call_that_is_late(rising):
    (net, trainer), x = rising, mx.nd.ones(SHAPE)
    with held_up(x), autograd.train_mode():
        outputs = [net(x)]
        for _ in range(2):
            trainer.step(1, ignore_stale_grad=True)
            outputs.append(net(mx.nd.ones(SHAPE, mx.cpu(1))))
    assert rates_of(outputs) == [0.1, 0.2, 0.3]


def test_a_layer_that_drops_in_prediction_keeps_that_order_too(rising):
    (net, trainer), x = rising, mx.nd.ones(SHAPE)
    net[1].mode = "always"
    with held_up(x):
        late = net(x)
        trainer.step(1, ignore_stale_grad=True)
        after = net(mx.nd.ones(SHAPE, mx.cpu(1)))
    assert rates_of([late, after]) == [0.1, 0.2]


def test_the_rate_goes_on_rising_after_a_call_has_failed(ctx, rising):
    net, trainer = rising
    with autograd.train_mode():
        failed = net(mx.nd.random.normal(0, -1, SHAPE, ctx=mx.cpu()).as_in_context(ctx))
        trainer.optimizer.num_update = 3
        if net[1].schedule:
            net[1].schedule.position = 3
        net(mx.nd.ones(SHAPE))
    with pytest.raises(mx.MXNetError, match="scale parameter"):
        failed.wait_to_read()
    assert rates_of([differentiate(net)]) == [0.3]


def test_a_schedule_keeps_its_order_in_mxnets_own_cached_op():
    """A program has that class if it imports the name before its first layer."""
    schedule = LinearSchedule(4)
    graph = mx.nd._internal.CachedOp(probe(ramp=None, schedule=schedule)(mx.sym.var("data")))
    slow, p, outputs = mx.nd.ones((64, 8, 64, 64)), mx.nd.array([0.4]), []
    for _ in range(5):
        with autograd.train_mode():
            outputs.append(graph(slow**0.5, p).max())
        schedule.step()
    assert rates_of(outputs) == [0, 0.1, 0.2, 0.3, 0.4]


@pytest.mark.one_path
def test_calls_do_not_wait_for_each_other():
    """Or several GPUs would take turns. CPU contexts cannot show it, as they share generators."""
    output, data = mx.nd.ones(1, mx.cpu(0)), mx.nd.ones(1, mx.cpu(1))
    with held_up(output):
        ordering.note_call(output)
        ordering.hold_back([data])
        assert data.asscalar() == 1
