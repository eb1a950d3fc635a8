"""What the examples share: command-line options, a trainer, and feeding images to a net."""

from __future__ import annotations

import argparse
from pathlib import Path

import mxnet_dropblock  # noqa: F401

import mxnet as mx
import numpy as np

import images


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, got {text}")
    return int(text)


def new_file(text: str) -> Path:
    if not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(f"the folder of {text} does not exist")
    return Path(text)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    try:
        devices = ["cpu", "gpu"] if mx.context.num_gpus() else ["cpu"]
    except mx.MXNetError:  # a CUDA build of MXNet with no driver
        devices = ["cpu"]

    def device(text: str) -> mx.Context:
        if text not in devices:
            raise argparse.ArgumentTypeError(f"MXNet has {' and '.join(devices)} here, not {text}")
        return mx.Context(text)

    parser.add_argument("--device", type=device, default=devices[-1], help="cpu or gpu")


def hold_out(split: images.Split) -> tuple[images.Split, images.Split]:
    """Return the images to train on, and a random fifth that is held out for validation.

    The schedule chooses its rate from the validation error. Validating on the test images would
    let them influence training.
    """
    order = np.random.RandomState(0).permutation(len(split.labels))
    kept, held_out = np.split(order, [len(order) * 4 // 5])
    return tuple(images.Split(split.images[each], split.labels[each]) for each in (kept, held_out))


def make_trainer(net: mx.gluon.Block, steps: int, learning_rate: float) -> mx.gluon.Trainer:
    rates = mx.lr_scheduler.CosineScheduler(steps, base_lr=learning_rate)
    settings = {"learning_rate": learning_rate, "lr_scheduler": rates}
    return mx.gluon.Trainer(net.collect_params(), "adam", settings)


def to_input(pixels: np.ndarray, ctx: mx.Context) -> mx.nd.NDArray:
    return mx.nd.array(pixels / np.float32(127.5) - 1, ctx)


def accuracy(net: mx.gluon.Block, split: images.Split, ctx: mx.Context) -> float:
    batches = (split.images[i : i + 500] for i in range(0, len(split.images), 500))
    guesses = np.concatenate([net(to_input(batch, ctx)).asnumpy().argmax(1) for batch in batches])
    return float(np.mean(guesses == split.labels))
