"""Splits, augments and batches the accuracy study's images, and scores the predictions on them."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Iterable, NamedTuple

import mxnet_dropblock  # noqa: F401

import mxnet as mx
import numpy as np

from . import camvid, untidy
from .plan import Row
from images import Split

MEAN = np.float32([0.4914, 0.4822, 0.4465]).reshape(3, 1, 1)
DEVIATION = np.float32([0.2023, 0.1994, 0.2010]).reshape(3, 1, 1)
MOST_SHIFT = 1 / 8  # the largest shift, as a fraction of the image's height
MOST_DEGREES = 15
SCORING_BATCH_SIZE = 500
MOST_VALIDATION_IMAGES = 10_000
MIXUP_ALPHA = 1.0


def part(split: Split, count: int | None, skipped: int = 0) -> Split:
    """Returns `count` of the images, or all of them if `count` is None.

    They are taken from a fixed random order, after its first `skipped` images. So the same
    arguments always give the same images.
    """
    order = np.random.RandomState(0).permutation(len(split.labels))
    chosen = np.sort(order[skipped:][:count])
    return Split(split.images[chosen], split.labels[chosen])


class Splits(NamedTuple):
    """The four parts of a row's data. No image is in more than one part."""

    training: Split
    steering: Split  # the images on which AdaptiveSchedule's validation error is measured
    validation: Split  # the images by which settings are chosen
    test: Split


