"""Turns the study's results into a table and a picture."""

from __future__ import annotations

import itertools
import json
import math
from pathlib import Path
from typing import Any, Dict, List, Tuple

import numpy as np
from matplotlib.figure import Figure

from .plan import OTHER_DATA, OVERFIT, ROWS, UNDERFIT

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


def _markdown(headings: list[str], rows: list[list[str]]) -> str:
    return "".join(
        f"| {' | '.join(each)} |\n" for each in (headings, ["---"] * len(headings), *rows)
    )


def _scores(cell: list[dict[str, Any]], split: str) -> str:
    scores = percent(cell, split)
    each = f" ({', '.join(f'{score:.2f}' for score in scores)})" if len(cell) > 1 else ""
    return f"{scores.mean():.2f}{each}"


def gain(cells: Cells, row: str, method: str, split: str) -> float | None:
    """Over the plain nets of the same seeds, which began alike and saw the same batches."""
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


def _steered_rows(cells: Cells) -> list[str]:
    return [row for row in (*OVERFIT, *UNDERFIT, *OTHER_DATA) if (row, "adaptive") in cells]


def summary(cells: Cells) -> str:
    """The manual's table, on the test images."""
    rows = []
    for row in _steered_rows(cells):
        rows.append([row, _scores(cells[row, "nothing"], "test")])
        for method in ("adaptive", "bare"):
            cell = cells.get((row, method))
            gained = _signed(gain(cells, row, method, "test"))
            rows[-1] += [_scores(cell, "test"), gained] if cell else ["not run", ""]
        rows[-1].insert(4, _last_rate(cells[row, "adaptive"]))
    return _markdown(["row", "nothing", "adaptive", "gain", "last rate", "bare", "gain"], rows)


def table(cells: Cells, split: str) -> str:
    """Every row and method. The rate is that of the last layer."""
    rows = [
        [
            *(row, f"`{method}`", _scores(cell, split), _signed(gain(cells, row, method, split))),
            *(f"{percent(cell, 'training').mean():.1f}", _last_rate(cell)),
        ]
        for (row, method), cell in cells.items()
    ]
    return _markdown(["row", "method", split, "gain", "training", "last rate"], rows)


def draw_rates(cells: Cells, path: Path) -> None:
    """The rows that overfit come first, then those that underfit."""
    rows, columns = _steered_rows(cells), len(OVERFIT)
    lines = max(math.ceil(len(rows) / columns), 1)
    figure = Figure(figsize=(10, 2 * lines), layout="constrained")
    figure.suptitle(
        "The rate that AdaptiveSchedule chose, for each seed. Dotted: steered by losses"
    )
    for axis, row in itertools.zip_longest(figure.subplots(lines, columns, sharey=True).flat, rows):
        if row is None:
            axis.set_axis_off()
            continue
        for method, style in {"adaptive": "-", "adaptive by=loss": ":"}.items():
            for run in cells.get((row, method), ()):
                axis.plot(np.arange(len(run["rates"])) + 1, run["rates"], style, linewidth=1.2)
        axis.set(title=row, xlabel="epoch")
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def write(source: Path, split: str) -> str:
    """Write the picture beside the results, and return the table."""
    cells = cells_of(json.loads(source.read_text()))
    if not cells:
        return "No run has reached its last epoch."
    draw_rates(cells, source.with_suffix(".png"))
    return table(cells, split)
