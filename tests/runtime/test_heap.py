"""The package finds a layer's nets and Trainers without a search of Python's heap."""

import copy
import dataclasses
import gc
import pickle

from mxnet_dropblock import (
    add_dropblock,
    describe_dropblock,
    dropblock_layers,
    load_state,
    remove_dropblock,
    save_state,
)
from mxnet_dropblock._graph import records

import mxnet as mx
import pytest
from mxnet import gluon
from mxnet.gluon import nn

from support.helpers import in_training, run_python, run_script
from support.nets import chain
from support.ramps import FROZEN, SHAPE, build, probe, run_batches, symbol_with, train, trainer_for


@pytest.fixture
def no_search(monkeypatch):
    for name in ("get_objects", "get_referrers"):
        monkeypatch.setattr(gc, name, lambda *_: pytest.fail("the heap was searched"))
    # The portable path's sweep of records does search, and other tests may have made one due.
    monkeypatch.setattr(records, "_sweep_at", 10**9)


def drops(net):
    return bool((in_training(net, mx.nd.ones(SHAPE)) == 0).any())


def has_run(net):
    net.hybridize()
    assert not drops(net)
    return net


@pytest.mark.usefixtures("no_search")
def test_no_call_searches():
    net = has_run(build(nn.Activation("relu")))
    add_dropblock(net, 0.4, 2, after=net[1], ramp=4, seed=1, normalize="expected")
    assert "rate=0" in repr(net) and train(net, trainer_for(net), 2) == [0, 0.1]
    assert remove_dropblock(net) and not drops(net)
    module = mx.mod.Module(symbol_with(probe()), label_names=None)
    module.bind([("data", SHAPE)])
    module.init_params(mx.init.Constant(1 / 8))
    module.init_optimizer(optimizer_params=FROZEN)
    assert run_batches(module, [None] * 2) == [0, 0.1]


@pytest.mark.one_path
def test_nor_does_the_import():
    program = (
        "import gc; gc.get_objects = gc.get_referrers = None; import mxnet_dropblock; print(1)"
    )
    assert run_python("-c", program).stdout == "1\n"


@pytest.mark.parametrize(
    "make", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_frozen_parent_is_rebuilt_however_it_was_made(make):
    parent = has_run(make(build(chain(nn.Activation("relu")))))
    gc.freeze()
    try:
        add_dropblock(parent[1], 0.4, 2, after=parent[1][0])
        assert drops(parent)
    finally:
        gc.unfreeze()


def test_a_shallow_copy_of_a_net_that_has_run_is_rebuilt():
    net = has_run(build(nn.Activation("relu")))
    twin = copy.copy(net)
    add_dropblock(net, 0.4, 2)
    assert drops(twin) and remove_dropblock(net) and not drops(twin)


@pytest.mark.usefixtures("no_search")
def test_each_copied_trainer_steps_the_copied_ramp():
    net = build(probe(ramp=8))
    trainers = [trainer_for(net) for _ in range(2)]
    net, *trainers = pickle.loads(pickle.dumps((net, *trainers)))
    for trainer in trainers * 2:
        trainer.step(1, ignore_stale_grad=True)
        trainer.step(1, ignore_stale_grad=True)
        in_training(net, mx.nd.ones(SHAPE))
    assert net[1].schedule.position == 8


@pytest.mark.one_path
def test_a_net_and_a_trainer_from_before_the_import_are_found():
    program = """
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
parent, x = mx.gluon.nn.HybridSequential(), mx.nd.ones((4, 4, 8, 8))
parent.add(mx.gluon.nn.Conv2D(4, 1), mx.gluon.nn.Activation("sigmoid"))
parent.initialize(); parent.hybridize(); parent(x)
trainer = mx.gluon.Trainer(parent.collect_params(), "sgd", {"begin_num_update": 2})
from mxnet_dropblock import add_dropblock
(layer,) = add_dropblock(parent[1], 0.4, 2, after=parent[1], ramp=4)
with mx.autograd.train_mode():
    print(layer.rate, parent(x).min().asscalar())
"""
    assert run_python("-c", program).stdout.split() == ["0.2", "0.0"]


def test_a_thread_that_builds_tuples_survives_each_call_and_a_sweep():
    """The loader's threads do this. A list of all objects would hold the unfinished tuple."""
    printed = run_script("""
        import concurrent.futures, time
        from mxnet_dropblock._graph import records

        def build_tuples():
            while not is_done:
                tuple(time.sleep(1e-4) for _ in range(3))
            return "survived"

        is_done = False
        job = concurrent.futures.ThreadPoolExecutor().submit(build_tuples)
        try:
            for _ in range(10):
                net = mx.gluon.nn.Conv2D(4, 1, activation="relu")
                mxnet_dropblock.add_dropblock(net, after=net, ramp=4)
                net.initialize()
                mx.gluon.Trainer(net.collect_params(), "sgd")
                records._sweep()
        finally:
            is_done = True
        print(job.result())
    """)
    assert printed == "survived\n"


def test_a_sweep_keeps_the_layer_of_a_frozen_symbol():
    symbol = probe(ramp=None)(mx.sym.var("data"))
    gc.collect()
    gc.freeze()
    try:
        records._sweep()
    finally:
        gc.unfreeze()
    assert len(records.followed_by(symbol)) == 1


@dataclasses.dataclass
class Unhashable(nn.HybridBlock):
    width: int = 8

    def __post_init__(self):
        super().__init__()
        self.body = build(nn.Activation("relu"))

    def hybrid_forward(self, F, x):
        return self.body(x)


class UnhashableTrainer(gluon.Trainer):
    __hash__ = None


def test_a_net_and_a_trainer_need_not_be_hashable(tmp_path):
    net = has_run(Unhashable())
    layers = add_dropblock(net, 0.4, 2, ramp=4, normalize="expected")
    trainer = UnhashableTrainer(net.collect_params(), "sgd", FROZEN)
    assert train(net, trainer, 2) == [0, 0.1] and dropblock_layers(net) == layers
    save_state(net, tmp_path / "state")
    load_state(net, tmp_path / "state")
    assert "body.1.dropblock" in describe_dropblock(net, SHAPE)
    assert remove_dropblock(net) == layers and not drops(net)


def test_a_net_whose_pickle_failed_half_way_is_passed_over():
    half_read, net = nn.HybridSequential(), nn.HybridSequential()
    half_read._children["0"] = object.__new__(nn.Dense)
    net.add(nn.Conv2D(4, 3, activation="relu"))
    (layer,) = add_dropblock(net, 0.2, ramp=4)
    assert layer.schedule.position == 0
