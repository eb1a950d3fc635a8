"""Turns accuracy.py's results into tables and curves. Run it on a saved JSON file to redraw."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from report import table


def by_method(runs: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    return {run["method"]: [r for r in runs if r["method"] == run["method"]] for run in runs}


def percent(values: list[float]) -> str:
    spread = f" ± {100 * np.std(values, ddof=1):.2f}" if len(values) > 1 else ""
    return f"{100 * np.mean(values):.2f}{spread}"


def tables(results: dict[str, Any]) -> str:
    tuning = by_method(results["tuning"])
    return table(
        "Final runs",
        "Accuracy in percent: the mean ± the standard deviation over the seeds.",
        ["regularizer", "p", "training", "test", "each seed's test"],
        (
            [
                method,
                f"{runs[0]['p']:g}",
                percent([run["curves"][-1][1] for run in runs]),
                percent([run["test"] for run in runs]),
                ", ".join(percent([run["test"]]) for run in runs),
            ]
            for method, runs in by_method(results["final"]).items()
        ),
    ) + table(
        "Choosing the rates",
        "Validation accuracy in percent, from one run each.",
        ["regularizer", *(f"p {run['p']:g}" for run in tuning["DropBlock"])],
        ([m, *(100 * run["curves"][-1][2] for run in runs)] for m, runs in tuning.items()),
    )


def draw(results: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle(f"{results['data']}: the mean and the range of the seeds")
    for column, (axis, title) in enumerate(zip(figure.subplots(1, 2), ("training", "validation"))):
        for method, runs in by_method(results["final"]).items():
            curves = np.array([run["curves"] for run in runs])
            epochs, values = curves[0, :, 0], 100 * curves[:, :, column + 1]
            axis.plot(epochs, values.mean(0), label=method)
            axis.fill_between(epochs, values.min(0), values.max(0), alpha=0.15)
        axis.set(xlabel="epoch", ylabel=f"{title} accuracy, %")
        axis.spines[["top", "right"]].set_visible(False)
    axis.legend(frameon=False)
    figure.savefig(path)


def write(results: dict[str, Any], folder: Path) -> str:
    """Write the curves, and return the tables."""
    draw(results, folder / f"accuracy-{results['data']}.png")
    return tables(results)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    print(write(json.loads(source.read_text()), source.parent))
