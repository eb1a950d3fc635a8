"""Turns accuracy.py's results into a table and curves. Run it on a saved JSON file to redraw."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from report import table


def curves_of(runs: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """For each method, the test accuracy in percent by seed and epoch."""
    epochs = min(len(run["accuracies"]) for run in runs)
    return {
        method: 100 * np.array([r["accuracies"][:epochs] for r in runs if r["method"] == method])
        for method in (run["method"] for run in runs)
    }


def mean_and_each(values: np.ndarray) -> str:
    return f"{values.mean():.2f} ({', '.join(f'{value:.2f}' for value in values)})"


def summary(runs: list[dict[str, Any]]) -> str:
    curves = curves_of(runs)
    done = next(iter(curves.values())).shape[1]
    return table(
        f"After {done} of {runs[0]['protocol']['epochs']} epochs",
        "Test accuracy in percent: the mean, and in brackets each seed's.",
        ["regularizer", "last epoch", "best epoch"],
        ([m, mean_and_each(each[:, -1]), mean_and_each(each.max(1))] for m, each in curves.items()),
    )


def draw(runs: list[dict[str, Any]], path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    figure.suptitle("Test accuracy: the mean and the range of the seeds")
    for axis, start in zip(figure.subplots(1, 2), (0, 0.6)):
        for method, curves in curves_of(runs).items():
            first = int(start * curves.shape[1])
            epochs, values = np.arange(first, curves.shape[1]) + 1, curves[:, first:]
            axis.plot(epochs, values.mean(0), label=method, linewidth=1)
            axis.fill_between(epochs, values.min(0), values.max(0), alpha=0.15)
        axis.set(xlabel="epoch", ylabel="%")
        axis.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(frameon=False)
    figure.savefig(path)


def write(runs: list[dict[str, Any]], folder: Path) -> str:
    """Write the curves, and return the table."""
    draw(runs, folder / "accuracy.png")
    return summary(runs)


if __name__ == "__main__":
    source = Path(sys.argv[1])
    print(write(json.loads(source.read_text()), source.parent))
