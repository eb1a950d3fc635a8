"""Turns the results of networks.py into a page and a chart.

To write both again without timing anything, run this script with the path of speed-networks.json.
A *plain* net has no DropBlock. The *control* is a second plain net, whose time shows the noise.
"""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any, Iterable

from matplotlib.figure import Figure

from report import Row, draw_bars, table
from timing import Timings
from workloads import label

# A *peer* is another implementation of DropBlock. This table maps each peer to the net that it is
# compared with, which is the plain net in the peer's own framework.
PEERS = {
    "GluonCV": "plain",
    "timm": "PyTorch",
    "torchvision": "PyTorch",
    "compiled timm": "compiled PyTorch",
    "compiled torchvision": "compiled PyTorch",
}
RECIPES = ("auto", "paper")
MOST_NOISE = 0.01


def time_of(row: Row, name: str) -> float:
    """Returns the lower quartile of a step's times, since a disturbance only ever adds time."""
    return row["timings"][name][0]


def is_steady(timings: Timings, kind: str) -> bool:
    """Whether the control's time is within MOST_NOISE of the plain net's, for this kind of step."""
    return abs(timings[f"control {kind}"][0] / timings[f"plain {kind}"][0] - 1) <= MOST_NOISE


def over_plain(row: Row, variant: str, kind: str) -> float | None:
    """Returns the time of a variant's step, divided by the time of the plain net's step.

    It returns None if the variant was not timed, or if the control shows that the machine was too
    noisy. The control's own ratio is returned however noisy the machine was.
    """
    name, plain = f"{variant} {kind}", f"{PEERS.get(variant, 'plain')} {kind}"
    if name not in row["timings"] or not (variant == "control" or is_steady(row["timings"], kind)):
        return None
    return time_of(row, name) / time_of(row, plain)


def memory_over_plain(row: Row, variant: str) -> float | None:
    planned = row["planned"]
    return planned[variant] / planned["plain"] if variant in planned else None


def cells(ratios: Iterable[float | None]) -> list[str]:
    return [f"{ratio:.3f}" if ratio else "" for ratio in ratios]


def section(setting: str, run: dict[str, Any]) -> str:
    variants = [
        name
        for name in (*RECIPES, "control", "unfused", *PEERS)
        if any(f"{name} training" in row["timings"] for row in run["rows"])
    ]
    lines = [
        [
            f"{row['label']}, {label(row['shape'])}, {row['dtype']}"
            + (", not static" if row["group"] == "dynamic" else ""),
            kind,
            f"{time_of(row, f'plain {kind}') / 1e3:.4g}",
            *cells(over_plain(row, variant, kind) for variant in variants),
            *cells(memory_over_plain(row, v) if kind == "training" else None for v in RECIPES),
        ]
        for row in run["rows"]
        for kind in ("training", "prediction")
        if f"plain {kind}" in row["timings"]
    ]
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    header = ["net and input", "step", "plain, ms", *variants]
    header += [f"{recipe}'s memory" for recipe in RECIPES]
    return table(setting, f"{run['hardware']}; {versions}.", header, lines)


def draw(runs: dict[str, Any], path: Path) -> None:
    """Draws a panel for each row that has a peer's ratio, except the rows of the portable path."""
    panels = [
        (setting, run, row)
        for setting, run in runs.items()
        for row in run["rows"]
        if "portable" not in setting and any(over_plain(row, peer, "training") for peer in PEERS)
    ]
    figure = Figure(figsize=(9, 2.6 * max((len(panels) + 1) // 2, 1) + 0.3), layout="constrained")
    figure.suptitle("A training step of ResNet-50 with DropBlock, over the same net without")
    names = {
        "control": "a second plain net",
        **{recipe: f"mxnet_dropblock, {recipe}" for recipe in RECIPES},
        **{peer: peer for peer in PEERS},
    }
    for index, (setting, run, row) in enumerate(panels):
        axis = figure.add_subplot((len(panels) + 1) // 2, 2, index + 1)
        ratios = {shown: over_plain(row, name, "training") for name, shown in names.items()}
        ratios = {name: value for name, value in ratios.items() if value}
        draw_bars(axis, ratios, ".2f")
        axis.axvline(1, color="0.3", linewidth=0.5)
        where = run["hardware"].partition(",")[0] if run["device"] == "gpu" else setting
        axis.set(title=f"{where}, {row['dtype']}", xlim=(0, 1.2 * max(ratios.values())))
    figure.savefig(path)


def write(runs: dict[str, Any], folder: Path) -> str:
    """Writes the page and the chart into `folder`, and returns the page's text."""
    runs = dict(sorted(runs.items(), key=lambda item: (item[1]["device"] != "gpu", item[0])))
    text = (
        "# Speed of whole networks\n\n"
        "Time over that of the same net without DropBlock. *Control* is a second plain net,\n"
        f"and so shows the noise. Where it is off by over {MOST_NOISE}, no other ratio is given.\n"
        "Written by `make bench-networks`, whose [set-up](method.md#networks) is quieter than\n"
        "MXNet's default one.\n\n"
        "![A training step beside the peers](speed-networks.png)\n\n"
    )
    text = (text + "".join(section(*item) for item in runs.items())).rstrip() + "\n"
    (folder / "speed-networks.md").write_text(text, encoding="utf-8")
    draw(runs, folder / "speed-networks.png")
    return text


if __name__ == "__main__":
    source = Path(sys.argv[1])
    write(json.loads(source.read_text()), source.parent)
