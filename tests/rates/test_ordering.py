"""A rising rate changes between the right calls, and makes nothing wait that need not."""

import contextlib
import ctypes
import functools
import threading

from mxnet_dropblock import LinearSchedule, fuse_dropblock
from mxnet_dropblock._portable import ordering
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

from support.nets import chain, count_nodes
from support.ramps import FROZEN, SHAPE, build, differentiate, probe, rates_of

RISE = [0, 0.1, 0.2, 0.3, 0.4]  # of `probe` with LinearSchedule(4)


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
    trainer = gluon.Trainer(
        net.collect_params(), "sgd", {**FROZEN, "begin_num_update": 1}, kvstore="local"
    )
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


def fused_net(schedule):
    net = fuse_dropblock(chain(nn.Activation("relu"), probe(ramp=None, schedule=schedule)))
    assert count_nodes(net(mx.sym.var("data"))) == (1, 0)
    return net


def rates_at_each_step(schedule, call):
    """Of `call`, whose data is always still on its way when the next step is asked for."""
    slow, outputs = mx.nd.ones((64, 8, 64, 64), mx.cpu()), []
    for _ in range(5):
        with autograd.train_mode():
            outputs.append(call((slow**0.5).as_in_context(mx.current_context())).max())
        schedule.step()
    return rates_of(outputs)


@pytest.mark.parametrize("is_static", [False, True])
def test_a_schedules_step_does_not_wait_for_a_fused_nets_backward_pass(ctx, is_static):
    schedule = LinearSchedule(4)
    net, x, gradient = fused_net(schedule), mx.nd.ones(SHAPE), mx.nd.ones(SHAPE)
    net.hybridize(static_alloc=is_static, static_shape=is_static)
    x.attach_grad()
    schedule.step()
    with autograd.record():
        y = net(x)
    with held_up(gradient):
        y.backward(gradient)
        schedule.step()
    assert rates_of([y, x.grad]) == [0.1, 0.1]


def test_a_schedule_keeps_its_order_in_a_fused_net(ctx, hybridize):
    schedule = LinearSchedule(4)
    assert rates_at_each_step(schedule, hybridize(fused_net(schedule))) == RISE


def test_a_schedule_keeps_its_order_in_a_fused_executor(ctx):
    schedule = LinearSchedule(4)
    executor = fused_net(schedule)(mx.sym.var("data")).simple_bind(ctx, data=(64, 8, 64, 64))
    assert rates_at_each_step(schedule, lambda x: executor.forward(True, data=x)[0]) == RISE


def test_a_schedule_keeps_its_order_in_mxnets_own_cached_op(ctx):
    """A program has that class if it imports the name before this package."""
    schedule = LinearSchedule(4)
    net = fused_net(schedule)
    net.hybridize(static_alloc=True)
    net(mx.nd.ones(SHAPE))  # so the layer is in a graph of each kind
    graph = mx.nd._internal.CachedOp(net[1](mx.sym.var("data")))
    assert rates_at_each_step(schedule, graph) == RISE


@pytest.mark.skipif(not WHY_PORTABLE, reason="only there does a step wait")
def test_a_schedules_step_waits_for_a_fused_net_in_a_custom_operator():
    schedule = LinearSchedule(4)
    net = fused_net(schedule)
    net.hybridize(static_alloc=True)

    class Calling(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            with autograd.train_mode():
                self.assign(out_data[0], req[0], net(in_data[0]))

    @mx.operator.register("calls_a_fused_net")
    class Description(mx.operator.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Calling()

    call = functools.partial(mx.nd.Custom, op_type="calls_a_fused_net")
    call(mx.nd.ones(SHAPE)).wait_to_read()
    assert rates_at_each_step(schedule, call) == RISE


@pytest.mark.one_path
def test_calls_do_not_wait_for_each_other():
    """Or several GPUs would take turns. CPU contexts cannot show it, as they share generators."""
    output, data = mx.nd.ones(1, mx.cpu(0)), mx.nd.ones(1, mx.cpu(1))
    with held_up(output):
        ordering.note_call(output)
        ordering.hold_back([data])
        assert data.asscalar() == 1
