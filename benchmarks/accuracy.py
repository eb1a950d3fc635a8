"""Does DropBlock help? Train ResNet-56 on CIFAR-100, as Tang et al. did in "Beyond Dropout".

All runs train side by side, and those with one seed see the same batches. The same command again
carries on from the last checkpoints.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
# So that runs overlap on a GPU, and MXNet seldom waits for it.
os.environ.setdefault("MXNET_GPU_WORKER_NTHREADS", "8")
os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", "1000")

import mxnet_dropblock  # noqa: F401

import mxnet as mx
import numpy as np
from tqdm import tqdm

import accuracy_report
import common
import images
from accuracy_run import BATCH_SIZE, METHODS, Run

MEAN = np.float32([0.4914, 0.4822, 0.4465]).reshape(3, 1, 1)
DEVIATION = np.float32([0.2023, 0.1994, 0.2010]).reshape(3, 1, 1)
MOST_SHIFT, MOST_DEGREES = 4, 15
TEST_BATCH_SIZE = 500
CHECKPOINT_EPOCHS = 5


def standardize(pixels: np.ndarray) -> np.ndarray:
    return (pixels / np.float32(255) - MEAN) / DEVIATION


def augment(pixels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Shift each image, flip half of them, and then rotate each. What comes into view is black."""
    each = len(pixels), 1, 1
    angle = np.radians(random.uniform(-MOST_DEGREES, MOST_DEGREES, each)).astype(np.float32)
    y, x = np.mgrid[:32, :32].astype(np.float32) - 15.5
    # The steps are undone from the last, to find where each pixel comes from.
    turned = np.stack(
        [y * np.cos(angle) + x * np.sin(angle), x * np.cos(angle) - y * np.sin(angle)]
    )
    turned[1] *= random.choice(np.float32([-1, 1]), each)
    source = np.floor(turned + 16).astype(np.int16)
    is_seen = source // 32 == 0
    source += random.randint(-MOST_SHIFT, MOST_SHIFT + 1, (2, *each), np.int16)
    is_seen &= source // 32 == 0
    corners = 32 * 32 * np.arange(3 * len(pixels)).reshape(-1, 3, 1, 1)
    cells = corners + (32 * source[0] + source[1])[:, None]
    return pixels.take(cells, mode="clip") * is_seen.all(0)[:, None]


def batches(
    split: images.Split, seed: int, epoch: int, ctx: mx.Context, pool: ThreadPoolExecutor
) -> list[Future[tuple[Any, Any]]]:
    """They depend on the seed and the epoch alone, so a resumed run sees the same."""
    order = np.random.RandomState([seed, epoch]).permutation(len(split.labels))

    def batch(step: int) -> tuple[Any, Any]:
        chosen = order[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        pixels = augment(split.images[chosen], np.random.RandomState([seed, epoch, step]))
        return mx.nd.array(standardize(pixels), ctx), mx.nd.array(split.labels[chosen], ctx)

    return [pool.submit(batch, step) for step in range(len(order) // BATCH_SIZE)]


def learning_rate(epochs_done: float, epochs: int) -> float:
    """It warms up for an epoch, and falls to a fifth at 30, 60 and 80% of the run."""
    falls = sum(10 * epochs_done > tenths * epochs for tenths in (3, 6, 8))
    return 0.1 * min(epochs_done, 1) * 0.2**falls


def train(
    runs: list[Run], training: images.Split, test: images.Split, args: argparse.Namespace
) -> None:
    starts = range(0, len(test.labels), TEST_BATCH_SIZE)
    parts = [standardize(test.images[i : i + TEST_BATCH_SIZE]) for i in starts]
    tests = [mx.nd.array(part, args.device) for part in parts]
    first = min(len(run.accuracies) for run in runs)
    last = min(args.stop_after or args.epochs, args.epochs)
    pool = ThreadPoolExecutor(len(args.seeds))

    def prepare(epoch: int) -> dict[int, list[Future[tuple[Any, Any]]]]:
        seeds = args.seeds if epoch < last else ()
        return {seed: batches(training, seed, epoch, args.device, pool) for seed in seeds}

    def train_epoch(run: Run, epoch: int, futures: list[Future[tuple[Any, Any]]]) -> None:
        run.train_epoch(
            (*future.result(), learning_rate(epoch + step / len(futures), args.epochs))
            for step, future in enumerate(futures, 1)
        )

    coming, epochs = prepare(first), tqdm(range(first, last), unit="epoch")
    for epoch in epochs:
        present, coming = coming, prepare(epoch + 1)
        due = [run for run in runs if len(run.accuracies) == epoch]
        for job in [run.thread.submit(train_epoch, run, epoch, present[run.seed]) for run in due]:
            job.result()
        scores = [list(map(run.net, tests)) for run in due]
        for run, each in zip(due, scores):
            guesses = np.concatenate([part.asnumpy().argmax(1) for part in each])
            run.accuracies.append(float(np.mean(guesses == test.labels)))
            if (last - 1 - epoch) % CHECKPOINT_EPOCHS == 0:
                run.save()
        epochs.set_postfix_str(" ".join(f"{run.accuracies[-1]:.1%}" for run in due))


def depth(text: str) -> int:
    if common.positive(text) % 6 != 2 or int(text) < 8:
        raise argparse.ArgumentTypeError(f"must be one of 8, 14, 20 and so on, got {text}")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", default="cifar100", help="cifar100, cifar10, a folder or a .tar.gz"
    )
    parser.add_argument("--epochs", type=common.positive, default=200)
    parser.add_argument("--stop-after", type=common.positive, metavar="EPOCH", help="stop early")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", nargs="+", type=common.positive, default=[1, 2])
    parser.add_argument("--depth", type=depth, default=56)
    parser.add_argument("--output", type=Path, default=Path("build/accuracy"), help="a folder")
    common.add_device_option(parser)
    args = parser.parse_args()
    try:
        training, test = images.load(args.data)
        if training.images.shape[1:] != (3, 32, 32) or len(training.labels) < BATCH_SIZE:
            raise ValueError(f"--data must be CIFAR, got {args.data}")
        protocol = {
            "depth": args.depth,
            "classes": int(training.labels.max()) + 1,
            "epochs": args.epochs,
            "steps": len(training.labels) // BATCH_SIZE,
        }
        pairs = dict.fromkeys(itertools.product(args.methods, args.seeds))
        runs = [Run(method, seed, protocol, args.output, args.device) for method, seed in pairs]
        for run in runs:
            run.resume()
        args.output.mkdir(parents=True, exist_ok=True)
    except (images.DataError, OSError, ValueError) as error:
        parser.error(str(error))

    train(runs, training, test, args)
    results: list[dict[str, Any]] = [run.results() for run in runs]
    (args.output / "accuracy.json").write_text(json.dumps(results))
    print(accuracy_report.write(results, args.output))


if __name__ == "__main__":
    main()
