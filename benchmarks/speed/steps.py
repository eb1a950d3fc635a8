"""Time a training step as the README sets it up: at MXNet's default settings, with a Trainer.

At those settings a step's time varies by a few percent, so each figure is a mean over many steps of
several copies of the net. networks.py has a set-up with less noise, for profiling and for comparing
with other implementations.
"""

from __future__ import annotations

import command

# isort: split
import dataclasses
import gc
import json
import statistics
from typing import Any, Callable

from mxnet_dropblock import AdaptiveSchedule, add_dropblock
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tqdm import tqdm
from trunks import TRUNKS

from report import Row, table
from timing import compare, take_turns
from workloads import Network, all_steps, label

COPIES = 3
# A net is timed for at least this many seconds for each of its `rounds`. So a net whose rounds are
# quicker than that gets more rounds.
SECONDS_A_ROUND = 1.0
# A layer's rate is its `p` times the schedule's *share*. An AdaptiveSchedule begins at a share of
# 0, and can reach at most 1, which is called the *ceiling*.
SHARES = {"rate 0": 0, "ceiling": 1}
VARIANTS = "plain", *SHARES


def steer_to(schedule: AdaptiveSchedule, share: int) -> None:
    """Brings a schedule with a reference of 1 to a share of 0 or 1."""
    for _ in range(3):  # The schedule first changes its share at its third update.
        schedule.update(training_error=1 - share, validation_error=1)
    assert schedule.share == share, schedule


def make_step(work: Network, variant: str, x: Any) -> Callable[[], None]:
    net, schedule = TRUNKS[work.label](), AdaptiveSchedule(reference=1)
    layers = add_dropblock(net, schedule=schedule) if variant in SHARES else []
    net.cast(work.dtype)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    head = mx.nd.ones_like(net(x))
    # At a learning rate of 0, the update still does all its work, and the weights stay finite.
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0, "momentum": 0.9})

    def step() -> None:
        with autograd.record():
            y = net(x)
        y.backward(head)
        trainer.step(len(x))

    step()  # The schedule would warn of updates that came before any training.
    if variant in SHARES:
        assert layers, work
        steer_to(schedule, SHARES[variant])
    return step


def measure(work: Network) -> Row:
    x = mx.nd.array(np.random.default_rng(0).standard_normal(work.shape), dtype=work.dtype)
    steps = [make_step(work, variant, x) for _ in range(COPIES) for variant in VARIANTS]
    times = take_turns(steps, mx.nd.waitall, work.rounds, SECONDS_A_ROUND * work.rounds)
    by_variant = times.reshape(-1, COPIES, len(VARIANTS)).transpose(2, 0, 1)
    return {
        "rounds": len(times),
        "plain_ms": round(1e3 * np.median(by_variant[0]), 2),
        "ratios": {v: compare(each, by_variant[0]) for v, each in zip(VARIANTS, by_variant)},
    }


def page(results: dict[str, Any]) -> str:
    rows, lines = results["rows"], []
    for row in rows:
        name = f"{row['label']}, {label(row['shape'])}, {row['dtype']}"
        lines.append([name, row["rounds"], f"{row['plain_ms']:.1f}"])
        for variant, each in row["ratios"].items():
            mean = f"{each['mean']:.3f} ± {each['error']:.3f}, " if variant in SHARES else ""
            lines[-1].append(f"{mean}{min(each['copies']):.3f} to {max(each['copies']):.3f}")
    overall = (statistics.geometric_mean(row["ratios"][v]["mean"] for row in rows) for v in SHARES)
    return table(
        "A training step at MXNet's default settings",
        f"{results['hardware']}. Time over the plain nets': the mean of {COPIES} copies with its "
        "standard error,\nand the copies' range. Written by `make bench-steps`; see the "
        "[method](method.md#a-step-at-default-settings).",
        ["net and input", "rounds", "plain, ms", *VARIANTS],
        [*lines, ["geometric mean", "", "", "", *(f"{each:.3f}" for each in overall)]],
        level=1,
    )


def main() -> None:
    args, chosen = command.parse_arguments(__doc__, all_steps)
    path = "-portable" if WHY_PORTABLE else ""
    file = args.output / f"speed-steps-{args.device}{path}.json"
    results = command.results_of(args.device, [])
    with mx.Context(args.device) as ctx:
        for work in tqdm(chosen, unit="network", disable=None):
            results["rows"].append({**dataclasses.asdict(work), **measure(work)})
            # The results are saved after each net, in case the run is cut short.
            file.write_text(json.dumps(results) + "\n")
            gc.collect()
            mx.nd.waitall()
            ctx.empty_cache()
    text = page(results)
    file.with_suffix(".md").write_text(text.rstrip() + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
