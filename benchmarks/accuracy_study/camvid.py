"""Reads CamVid's road scenes, in the folders that SegNet's authors publish."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from PIL import Image

from images import DataError, Split

CLASSES = 11
SHAPE = 96, 128


def _pixels(path: Path, resampling: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            return np.asarray(image.resize(SHAPE[::-1], resampling))
    except OSError as error:
        raise DataError(f"cannot read {path}: {error}") from None


def read(folder: Path, part: str) -> Split:
    """Returns the images and labels of one part of CamVid, which is "train", "val" or "test".

    Both are resized to SHAPE. A pixel that belongs to none of the classes gets the label -1.
    """
    paths = sorted((folder / part).glob("[!.]*.png"))
    if not paths:
        raise DataError(f"--camvid must hold {part}/*.png and {part}annot/*.png, got {folder}")
    scenes = np.stack([_pixels(path, Image.BOX) for path in paths])
    labels = np.stack([_pixels(folder / f"{part}annot/{p.name}", Image.NEAREST) for p in paths])
    if labels.ndim != 3 or labels.max() > CLASSES:
        raise DataError(f"{folder / part}annot must hold classes from 0 to {CLASSES}, not colours")
    return Split(scenes.transpose(0, 3, 1, 2), np.where(labels < CLASSES, labels.astype("i1"), -1))
