"""Time whole networks with and without DropBlock, and write the page and the chart.

A run replaces the results of its own setting in speed-networks.json, and keeps the others.
"""

from __future__ import annotations

import os

# A step then stays on one stream, and varies less.
os.environ["MXNET_GPU_WORKER_NTHREADS"] = "1"
# The host then runs ahead of the GPU, so its own jitter stays out of the times.
os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", "1000")
# Tuning may choose different convolutions for two equal nets.
os.environ.setdefault("MXNET_CUDNN_AUTOTUNE_DEFAULT", "0")

import command

# isort: split
import dataclasses
import functools
import gc
import json
import re
from typing import Any, Callable

from mxnet_dropblock import DropBlock, add_dropblock, dropblock_layers, fuse_dropblock
from mxnet_dropblock._gluon.layer import record_of
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from tqdm import tqdm
from trunks import TRUNKS

import networks_report
from mxnet_side import gluoncv_dropblock, moving_schedule
from timing import NETWORK_ROUND_SECONDS, SLOW_ROUNDS, Contestant, Timings, race
from workloads import Network, all_networks

STATIC = {"static_alloc": True, "static_shape": True}
RAMP = 10**7  # near its end, each update still changes the rate
SIDE_BY_SIDE = 4  # copies of a pattern in one graph, so that no tensor is still cached


