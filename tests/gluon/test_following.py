"""A schedule that follows a Trainer or a Module, or is stepped from threads."""

import copy
import pickle
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

from mxnet_dropblock import DropBlock, LinearSchedule, Schedule, ScheduleHandler

import mxnet as mx
import numpy as np
import pytest
from mxnet import gluon

from support.nets import SHAPE, about, chain, convolutions, train, zeros_in


def training(**options):
    schedule = LinearSchedule(9)
    net = convolutions(lambda: DropBlock(schedule=schedule))
    net.initialize()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 50}, **options)
    return schedule, net, trainer


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_trains_itself_and_steps_its_own_schedule(duplicate):
    schedule, net, trainer = training()
    for _ in range(2 * sys.getrecursionlimit()):
        schedule.follow(trainer)
    before = train(net, trainer)
    twin, its_trainer = duplicate((net, trainer))
    assert (train(twin, its_trainer) != before).any()
    assert (net[0].weight.data().asnumpy() == before).all()
    assert (schedule.position, twin[3].schedule.position) == (1, 2)
    assert duplicate(schedule).position == 1


def test_several_schedules_follow_one_trainer_and_another_wrapper_stays():
    (first, net, trainer), second, seen = training(), LinearSchedule(9), []
    update = trainer._update
    trainer._update = lambda *args: seen.append(update(*args))
    for schedule in (first, second):
        schedule.follow(trainer)
    train(net, trainer)
    first.follow(None)
    train(net, trainer)
    assert (first.position, second.position, len(seen)) == (1, 2, 2)


@pytest.mark.parametrize("follows_first", [False, True])
@pytest.mark.parametrize("position", [None, 0, 2])
def test_a_resumed_trainer_earns_one_warning_unless_the_position_is_set(
    tmp_path, follows_first, position
):
    _, net, trainer = training()
    for _ in range(2):
        train(net, trainer)
    trainer.save_states(str(tmp_path / "states"))

    schedule, net, trainer = training()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        if follows_first:
            schedule.follow(trainer)
        trainer.load_states(str(tmp_path / "states"))
        if position is not None:
            schedule.position = position
        if not follows_first:
            schedule.follow(trainer)
        for _ in range(2):
            train(net, trainer)
    remedies = ["schedule.position = 2" in str(each.message) for each in caught]
    assert remedies == [True] * (position is None)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_fresh_trainer_that_updates_on_its_kvstore_earns_none():
    schedule, net, trainer = training(kvstore=mx.kv.create("local"), update_on_kvstore=True)
    schedule.follow(trainer)
    train(net, trainer)
    assert schedule.position == 1


def test_no_step_from_a_thread_is_lost():
    schedule = Schedule(lambda position: time.sleep(1e-5) or position / 1000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: schedule.step(), range(500)))
    assert (schedule.position, schedule.share) == (500, 0.5)


@pytest.mark.parametrize("nested", [False, True])
def test_the_handler_under_module_fit(ctx, nested):
    schedule, seen = LinearSchedule(4), []
    layer = DropBlock(0.4, 3, schedule=schedule)
    features = mx.sym.Convolution(mx.sym.var("data"), kernel=(1, 1), num_filter=16)
    loss = mx.sym.LinearRegressionOutput((chain(layer) if nested else layer)(features), name="y")
    module = mx.mod.Module(loss, label_names=["y_label"], context=ctx)
    ones = np.ones((3 * SHAPE[0], *SHAPE[1:]), "float32")
    module.fit(
        mx.io.NDArrayIter(ones, {"y_label": ones}, SHAPE[0]),
        eval_metric=mx.metric.Loss(),
        optimizer_params={"learning_rate": 1e-6},
        num_epoch=2,
        batch_end_callback=[
            lambda _: seen.append(zeros_in(module.get_outputs()[0])),
            ScheduleHandler(schedule),
        ],
    )
    assert seen == about([0, 0.1, 0.2, 0.3, 0.4, 0.4])
