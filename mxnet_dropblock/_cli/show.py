"""``python -m mxnet_dropblock show``: draws masks."""

from __future__ import annotations

import math
import shutil
import sys
from typing import Any

import numpy as np

from .._ops.masks import gen_mask, unpack_mask

_GAP = 2  # columns between planes


def draw_planes(shape: tuple[int, ...], planes: int, **options: Any) -> Any:
    """Draws a mask, and returns it as an array of (plane, row, column) that is True where dropped.

    A `shape` of one or two sizes is a single map, of which `planes` are drawn. A longer `shape` is
    a whole channels-first tensor. Each slice of a 3-D map is returned as a plane.
    """
    shape = (1, planes, *shape) if len(shape) <= 2 else shape
    dropped = unpack_mask(gen_mask(shape, **options), shape).asnumpy() == 0
    return dropped.reshape(-1, *shape[-2:]) if len(shape) > 3 else dropped.reshape(-1, 1, shape[-1])


def as_text(planes: Any) -> str:
    """Returns the planes as text, side by side, with as many in a row as fit in the terminal."""
    fancy = (sys.stdout.encoding or "").lower().startswith("utf")
    cells = np.array(["· ", "██"] if fancy else [". ", "##"])
    across = max((shutil.get_terminal_size().columns + _GAP) // (2 * planes.shape[2] + _GAP), 1)
    return "\n\n".join(
        "\n".join(
            (" " * _GAP).join("".join(row) for row in rows).rstrip()
            for rows in cells[planes[first : first + across].astype(int)].swapaxes(0, 1)
        )
        for first in range(0, len(planes), across)
    )


def save_picture(planes: Any, title: str, path: str) -> None:
    try:
        from matplotlib.colors import ListedColormap
        from matplotlib.figure import Figure
    except ImportError:
        raise ValueError(f"--output {path} needs matplotlib: pip install matplotlib") from None
    height, width = planes.shape[1:]
    columns = min(len(planes), 8) if 4 * height > width else 1
    rows = math.ceil(len(planes) / columns)
    row_inches = min(max(8 / columns * height / width, 0.15), 4)
    figure = Figure(figsize=(8, rows * row_inches + 0.45), layout="constrained")
    figure.suptitle(title, fontsize=11)
    colours = ListedColormap(["0.88", "tab:red"])
    for index, plane in enumerate(planes):
        axis = figure.add_subplot(rows, columns, index + 1)
        axis.imshow(plane, colours, vmin=0, vmax=1, interpolation="nearest")
        axis.set_axis_off()
    figure.savefig(path)


def show(shape: tuple[int, ...], planes: int, output: str | None, **options: Any) -> None:
    dropped = draw_planes(shape, planes, **options)
    size = "x".join(map(str, options.get("block_size") or options["block_fraction"]))
    rate = "count" if "count" in options else "p"
    edges = "" if options["edges"] == "inside" else f", edges {options['edges']}"
    title = (
        f"{len(dropped)} planes of {dropped.shape[1]}x{dropped.shape[2]}, block {size}, "
        f"{rate} {options[rate]:g}{edges}: {dropped.mean():.1%} dropped"
    )
    if output:
        save_picture(dropped[:planes], title, output)
    else:
        print(as_text(dropped[:planes]), end="\n\n")
    print(title)
