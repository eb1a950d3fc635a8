"""The accuracy study's images: which a run trains on, which score it, and their augmentation."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import mxnet_dropblock  # noqa: F401

import mxnet as mx
import numpy as np

from .plan import BATCH_SIZE, Row
from images import Split

MEAN = np.float32([0.4914, 0.4822, 0.4465]).reshape(3, 1, 1)
DEVIATION = np.float32([0.2023, 0.1994, 0.2010]).reshape(3, 1, 1)
MOST_SHIFT, MOST_DEGREES = 4, 15
SCORING_BATCH_SIZE = 500
MOST_VALIDATION_IMAGES = 10_000
MIXUP_ALPHA = 1.0


def part(split: Split, count: int | None, skipped: int = 0) -> Split:
    """So many of the images, or all. They are picked at random, but always the same."""
    order = np.random.RandomState(0).permutation(len(split.labels))
    chosen = np.sort(order[skipped:][:count])
    return Split(split.images[chosen], split.labels[chosen])


class Splits(NamedTuple):
    """No image is in two of them."""

    training: Split
    steering: Split  # gives the schedule its validation error
    validation: Split  # for choosing settings
    test: Split


def divide(whole: Split, test: Split, row: Row) -> Splits:
    """Validation gets at least a tenth of the images, and steering at most as many."""
    total = len(whole.labels)
    steering = min(row.steering_images, total // 10)
    count = min(row.images, total * 9 // 10 - steering)
    validation = min(total - count - steering, MOST_VALIDATION_IMAGES)
    return Splits(
        part(whole, count),
        part(whole, steering, skipped=total - steering),
        part(whole, validation, skipped=total - steering - validation),
        test,
    )


def to_input(pixels: np.ndarray, side: int, ctx: mx.Context) -> Any:
    x = mx.nd.array((pixels / np.float32(255) - MEAN) / DEVIATION, ctx)
    return x if side == 32 else mx.nd.contrib.BilinearResize2D(x, height=side, width=side)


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


class Batch(NamedTuple):
    x: Any
    targets: Any  # classes, or with mixup their chances
    labels: np.ndarray  # what the training error is measured by: with mixup, the stronger class


def batches(
    split: Split, row: Row, seed: int, epoch: int, ctx: mx.Context, pool: ThreadPoolExecutor
) -> list[Future[Batch]]:
    """They depend on the seed and the epoch alone, so a resumed run sees the same."""
    order = np.random.RandomState([seed, epoch]).permutation(len(split.labels))
    one_hot = np.eye(int(split.labels.max()) + 1)

    def batch(step: int) -> Batch:
        chosen = order[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        random, labels = np.random.RandomState([seed, epoch, step]), split.labels[chosen]
        pixels, targets = augment(split.images[chosen], random), labels
        if row.has_mixup:
            share = np.float32(0.5 + abs(random.beta(MIXUP_ALPHA, MIXUP_ALPHA) - 0.5))
            pixels, targets = (share * a + (1 - share) * a[::-1] for a in (pixels, one_hot[labels]))
        return Batch(to_input(pixels, row.side, ctx), mx.nd.array(targets, ctx), labels)

    return [pool.submit(batch, step) for step in range(len(order) // BATCH_SIZE)]


def inputs_of(split: Split, side: int, ctx: mx.Context) -> list[Any]:
    starts = range(0, len(split.labels), SCORING_BATCH_SIZE)
    return [to_input(split.images[at : at + SCORING_BATCH_SIZE], side, ctx) for at in starts]


def mistakes(scores: list[Any], labels: np.ndarray) -> np.ndarray:
    """For each image, whether it was got wrong. `scores` has an array for each batch."""
    return np.concatenate([each.asnumpy().argmax(1) for each in scores]) != labels
