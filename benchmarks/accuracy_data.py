"""The accuracy study's images: which a run trains on, which score it, and their augmentation."""

from __future__ import annotations

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import mxnet_dropblock  # noqa: F401

import mxnet as mx
import numpy as np

from accuracy_plan import BATCH_SIZE
from images import Split

MEAN = np.float32([0.4914, 0.4822, 0.4465]).reshape(3, 1, 1)
DEVIATION = np.float32([0.2023, 0.1994, 0.2010]).reshape(3, 1, 1)
MOST_SHIFT, MOST_DEGREES = 4, 15
SCORING_BATCH_SIZE = 500
MOST_VALIDATION_IMAGES = 20_000


def part(split: Split, count: int | None, skipped: int = 0) -> Split:
    """So many of the images, or all. They are picked at random, but always the same."""
    order = np.random.RandomState(0).permutation(len(split.labels))
    chosen = np.sort(order[skipped:][:count])
    return Split(split.images[chosen], split.labels[chosen])


def hold_out(training: Split, count: int | None) -> tuple[Split, Split]:
    """Images to train on, at most four fifths of them, and others for validation."""
    most = len(training.labels) * 4 // 5
    count = min(count or most, most)
    return part(training, count), part(training, MOST_VALIDATION_IMAGES, skipped=count)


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


def batches(
    split: Split, side: int, seed: int, epoch: int, ctx: mx.Context, pool: ThreadPoolExecutor
) -> list[Future[tuple[Any, Any]]]:
    """They depend on the seed and the epoch alone, so a resumed run sees the same."""
    order = np.random.RandomState([seed, epoch]).permutation(len(split.labels))

    def batch(step: int) -> tuple[Any, Any]:
        chosen = order[step * BATCH_SIZE : (step + 1) * BATCH_SIZE]
        pixels = augment(split.images[chosen], np.random.RandomState([seed, epoch, step]))
        return to_input(pixels, side, ctx), mx.nd.array(split.labels[chosen], ctx)

    return [pool.submit(batch, step) for step in range(len(order) // BATCH_SIZE)]


def accuracies(nets: list[Any], split: Split, side: int, ctx: mx.Context) -> list[float]:
    """The share of the images that each net gets right."""
    right = np.zeros(len(nets))
    for start in range(0, len(split.labels), SCORING_BATCH_SIZE):
        pixels, labels = (each[start : start + SCORING_BATCH_SIZE] for each in split)
        x = to_input(pixels, side, ctx)
        scores = [net(x) for net in nets]
        right += [np.sum(each.asnumpy().argmax(1) == labels) for each in scores]
    return (right / len(split.labels)).tolist()
