"""Turns the results of operators.py into a page and a chart.

To write both again without timing anything, run this script with the path of a saved JSON file.
"""

from __future__ import annotations

import itertools
import json
import sys
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from workloads import GROUPS, label

Row = Dict[str, Any]

PEERS = ["Dropout", "PyTorch dropout", "timm", "torchvision", "GluonCV"]
# For each device, this gives the bytes of the smallest tensor that the summary takes from the group
# "grid", and the groups of dtypes that are summarized together.
SUMMARIZED = {
    "gpu": (100e6, [("float32", "float16")]),
    "cpu": (25e6, [("float32",), ("float16",)]),
}


def median(row: Row, name: str) -> float:
    return row["timings"][name][1]


def ratio(row: Row, name: str = "forward", over: str = "copy") -> float:
    return median(row, name) / median(row, over)


def with_spread(row: Row, name: str) -> str:
    if name not in row["timings"]:
        return ""
    low, middle, high = row["timings"][name]
    return f"{middle:,.0f} ± {(high - low) / 2:,.0f}"


def is_last(row: Row) -> bool:
    """Whether the row's tensor has its channels last."""
    return "layout" in row["options"]


def describe(row: Row) -> str:
    words = [row["label"], row["dtype"]]
    if row["group"] == "grid":
        words += ["block {block_size}, p {p}".format(**row["options"])]
        if is_last(row):
            words.append("channels last")
    return ", ".join(words)


def table(
    title: str,
    caption: str,
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    level: int = 2,
) -> str:
    lines = [
        " | ".join(f"{x:.2f}" if isinstance(x, float) else str(x) for x in row) for row in rows
    ]
    if not lines:
        return ""
    body = "".join(
        f"| {line} |\n" for line in [" | ".join(header), " | ".join(["---"] * len(header)), *lines]
    )
    return f"{'#' * level} {title}\n\n{caption}\n\n{body}\n"


def summary(device: str, groups: dict[str, list[Row]]) -> Iterator[tuple[object, ...]]:
    """Yields the median and the worst ratio of each kind of workload."""

    def line(
        what: str, rows: list[Row], name: str = "forward", over: str = "copy"
    ) -> Iterator[tuple[object, ...]]:
        rows = [row for row in rows if name in row["timings"] and over in row["timings"]]
        if rows:
            values = [ratio(row, name, over) for row in rows]
            worst = describe(rows[np.argmax(values)])
            yield what, len(rows), float(np.median(values)), max(values), worst

    smallest, groups_of_dtypes = SUMMARIZED[device]
    for dtypes, last in itertools.product(groups_of_dtypes, (False, True)):
        rows = [
            row
            for row in groups["grid"]
            if row["bytes"] >= smallest
            and row["dtype"] in dtypes
            and is_last(row) == last
            and row["options"]["p"] == 0.1
        ]
        where = f"{' and '.join(dtypes)}, channels {'last' if last else 'first'}"
        yield from line(f"forward, {where}", rows)
        yield from line(f"forward in a graph, {where}", rows, "graph", "copy graph")
        yield from line(f"backward, {where}", rows, "backward")
    half = [row for row in groups["grid"] if row["options"]["p"] == 0.5]
    yield from line("forward, p 0.5 and the hard cases", half + groups["cliff"])
    yield from line("other kinds over the default, forward", groups["kind"], "kind", "forward")
    yield from line("the same, both passes with a ReLU", groups["kind"], "kind fused", "fused")
    yield from line("outside training", groups["inference"])
    yield from line("tiny forward over Dropout's", groups["tiny"], "forward", "Dropout forward")
    yield from line("tiny hybridized step over Dropout's", groups["tiny"], "both", "Dropout both")
    if device == "gpu":
        for peer in "Dropout", "PyTorch dropout", "torchvision":
            yield from line(f"both passes over {peer}'s", groups["peers"], "both", f"{peer} both")


def grid_rows(rows: list[Row]) -> Iterator[list[object]]:
    for (shape, dtype, _), same in itertools.groupby(
        rows, lambda row: (row["label"], row["dtype"], is_last(row))
    ):
        same = list(same)
        first = same[0]
        spread = max(
            (high - low) / 2 / mid for row in same for low, mid, high in row["timings"].values()
        )
        yield [
            shape,
            dtype,
            "last" if is_last(first) else "first",
            with_spread(first, "copy"),
            *[*map(ratio, same), "", ""][:4],
            float(np.median([ratio(row, "backward") for row in same])),
            ratio(first, "both", "copy both"),
            f"{spread:.0%}",
        ]


