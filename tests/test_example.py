"""examples/train.py, run as a user runs it."""

import gzip
import re
import struct

import numpy as np
import pytest

from helpers import ROOT, run_python


def train(tmp_path, *arguments):
    picture = tmp_path / "blocks.png"
    process = run_python(ROOT / "examples/train.py", "--picture", picture, *arguments)
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "100%" in process.stderr
    return float(re.search(r"test accuracy: ([\d.]+)%", process.stdout).group(1))


def write_data(folder, kind):
    """Dark and bright images in a data set's own file format. Returns one of the files."""
    labels = np.arange(640, dtype=np.uint8) % 2
    if kind == "fashion-mnist":
        for part in ("train", "t10k"):
            pixels = np.repeat(255 * labels, 28 * 28).tobytes()
            files = {
                "labels-idx1": struct.pack(">II", 0x801, 640) + labels.tobytes(),
                "images-idx3": struct.pack(">IIII", 0x803, 640, 28, 28) + pixels,
            }
            for name, data in files.items():
                path = folder / f"{part}-{name}-ubyte.gz"
                path.write_bytes(gzip.compress(data))
        return path
    rows = np.column_stack([0 * labels, labels, np.repeat(255 * labels[:, None], 3072, 1)])
    if kind == "cifar10":
        rows, names = rows[:128, 1:], [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    else:
        names = ["train", "test"]
    for name in names:
        path = folder / f"{name}.bin"
        path.write_bytes(rows.tobytes())
    return path


def test_learns_the_digits(ctx, tmp_path):
    assert train(tmp_path, "--epochs", 4, "--device", ctx.device_type) > 94


@pytest.mark.parametrize("kind", ["fashion-mnist", "cifar10", "cifar100"])
def test_reads_each_format_and_names_a_damaged_file(tmp_path, kind):
    path = write_data(tmp_path, kind)
    assert train(tmp_path, "--data", tmp_path, "--epochs", 2, "--device", "cpu") == 100
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(AssertionError, match=f"error: .*{re.escape(str(path))}"):
        train(tmp_path, "--data", tmp_path)


def test_an_unknown_data_set_is_refused(tmp_path):
    with pytest.raises(AssertionError, match="error: imagenet is neither a folder nor one of"):
        train(tmp_path, "--data", "imagenet")
