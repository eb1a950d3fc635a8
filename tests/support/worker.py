"""One worker of a data-parallel run. It writes what it saw to FOLDER/FIRST_STEP-RANK.json.

    worker.py kvstore|mpi|horovod FOLDER FIRST_STEP

Worker 0 saves a checkpoint before SAVED_STEP, and all workers load it to begin there.
"""

import hashlib
import json
import sys
from pathlib import Path

from mxnet_dropblock import add_dropblock, load_state, save_state  # a server stays in this import

import mxnet as mx
from mxnet.gluon import nn

STEPS, SAVED_STEP = 8, 4
SETTINGS = "sgd", {"learning_rate": 0.1, "momentum": 0.9}


def fetch_first_weights(trainer):
    """MXNet's first pull of the weights can otherwise return the first gradients."""
    trainer._init_kvstore()
    trainer._init_params()
    mx.nd.waitall()


def with_kvstore(parameters):
    kvstore = mx.kv.create("dist_sync")
    # MXNet cannot save the states of an optimizer that runs on the servers.
    trainer = mx.gluon.Trainer(parameters, *SETTINGS, kvstore, update_on_kvstore=False)
    fetch_first_weights(trainer)
    return kvstore.rank, trainer


def with_mpi(parameters):
    from mpi4py.MPI import COMM_WORLD

    class Trainer(mx.gluon.Trainer):
        def _allreduce_grads(self):
            for each in self._params:
                each.grad()[:] = COMM_WORLD.allreduce(each.grad().asnumpy())

    return COMM_WORLD.rank, Trainer(parameters, *SETTINGS, kvstore=None)


def with_horovod(parameters):
    import horovod.mxnet as hvd

    hvd.init()
    return hvd.rank(), hvd.DistributedTrainer(parameters, *SETTINGS)


def digest(arrays):
    return hashlib.sha256(b"".join(each.asnumpy().tobytes() for each in arrays)).hexdigest()


def main(exchange, folder, first_step):
    mx.random.seed(0)
    net = nn.HybridSequential()
    net.add(nn.Conv2D(8, 3, in_channels=1, activation="relu"))
    net.add(nn.Conv2D(8, 3, 2, in_channels=8, activation="relu"), nn.Dense(2, in_units=288))
    layers = add_dropblock(net, recipe="auto", ramp=STEPS, p=0.5, block_size=3, seed=1)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    batches = mx.nd.random.normal(shape=(2, STEPS, 4, 1, 16, 16))
    joins = {"kvstore": with_kvstore, "mpi": with_mpi, "horovod": with_horovod}
    rank, trainer = joins[exchange](net.collect_params())
    weights, states, masks = (f"{folder}/saved.{name}" for name in ("params", "states", "json"))
    if first_step:
        net.load_parameters(weights)
        trainer.load_states(states)
        load_state(net, masks)

    seen = []
    for step in range(first_step, STEPS):
        if step == SAVED_STEP and not first_step and rank == 0:
            net.save_parameters(weights)
            trainer.save_states(states)
            save_state(net, masks)
        with mx.autograd.train_mode():
            mask = digest([layers[-1](mx.nd.ones((4, 8, 12, 12)))])
        rate = layers[-1].rate
        with mx.autograd.record():
            loss = (net(batches[rank, step]) - 1).square().mean()
        loss.backward()
        trainer.step(2)
        now = digest(each.data() for each in net.collect_params().values())
        seen.append({"rate": rate, "mask": mask, "weights": now})
    Path(f"{folder}/{first_step}-{rank}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
