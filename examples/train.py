"""Train a small hybridized CNN with DropBlock, at a rate that the run chooses itself.

The script saves a picture that shows the errors and the rate in each epoch, and some dropped
blocks. With --checkpoint, a run that was stopped resumes after its last complete epoch.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from mxnet_dropblock import AdaptiveSchedule, add_dropblock, describe_dropblock, dropblock_layers

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet import autograd, gluon
from mxnet.gluon import nn
from tqdm import tqdm

import checkpoints
import images
from common import accuracy, add_device_option, hold_out, make_trainer, new_file, positive, to_input

BATCH_SIZE = 64
LEARNING_RATE = 2e-3


def convolutions(*widths: int) -> nn.HybridSequential:
    """Return a convolution and a BatchNorm for each width, with a ReLU between such pairs."""
    stage = nn.HybridSequential()
    for width in widths:
        if len(stage):
            stage.add(nn.Activation("relu"))
        stage.add(nn.Conv2D(width, 3, padding=1), nn.BatchNorm())
    return stage


def build_net(classes: int) -> nn.HybridSequential:
    net = nn.HybridSequential()
    net.add(convolutions(16, 32), nn.Activation("relu"), nn.MaxPool2D())
    net.add(convolutions(64), nn.Activation("relu"), nn.MaxPool2D())
    net.add(nn.Dense(classes))
    return net


def train_an_epoch(
    net: gluon.Block, trainer: gluon.Trainer, split: images.Split, batches: Any, ctx: mx.Context
) -> float:
    """Train on each batch once, and return the training accuracy."""
    cross_entropy, metric = gluon.loss.SoftmaxCrossEntropyLoss(), mx.metric.Accuracy()
    for chosen in tqdm(batches, unit="batch", leave=False, disable=None):
        x, labels = to_input(split.images[chosen], ctx), mx.nd.array(split.labels[chosen], ctx)
        with autograd.record():
            scores = net(x)
            loss = cross_entropy(scores, labels)
        loss.backward()
        trainer.step(len(chosen))
        metric.update(labels, scores)
    return metric.get()[1]


def train(
    net: gluon.Block,
    schedule: AdaptiveSchedule,
    split: images.Split,
    epochs: int,
    ctx: mx.Context,
    seed: int = 0,
    checkpoint: Path | None = None,
    stop_after: int | None = None,
) -> list[Any]:
    """Train the net, and return each epoch's training error, validation error and drop rate."""
    (training, validation), last_layer = hold_out(split), dropblock_layers(net)[-1]
    steps = max(len(training.labels) // BATCH_SIZE, 1)
    trainer = make_trainer(net, epochs * steps, LEARNING_RATE)
    history = checkpoints.load(checkpoint, net, trainer) if checkpoint else []
    if history:
        print(f"resuming after epoch {len(history)}")

    for epoch in range(len(history), min(stop_after or epochs, epochs)):
        # Seed each epoch separately, so that a resumed run sees the same batches and masks as a run
        # that was never stopped.
        random = np.random.RandomState([seed, epoch])
        order = random.permutation(len(training.labels))
        mx.random.seed(int(random.randint(2**31)))
        batches, rate = np.split(order[: steps * BATCH_SIZE], steps), last_layer.rate
        training_error = 1 - train_an_epoch(net, trainer, training, batches, ctx)
        validation_error = 1 - accuracy(net, validation, ctx)
        schedule.update(training_error=training_error, validation_error=validation_error)

        history.append([training_error, validation_error, rate])
        print(
            f"epoch {epoch + 1} on {ctx}, at rate {rate:.3f}: training error {training_error:.1%}, "
            f"validation error {validation_error:.1%}"
        )
        if checkpoint:
            checkpoints.save(checkpoint, net, trainer, history)
    return history


def draw_history(figure: Any, history: list[Any]) -> None:
    above, below = figure.subplots(2, sharex=True)
    epochs, (training, validation, rates) = np.arange(len(history)) + 1, np.transpose(history)
    above.plot(epochs, 100 * training, label="training")
    above.plot(epochs, 100 * validation, label="validation")
    above.set(ylabel="error, %", ylim=(0, 400 * np.median(validation) + 1))
    above.legend(frameon=False)
    below.plot(epochs, rates, color="tab:red", drawstyle="steps-mid")
    below.set(xlabel="epoch", ylabel="rate")
    figure.suptitle("The rate rises while the net overfits")


def draw_blocks(figure: Any, net: nn.HybridSequential, x: mx.nd.NDArray) -> None:
    """Draw each image beside some of its feature maps.

    The cells that the last DropBlock layer drops are shown in red.
    """
    features, layer = net[:5](x), dropblock_layers(net)[-1]
    with autograd.train_mode():
        dropped = layer(mx.nd.ones_like(features)).asnumpy() == 0
    figure.suptitle(f"Images, and their feature maps at the last rate, {layer.rate:.3g}")
    rows = figure.subplots(len(x), 7, squeeze=False)
    for axes, image, maps, zeros in zip(rows, x.asnumpy(), features.asnumpy(), dropped):
        axes[0].imshow((image.transpose(1, 2, 0).squeeze() + 1) / 2, cmap="gray_r")
        for axis, values, zero in zip(axes[1:], maps, zeros):
            axis.imshow(values, cmap="gray")
            axis.imshow(zero[..., None] * [0.9, 0.1, 0.1, 0.9])
        for axis in axes:
            axis.set_axis_off()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="digits", help=images.SOURCES)
    parser.add_argument("--epochs", type=positive, help="default: 30 for the digits, otherwise 10")
    add_device_option(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=new_file, default="dropped-blocks.png")
    parser.add_argument("--checkpoint", type=new_file, help="a folder to save to and resume from")
    parser.add_argument(
        "--stop-after", type=positive, metavar="EPOCH", help="stop after this epoch"
    )
    args = parser.parse_args()
    epochs, ctx = args.epochs or (30 if args.data == "digits" else 10), args.device
    try:
        split, test = images.load(args.data)
    except images.DataError as error:
        parser.error(str(error))

    mx.random.seed(args.seed)
    net = build_net(int(split.labels.max()) + 1)
    schedule = AdaptiveSchedule()
    add_dropblock(net, schedule=schedule)
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize(static_alloc=True)

    history = train(net, schedule, split, epochs, ctx, args.seed, args.checkpoint, args.stop_after)
    print(describe_dropblock(net))
    print(f"test accuracy: {accuracy(net, test, ctx):.2%} on {len(test.labels)} images")
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(2, 3))
    draw_history(left, history)
    draw_blocks(right, net, to_input(test.images[:4], ctx))
    figure.savefig(args.picture)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
