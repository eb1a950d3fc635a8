"""Read a net's uncertainty from repeated predictions, with DropBlock in mode='always'.

The net learns upright digits. As a digit is turned, the repeated predictions begin to disagree.
Agreement does not guarantee a right answer: a digit that is turned far enough can look like another
digit, and the predictions then agree on the wrong class.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from mxnet_dropblock import AdaptiveSchedule, add_dropblock

import mxnet as mx
import numpy as np
from matplotlib.figure import Figure

import common
import images
from train import build_net, train

ANGLES = range(0, 91, 15)


def turn(pictures: np.ndarray, degrees: float) -> np.ndarray:
    side, sine, cosine = (
        pictures.shape[-1],
        np.sin(np.radians(degrees)),
        np.cos(np.radians(degrees)),
    )
    rows, columns = np.indices((side, side)) - (side - 1) / 2
    source = np.stack([cosine * rows + sine * columns, cosine * columns - sine * rows])
    source = np.rint(source + (side - 1) / 2).astype(int)
    inside = ((source >= 0) & (source < side)).all(0)
    return pictures[..., source[0] * inside, source[1] * inside] * inside


def predict(net: mx.gluon.Block, pictures: np.ndarray, repeats: int, ctx: mx.Context) -> np.ndarray:
    """Return the predicted chances, indexed by repeat, picture and class.

    The net runs outside training mode, so BatchNorm keeps the statistics that it has learned.
    """
    x = common.to_input(pictures, ctx)
    return np.stack([net(x).softmax().asnumpy() for _ in range(repeats)])


def disagreement(chances: np.ndarray) -> np.ndarray:
    """Return how much the repeated predictions disagree on each picture, in bits.

    The measure is the entropy of the mean prediction, minus the mean entropy of the predictions.
    """

    def entropy(of: np.ndarray) -> np.ndarray:
        return -(of * np.log2(np.maximum(of, 1e-12))).sum(-1)

    return entropy(chances.mean(0)) - entropy(chances).mean(0)


def save_plot(pictures: list[np.ndarray], chances: list[np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    figure.suptitle("Repeated predictions for one digit as it turns")
    above, below = figure.subplots(2, len(ANGLES), height_ratios=(1, 2), sharey="row")
    for angle, top, bottom, picture, repeats in zip(ANGLES, above, below, pictures, chances):
        top.imshow(picture[0, 0], cmap="gray_r")
        top.set_title(f"{angle}°: {disagreement(repeats)[0]:.2f} bits", fontsize=10)
        top.set_axis_off()
        bottom.plot(repeats[:, 0].T, "_", color="tab:red", alpha=0.3)
        bottom.set(xticks=range(10), xlabel="class")
    below[0].set_ylabel("chance")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=common.positive, default=20)
    parser.add_argument("--repeats", type=common.positive, default=40)
    parser.add_argument("--picture", type=common.new_file, default="uncertainty.png")
    common.add_device_option(parser)
    args = parser.parse_args()

    mx.random.seed(0)
    np.random.seed(0)
    training, test = images.load("digits")
    # reference=1 tells the schedule that the validation and training images are alike. They are,
    # because the validation images are a random part of the same data.
    net, schedule = build_net(10), AdaptiveSchedule(reference=1)
    # With normalize="sample", a prediction does not depend on the other images in its batch.
    layers = add_dropblock(net, schedule=schedule, normalize="sample")
    net.initialize(mx.init.Xavier(), args.device)
    net.hybridize(static_alloc=True)
    train(net, schedule, training, args.epochs, args.device)
    if not schedule.share:
        parser.error(
            f"after --epochs {args.epochs} the rate is still 0, so repeats cannot disagree"
        )
    # Make the layers drop in prediction too. Do so after training, as validation must not drop.
    for layer in layers:
        layer.mode = "always"

    chosen = test.images[test.labels != 0][:100]  # a turned 0 is still a 0
    pictures = [turn(chosen, angle) for angle in ANGLES]
    chances = [predict(net, each, args.repeats, args.device) for each in pictures]
    for angle, repeats in zip(ANGLES, chances):
        print(f"turned by {angle} degrees: {disagreement(repeats).mean():.3f} bits of disagreement")
    save_plot(pictures, chances, args.picture)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
