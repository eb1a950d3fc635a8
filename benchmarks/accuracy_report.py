"""Turns accuracy.py's results into tables and pictures. Run it on a saved JSON file to redraw."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from report import table

USUAL_NAMES = {"cells": "Dropout", "channels": "SpatialDropout"}  # of accuracy_plan's methods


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


def cells_of(runs: list[dict[str, Any]]) -> dict[tuple[str, str], list[dict[str, Any]]]:
    """The runs of each row and method, by seed. In each row, the plain net comes first."""
    cells: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for run in sorted(
        runs, key=lambda r: (r["protocol"]["row"], r["layers"] > 0, r["method"], r["seed"])
    ):
        cells.setdefault((run["protocol"]["row"], run["method"]), []).append(run)
    return cells


def last_of(runs: list[dict[str, Any]]) -> np.ndarray:
    return np.array([100 * run["accuracies"][-1] for run in runs])


def gains_of(runs: list[dict[str, Any]]) -> dict[tuple[str, str], np.ndarray]:
    """Each seed's points above the mean of its row's plain nets, where the row has any."""
    last = {key: last_of(cell) for key, cell in cells_of(runs).items()}
    return {
        (row, method): values - last[row, "nothing"].mean()
        for (row, method), values in last.items()
        if (row, "nothing") in last
    }


def usual_name(method: str) -> str:
    """What to put behind a method that is better known by another name."""
    name = USUAL_NAMES.get(method.split()[0])
    return f" ({name})" if name else ""


def comparison(runs: list[dict[str, Any]]) -> str:
    gains = {key: f"{each.mean():+.2f}" for key, each in gains_of(runs).items()}
    return table(
        "At the last epoch",
        "Accuracy in percent: the mean, and in brackets each seed's.",
        ["row", "method", "layers", runs[0]["protocol"]["scored on"], "gain", "training"],
        (
            [
                row,
                f"`{method}`{usual_name(method)}",
                cell[0]["layers"],
                mean_and_each(last_of(cell)),
                gains.get((row, method), "") if cell[0]["layers"] else "",
                f"{100 * np.mean([run['training_accuracy'] for run in cell]):.1f}",
            ]
            for (row, method), cell in cells_of(runs).items()
        ),
    )


def draw_gains(gains: dict[tuple[str, str], np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(8, 1 + 0.2 * len(gains)), layout="constrained")
    axis, rows = figure.subplots(), list(dict.fromkeys(row for row, _ in gains))
    for y, ((row, _), values) in enumerate(gains.items()):
        axis.plot(values, [y] * len(values), "o-", color=f"C{rows.index(row)}", markersize=4)
    labels = [f"{row}: {method}{usual_name(method)}" for row, method in gains]
    axis.set_yticks(range(len(gains)), labels)
    axis.set(xlabel="points above no regularizer, for each seed", ylim=(len(gains), -1))
    axis.grid(axis="y", color="0.93")
    axis.axvline(0, color="gray", linewidth=1)
    axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path)


def write(source: Path) -> str:
    """Write the pictures beside the results, and return the tables."""
    runs = json.loads(source.read_text())
    curves = [run for run in runs if len(run["accuracies"]) > 1]
    finished = [run for run in runs if run.get("training_accuracy") is not None]
    tables = []
    if curves:
        draw(curves, source.with_suffix(".png"))
        tables.append(summary(curves))
    if finished:
        draw_gains(gains_of(finished), source.with_name(f"{source.stem}-gains.png"))
        tables.append(comparison(finished))
    return "".join(tables) or "No run has reached its last epoch."


if __name__ == "__main__":
    print(write(Path(sys.argv[1])))