def divide(whole: Split, test: Split, row: Row) -> Splits:
    """Divides CIFAR's training set, `whole`, into training, steering and validation images.

    Validation gets at least a tenth of the images, and steering gets at most a tenth. The row's
    twist is applied to all four splits.
    """
    if row.twist is untidy.OTHER_GROUPS:
        # Here the held-out images come only from the fine classes that the net does not train on.
        others = row.twist.held_out(whole)
        steering = min(row.steering_images, len(others.labels) // 2)
        return Splits(
            part(row.twist.training(whole), row.images),
            *(part(others, steering), part(others, None, skipped=steering)),
            row.twist.held_out(test),
        )
    total = len(whole.labels)
    steering = min(row.steering_images, total // 10)
    count = min(row.images, total * 9 // 10 - steering)
    validation = min(total - count - steering, MOST_VALIDATION_IMAGES)
    held_out = (
        part(whole, steering, skipped=total - steering),
        part(whole, validation, skipped=total - steering - validation),
        test,
    )
    return Splits(row.twist.training(part(whole, count)), *map(row.twist.held_out, held_out))


def camvid_splits(folder: Path, row: Row) -> Splits:
    """Returns CamVid's own splits, but uses the first half of its validation video for steering."""
    training, held_out, test = (camvid.read(folder, name) for name in ("train", "val", "test"))
    halves = zip(*(np.array_split(each, 2) for each in held_out))
    return Splits(part(training, row.images), *map(Split._make, halves), test)


def to_input(pixels: np.ndarray, row: Row, ctx: mx.Context) -> Any:
    x = mx.nd.array((pixels / np.float32(255) - MEAN) / DEVIATION, ctx)
    if x.shape[2:] == row.shape:
        return x
    return mx.nd.contrib.BilinearResize2D(x, height=row.shape[0], width=row.shape[1])


def augment(pixels: np.ndarray, random: np.random.RandomState) -> np.ndarray:
    """Shifts each image at random, flips about half of the images, and then rotates each.

    Pixels that come from outside the original image are 0.
    """
    count, channels, height, width = pixels.shape
    each, size = (count, 1, 1), np.int16([height, width]).reshape(2, 1, 1, 1)
    angle = np.radians(random.uniform(-MOST_DEGREES, MOST_DEGREES, each)).astype(np.float32)
    y, x = np.mgrid[:height, :width].astype(np.float32) - (size[:, 0] - np.float32(1)) / 2
    # To find where each output pixel comes from, undo the rotation, the flip and then the shift.
    turned = np.stack(
        [y * np.cos(angle) + x * np.sin(angle), x * np.cos(angle) - y * np.sin(angle)]
    )
    turned[1] *= random.choice(np.float32([-1, 1]), each)
    source = np.floor(turned + size // 2).astype(np.int16)
    is_seen = source // size == 0
    most = int(MOST_SHIFT * height)
    source += random.randint(-most, most + 1, (2, *each), np.int16)
    is_seen &= source // size == 0
    corners = height * width * np.arange(count * channels).reshape(count, channels, 1, 1)
    cells = corners + (width * source[0] + source[1])[:, None]
    return pixels.take(cells, mode="clip") * is_seen.all(0)[:, None]


def augment_scenes(pixels: np.ndarray, labels: np.ndarray, random: np.random.RandomState) -> Split:
    """Augments images that have a label for each pixel, and moves each label with its pixel.

    Pixels that come from outside the original image get -1, which means that they have no label.
    """
    both = augment(np.concatenate([pixels, labels[:, None] + 1], axis=1), random)
    return Split(both[:, :-1], both[:, -1] - 1)


class Batch(NamedTuple):
    x: Any
    # The loss is measured against these. They are classes, or with mixup the classes' weights.
    targets: Any
    # The training error is measured against these. With mixup, an image's label is the class that
    # has the greater weight.
    labels: np.ndarray


def batches(
    split: Split, row: Row, seed: int, epoch: int, ctx: mx.Context, pool: ThreadPoolExecutor
) -> list[Future[Batch]]:
    """Starts to prepare an epoch's batches in `pool`, and returns a future for each batch.

    The random choices depend only on the seed and the epoch, so a resumed run sees the same batches
    as an unbroken run.
    """
    order = np.random.RandomState([seed, epoch]).permutation(len(split.labels))
    one_hot = np.eye(int(split.labels.max()) + 1)

    def batch(step: int) -> Batch:
        chosen = order[step * row.batch_size : (step + 1) * row.batch_size]
        random, labels = np.random.RandomState([seed, epoch, step]), split.labels[chosen]
        if row.segments:
            pixels, labels = augment_scenes(split.images[chosen], labels, random)
        else:
            pixels = augment(split.images[chosen], random)
        targets = labels
        if row.has_mixup:
            share = np.float32(0.5 + abs(random.beta(MIXUP_ALPHA, MIXUP_ALPHA) - 0.5))
            pixels, targets = (share * a + (1 - share) * a[::-1] for a in (pixels, one_hot[labels]))
        return Batch(to_input(pixels, row, ctx), mx.nd.array(targets, ctx), labels)

    return [pool.submit(batch, step) for step in range(len(order) // row.batch_size)]


def inputs_of(split: Split, row: Row, ctx: mx.Context) -> list[Any]:
    starts = range(0, len(split.labels), SCORING_BATCH_SIZE)
    return [to_input(split.images[at : at + SCORING_BATCH_SIZE], row, ctx) for at in starts]


class Sample(NamedTuple):
    """Images that are kept on the device, because the nets predict them again and again."""

    inputs: list[Any]
    labels: np.ndarray

    @classmethod
    def of(cls, split: Split, row: Row, ctx: mx.Context) -> Sample:
        return cls(inputs_of(split, row, ctx), split.labels)


def joined(batches: Iterable[Any]) -> np.ndarray:
    return np.concatenate([each.asnumpy() for each in batches])


def loss(chances: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean cross entropy of the images or pixels that have a label.

    `chances` holds the predicted probability of each class, along axis 1.
    """
    right = np.take_along_axis(chances, labels[:, None].astype(int), axis=1)[:, 0]
    return float(-np.log(right[labels >= 0].clip(min=np.finfo(np.float32).tiny)).mean())


def error(chances: np.ndarray, labels: np.ndarray) -> float:
    """Returns the fraction of images whose predicted class is wrong.

    If the labels belong to pixels, it returns 1 minus the classes' mean intersection over union
    (IoU). Pixels that have no label are left out.
    """
    predicted = chances.argmax(1)
    if labels.ndim == 1:
        return float((predicted != labels).mean())
    predicted, labels = predicted[labels >= 0], labels[labels >= 0]
    hits, guesses, truths = (
        np.bincount(each, minlength=camvid.CLASSES)
        for each in (labels[predicted == labels], predicted, labels)
    )
    return float(1 - (hits[truths > 0] / (guesses + truths - hits)[truths > 0]).mean())
