"""Train on the digits with several workers and MXNet's dist_sync kvstore.

When you run this script by hand, it starts a scheduler, a server and the workers on 127.0.0.1.
Under a launcher that sets DMLC_ROLE, it plays only that role. All workers get the same seeds, and
yet each draws its own masks. Every worker updates its schedule with worker 0's errors, so that all
the schedules choose the same rate.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import socket
import subprocess
import sys
import time

# In a server or scheduler process, importing MXNet runs that role, and the import never returns.
from mxnet_dropblock import AdaptiveSchedule, add_dropblock

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn

import common
import images

BATCH_SIZE = 32  # images in each worker's batch
# The Trainer numbers its parameters from 0 in the kvstore, so this script's own keys begin here.
FIRST_FREE_KEY = 10**6


def digest(*arrays: mx.nd.NDArray) -> str:
    return hashlib.sha256(b"".join(array.asnumpy().tobytes() for array in arrays)).hexdigest()[:12]


def work(epochs: int, ctx: mx.Context) -> None:
    mx.random.seed(0)
    kvstore = mx.kv.create("dist_sync")
    net, schedule = nn.HybridSequential(), AdaptiveSchedule()
    net.add(nn.Conv2D(16, 3, activation="relu"), nn.Conv2D(32, 3, 2, activation="relu"))
    net.add(nn.Dense(10))
    layers = add_dropblock(net, schedule=schedule, seed=1)
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize(static_alloc=True)
    settings = {"learning_rate": 0.05, "momentum": 0.9}
    trainer = gluon.Trainer(net.collect_params(), "sgd", settings, kvstore)

    split, test = images.load("digits")
    training, validation = common.hold_out(split)
    steps = len(training.labels) // (BATCH_SIZE * kvstore.num_workers)  # the same on each worker
    shard = np.arange(kvstore.rank, len(training.labels), kvstore.num_workers)
    sampler, cross_entropy = np.random.RandomState(0), gluon.loss.SoftmaxCrossEntropyLoss()
    for epoch in range(epochs):
        metric, order = mx.metric.Accuracy(), sampler.permutation(shard)
        for chosen in np.split(order[: steps * BATCH_SIZE], steps):
            labels = mx.nd.array(training.labels[chosen], ctx)
            with autograd.record():
                scores = net(common.to_input(training.images[chosen], ctx))
                loss = cross_entropy(scores, labels)
            loss.backward()
            trainer.step(BATCH_SIZE * kvstore.num_workers)
            metric.update(labels, scores)
        # Send worker 0's errors to every worker, so that all the schedules choose the same rate.
        errors = 1 - mx.nd.array([metric.get()[1], common.accuracy(net, validation, ctx)])
        # The key is new each time, since the servers take a push to an old key for a gradient.
        kvstore.broadcast(FIRST_FREE_KEY + epoch, errors, out=errors)
        schedule.update(training_error=errors[0], validation_error=errors[1])

    with autograd.train_mode():
        masks = [digest(layer(mx.nd.ones((4, 16, 14, 14), ctx))) for layer in layers]
    weights = digest(*(p.data() for p in net.collect_params(".*weight|.*bias").values()))
    # Print the line with a single write, so that the workers' lines do not mix.
    sys.stdout.write(
        f"worker {kvstore.rank}: accuracy {common.accuracy(net, test, ctx):.1%}, "
        f"rate {layers[-1].rate:.4f}, weights {weights}, "
        f"next masks {' '.join(masks)}\n"
    )


def launch(workers: int, seconds: float) -> None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    cluster = {
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_NODE_HOST": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NUM_SERVER": "1",
        "DMLC_NUM_WORKER": str(workers),
        "OMP_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // workers, 1)),
    }
    processes = [
        subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, **cluster, "DMLC_ROLE": r})
        for r in ["scheduler", "server", *["worker"] * workers]
    ]
    deadline = time.monotonic() + seconds
    try:
        while (codes := {process.poll() for process in processes}) != {0}:
            if codes - {0, None}:
                raise SystemExit("error: a process failed")
            if time.monotonic() > deadline:
                raise SystemExit(f"error: not finished after --timeout {seconds:g} seconds")
            time.sleep(0.1)
    finally:
        for process in processes:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=common.positive, default=2)
    parser.add_argument("--epochs", type=common.positive, default=20)
    parser.add_argument(
        "--timeout", type=common.positive, default=200, help="time limit in seconds"
    )
    common.add_device_option(parser)
    args = parser.parse_args()
    if os.environ.get("DMLC_ROLE") == "worker":
        work(args.epochs, args.device)
    else:
        launch(args.workers, args.timeout)


if __name__ == "__main__":
    main()
