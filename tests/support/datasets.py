"""Dark and bright images, in the data sets' own file formats. Each writer returns one file."""

import gzip
import pickle
import struct

import numpy as np


def write_mnist(folder, count=640):
    labels = np.arange(count, dtype=np.uint8) % 2
    for part in ("train", "t10k"):
        pixels = np.repeat(255 * labels, 28 * 28).tobytes()
        files = {
            "labels-idx1": struct.pack(">II", 0x801, count) + labels.tobytes(),
            "images-idx3": struct.pack(">IIII", 0x803, count, 28, 28) + pixels,
        }
        for name, data in files.items():
            path = folder / f"{part}-{name}-ubyte.gz"
            path.write_bytes(gzip.compress(data))
    return path


def write_cifar(folder, classes, version, count=640):
    batches = [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]
    names, count = (batches, count // 5) if classes == 10 else (["train", "test"], count)
    labels = np.arange(count, dtype=np.uint8) % 2
    pixels = np.repeat(255 * labels[:, None], 3072, 1)
    if version == "binary":
        data = np.column_stack([*[0 * labels] * (classes == 100), labels, pixels]).tobytes()
    else:
        key = "labels" if classes == 10 else "fine_labels"
        data = pickle.dumps({"data": pixels, key: labels.tolist()}, 3)
    for name in names:
        path = folder / (name + ".bin" * (version == "binary"))
        path.write_bytes(data)
    return path
