"""Contexts, workers and forked children draw their own masks from equal seeds."""

import os
import re

from mxnet_dropblock import DropBlock
from mxnet_dropblock._runtime.workers import process

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from support import reference
from support.helpers import ROOT, assert_same_bits, drop, in_training, noise, run_python, run_script
from support.nets import chain, wrapped

SHAPE = (2, 8, 10, 10)
# Prints an unseeded mask, a seeded layer's and a seeded operator's.
MASKS = f"""
    def masks():
        x, layer = mx.nd.ones({SHAPE}), mxnet_dropblock.DropBlock(0.5, 3, "always", seed=1)
        mx.random.seed(0)
        outputs = [layer(x) if seed == 1 else mx.nd.GPUDropblock(x, mode="always", seed=seed)
                   for seed in (None, 1, 2)]
        print(*(np.packbits(y.asnumpy() != 0).tobytes().hex() for y in outputs), flush=True)
"""


def as_text(seed):
    return np.packbits(reference.mask(SHAPE, seed)).tobytes().hex()


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("update_on_kvstore", [False, True])
def test_contexts_draw_their_own_masks_reproducibly(hybridize, seed, update_on_kvstore):
    contexts = [mx.cpu(2), mx.cpu(0), mx.cpu(1)]

    def train():
        mx.random.seed(0)
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Conv2D(8, 1), DropBlock(0.5, 3, seed=seed))
        hybridize(net).initialize(ctx=contexts)
        trainer = gluon.Trainer(net.collect_params(), "sgd", update_on_kvstore=update_on_kvstore)
        masks = []
        for _ in range(3):
            with autograd.record():
                outputs = [net(mx.nd.ones(SHAPE, ctx)) for ctx in contexts]
            autograd.backward(outputs)
            trainer.step(1000)
            masks += [y.asnumpy() != 0 for y in outputs]
        return masks

    masks = train()
    assert len({mask.tobytes() for mask in masks}) == 9
    keys = (reference.sequence_key(1, *divmod(index, 3)) for index in range(9))
    np.testing.assert_array_equal(
        masks, [reference.mask(SHAPE, k) for k in keys] if seed else train()
    )


@pytest.mark.native
def test_contexts_seeded_one_by_one_differ():
    masks = set()
    for ctx in map(mx.cpu, range(3)):
        mx.random.seed(0, ctx)
        masks.add(in_training(mx.nd.GPUDropblock, mx.nd.ones(SHAPE, ctx)).tobytes())
    assert len(masks) == 3


@pytest.mark.one_path
def test_ranks_from_a_launcher():
    def masks(**environment):
        return run_script(MASKS + "    masks()", **environment).split()

    first, second = masks(), masks(HOROVOD_RANK="1")
    assert first[0] != second[0]
    assert [first[1], second[1]] == [as_text(reference.sequence_key(1, 0, 0, r)) for r in (0, 1)]
    assert first[2] == second[2] == as_text(2)
    assert masks(OMPI_COMM_WORLD_RANK="1") == second
    assert masks(HOROVOD_RANK="1", MXNET_DROPBLOCK_RANK="0") == first
    with pytest.raises(AssertionError, match=r"MXNET_DROPBLOCK_RANK must be .* got 'one'"):
        masks(MXNET_DROPBLOCK_RANK="one")


@pytest.mark.parametrize(
    ("variables", "rank"),
    [
        ("DMLC_WORKER_ID=2 BYTEPS_LOCAL_SIZE=4 BYTEPS_LOCAL_RANK=1", 9),
        ("DMLC_WORKER_ID=2 BYTEPS_LOCAL_RANK=1 BYTEPS_GLOBAL_RANK=5", 5),
        ("SLURM_PROCID=0 DMLC_TASK_ID=3", 3),  # a launcher in a batch script
        ("SLURM_PROCID=0 OMPI_COMM_WORLD_RANK=3", 3),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 PMI_RANK=3", 3),  # mpirun starts through srun
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 DMLC_TASK_ID=0", 1),  # launch.py's Slurm tracker
        ("OMPI_COMM_WORLD_RANK=0 DMLC_JOB_CLUSTER=local DMLC_TASK_ID=3", 3),
        ("OMPI_COMM_WORLD_RANK=0 HOROVOD_RANK=3", 3),
        ("PMI_PORT=here:1 PMI_ID=3", 3),
        ("SLURM_PROCID=3", 3),
        ("SLURM_PROCID=0", 0),
    ],
)
def test_the_innermost_launcher_gives_the_rank(monkeypatch, variables, rank):
    monkeypatch.setattr(os, "environ", dict(each.split("=") for each in variables.split()))
    assert process.find_rank() == rank


def test_an_executors_replica_is_its_devices_number():
    symbol = chain(DropBlock(0.5, 3, seed=1))(mx.sym.var("data"))
    for device in (3, 1):
        executor = symbol.simple_bind(mx.cpu(device), data=SHAPE)
        output = executor.forward(True, data=mx.nd.ones(SHAPE))[0].asnumpy()
        assert_same_bits(output != 0, reference.mask(SHAPE, reference.sequence_key(1, 0, device)))


