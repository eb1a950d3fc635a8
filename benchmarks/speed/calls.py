"""Time every way of calling DropBlock, on inputs so small that the host's work takes most time.

A training step on a GPU waits for the host too, so these are the highest costs that a user would
see on a GPU. One run times either the full registration or the portable path. Run the script again
with MXNET_DROPBLOCK_PORTABLE=1 to add the portable path's results.
"""

from __future__ import annotations

import os

os.environ.setdefault("OMP_NUM_THREADS", "1")

import command

# isort: split
import json
import time
from typing import Any, Callable, NamedTuple

from mxnet_dropblock import AdaptiveSchedule, DropBlock, add_dropblock, insert_dropblock
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon
from steps import steer_to
from tqdm import tqdm
from trunks import TRUNKS

from report import table
from workloads import label

INTRODUCTION = """# Every way of calling it

Each figure is the processor time of a call, over that of the plain net. For the operator and a lone
layer it is over Dropout's. `make bench-calls` writes this page; see the
[method](method.md#the-ways-of-calling).

"""
COPIES, ROUNDS, TURN_SECONDS = 5, 8, 0.02
FLAGS = {"eager": None, "hybridized": {}, "static_alloc": {"static_alloc": True}}
PATHS = "full registration", "portable path"
# Each state has two flags. The first says whether the timed call trains. The second says whether
# the net has already trained at the *ceiling*, which is the highest rate that its schedule gives.
STATES = {
    "training, rate 0": (True, False),
    "training, ceiling": (True, True),
    "prediction": (False, False),
    "prediction after dropping": (False, True),
}
NETS = [
    ("CIFAR ResNet-20", (2, 3, 16, 16)),
    ("CIFAR ResNet-20", (32, 3, 32, 32)),
    ("MobileNet v2", (2, 3, 64, 64)),
]
Call = Callable[[], object]


class Work(NamedTuple):
    label: str
    shape: tuple[int, ...]
    group: str  # the way of calling: a key of FLAGS, or "Module"
    dtype: str = "float32"


def all_calls(device: str, shrink: int) -> list[Work]:
    small = 2, 4, 8, 8
    works = [Work("the operator", small, "eager"), *(Work("a layer", small, way) for way in FLAGS)]
    for name, (batch, *sizes) in NETS:
        works += [Work(name, (max(batch // shrink, 1), *sizes), way) for way in (*FLAGS, "Module")]
    return works


def calls_of_block(block: Any, x: Any, interface: str) -> tuple[Call, Call]:
    """Returns a function that predicts with `block`, and a function that runs a training pass."""
    x = x.copy()
    x.attach_grad()
    block.initialize()
    if FLAGS[interface] is not None:
        block.hybridize(**FLAGS[interface])

    def train() -> None:
        with autograd.record():
            y = block(x)
        y.backward()

    return lambda: block(x), train


def calls_of_module(symbol: Any, x: Any) -> tuple[Call, Call]:
    module = mx.mod.Module(symbol, label_names=[], context=x.ctx)
    module.bind([("data", x.shape)])
    module.init_params()
    batch, head = mx.io.DataBatch([x]), mx.nd.ones(symbol.infer_shape(data=x.shape)[1][0])

    def train() -> None:
        module.forward(batch, is_train=True)
        module.backward([head])

    return lambda: module.forward(batch, is_train=False), train


def call_of_net(work: Work, x: Any, state: str, has_layers: bool) -> Call:
    net, schedule = TRUNKS[work.label](), AdaptiveSchedule(reference=1)
    if work.group == "Module":
        symbol = net(mx.sym.var("data"))
        calls = calls_of_module(
            insert_dropblock(symbol, schedule=schedule) if has_layers else symbol, x
        )
    else:
        if has_layers:
            add_dropblock(net, schedule=schedule)
        calls = calls_of_block(net, x, work.group)
    trains, has_dropped = STATES[state]
    if has_dropped:
        calls[1]()
        if has_layers:
            steer_to(schedule, 1)
        calls[1]()
    return calls[trains]


def pairs(work: Work) -> dict[str, list[Call]]:
    """Returns a baseline call and a call with DropBlock, for each of STATES that applies to `work`.

    A net's baseline is the same net without DropBlock. For the operator or a lone layer, the
    baseline is Dropout.
    """
    x = mx.nd.array(np.random.default_rng(0).standard_normal(work.shape))
    if work.label == "the operator":
        calls = [
            lambda: mx.nd.Dropout(x, 0.1, "always"),
            lambda: mx.nd.GPUDropblock(x, 0.1, 3, "always"),
        ]
        return {"training, ceiling": calls}
    if work.label == "a layer":
        return {
            state: [
                calls_of_block(layer, x, work.group)[STATES[state][0]]
                for layer in (gluon.nn.Dropout(0.1), DropBlock(0.1, 3))
            ]
            for state in ("training, ceiling", "prediction")
        }
    return {
        state: [call_of_net(work, x, state, each) for each in (False, True)] for state in STATES
    }


def processor_seconds(call: Call, count: int) -> float:
    """Returns the time that all the process's threads spend on one call."""
    mx.nd.waitall()
    start = time.process_time()
    for _ in range(count):
        call()
    mx.nd.waitall()
    return (time.process_time() - start) / count


def time_in_turns(calls: list[Call]) -> tuple[float, float]:
    """Returns the median of the baseline's seconds, and the median ratio of ours to them."""
    count = max(int(TURN_SECONDS / min(processor_seconds(call, 1) for call in 3 * calls)), 1)
    # The order changes from round to round, so that neither call always follows the other.
    orders = [1, -1] * (ROUNDS // 2)
    times = [[processor_seconds(call, count) for call in calls[::by]][::by] for by in orders]
    baseline, ours = np.array(times).T
    return np.median(baseline), np.median(ours / baseline)


def measure(work: Work) -> dict[str, Any]:
    """Returns each state's medians over several copies, as equal nets can differ by a tenth."""
    copies = [
        {state: time_in_turns(calls) for state, calls in pairs(work).items()} for _ in range(COPIES)
    ]
    medians = {state: np.median([each[state] for each in copies], axis=0) for state in copies[0]}
    return {
        state: {"baseline_us": round(1e6 * seconds), "ratio": round(ratio, 3)}
        for state, (seconds, ratio) in medians.items()
    }


def page(paths: dict[str, Any]) -> str:
    text = INTRODUCTION
    for path in filter(paths.__contains__, PATHS):
        lines = [
            [f"{row['label']}, {label(row['shape'])}", row["group"]]
            + [row["states"].get(state, {}).get("ratio", "") for state in STATES]
            for row in paths[path]["rows"]
        ]
        caption = f"{paths[path]['hardware']}."
        text += table(f"The {path}", caption, ["what is called", "how", *STATES], lines)
    return text.rstrip() + "\n"


def main() -> None:
    args, chosen = command.parse_arguments(__doc__, all_calls)
    file = args.output / f"speed-calls-{args.device}.json"
    paths = json.loads(file.read_text()) if file.exists() else {}
    with mx.Context(args.device):
        rows = [{**work._asdict(), "states": measure(work)} for work in tqdm(chosen, disable=None)]
    paths[PATHS[bool(WHY_PORTABLE)]] = command.results_of(args.device, rows)
    file.write_text(json.dumps(paths) + "\n")
    file.with_suffix(".md").write_text(page(paths), encoding="utf-8")
    print(page(paths))


if __name__ == "__main__":
    main()
