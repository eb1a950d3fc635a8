"""Segment digits on canvases of several sizes, with DropBlock in a pyramid pooling head.

One hybridized net serves every size, and no layer is told a shape in advance. One DropBlock layer
sees maps of many sizes, from 1x1 up. Where a map is smaller than a block, the block is clipped.
"""

from __future__ import annotations

import argparse
from typing import Any

from mxnet_dropblock import AdaptiveSchedule, DropBlock, add_dropblock

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from mxnet.gluon import nn
from tqdm import trange

import common
import images

TRAINING_SIZES = [(24, 24), (24, 40), (36, 28)]
NEW_SIZE = (44, 52)
BINS = (1, 2, 3, 6)
BATCH_SIZE, STEPS_IN_AN_EPOCH = 16, 72
BACKGROUND = 10  # the class after the digits


def convolution(
    width: int, kernel: int = 3, stride: int = 1, dilation: int = 1
) -> gluon.HybridBlock:
    block, padding = nn.HybridSequential(), dilation * (kernel // 2)
    block.add(nn.Conv2D(width, kernel, stride, padding, dilation, use_bias=False))
    block.add(nn.BatchNorm(), nn.Activation("relu"))
    return block


class PyramidNet(gluon.HybridBlock):
    def __init__(self, schedule: AdaptiveSchedule) -> None:
        super().__init__()
        self.trunk, self.levels, self.head = (nn.HybridSequential() for _ in range(3))
        self.trunk.add(convolution(16), convolution(32, stride=2), convolution(32, dilation=2))
        self.levels.add(*(convolution(16, 1) for _ in BINS))
        self.drop = DropBlock(block_size=3, schedule=schedule)
        self.head.add(convolution(48, dilation=2), self.drop, nn.Conv2D(BACKGROUND + 1, 1))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        features = self.trunk(x)
        pyramid = [features]
        for bins, level in zip(BINS, self.levels):
            pooled = self.drop(level(F.contrib.AdaptiveAvgPooling2D(features, bins)))
            pyramid.append(F.contrib.BilinearResize2D(pooled, features, mode="like"))
        return F.contrib.BilinearResize2D(self.head(F.concat(*pyramid)), x, mode="like")


def scenes(
    digits: images.Split, size: tuple[int, int], count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return canvases that each hold a digit at a random place, and the class of each pixel."""
    canvases = np.zeros((count, 1, *size), np.uint8)
    classes = np.full((count, *size), BACKGROUND)
    for canvas, pixels, index in zip(
        canvases, classes, np.random.choice(len(digits.labels), count)
    ):
        image = digits.images[index, 0]
        top, left = (np.random.randint(room - side + 1) for room, side in zip(size, image.shape))
        window = np.s_[top : top + image.shape[0], left : left + image.shape[1]]
        canvas[0][window] = image
        pixels[window][image > 64] = digits.labels[index]
    return canvases, classes


def loss_on(net: gluon.Block, digits: images.Split, step: int, ctx: mx.Context) -> Any:
    """Return the loss on a random batch. Successive steps take the training sizes in turn."""
    canvases, classes = scenes(digits, TRAINING_SIZES[step % len(TRAINING_SIZES)], BATCH_SIZE)
    scores = net(common.to_input(canvases, ctx))
    return gluon.loss.SoftmaxCrossEntropyLoss(axis=1)(scores, mx.nd.array(classes, ctx))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=common.positive, default=900)
    common.add_device_option(parser)
    args = parser.parse_args()

    mx.random.seed(0)
    np.random.seed(0)
    split, test = images.load("digits")
    (training, validation), schedule = common.hold_out(split), AdaptiveSchedule()
    net = PyramidNet(schedule)
    add_dropblock(net.trunk, schedule=schedule)
    net.initialize(mx.init.Xavier(), args.device)
    net.hybridize(static_alloc=True)
    trainer, losses = common.make_trainer(net, args.steps, 0.01), []
    for step in trange(args.steps, unit="batch", disable=None):
        with autograd.record():
            loss = loss_on(net, training, step, args.device)
        loss.backward()
        trainer.step(BATCH_SIZE)
        losses.append(loss.asnumpy())
        if len(losses) == STEPS_IN_AN_EPOCH:
            held_out = [loss_on(net, validation, at, args.device).asnumpy() for at in range(18)]
            schedule.update(training_error=np.mean(losses), validation_error=np.mean(held_out))
            losses.clear()
    print(f"the run chose a rate of {net.drop.rate:.3f}")

    for size in [*TRAINING_SIZES, NEW_SIZE]:
        canvases, classes = scenes(test, size, 100)
        right = net(common.to_input(canvases, args.device)).asnumpy().argmax(1) == classes
        ink = right[classes != BACKGROUND].mean()
        print(f"{size[0]}x{size[1]}: {right.mean():.1%} of all pixels, {ink:.1%} of the digits'")


if __name__ == "__main__":
    main()
