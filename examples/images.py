"""Reads small image data sets: scikit-learn's digits, Fashion-MNIST, CIFAR-10 and CIFAR-100."""

from __future__ import annotations

import gzip
import importlib.util
import io
import math
import pickle
import tarfile
import tempfile
import zlib
from pathlib import Path
from typing import Any, Callable, NamedTuple

import mxnet_dropblock  # noqa: F401

import numpy as np
from mxnet.gluon.data import vision

DOWNLOADERS = {
    "fashion-mnist": vision.FashionMNIST,
    "cifar10": vision.CIFAR10,
    "cifar100": vision.CIFAR100,
}
HOMES = {
    "fashion-mnist": "https://github.com/zalandoresearch/fashion-mnist",
    **dict.fromkeys(["cifar10", "cifar100"], "https://www.cs.toronto.edu/~kriz/cifar.html"),
}
NAMES = ["digits", *DOWNLOADERS]
SOURCES = f"{', '.join(NAMES)}, a folder, or CIFAR's .tar.gz"
FIRST_OF_CIFAR = ("data_batch_1.bin", "data_batch_1", "train.bin", "train")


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
    # Read the file without importing scikit-learn, whose SciPy may need a newer NumPy than MXNet
    # can use.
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


class ArraysOnly(pickle.Unpickler):
    """An unpickler that refuses every class and function but those that build NumPy arrays.

    Loading a pickle can otherwise run any code, and CIFAR's pickles need nothing more.
    """

    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] != "numpy" or name not in ("_reconstruct", "ndarray", "dtype"):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)


def parse_cifar(path: Path, data: bytes, classes: int) -> Split:
    try:
        if path.suffix == ".bin":
            label_bytes = 1 if classes == 10 else 2  # CIFAR-100's fine label follows a coarse one
            rows = np.frombuffer(data, np.uint8).reshape(-1, label_bytes + 3 * 32 * 32)
            pixels, labels = rows[:, label_bytes:], rows[:, label_bytes - 1]
        else:
            batch = ArraysOnly(io.BytesIO(data), encoding="latin1").load()
            pixels, labels = batch["data"], batch["labels" if classes == 10 else "fine_labels"]
        if not 0 <= min(labels) <= max(labels) < classes:
            raise ValueError(f"its labels run from {min(labels)} to {max(labels)}")
        return Split(pixels.reshape(len(labels), 3, 32, 32), np.array(labels, np.uint8))
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise DataError(f"{path} is cut short, or is not CIFAR-{classes}: {error}") from None


def read_cifar(path: Path, read: Callable[[Path], bytes]) -> tuple[Split, Split]:
    """Return CIFAR's training and test splits, from its binary version or its Python version.

    `path` is the data set's first file, and `read` returns the bytes of a file.
    """
    classes = 100 if path.stem == "train" else 10
    batches = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    names = ["train", "test"] if classes == 100 else batches
    paths = [path.with_name(name + path.suffix) for name in names]
    *training, test = (parse_cifar(each, read(each), classes) for each in paths)
    return Split(*map(np.concatenate, zip(*training))), test


def read_archive(archive: Path) -> tuple[Split, Split]:
    try:
        with tarfile.open(archive) as tar:
            files = {archive / m.name: tar.extractfile(m).read() for m in tar if m.isfile()}
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise DataError(f"{archive} is cut short, or is not a .tar.gz file: {error}") from None
    for path in files:
        if path.name in FIRST_OF_CIFAR:
            return read_cifar(path, lambda each: files.get(each, b""))
    raise DataError(f"{archive} holds none of CIFAR's {', '.join(FIRST_OF_CIFAR)}")


def read_folder(folder: Path) -> tuple[Split, Split]:
    paths = sorted(filter(Path.is_file, [*folder.glob("*"), *folder.glob("*/*")]))
    for path in paths:
        here = path.parent
        if path.name in ("train-images-idx3-ubyte", "train-images-idx3-ubyte.gz"):
            return read_mnist(here, "train", path.suffix), read_mnist(here, "t10k", path.suffix)
        if path.name in FIRST_OF_CIFAR:
            return read_cifar(path, read_bytes)
    for path in paths:
        if path.match("cifar*.tar.gz"):
            return read_archive(path)
    raise DataError(
        f"{folder} holds no train-images-idx3-ubyte.gz (Fashion-MNIST), no cifar*.tar.gz, and "
        f"none of CIFAR's {', '.join(FIRST_OF_CIFAR)}"
    )


def find_or_download(name: str) -> Path:
    cache = Path.home() / ".mxnet/datasets" / name
    for folder in (Path("/usr/share/datasets") / name, cache):
        if any(folder.glob("*")):
            return folder
    try:
        cache.parent.mkdir(parents=True, exist_ok=True)
        # MXNet leaves a failed download in its target folder. So download to a temporary folder,
        # and move the data into the cache only once it is complete.
        with tempfile.TemporaryDirectory(dir=cache.parent) as partial:
            for train in (True, False):
                DOWNLOADERS[name](root=f"{partial}/{name}", train=train)
            Path(partial, name).replace(cache)
    except (OSError, RuntimeError, UserWarning) as error:  # UserWarning means a wrong checksum.
        raise DataError(
            f"cannot download {name}: {error}\nDownload it from {HOMES[name]}, and put it in "
            f"{cache} or give its path"
        ) from None
    return cache


def load(source: str) -> tuple[Split, Split]:
    """Return the training and test splits of a data set, given its name, folder or archive."""
    if source == "digits":
        return read_digits()
    if source in DOWNLOADERS:
        return read_folder(find_or_download(source))
    if not Path(source).exists():
        raise DataError(f"{source} is neither a folder, a file, nor one of {', '.join(NAMES)}")
    return read_folder(Path(source)) if Path(source).is_dir() else read_archive(Path(source))
