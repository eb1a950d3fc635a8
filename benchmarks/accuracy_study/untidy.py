"""Makes CIFAR untidy, in the ways in which real training data differs from its validation data."""

from __future__ import annotations

from typing import Callable, NamedTuple

import numpy as np

from images import Split

IMBALANCE = 50  # The commonest class has this many times the images of the rarest.
WRONG_LABELS = 0.3
# The coarse class of each of CIFAR-100's fine classes. Each coarse class has five.
# fmt: off
COARSE_CLASSES = np.uint8([
    4, 1, 14, 8, 0, 6, 7, 7, 18, 3, 3, 14, 9, 18, 7, 11, 3, 9, 7, 11,
    6, 11, 5, 10, 7, 6, 13, 15, 3, 15, 0, 11, 1, 10, 12, 14, 16, 9, 11, 5,
    5, 19, 8, 8, 15, 13, 14, 17, 18, 10, 16, 4, 17, 4, 2, 0, 17, 4, 18, 17,
    10, 3, 2, 12, 12, 16, 12, 1, 9, 19, 2, 10, 0, 1, 16, 12, 9, 13, 15, 13,
    16, 19, 2, 4, 6, 19, 5, 5, 8, 19, 18, 1, 2, 15, 6, 0, 17, 8, 14, 13,
])
# fmt: on
HELD_OUT_CLASSES = [np.flatnonzero(coarse == COARSE_CLASSES)[-1] for coarse in range(20)]


def unchanged(split: Split) -> Split:
    return split


def imbalanced(split: Split) -> Split:
    """Discards images at random, so that each class keeps fewer than the class before it."""
    chances = float(IMBALANCE) ** -(split.labels / split.labels.max())
    is_kept = np.random.RandomState(1).rand(len(chances)) < chances
    return Split(split.images[is_kept], split.labels[is_kept])


def with_wrong_labels(split: Split) -> Split:
    """Gives some images a random label, which may be the right one by chance."""
    random, count = np.random.RandomState(1), len(split.labels)
    guesses = random.randint(int(split.labels.max()) + 1, size=count).astype(split.labels.dtype)
    return Split(split.images, np.where(random.rand(count) < WRONG_LABELS, guesses, split.labels))


def from_another_camera(split: Split) -> Split:
    """Blurs the images, and takes away some of their colour and contrast."""
    pixels = split.images.astype(np.float32)
    padded = np.pad(pixels, ((0, 0), (0, 0), (1, 1), (1, 1)), "edge")
    blurred = np.lib.stride_tricks.sliding_window_view(padded, pixels.shape[2:], (2, 3))
    pixels = 0.3 * pixels + 0.7 * blurred.mean((2, 3))
    pixels = 0.6 * pixels + 0.4 * pixels.mean(1, keepdims=True)
    return Split((115 + 0.8 * (pixels - 115)).round().astype(np.uint8), split.labels)


def _by_coarse_class(split: Split, is_held_out: bool) -> Split:
    is_kept = np.isin(split.labels, HELD_OUT_CLASSES) == is_held_out
    return Split(split.images[is_kept], COARSE_CLASSES[split.labels[is_kept]])


def of_known_groups(split: Split) -> Split:
    """Keeps four fine classes of each coarse class, and labels the images by coarse class."""
    return _by_coarse_class(split, False)


def of_other_groups(split: Split) -> Split:
    """Keeps the fifth fine class of each coarse class, and labels the images by coarse class.

    The net never trains on these fine classes, so they stand for data from other patients or sites.
    """
    return _by_coarse_class(split, True)


class Twist(NamedTuple):
    """The changes that make a data set untidy.

    `training` changes the training images. `held_out` changes the steering, validation and test
    images.
    """

    training: Callable[[Split], Split] = unchanged
    held_out: Callable[[Split], Split] = unchanged


TIDY = Twist()
IMBALANCED = Twist(training=imbalanced)
OTHER_CAMERA = Twist(held_out=from_another_camera)
OTHER_GROUPS = Twist(of_known_groups, of_other_groups)
MISLABELLED = Twist(training=with_wrong_labels)
