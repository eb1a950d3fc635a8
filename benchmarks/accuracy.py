"""Does DropBlock help? Train several kinds of net on CIFAR-100, with each of several methods.

A row's runs train side by side, and those with one seed see the same batches. The same command
again carries on from the last checkpoints.
"""

from __future__ import annotations

import argparse
import itertools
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
from tqdm import tqdm

import accuracy_data as data
import accuracy_report
import common
import images
from accuracy_plan import BATCH_SIZE, METHODS, ROWS, USUAL_ROWS, keywords_of, learning_rate_share
from accuracy_run import Run

CHECKPOINT_EPOCHS = 20
SCORED_TRAINING_IMAGES = 10_000


def train(
    runs: list[Run], training: images.Split, held_out: images.Split, args: argparse.Namespace
) -> None:
    """The runs are of one row."""
    row, name, epochs = runs[0].row, runs[0].protocol["row"], runs[0].protocol["epochs"]
    first, last = min(run.epochs_done for run in runs), min(args.stop_after or epochs, epochs)
    pool = ThreadPoolExecutor(len(args.seeds))

    def prepare(epoch: int) -> dict[int, list[Future[tuple[Any, Any]]]]:
        seeds = {run.seed for run in runs if run.epochs_done <= epoch < last}
        return {s: data.batches(training, row.side, s, epoch, args.device, pool) for s in seeds}

    def train_epoch(run: Run, epoch: int, futures: list[Future[tuple[Any, Any]]]) -> None:
        times = (epoch + step / len(futures) for step in itertools.count(1))
        run.train_epoch(
            (*future.result(), row.learning_rate * learning_rate_share(time, epochs))
            for time, future in zip(times, futures)
        )

    def scored(due: list[Run], split: images.Split) -> list[tuple[Run, float]]:
        return list(zip(due, data.accuracies([r.net for r in due], split, row.side, args.device)))

    coming = prepare(first)
    for epoch in tqdm(range(first, last), name, unit="epoch"):
        present, coming = coming, prepare(epoch + 1)
        due = [run for run in runs if run.epochs_done == epoch]
        for job in [run.thread.submit(train_epoch, run, epoch, present[run.seed]) for run in due]:
            job.result()
        if row.scores_each_epoch or epoch + 1 == epochs:
            for run, accuracy in scored(due, held_out):
                run.accuracies.append(accuracy)
        if epoch + 1 == epochs:
            for run, accuracy in scored(due, data.part(training, SCORED_TRAINING_IMAGES)):
                run.training_accuracy = accuracy
        if epoch + 1 == last or (epoch + 1) % CHECKPOINT_EPOCHS == 0:
            for run in due:
                run.save()
        mx.nd.waitall()  # or the batches of many epochs could pile up on the device
    for run in runs:
        run.thread.shutdown()  # which frees its graph


def make_runs(
    name: str, training: images.Split, classes: int, args: argparse.Namespace
) -> list[Run]:
    """Those of one row, each where its last checkpoint left it."""
    if training.images.shape[1:] != (3, 32, 32) or len(training.labels) < BATCH_SIZE:
        raise ValueError(f"--data must be CIFAR, got {args.data}")
    protocol = {
        "row": name,
        "classes": classes,
        "epochs": args.epochs or ROWS[name].epochs,
        "steps": len(training.labels) // BATCH_SIZE,
        "scored on": "validation" if args.screen else "test",
    }
    output = args.output / protocol["scored on"]
    pairs = dict.fromkeys(itertools.product(args.methods or ROWS[name].methods, args.seeds))
    runs = [Run(*pair, protocol, output, args.device, args.weights) for pair in pairs]
    for run in runs:
        run.resume()
        run.folder.mkdir(parents=True, exist_ok=True)
    return runs


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add, positive = parser.add_argument, common.positive
    add("--data", default="cifar100", help="cifar100, cifar10, a folder or a .tar.gz")
    add("--weights", type=Path, help="timm's resnet18.a1_in1k as model.safetensors, for tune")
    add("--rows", nargs="+", choices=ROWS, default=USUAL_ROWS)
    add(
        "--methods",
        nargs="+",
        help=f"each one of {', '.join(METHODS)}, and any keywords, as in 'branches p=0.2 rise=0.5'",
    )
    add("--seeds", nargs="+", type=positive, default=[1, 2])
    add("--screen", action="store_true", help="score on held-out training images, not test images")
    add("--epochs", type=positive, help="in place of each row's own")
    add("--stop-after", type=positive, metavar="EPOCH", help="stop early")
    add("--output", type=Path, default=Path("build/accuracy"), help="a folder")
    common.add_device_option(parser)
    return parser


def main() -> None:
    parser = make_parser()
    args = parser.parse_args()
    rows = {}
    # Every run is made before any trains, so that no mistake shows only after an hour.
    try:
        for method in args.methods or ():
            keywords_of(method)
        if any(ROWS[name].is_pretrained for name in args.rows) and not args.weights:
            raise ValueError("the row tune needs --weights: give them, or choose other --rows")
        whole, test = images.load(args.data)
        for name in args.rows:
            count, classes = ROWS[name].images, int(whole.labels.max()) + 1
            splits = data.hold_out(whole, count) if args.screen else (data.part(whole, count), test)
            rows[name] = make_runs(name, splits[0], classes, args), *splits
    except (images.DataError, OSError, ValueError) as error:
        parser.error(str(error))

    folder = args.output / ("validation" if args.screen else "test")
    for name in list(rows):
        train(*rows.pop(name), args)
    # Earlier commands' runs too, so that a screening can grow.
    paths = sorted(folder.glob("*/*/epoch-*/results.json"))
    results = folder / "accuracy.json"
    results.write_text("[" + ",\n".join(path.read_text() for path in paths) + "]\n")
    print(accuracy_report.write(results))


if __name__ == "__main__":
    main()
