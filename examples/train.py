"""Train a small hybridized CNN with DropBlock, and save a picture of the blocks that it drops."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from mxnet_dropblock import DropBlock

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure
from mxnet import autograd, gluon
from mxnet.gluon import nn
from tqdm import tqdm

import images
from common import accuracy, add_device_option, make_trainer, new_file, positive, to_input

BATCH_SIZE = 64
LEARNING_RATE = 2e-3


def convolutions(*widths: int) -> nn.HybridSequential:
    stage = nn.HybridSequential()
    for width in widths:
        stage.add(nn.Conv2D(width, 3, padding=1), nn.BatchNorm(), nn.Activation("relu"))
    return stage


def build_net(classes: int, **dropblock: Any) -> nn.HybridSequential:
    net = nn.HybridSequential()
    net.add(convolutions(16, 32), DropBlock(**dropblock), nn.MaxPool2D())
    net.add(convolutions(64), DropBlock(**dropblock), nn.MaxPool2D())
    net.add(nn.Dense(classes))
    return net


def train(net: gluon.Block, split: images.Split, epochs: int, ctx: mx.Context) -> None:
    batches = max(len(split.labels) // BATCH_SIZE, 1)
    trainer = make_trainer(net, epochs * batches, LEARNING_RATE)
    cross_entropy = gluon.loss.SoftmaxCrossEntropyLoss()
    with tqdm(total=epochs * batches, desc=f"training on {ctx}", unit="batch") as progress:
        for _ in range(epochs):
            order = np.random.permutation(len(split.labels))[: batches * BATCH_SIZE]
            for chosen in np.split(order, batches):
                x, labels = to_input(split.images[chosen], ctx), split.labels[chosen]
                with autograd.record():
                    loss = cross_entropy(net(x), mx.nd.array(labels, ctx))
                loss.backward()
                trainer.step(len(chosen))
                progress.set_postfix(loss=f"{loss.asnumpy().mean():.3f}", refresh=False)
                progress.update()


def save_picture(net: nn.HybridSequential, x: mx.nd.NDArray, path: Path) -> None:
    """Draw each image, then its first feature maps with the cells that the layer drops in red."""
    features = net[0](x)
    with autograd.train_mode():
        dropped = net[1](mx.nd.ones_like(features)).asnumpy() == 0
    figure = Figure(figsize=(9, 1.1 * len(x) + 0.5), layout="constrained")
    figure.suptitle(f"Images, and their feature maps under {net[1]}")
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
    parser.add_argument("--data", default="digits", help=f"{', '.join(images.NAMES)}, or a folder")
    parser.add_argument("--epochs", type=positive, help="default: 30 for the digits, otherwise 3")
    parser.add_argument("--p", type=float, default=0.1, help="the fraction of cells dropped")
    parser.add_argument("--block-size", type=int, default=4)
    add_device_option(parser)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=new_file, default="dropped-blocks.png")
    args = parser.parse_args()

    mx.random.seed(args.seed)
    np.random.seed(args.seed)
    try:
        training, test = images.load(args.data)
        net = build_net(int(training.labels.max()) + 1, p=args.p, block_size=args.block_size)
    except (images.DataError, ValueError) as error:
        parser.error(str(error))
    ctx = args.device
    net.initialize(mx.init.Xavier(), ctx)
    net.hybridize(static_alloc=True)

    train(net, training, args.epochs or (30 if args.data == "digits" else 3), ctx)
    print(f"test accuracy: {accuracy(net, test, ctx):.2%} on {len(test.labels)} images")
    save_picture(net, to_input(test.images[:4], ctx), args.picture)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
