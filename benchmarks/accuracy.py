"""Does DropBlock help? Train a small ResNet on few images, with and without regularizers.

Rates are chosen on a validation split. Only the final runs see the test split, once each.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))

from mxnet_dropblock import LinearSchedule, add_dropblock

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon.model_zoo import vision
from tqdm import tqdm

import accuracy_report
import common
import images

METHODS = ("nothing", "Dropout", "DropBlock", "scheduled DropBlock")
BATCH_SIZE = 256
BLOCK_SIZE = 5  # the last two stages have maps of 14 and 7 cells a side, or 16 and 8
CURVE_POINTS = 10
TUNING_SEED = 0  # the final runs count from 1


class Run(NamedTuple):
    method: str
    p: float
    seed: int


@functools.lru_cache(1)
def load_splits(source: str, train: int, validation: int) -> tuple[images.Split, ...]:
    training, test = images.load(source)
    if train + validation > len(training.labels):
        raise images.DataError(
            f"--train {train} and --validation {validation} exceed the {len(training.labels)} "
            f"training images of {source}"
        )
    # Ordered by a hash, the subsets do not depend on the order of the images in the files.
    order = np.argsort([hashlib.sha1(image.tobytes()).hexdigest() for image in training.images])
    parts = order[:train], order[train : train + validation]
    return (*(images.Split(training.images[part], training.labels[part]) for part in parts), test)


def build_net(run: Run, classes: int, schedule: LinearSchedule) -> gluon.HybridBlock:
    net = vision.ResNetV1(vision.BasicBlockV1, [2, 2, 2], [32, 32, 64, 128], classes, True)
    if run.method == "Dropout":
        # Single cells scaled by 1 / (1 - p) are Dropout, and this puts it in the same places.
        add_dropblock(net, run.p, 1, normalize="expected")
    elif run.method != "nothing":
        add_dropblock(net, run.p, BLOCK_SIZE, schedule if run.method != "DropBlock" else None)
    return net


def train(args: argparse.Namespace, run: Run) -> dict[str, Any]:
    training, validation, test = load_splits(args.data, args.train, args.validation)
    batches, ctx = max(args.train // BATCH_SIZE, 1), args.device
    steps, shuffler = args.epochs * batches, np.random.RandomState(run.seed)
    mx.random.seed(run.seed)
    schedule = LinearSchedule(steps)
    net = build_net(run, int(max(training.labels.max(), test.labels.max())) + 1, schedule)
    net.initialize(mx.init.MSRAPrelu(slope=0), ctx)
    net.hybridize(static_alloc=True, static_shape=True)
    rates = mx.lr_scheduler.CosineScheduler(steps, 0.1, warmup_steps=steps // 40)
    settings = {"learning_rate": 0.1, "lr_scheduler": rates, "momentum": 0.9, "wd": 5e-4}
    trainer = gluon.Trainer(net.collect_params(), "sgd", settings)
    schedule.follow(trainer)
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    cross_entropy.hybridize()

    seen, curves = images.Split(training.images[:2000], training.labels[:2000]), []
    for epoch in range(1, args.epochs + 1):
        for chosen in np.split(shuffler.permutation(args.train)[: batches * BATCH_SIZE], batches):
            x = common.to_input(training.images[chosen], ctx)
            with autograd.record():
                loss = cross_entropy(net(x), mx.nd.array(training.labels[chosen], ctx))
            loss.backward()
            trainer.step(len(chosen))
        if (args.epochs - epoch) % max(args.epochs // CURVE_POINTS, 1) == 0:
            curves.append(
                [epoch, *(common.accuracy(net, part, ctx) for part in (seen, validation))]
            )
    result = {**run._asdict(), "curves": curves}
    if run.seed != TUNING_SEED:
        result["test"] = common.accuracy(net, test, ctx)
    return result


def experiment(args: argparse.Namespace) -> dict[str, Any]:
    os.environ.setdefault("OMP_NUM_THREADS", str(max(len(os.sched_getaffinity(0)) // args.jobs, 1)))
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:

        def train_all(stage: str, runs: list[Run]) -> list[dict[str, Any]]:
            return list(tqdm(pool.map(functools.partial(train, args), runs), stage, len(runs)))

        tuning = train_all(
            "tuning", [Run(m, p, TUNING_SEED) for m in METHODS[1:] for p in args.rates]
        )
        rising = sorted(tuning, key=lambda result: result["curves"][-1][2])
        best = {"nothing": 0, **{result["method"]: result["p"] for result in rising}}
        seeds = range(TUNING_SEED + 1, TUNING_SEED + 1 + args.seeds)
        final = train_all("final", [Run(m, best[m], seed) for m in METHODS for seed in seeds])
    return {"data": Path(args.data).name, "tuning": tuning, "final": final}


def rate(text: str) -> float:
    if not 0 < float(text) < 1:
        raise argparse.ArgumentTypeError(f"must be between 0 and 1, got {text}")
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"{', '.join(images.NAMES)}, or a folder"
    parser.add_argument("--data", default="fashion-mnist", help=names)
    parser.add_argument("--train", type=common.positive, default=10000, help="images to train on")
    parser.add_argument("--validation", type=common.positive, default=5000)
    parser.add_argument("--epochs", type=common.positive, default=40)
    parser.add_argument("--rates", type=rate, nargs="+", default=[0.05, 0.1, 0.2, 0.4])
    parser.add_argument("--seeds", type=common.positive, default=3)
    parser.add_argument("--jobs", type=common.positive, default=1, help="runs at a time")
    parser.add_argument("--output", type=Path, default=Path("build"), help="a folder")
    common.add_device_option(parser)
    args = parser.parse_args()
    try:
        load_splits(args.data, args.train, args.validation)
        args.output.mkdir(parents=True, exist_ok=True)
    except (images.DataError, OSError) as error:
        parser.error(str(error))

    results = experiment(args)
    (args.output / f"accuracy-{results['data']}.json").write_text(json.dumps(results))
    print(accuracy_report.write(results, args.output))


if __name__ == "__main__":
    main()
