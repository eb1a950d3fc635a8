"""Time a training step as the README sets it up: at MXNet's default settings, with a Trainer.

Equal nets differ there by a percent or two, so each figure is a mean over several copies.
networks.py has a quieter set-up, for profiling and for the peers.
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

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tqdm import tqdm
from trunks import TRUNKS

from report import Row, table
from timing import NETWORK_ROUND_SECONDS, Contestant, Timings, race
from workloads import Network, all_steps, label

COPIES = 3
SHARES = {"rate 0": 0, "ceiling": 1}  # where an adaptive run begins, and the most that it reaches
VARIANTS = "plain", *SHARES


def make_step(work: Network, variant: str, x: Any) -> Callable[[], None]:
    net = TRUNKS[work.label]()
    if variant in SHARES:
        schedule = AdaptiveSchedule()
        layers = add_dropblock(net, schedule=schedule)
        for _ in range(3):  # the third is the first to act
            schedule.update(training_error=1 - SHARES[variant], validation_error=1)
        assert layers and schedule.share == SHARES[variant], (work, variant)
    net.cast(work.dtype)
    net.initialize(mx.init.Xavier())
    net.hybridize(static_alloc=True)
    head = mx.nd.ones_like(net(x))
    # The update does all its work, and the weights stay finite.
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0, "momentum": 0.9})

    def step() -> None:
        with autograd.record():
            y = net(x)
        y.backward(head)
        trainer.step(len(x))

    return step


def measure(work: Network) -> Timings:
    x = mx.nd.array(np.random.default_rng(0).standard_normal(work.shape), dtype=work.dtype)
    entered = {
        f"{variant} {copy}": Contestant(make_step(work, variant, x), 1)
        for copy in range(COPIES)
        for variant in VARIANTS
    }
    return race(entered, mx.nd.waitall, NETWORK_ROUND_SECONDS, work.rounds)


def medians(row: Row, variant: str) -> np.ndarray:
    return np.array([row["timings"][f"{variant} {copy}"][1] for copy in range(COPIES)])


def page(results: dict[str, Any]) -> str:
    lines, means = [], []
    for row in results["rows"]:
        plain = medians(row, "plain").mean()
        ratios = [medians(row, variant) / plain for variant in VARIANTS]
        means.append([each.mean() for each in ratios])
        name = f"{row['label']}, {label(row['shape'])}, {row['dtype']}"
        cells = [f"{each.mean():.3f} ({each.min():.3f} to {each.max():.3f})" for each in ratios]
        lines.append([name, f"{plain / 1e3:.4g}", *cells])
    overall = (f"{statistics.geometric_mean(each):.3f}" for each in zip(*means))
    return table(
        "A training step at MXNet's default settings",
        f"{results['hardware']}. Time over the plain nets': the mean of {COPIES} copies, and their "
        "range.",
        ["net and input", "plain, ms", *VARIANTS],
        [*lines, ["geometric mean", "", *overall]],
    )


def main() -> None:
    args, chosen = command.parse_arguments(__doc__, all_steps)
    file = args.output / f"speed-steps-{args.device}.json"
    results = command.results_of(args.device, [])
    with mx.Context(args.device) as ctx:
        for work in tqdm(chosen, unit="network", disable=None):
            results["rows"].append({**dataclasses.asdict(work), "timings": measure(work)})
            file.write_text(json.dumps(results) + "\n")  # in case the run is cut short
            gc.collect()
            mx.nd.waitall()
            ctx.empty_cache()
    text = page(results)
    file.with_suffix(".md").write_text(text.rstrip() + "\n", encoding="utf-8")
    print(text)


if __name__ == "__main__":
    main()
