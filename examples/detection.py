"""Train GluonCV's SSD to find handwritten digits, with DropBlock in its backbone and its neck.

SSD keeps both in a SymbolBlock, so the layers go into that block's graph.
"""

from __future__ import annotations

import argparse
from typing import Any

from mxnet_dropblock import AdaptiveSchedule, add_dropblock, describe_dropblock

import gluoncv
import mxnet as mx
import numpy as np
from gluoncv.model_zoo.ssd.target import SSDTargetGenerator
from mxnet import autograd
from mxnet.gluon.model_zoo import vision
from tqdm import tqdm

import images
from common import add_device_option, hold_out, make_trainer, positive, to_input

BATCH_SIZE, CANVAS, DIGIT = 16, 32, 16
STEPS_IN_AN_EPOCH = 60


def build_net() -> Any:
    backbone = vision.ResNetV1(vision.BasicBlockV1, [1, 1, 1], [16, 16, 32, 64], thumbnail=True)
    return gluoncv.model_zoo.SSD(
        backbone,
        CANVAS,
        features=["stage3_activation0"],
        num_filters=[64],
        sizes=[DIGIT, DIGIT + 4, CANVAS],
        ratios=[[1], [1]],
        steps=[4, 8],
        classes=list("0123456789"),
        min_depth=32,
        anchor_alloc_size=16,
    )


def scatter(digits: np.ndarray, random: np.random.RandomState) -> tuple[np.ndarray, np.ndarray]:
    """Put each digit at a random place on a canvas of its own.

    Return the canvases, and each digit's box as left, top, right and bottom.
    """
    canvases = np.zeros((len(digits), 1, CANVAS, CANVAS), np.uint8)
    corners = random.randint(0, CANVAS - DIGIT + 1, (len(digits), 2))
    for canvas, digit, (left, top) in zip(canvases, digits, corners):
        canvas[:, top : top + DIGIT, left : left + DIGIT] = digit
    return canvases, np.hstack([corners, corners + DIGIT])[:, None]


def loss_on(net: Any, split: images.Split, random: np.random.RandomState, ctx: Any) -> Any:
    """Return SSD's loss on a random batch from `split`."""
    chosen = random.randint(len(split.labels), size=BATCH_SIZE)
    canvases, boxes = scatter(split.images[chosen], random)
    scores, offsets, anchors = net(to_input(canvases, ctx))
    with autograd.pause():
        labels, targets_for = split.labels[chosen], SSDTargetGenerator(negative_mining_ratio=-1)
        targets = [
            targets_for(anchors.copyto(mx.cpu()), None, *map(mx.nd.array, pair))[:2]
            for pair in zip(boxes[:, None], labels.reshape(-1, 1, 1, 1))
        ]
        joined = [mx.nd.concat(*each, dim=0).copyto(ctx) for each in zip(*targets)]
    return gluoncv.loss.SSDMultiBoxLoss()(scores, offsets, *joined)[0][0]


def train(net: Any, schedule: AdaptiveSchedule, split: images.Split, steps: int, ctx: Any) -> None:
    """Train the detector, and update the schedule after each epoch.

    The schedule compares the training error with the validation error. A detector's training loop
    yields no error rate, so the validation code also runs on a sample of the training images.
    """
    trainer, random = make_trainer(net, steps, 5e-3), np.random.RandomState(0)
    training, validation = hold_out(split)
    sample = images.Split(training.images[:300], training.labels[:300])
    net.hybridize(static_alloc=True)
    for step in tqdm(range(1, steps + 1), desc=f"training on {ctx}", unit="batch", disable=None):
        with autograd.record():
            loss = loss_on(net, training, random, ctx)
        loss.backward()
        trainer.step(1)
        if step % STEPS_IN_AN_EPOCH == 0:
            schedule.update(
                training_error=1 - share_found(net, sample, ctx),
                validation_error=1 - share_found(net, validation, ctx),
            )
            net.hybridize(static_alloc=True)  # This goes back to SSD's graph for training.
    print(schedule)


def share_found(net: Any, split: images.Split, ctx: Any) -> float:
    """Return the share of the images in which the net finds the digit.

    A digit counts as found if the best-scoring box has the right class, and its intersection over
    union with the true box is above 0.5.
    """
    net.hybridize()  # SSD has another graph for prediction, so discard the cached one.
    canvases, boxes = scatter(split.images, np.random.RandomState(1))
    classes, _, found = (each[:, 0].asnumpy() for each in net(to_input(canvases, ctx)))
    overlaps = gluoncv.utils.bbox_iou(found, boxes[:, 0]).diagonal()
    return float(np.mean((classes[:, 0] == split.labels) & (overlaps > 0.5)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=positive, default=900)
    add_device_option(parser)
    args = parser.parse_args()

    mx.random.seed(0)
    training, test = images.load("digits")
    net, schedule = build_net(), AdaptiveSchedule(goal=0.5)
    add_dropblock(net, schedule=schedule)
    # By default, add_dropblock finds a detector's neck where feature maps are merged. SSD's extra
    # layers merge no maps, so `after` must name them.
    add_dropblock(net, block_size=2, schedule=schedule, after="*expand_*relu*")
    net.initialize(ctx=args.device)

    train(net, schedule, training, args.steps, args.device)
    print(describe_dropblock(net))
    print(f"found {share_found(net, test, args.device):.1%} of {len(test.labels)} test digits")


if __name__ == "__main__":
    main()
