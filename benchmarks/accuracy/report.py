"""Turns the study's results into a table and a picture."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Dict, List, Tuple

import numpy as np
from matplotlib.figure import Figure

from .plan import OVERFIT, ROWS, UNDERFIT

Cells = Dict[Tuple[str, str], List[Dict[str, Any]]]  # the runs of each row and method, by seed


def cells_of(runs: list[dict[str, Any]]) -> Cells:
    """Of those that have finished. In each row, the plain net comes first."""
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


def table(cells: Cells, split: str) -> str:
    """The gain is over the mean of the row's plain nets. The rate is that of the last layer."""
    lines = [["row", "method", split, "gain", "training", "last rate"], ["---"] * 6]
    for (row, method), cell in cells.items():
        scores, plain = percent(cell, split), cells.get((row, "nothing"))
        has_layers = bool(cell[0]["rates"])
        gain = scores.mean() - percent(plain, split).mean() if plain and has_layers else None
        lines.append(
            [
                row,
                f"`{method}`",
                f"{scores.mean():.2f} ({', '.join(f'{each:.2f}' for each in scores)})",
                "" if gain is None else f"{gain:+.2f}",
                f"{percent(cell, 'training').mean():.1f}",
                f"{np.mean([run['rates'][-1] for run in cell]):.3f}" if has_layers else "",
            ]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def draw_rates(cells: Cells, path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle("The rate that AdaptiveSchedule chose, for each seed")
    grid = figure.subplots(2, len(OVERFIT), sharey=True)
    for axes, rows, title in zip(grid, (OVERFIT, UNDERFIT), ("overfit", "underfit")):
        axes[0].set_ylabel(f"rate: nets that {title}")
        for axis, row in zip(axes, rows):
            for run in cells.get((row, "adaptive"), ()):
                axis.plot(np.arange(len(run["rates"])) + 1, run["rates"], linewidth=1.2)
            axis.set(title=row, xlabel="epoch")
            axis.spines[["top", "right"]].set_visible(False)
        for axis in axes[len(rows) :]:
            axis.set_axis_off()
    figure.savefig(path)


def write(source: Path, split: str) -> str:
    """Write the picture beside the results, and return the table."""
    cells = cells_of(json.loads(source.read_text()))
    if not cells:
        return "No run has reached its last epoch."
    draw_rates(cells, source.with_suffix(".png"))
    return table(cells, split)