@pytest.mark.parametrize("route", ["loaded", "merged", "wrapped"])
def test_the_list_of_contexts_reaches_a_layer(route, tmp_path):
    contexts, file = [mx.cpu(2), mx.cpu(1)], str(tmp_path / "net.params")
    net = chain(gluon.nn.Conv2D(8, 1, in_channels=8), DropBlock(0.5, 3, seed=1))
    if route == "loaded":
        plain = chain(gluon.nn.Conv2D(8, 1, in_channels=8))
        plain.initialize()
        plain.save_parameters(file)
        net.load_parameters(file, contexts)
        gluon.Trainer(net.collect_params(), "sgd")
    elif route == "merged":
        parameters = gluon.ParameterDict()
        parameters.update(net.collect_params())
        parameters.initialize(ctx=contexts)
    else:
        net = wrapped(net)
        net.initialize(ctx=contexts)
    for replica in (1, 0):
        kept = in_training(net, mx.nd.ones(SHAPE, contexts[replica])) != 0
        assert_same_bits(kept, reference.mask(SHAPE, reference.sequence_key(1, 0, replica)))


@pytest.mark.one_path
def test_workers_that_have_no_rank_yet_differ():
    cluster = dict(DMLC_ROLE="worker", DMLC_NUM_WORKER="2")
    first, second = (run_script(MASKS + "    masks()", **cluster).split() for _ in range(2))
    assert [a == b for a, b in zip(first, second)] == [False, False, True]


def test_forked_children_draw_their_own_masks_reproducibly():
    script = f"""{MASKS}
    import os
    masks()
    for _ in range(2):
        if os.fork() == 0:
            masks()
            os._exit(0)
        os.wait()
    """
    printed = run_script(script)
    assert [len(set(printed.split()[kind::3])) for kind in range(3)] == [3, 1, 1]
    assert run_script(script) == printed


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_shards_get_slices_of_the_whole_batchs_mask(ctx, layout):
    data = noise((7, 9, 10, 11))
    options = dict(p=0.3, seed=5, layout=layout, normalize="sample")
    shards = [drop(data[a:b], sample_offset=a, **options) for a, b in ((0, 3), (3, 4), (4, 7))]
    assert_same_bits(np.concatenate(shards), drop(data, **options))


@pytest.mark.one_path
def test_the_distributed_example(ctx):
    command = ROOT / "examples/distributed.py", "--epochs", 10, "--device", ctx.device_type
    pattern = (
        r"worker (\d): accuracy ([\d.]+)%, rate ([\d.]+), weights (\w+), next masks (\w+) (\w+)"
    )
    runs = [sorted(re.findall(pattern, run_python(*command).stdout)) for _ in range(2)]
    first, second = runs[0]
    assert [a == b for a, b in zip(first, second)] == [False, True, True, True, False, False]
    assert float(first[1]) > 70 and float(first[2]) > 0
    if ctx.device_type == "cpu":  # cuDNN's convolutions, and so the rates, do not repeat exactly
        assert runs[1] == runs[0]


WORKER = f"""
import sys, numpy as np
vars(np).setdefault("bool", bool)
import mxnet as mx
kvstore = mx.kv.create("dist_sync") if sys.argv[1] == "before-import" else "dist_sync"
import mxnet_dropblock
net = mx.gluon.nn.HybridSequential()
net.add(mx.gluon.nn.Conv2D(8, 1))
if sys.argv[1] != "imperative":
    net.add(mxnet_dropblock.DropBlock(0.5, 3, seed=1))
net.initialize()
net.hybridize(sys.argv[1] == "hybridized")
if sys.argv[1] == "hybridized":
    mx.gluon.Trainer(net.collect_params(), "sgd", kvstore=kvstore)  # which never steps
trainer = mx.gluon.Trainer(net.collect_params(), "sgd", kvstore=kvstore)
if sys.argv[1] == "imperative":  # the layer may also come after the Trainer
    net.add(mxnet_dropblock.DropBlock(0.5, 3, seed=1))
with mx.autograd.record():
    y = net(mx.nd.ones({SHAPE}))
y.backward()
trainer.step(1)
sys.stdout.write(f"{{trainer._kvstore.rank}}:{{np.packbits(y.asnumpy() != 0).tobytes().hex()}}\\n")
mx.nd.waitall()
"""


@pytest.mark.parametrize("variant", ["hybridized", "imperative", "before-import"])
@pytest.mark.one_path
def test_a_workers_first_mask_is_that_of_its_rank(run_on_workers, variant):
    printed = run_on_workers("-c", WORKER, variant)
    expected = [f"{rank}:{as_text(reference.sequence_key(1, 0, 0, rank))}" for rank in (0, 1)]
    assert sorted(printed.split()) == expected
