"""The examples and `show`, run as a user runs them."""

import gzip
import re
import struct

import numpy as np
import pytest

import reference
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


def test_segmentation_on_several_sizes(ctx):
    command = ROOT / "examples/segmentation.py", "--steps", 90, "--device", ctx.device_type
    results = re.findall(
        r"(\d+x\d+): .* pixels, ([\d.]+)% of the digits", run_python(*command).stdout
    )
    assert [size for size, _ in results] == ["24x24", "24x40", "36x28", "44x52"]
    assert float(results[0][1]) > 20  # chance is 10, and a net that sees no digit scores 0


def test_uncertainty_rises_as_digits_turn(ctx, tmp_path):
    picture = tmp_path / "plot.png"
    options = "--epochs", 4, "--repeats", 10, "--device", ctx.device_type, "--picture", picture
    printed = run_python(ROOT / "examples/uncertainty.py", *options).stdout
    bits = {int(a): float(b) for a, b in re.findall(r"by (\d+) degrees: ([\d.]+)", printed)}
    assert 0 < bits[0] < bits[45] and picture.read_bytes().startswith(b"\x89PNG")


def show(*arguments, **environment):
    return run_python("-m", "mxnet_dropblock", "show", *arguments, environment=environment).stdout


def test_show_in_the_terminal():
    options = "--shape", "2,3,6x9", "-p", 0.3, "--block-size", "2,3", "--seed", 4
    printed = show(*options, PYTHONIOENCODING="ascii", COLUMNS="20")
    *planes, summary = printed.split("\n\n")
    dropped = ~reference.mask((2, 3, 6, 9), 4, p=0.3, block_size=(2, 3))
    assert [cell == "#" for row in "\n".join(planes).split("\n") for cell in row[::2]] == list(
        dropped.flat
    )
    assert summary == f"6 planes of 6x9, block 2x3, p 0.3: {dropped.mean():.1%} dropped\n"


@pytest.mark.parametrize("shape", ["14,14", "50", "1,1,4,8,8"])
def test_show_as_a_picture(tmp_path, shape):
    assert "% dropped" in show("--shape", shape, "--output", tmp_path / "masks.png")
    assert (tmp_path / "masks.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("-p", 7), "p must be .* got 7.0"),
        (("--shape", "0,3"), "--shape: must be .* got '0,3'"),
        (("--block-size", "2,2,2"), r"block_size=\(2, 2, 2\) does not fit"),
        (("--output", "/no/such/folder.png"), "No such file .*/no/such/folder.png"),
    ],
)
def test_show_refuses(arguments, message):
    with pytest.raises(AssertionError, match=f"show: error: .*{message}"):
        show(*arguments)