def page(results: dict[str, Any], groups: dict[str, list[Row]]) -> str:
    device, races = results["device"], groups["peers"] + groups["tiny"]
    peers = [peer for peer in PEERS if any(f"{peer} both" in row["timings"] for row in races)]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    parts = [
        f"# Speed on the {device.upper()}\n\n{results['hardware']}; {versions}.\n"
        "Written by `make bench`; see the [method](method.md).\n\n",
        f"![Time beside the peers](speed-{device}.png)\n\n" if groups["peers"] else "",
        table(
            "Summary",
            "Time over a copy's at p 0.1, unless the row says otherwise.",
            ["what", "cases", "median", "worst", "the worst case"],
            summary(device, groups),
        ),
    ]
    for title, name in (
        ("Forward beside the peers", "forward"),
        ("Both passes beside the peers", "both"),
    ):
        columns = [
            "copy" if name == "forward" else "copy both",
            name,
            *(f"{peer} {name}" for peer in peers),
        ]
        parts.append(
            table(
                title,
                "Microseconds: the median ± half the range between the quartiles.",
                ["tensor", "a copy", "ours", *peers],
                (
                    [describe(row), *(with_spread(row, column) for column in columns)]
                    for row in races
                ),
            )
        )
    parts += [
        table(
            "Every shape",
            "Forward over a copy, by block size and p; backward over a copy; and both in a\n"
            "static graph, at block 7 and p 0.1, over a copy there. The spread is the widest.",
            [
                "shape",
                "dtype",
                "channels",
                "copy, µs",
                "7, 0.1",
                "3, 0.1",
                "7, 0.5",
                "3, 0.5",
                "backward",
                "both",
                "spread",
            ],
            grid_rows(groups["grid"]),
        ),
        table(
            "Hard cases",
            "Time over a copy's, on tensors as large as the first shape above.",
            ["case", "copy, µs", "forward", "backward"],
            (
                [describe(row), with_spread(row, "copy"), ratio(row), ratio(row, "backward")]
                for row in groups["cliff"]
            ),
        ),
        table(
            "Other kinds of block",
            "Time over that of the default kind, at the same block and fraction dropped.",
            ["kind", "default, µs", "forward", "both passes, fused with a ReLU"],
            (
                [
                    describe(row),
                    with_spread(row, "forward"),
                    ratio(row, "kind", "forward"),
                    ratio(row, "kind fused", "fused"),
                ]
                for row in groups["kind"]
            ),
        ),
        table(
            "Schedules, seeds and masks as values",
            "Both passes over those of a plain layer, with a schedule stepped once a sweep. The\n"
            "last column is `DropblockGenMask` plus `DropblockDoMask` over `GPUDropblock`.",
            ["tensor", "plain, µs", "schedule at rest", "schedule moving", "seeded", "two halves"],
            (
                [
                    describe(row),
                    with_spread(row, "both"),
                    *(ratio(row, name, "both") for name in ("resting", "moving", "seeded")),
                    ratio(row, "halves", "forward"),
                ]
                for row in groups["schedule"]
            ),
        ),
        table(
            "A schedule's step",
            "Median microseconds of Python, in a loop, with the change queued on one context.",
            ["layers", "step"],
            ([layers, round(time)] for layers, time in results["schedule_steps"].items()),
        ),
        table(
            "Ten times the cells",
            "Forward, float32, over the first row.",
            ["shape", "µs", "time", "memory kept"],
            (
                [
                    label(row["shape"]),
                    with_spread(row, "forward"),
                    median(row, "forward") / median(groups["scaling"][0], "forward"),
                    row["kept"]["ours"] / groups["scaling"][0]["kept"]["ours"],
                ]
                for row in groups["scaling"]
            ),
        ),
        table(
            "Memory kept for backward",
            "Megabytes.",
            ["tensor", "its size", "ours", "Dropout"],
            (
                [describe(row), row["bytes"] / 1e6, *(size / 1e6 for size in row["kept"].values())]
                for row in groups["peers"]
            ),
        ),
    ]
    return "".join(parts).rstrip() + "\n"


def draw_bars(axis: Any, values: dict[str, float], number_format: str) -> None:
    """Draws a horizontal bar for each value, from the top down.

    The first value is the baseline, whose bar is dark. This package's bars are red, and the bars of
    other implementations are light grey.
    """
    colors = ["0.3", *("tab:red" if "mxnet_dropblock" in n else "0.7" for n in list(values)[1:])]
    bars = axis.barh(list(values), list(values.values()), color=colors)
    axis.bar_label(bars, [format(value, number_format) for value in values.values()], padding=3)
    axis.invert_yaxis()
    axis.spines[["top", "right"]].set_visible(False)


def draw(rows: list[Row], hardware: str, path: Path) -> None:
    rows = [row for row in rows if row["label"] == rows[min(1, len(rows) - 1)]["label"]]
    figure = Figure(figsize=(9, 3), layout="constrained")
    figure.suptitle(f"Forward plus backward, block 7, p 0.1, on {hardware.partition(',')[0]}")
    for axis, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows):
        times = {
            "a copy each way": median(row, "copy both"),
            "mxnet_dropblock": median(row, "both"),
        }
        for peer in PEERS:
            if f"{peer} both" in row["timings"]:
                times["MXNet Dropout" if peer == "Dropout" else peer] = median(row, f"{peer} both")
        draw_bars(axis, times, ",.0f")
        axis.set(title=describe(row), xlabel="µs", xlim=(0, 1.25 * max(times.values())))
    figure.savefig(path)


def write(results: dict[str, Any], folder: Path) -> str:
    """Writes the page and the chart into `folder`, and returns the page's text."""
    groups = {name: [row for row in results["rows"] if row["group"] == name] for name in GROUPS}
    stem, text = folder / f"speed-{results['device']}", page(results, groups)
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    if groups["peers"]:
        draw(groups["peers"], results["hardware"], stem.with_suffix(".png"))
    return text


if __name__ == "__main__":
    source = Path(sys.argv[1])
    write(json.loads(source.read_text()), source.parent)
