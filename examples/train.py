"""Train a small hybridized CNN with DropBlock, and save a picture of the blocks that it drops.

One line adds the layers, and their rate rises by itself. With --checkpoint, a run that was stopped
carries on.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any, Iterator

from mxnet_dropblock import add_dropblock, describe_dropblock, dropblock_layers

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet import autograd, gluon
from mxnet.gluon import nn
from tqdm import tqdm

import images
from common import (
    accuracy,
    add_device_option,
    add_settings_options,
    given_settings,
    make_trainer,
    new_file,
    positive,
    to_input,
)

BATCH_SIZE = 64
LEARNING_RATE = 2e-3


def convolutions(*widths: int) -> nn.HybridSequential:
    """With a ReLU between each two."""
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


def steps_in_an_epoch(split: images.Split) -> int:
    return max(len(split.labels) // BATCH_SIZE, 1)


def save_checkpoint(folder: Path, net: gluon.Block, trainer: gluon.Trainer) -> None:
    folder.mkdir(exist_ok=True)
    net.save_parameters(str(folder / "net.params"))
    trainer.save_states(str(folder / "trainer.states"))


def load_checkpoint(folder: Path, net: gluon.Block, trainer: gluon.Trainer) -> None:
    net.load_parameters(str(folder / "net.params"))
    trainer.load_states(str(folder / "trainer.states"))


def train_an_epoch(
    net: gluon.Block, trainer: gluon.Trainer, split: images.Split, batches: Any, ctx: mx.Context
) -> Iterator[float]:
    """Yields the loss of each batch."""
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    for chosen in batches:
        x, labels = to_input(split.images[chosen], ctx), split.labels[chosen]
        with autograd.record():
            loss = cross_entropy(net(x), mx.nd.array(labels, ctx))
        loss.backward()
        trainer.step(len(chosen))
        yield loss.asnumpy().mean()


def train(
    net: gluon.Block,
    split: images.Split,
    epochs: int,
    ctx: mx.Context,
    seed: int = 0,
    checkpoint: Path | None = None,
    stop_after: int | None = None,
) -> None:
    steps, last_layer = steps_in_an_epoch(split), dropblock_layers(net)[-1]
    trainer = make_trainer(net, epochs * steps, LEARNING_RATE)
    if checkpoint and (checkpoint / "trainer.states").exists():
        load_checkpoint(checkpoint, net, trainer)
        print(f"resuming after epoch {trainer.optimizer.num_update // steps}")

    left = range(trainer.optimizer.num_update // steps, min(stop_after or epochs, epochs))
    with tqdm(total=len(left) * steps, desc=f"training on {ctx}", unit="batch") as bar:
        for epoch in left:
            # A resumed run then sees the same batches and masks.
            random = np.random.RandomState([seed, epoch])
            order = random.permutation(len(split.labels))
            mx.random.seed(int(random.randint(2**31)))
            batches = np.split(order[: steps * BATCH_SIZE], steps)
            for loss in train_an_epoch(net, trainer, split, batches, ctx):
                bar.set_postfix(loss=f"{loss:.3f}", rate=f"{last_layer.rate:.3f}", refresh=False)
                bar.update()
            if checkpoint:
                save_checkpoint(checkpoint, net, trainer)


def save_picture(net: nn.HybridSequential, x: mx.nd.NDArray, path: Path) -> None:
    """Draw each image, then some feature maps with the cells that the last layer drops in red."""
    features, layer = net[:5](x), dropblock_layers(net)[-1]
    layer.p = max(layer.p, 0.2)  # a short run's own rate would leave most maps without a block
    with autograd.train_mode():
        dropped = layer(mx.nd.ones_like(features)).asnumpy() == 0
    figure = Figure(figsize=(9, 1.1 * len(x) + 0.5), layout="constrained")
    figure.suptitle(f"Images, and their feature maps under DropBlock at rate {layer.rate:g}")
    rows = figure.subplots(len(x), 9, squeeze=False)
    for axes, image, maps, zeros in zip(rows, x.asnumpy(), features.asnumpy(), dropped):
        axes[0].imshow((image.transpose(1, 2, 0).squeeze() + 1) / 2, cmap="gray_r")
        for axis, values, zero in zip(axes[1:], maps, zeros):
            axis.imshow(values, cmap="gray")
            axis.imshow(zero[..., None] * [0.9, 0.1, 0.1, 0.9])
        for axis in axes:
            axis.set_axis_off()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="digits", help=images.SOURCES)
    parser.add_argument("--epochs", type=positive, help="default: 30 for the digits, otherwise 3")
    # In so short a run, the recipe would drop too little to see.
    add_settings_options(parser, p=0.1)
    add_device_option(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=new_file, default="dropped-blocks.png")
    parser.add_argument("--checkpoint", type=new_file, help="a folder to save to and resume from")
    parser.add_argument("--stop-after", type=positive, metavar="EPOCH", help="stop early")
    args = parser.parse_args()
    args.epochs = args.epochs or (30 if args.data == "digits" else 3)

    mx.random.seed(args.seed)
    try:
        training, test = images.load(args.data)
        net = build_net(int(training.labels.max()) + 1)
        steps = args.epochs * steps_in_an_epoch(training)
        add_dropblock(net, recipe="auto", ramp=steps, **given_settings(args))
    except (images.DataError, ValueError) as error:
        parser.error(str(error))
    ctx = args.device
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize(static_alloc=True)

    train(net, training, args.epochs, ctx, args.seed, args.checkpoint, args.stop_after)
    print(describe_dropblock(net))
    print(f"test accuracy: {accuracy(net, test, ctx):.2%} on {len(test.labels)} images")
    save_picture(net, to_input(test.images[:4], ctx), args.picture)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
