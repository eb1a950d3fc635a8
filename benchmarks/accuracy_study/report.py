"""Turns the study's results into a table and a picture."""

from __future__ import annotations

import json
import math
from pathlib import Path
from typing import Any, Dict, Iterable, List, Tuple

import numpy as np
from matplotlib.figure import Figure

from . import untidy
from .plan import GROUPS, ROWS

COLUMNS = 4
DATA_NAMES = {"cifar10": "CIFAR-10", "cifar100": "CIFAR-100", "camvid": "CamVid"}

# A *cell* is the list of runs that share a row of plan.py and a method, in order of their seeds.
# This type maps the names of a row and a method to their cell.
Cells = Dict[Tuple[str, str], List[Dict[str, Any]]]


def cells_of(runs: list[dict[str, Any]]) -> Cells:
    """Groups the finished runs into cells. In each row, the net without DropBlock comes first."""
    cells: Cells = {}
    order = {name: at for at, name in enumerate(ROWS)}
    for run in sorted(
        (run for run in runs if run["accuracies"]),
        key=lambda r: (order[r["protocol"]["row"]], bool(r["rates"]), r["method"], r["seed"]),
    ):
        cells.setdefault((run["protocol"]["row"], run["method"]), []).append(run)
    return cells


def percent(cell: list[dict[str, Any]], split: str) -> np.ndarray:
    return np.array([100 * run["accuracies"][split] for run in cell])


def _markdown(headings: list[str], rows: list[list[str]]) -> str:
    return "".join(
        f"| {' | '.join(each)} |\n" for each in (headings, ["---"] * len(headings), *rows)
    )


def _scores(cell: list[dict[str, Any]], split: str) -> str:
    scores = percent(cell, split)
    each = f" ({', '.join(f'{score:.2f}' for score in scores)})" if len(cell) > 1 else ""
    return f"{scores.mean():.2f}{each}"


def gain(cells: Cells, row: str, method: str, split: str) -> float | None:
    """Returns the mean points of accuracy that a method gained over the net without DropBlock.

    It compares runs that have the same seed, because those began with the same weights and saw the
    same batches. It returns None if there is no such pair of runs, or if the method is "nothing".
    """
    ours, plain = (
        {run["seed"]: 100 * run["accuracies"][split] for run in cells.get((row, each), ())}
        for each in (method, "nothing")
    )
    gains = [ours[seed] - plain[seed] for seed in ours if seed in plain]
    return float(np.mean(gains)) if gains and method != "nothing" else None


def _signed(value: float | None) -> str:
    return "" if value is None else f"{value:+.2f}"


def _last_rate(cell: list[dict[str, Any]]) -> str:
    return f"{np.mean([run['rates'][-1] for run in cell]):.3f}" if cell[0]["rates"] else ""


def _steered(cells: Cells, rows: Iterable[str]) -> list[str]:
    """Returns the rows that have a finished run of the method "adaptive"."""
    return [row for row in rows if (row, "adaptive") in cells]


def title_of(cells: Cells, name: str) -> str:
    """Names a row by its net, its data, and the number of images in an epoch."""
    protocol = next(cell[0]["protocol"] for (row, _), cell in cells.items() if row == name)
    row = ROWS[name]
    # An imbalanced row trains on fewer images than it asks for. The results do not store how many,
    # so the number is estimated from the steps in an epoch.
    is_thinned = row.twist is untidy.IMBALANCED
    images = round(protocol["steps"] * row.batch_size, -3) if is_thinned else row.images
    return f"{row.net}, {images:,} of {DATA_NAMES[row.data]}"


def summary(cells: Cells) -> str:
    """Returns the main table of docs/accuracy.md, which gives the scores on the test images."""
    lines = []
    for group, rows in GROUPS.items():
        lines += [[f"**{group}**", *[""] * 6]] if _steered(cells, rows) else []
        for row in _steered(cells, rows):
            lines.append(
                [
                    title_of(cells, row),
                    f"{ROWS[row].epochs}, {ROWS[row].decay}",
                    *(_scores(cells[row, each], "test") for each in ("nothing", "adaptive")),
                    _signed(gain(cells, row, "adaptive", "test")),
                    _last_rate(cells[row, "adaptive"]),
                    _signed(gain(cells, row, "bare", "test")),
                ]
            )
    headings = ["net and training images", "epochs", "without", "with", "gain", "last rate", "bare"]
    return _markdown(headings, lines)


def table(cells: Cells, split: str) -> str:
    """Returns a table of the scores on `split`, with a line for each row and method.

    The column "last rate" gives the rate of the net's last DropBlock layer after the last epoch.
    """
    rows = [
        [
            *(row, f"`{method}`", _scores(cell, split), _signed(gain(cells, row, method, split))),
            *(f"{percent(cell, 'training').mean():.1f}", _last_rate(cell)),
        ]
        for (row, method), cell in cells.items()
    ]
    return _markdown(["row", "method", split, "gain", "training", "last rate"], rows)


def draw_rates(cells: Cells, path: Path) -> None:
    """Plots the adaptive runs' rates by epoch, with a panel for each row that `summary` lists."""
    panels = [(group, row) for group, rows in GROUPS.items() for row in _steered(cells, rows)]
    lines = max(math.ceil(len(panels) / COLUMNS), 1)
    figure = Figure(figsize=(12, 2.2 * lines), layout="constrained")
    figure.suptitle("The rate that AdaptiveSchedule chose, for each seed")
    axes = figure.subplots(lines, COLUMNS, sharey=True).ravel()
    for axis, (group, row) in zip(axes, panels):
        for run in cells[row, "adaptive"]:
            axis.plot(np.arange(len(run["rates"])) + 1, run["rates"], linewidth=1.2)
        axis.set_title(f"{group}\n{title_of(cells, row)}", fontsize=9)
        axis.set(xlabel="epoch")
        axis.spines[["top", "right"]].set_visible(False)
    for axis in axes[len(panels) :]:
        axis.set_axis_off()
    figure.savefig(path)


def write(source: Path, split: str) -> str:
    """Writes the picture beside the results file `source`, and returns the table for `split`."""
    cells = cells_of(json.loads(source.read_text()))
    if not cells:
        return "No run has reached its last epoch."
    draw_rates(cells, source.with_suffix(".png"))
    return table(cells, split)