class Patterns(gluon.HybridBlock):
    """The pointwise work of a ResNet: a ReLU, or with two inputs for each an addition before it."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def hybrid_forward(self, F: Any, *inputs: Any) -> list[Any]:
        if len(inputs) == SIDE_BY_SIDE:
            return [self.layer(F.Activation(x, "relu")) for x in inputs]
        pairs = zip(inputs[::2], inputs[1::2])
        return [F.Activation(self.layer(a) + self.layer(b), "relu") for a, b in pairs]


def make_net(work: Network, **rise: Any) -> Any:
    """With DropBlock if given a schedule or a ramp. Only a trunk takes a ramp."""
    options = {"p": 0.1, "block_size": work.block_size, **rise}
    if work.group == "pattern":
        return fuse_dropblock(Patterns(DropBlock(**options) if rise else lambda x: x))
    if work.label in TRUNKS:
        net = TRUNKS[work.label]()
        if "ramp" in rise:
            add_dropblock(net, recipe="auto", **rise)
        elif rise:
            add_dropblock(net, recipe="paper", **options)
        return net
    net = gluon.nn.HybridSequential()
    for _ in range(8):
        net.add(
            gluon.nn.Conv2D(work.shape[1], 3, padding=1),
            *([DropBlock(**options)] if rise else []),
        )
    return net


def with_gluoncv(net: Any, x: Any, kind: Any) -> None:
    """Make each layer run GluonCV's code, which must be told its map's shape."""
    net(x)
    for layer in dropblock_layers(net):
        peer = kind(layer.p, layer.block_size, *record_of(layer).last_shape()[1:])
        layer.hybrid_forward = peer.hybrid_forward


def check(work: Network, net: Any) -> None:
    """Refuse to report the time of layers that did not drop."""
    counts = [sum(record_of(layer).progress.calls.values()) for layer in dropblock_layers(net)]
    assert counts and min(counts) >= SLOW_ROUNDS, (work, counts)


def steps_of(
    work: Network, variant: str, inputs: list[Any]
) -> tuple[dict[str, Callable[[], object]], Any]:
    """A function for each kind of step, and the net that they run."""
    schedule = None if variant in ("plain", "control", "auto") else moving_schedule()
    rise = {"schedule": schedule} if schedule else {"ramp": RAMP} if variant == "auto" else {}
    net = make_net(work, **rise)
    net.cast(work.dtype)
    net.initialize(mx.init.Xavier())
    # Only its count moves, since no variant's step updates the weights.
    optimizer = mx.optimizer.SGD(begin_num_update=RAMP - RAMP // 100)
    if variant == "auto":
        gluon.Trainer(net.collect_params(), optimizer)
    if variant == "GluonCV":
        with_gluoncv(net, inputs[0], gluoncv_dropblock(work.dtype))
    net.hybridize(**{} if work.group == "dynamic" else STATIC)
    os.environ["MXNET_DROPBLOCK_FUSE"] = str(int(variant != "unfused"))
    with autograd.record():  # GluonCV's layer stays in the mode that it was traced in
        outputs = net(*inputs)
    heads = [y.detach().copy() for y in (outputs if work.group == "pattern" else [outputs])]
    del outputs

    def train() -> None:
        if schedule:
            schedule.step()
        optimizer.num_update += 1
        with autograd.record():
            outputs = net(*inputs)
        autograd.backward(outputs, heads)

    predicts = work.label in TRUNKS and variant != "GluonCV"
    return {"training": train, **({"prediction": lambda: net(*inputs)} if predicts else {})}, net


def planned_megabytes(work: Network, net: Any) -> int:
    """As MXNet reports for an executor, at batch 16."""
    os.environ["MXNET_DROPBLOCK_FUSE"] = "1"
    symbol = net(mx.sym.var("data", dtype=work.dtype))
    plan = symbol.simple_bind(mx.current_context(), data=(16, *work.shape[1:])).debug_str()
    return int(re.findall(r"Total (\d+) MB allocated", plan)[0])


def measure(work: Network) -> tuple[Timings, dict[str, int]]:
    """The timings, and for a trunk the planned memory."""
    noise = mx.nd.array(
        np.random.default_rng(0).standard_normal(work.shape, "float32"), dtype=work.dtype
    )
    count = SIDE_BY_SIDE if work.group == "pattern" else 1
    inputs = [noise.copy() for _ in range(count * (2 if "addition" in work.label else 1))]
    for x in inputs if work.group == "pattern" else ():
        x.attach_grad()
    variants = ["plain", "paper", "control"]
    variants += ["auto"] * (work.label in TRUNKS)
    variants += ["unfused"] * (work.has_peers or work.label not in TRUNKS)
    variants += ["GluonCV"] * (work.has_peers and bool(gluoncv_dropblock(work.dtype)))
    made = {variant: steps_of(work, variant, inputs) for variant in variants}
    timings: Timings = {}
    for kind in made["plain"][0]:
        entered = {
            f"{variant} {kind}": Contestant(sweeps[kind], count)
            for variant, (sweeps, _) in made.items()
            if kind in sweeps
        }
        is_settled = functools.partial(networks_report.is_steady, kind=kind)
        timings.update(race(entered, mx.nd.waitall, NETWORK_ROUND_SECONDS, work.rounds, is_settled))
    for variant in {"paper", "auto"} & made.keys():
        check(work, made[variant][1])
    planned = ("plain", "paper", "auto") if work.label in TRUNKS else ()
    return timings, {name: planned_megabytes(work, made[name][1]) for name in planned}


def main() -> None:
    args, chosen = command.parse_arguments(__doc__, all_networks)
    setting = "GPU" if args.device == "gpu" else f"CPU, {os.environ['OMP_NUM_THREADS']} threads"
    file = args.output / "speed-networks.json"
    runs = json.loads(file.read_text()) if file.exists() else {}
    rows: list[Any] = []
    results = command.results_of(args.device, rows)
    runs[setting + ", portable path" * bool(WHY_PORTABLE)] = results
    with mx.Context(args.device) as ctx:
        for work in tqdm(chosen, unit="network", disable=None):
            timings, planned = measure(work)
            rows.append({**dataclasses.asdict(work), "timings": timings, "planned": planned})
            file.write_text(json.dumps(runs) + "\n")  # in case the run is cut short
            gc.collect()
            mx.nd.waitall()
            ctx.empty_cache()
    command.add_torch_peers(results, [row for row in rows if row["has_peers"]], args.torch_python)
    file.write_text(json.dumps(runs) + "\n")
    print(networks_report.write(runs, args.output))


if __name__ == "__main__":
    main()
