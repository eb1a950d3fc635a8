"""Time whole networks with and without DropBlock, and write the page and the chart.

The file speed-networks.json holds results for several settings. A setting is the GPU or a number of
CPU threads, with the full registration or on the portable path. A run replaces the results of its
own setting, and keeps the results of the other settings.
"""

from __future__ import annotations

import os

# With one GPU worker, a step stays on one stream, and its time varies less.
os.environ["MXNET_GPU_WORKER_NTHREADS"] = "1"
# A large bulk size lets the host run ahead of the GPU, so the host's jitter stays out of the times.
os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", "1000")
# cuDNN's tuning is off, because it may choose different convolution algorithms for two equal nets.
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
# The timed steps begin at 99% of a ramp of this many steps. So the rate is nearly at its highest,
# and yet each step changes the rate.
RAMP = 10**7
# One graph holds this many copies of a pattern, so that a tensor leaves the cache between its uses.
SIDE_BY_SIDE = 4


class Patterns(gluon.HybridBlock):
    """SIDE_BY_SIDE copies of a *pattern*, which is a piece of a ResNet's pointwise work.

    With one input for each copy, the pattern is a ReLU and then `layer`. With two inputs for each
    copy, the pattern applies `layer` to both inputs, adds the results, and applies a ReLU.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.layer = layer

    def hybrid_forward(self, F: Any, *inputs: Any) -> list[Any]:
        if len(inputs) == SIDE_BY_SIDE:
            return [self.layer(F.Activation(x, "relu")) for x in inputs]
        pairs = zip(inputs[::2], inputs[1::2])
        return [F.Activation(self.layer(a) + self.layer(b), "relu") for a, b in pairs]


def make_net(work: Network, **rise: Any) -> Any:
    """Returns the net for `work`, with DropBlock if `rise` holds `schedule=` or `ramp=`.

    Only the nets of TRUNKS take a ramp. They get the recipe "auto" with a ramp, and the recipe
    "paper" with a schedule.
    """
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
    """Makes each DropBlock layer of `net` run the code of GluonCV's class `kind`.

    That class must be told the shape of its feature map, so the net first runs once on `x`.
    """
    net(x)
    for layer in dropblock_layers(net):
        peer = kind(layer.p, layer.block_size, *record_of(layer).last_shape()[1:])
        layer.hybrid_forward = peer.hybrid_forward


def check(work: Network, net: Any) -> None:
    """Raises an error unless every layer drew masks, so that no idle layer's time is reported."""
    counts = [record_of(layer).progress.masks_drawn() for layer in dropblock_layers(net)]
    assert counts and min(counts) >= SLOW_ROUNDS, (work, counts)


def steps_of(
    work: Network, variant: str, inputs: list[Any]
) -> tuple[dict[str, Callable[[], object]], Any]:
    """Builds one variant of a net, and returns its step functions and the net.

    There is a function for "training", and for most variants of a trunk another for "prediction".
    The variants "plain" and "control" have no DropBlock, and "auto" and "paper" have those recipes.
    "unfused" is "paper" with fusing turned off, and "GluonCV" is "paper" with GluonCV's code.
    """
    schedule = None if variant in ("plain", "control", "auto") else moving_schedule()
    rise = {"schedule": schedule} if schedule else {"ramp": RAMP} if variant == "auto" else {}
    net = make_net(work, **rise)
    net.cast(work.dtype)
    net.initialize(mx.init.Xavier())
    # No step updates the weights. The optimizer is there to move the ramp: `train` assigns its
    # `num_update`, and the ramp takes that count as its position.
    optimizer = mx.optimizer.SGD(begin_num_update=RAMP - RAMP // 100)
    if variant == "auto":
        gluon.Trainer(net.collect_params(), optimizer)
    if variant == "GluonCV":
        with_gluoncv(net, inputs[0], gluoncv_dropblock(work.dtype))
    net.hybridize(**{} if work.group == "dynamic" else STATIC)
    os.environ["MXNET_DROPBLOCK_FUSE"] = str(int(variant != "unfused"))
    with autograd.record():  # GluonCV's layer stays in the mode that it was traced in.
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
    """Returns the megabytes that MXNet plans for an executor of the net, at a batch size of 16."""
    os.environ["MXNET_DROPBLOCK_FUSE"] = "1"
    symbol = net(mx.sym.var("data", dtype=work.dtype))
    plan = symbol.simple_bind(mx.current_context(), data=(16, *work.shape[1:])).debug_str()
    return int(re.findall(r"Total (\d+) MB allocated", plan)[0])


def measure(work: Network) -> tuple[Timings, dict[str, int]]:
    """Returns the timings of the net's variants, and the memory planned for a trunk's variants."""
    noise = mx.nd.array(
        np.random.default_rng(0).standard_normal(work.shape, "float32"), dtype=work.dtype
    )
    count = SIDE_BY_SIDE if work.group == "pattern" else 1
    inputs = [noise.copy() for _ in range(count * (2 if "addition" in work.label else 1))]
    if work.group == "pattern":
        for x in inputs:
            x.attach_grad()
    variants = ["plain", "paper", "control"]
    if work.label in TRUNKS:
        variants.append("auto")
    if work.has_peers or work.label not in TRUNKS:
        variants.append("unfused")
    if work.has_peers and gluoncv_dropblock(work.dtype):
        variants.append("GluonCV")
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
    runs[f"{setting}, portable path" if WHY_PORTABLE else setting] = results
    with mx.Context(args.device) as ctx:
        for work in tqdm(chosen, unit="network", disable=None):
            timings, planned = measure(work)
            rows.append({**dataclasses.asdict(work), "timings": timings, "planned": planned})
            # The results are saved after each net, in case the run is cut short.
            file.write_text(json.dumps(runs) + "\n")
            gc.collect()
            mx.nd.waitall()
            ctx.empty_cache()
    command.add_torch_peers(results, [row for row in rows if row["has_peers"]], args.torch_python)
    file.write_text(json.dumps(runs) + "\n")
    print(networks_report.write(runs, args.output))


if __name__ == "__main__":
    main()
