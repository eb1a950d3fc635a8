"""Reads small image data sets: scikit-learn's digits, Fashion-MNIST, CIFAR-10 and CIFAR-100."""

from __future__ import annotations

import gzip
import importlib.util
import math
import zlib
from pathlib import Path
from typing import NamedTuple

import mxnet_dropblock  # noqa: F401

import numpy as np
from mxnet.gluon.data import vision

DOWNLOADERS = {
    "fashion-mnist": vision.FashionMNIST,
    "cifar10": vision.CIFAR10,
    "cifar100": vision.CIFAR100,
}
NAMES = ["digits", *DOWNLOADERS]


class DataError(Exception):
    """A data set is missing or damaged. The message names the file."""


class Split(NamedTuple):
    images: np.ndarray  # uint8, in NCHW
    labels: np.ndarray


def read_bytes(path: Path) -> bytes:
    try:
        return gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"cannot read {path}: {error}") from None


def read_digits() -> tuple[Split, Split]:
    # Reading the file spares importing scikit-learn, whose SciPy may want a newer NumPy than MXNet.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise DataError("the digits come with scikit-learn: pip install scikit-learn")
    text = read_bytes(Path(package.origin).parent / "datasets/data/digits.csv.gz")
    rows = np.loadtxt(text.splitlines(), delimiter=",").astype(np.uint8)
    # The originals are 8x8, which leaves little room for blocks.
    images = (rows[:, :-1] * 15).reshape(-1, 1, 8, 8).repeat(2, 2).repeat(2, 3)
    held_out = np.arange(len(rows)) % 5 == 0
    return Split(images[~held_out], rows[~held_out, -1]), Split(
        images[held_out], rows[held_out, -1]
    )


def read_idx(path: Path, rank: int) -> np.ndarray:
    data, start = read_bytes(path), 4 + 4 * rank
    if data[:4] != bytes([0, 0, 8, rank]) or len(data) < start:
        raise DataError(f"{path} is not an IDX file of bytes in {rank} dimensions")
    shape = np.frombuffer(data[4:start], ">u4").tolist()
    if len(data) - start != math.prod(shape):
        raise DataError(f"{path} holds {len(data) - start} values, not {math.prod(shape)}")
    return np.frombuffer(data, np.uint8, offset=start).reshape(shape)


def read_mnist(folder: Path, part: str, suffix: str) -> Split:
    labels_path = folder / f"{part}-labels-idx1-ubyte{suffix}"
    images = read_idx(folder / f"{part}-images-idx3-ubyte{suffix}", 3)
    labels = read_idx(labels_path, 1)
    if len(labels) != len(images):
        raise DataError(f"{labels_path} holds {len(labels)} labels for {len(images)} images")
    return Split(images[:, None], labels)


def read_cifar(paths: list[Path], classes: int) -> Split:
    label_bytes = 1 if classes == 10 else 2  # CIFAR-100's fine label follows a coarse one
    record, parts = label_bytes + 3 * 32 * 32, []
    for path in paths:
        data = np.frombuffer(read_bytes(path), np.uint8)
        if not data.size or data.size % record or data[label_bytes - 1 :: record].max() >= classes:
            raise DataError(f"{path} is cut short, or is not CIFAR-{classes}'s binary version")
        parts.append(data.reshape(-1, record))
    rows = np.concatenate(parts)
    return Split(rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1])


def read_folder(folder: Path) -> tuple[Split, Split]:
    for path in sorted([*folder.glob("*"), *folder.glob("*/*")]):
        here = path.parent
        if path.name in ("train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"):
            return read_mnist(here, "train", path.suffix), read_mnist(here, "t10k", path.suffix)
        if path.name == "data_batch_1.bin":
            batches = [here / f"data_batch_{number}.bin" for number in range(1, 6)]
            return read_cifar(batches, 10), read_cifar([here / "test_batch.bin"], 10)
        if path.name == "train.bin":
            return read_cifar([path], 100), read_cifar([here / "test.bin"], 100)
    raise DataError(
        f"{folder} holds no train-images-idx3-ubyte.gz (Fashion-MNIST), data_batch_1.bin "
        "(CIFAR-10's binary version) or train.bin (CIFAR-100's)"
    )


def find_or_download(name: str) -> Path:
    cache = Path.home() / ".mxnet/datasets" / name
    for folder in (Path("/usr/share/datasets") / name, cache):
        if any(folder.glob("**/*-ubyte*")) or any(folder.glob("**/*.bin")):
            return folder
    try:
        for train in (True, False):
            DOWNLOADERS[name](root=str(cache), train=train)
    except OSError as error:
        raise DataError(f"cannot download {name}; put its files in {cache}: {error}") from None
    return cache


def load(source: str) -> tuple[Split, Split]:
    """The training and test splits of a data set, given its name or its folder."""
    if source == "digits":
        return read_digits()
    if source in DOWNLOADERS:
        return read_folder(find_or_download(source))
    if not Path(source).is_dir():
        raise DataError(f"{source} is neither a folder nor one of {', '.join(NAMES)}")
    return read_folder(Path(source))
