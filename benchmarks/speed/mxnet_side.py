"""Times the operator, a copy of the tensor, and the peers in MXNet, through MXNet's public calls.

The *peers* are MXNet's Dropout and GluonCV's DropBlock. timing.py defines a Contestant and a sweep.
"""

from __future__ import annotations

import functools
import importlib.util
import itertools
import json
import time
from pathlib import Path
from typing import Any, Callable

from mxnet_dropblock import DropBlock, LinearSchedule, Schedule, fuse_dropblock
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
from mxnet import autograd, gluon

from timing import Contestant, Timings, count_buffers, race
from workloads import Workload

NOISE_CELLS = 1 << 22


class Buffers:
    """The inputs, outputs and gradients that the timed calls use in turn.

    The inputs hold no zero, so a zero in an output marks a dropped cell. `heads` holds the
    gradients that backward starts from, one for each output.
    """

    def __init__(self, work: Workload) -> None:
        count = 1 if work.group == "tiny" else count_buffers(work.bytes)
        flat = allocate(work.cells + work.offset, work.dtype, count)
        self.inputs, self.outputs, self.gradients = (
            [array[work.offset :].reshape(work.shape) for array in arrays] for arrays in flat
        )
        autograd.mark_variables(self.inputs, self.gradients)
        self.heads = [x.detach() for x in self.inputs[1:] + self.inputs[:1]]

    def each(self, call: Callable[[Any, Any], object], training: bool = True) -> Contestant:
        def sweep() -> None:
            with autograd.pause(train_mode=training):
                for x, y in zip(self.inputs, self.outputs):
                    call(x, y)

        return Contestant(sweep, len(self.inputs))


@functools.lru_cache(1)
def allocate(cells: int, dtype: str, count: int) -> list[list[Any]]:
    noise = mx.nd.array(
        np.random.RandomState(0).uniform(1, 2, min(cells, NOISE_CELLS)), dtype=dtype
    )
    arrays = [[mx.nd.empty((cells,), dtype=dtype) for _ in range(count)] for _ in range(3)]
    for array, start in itertools.product(arrays[0], range(0, cells, NOISE_CELLS)):
        part = array[start : min(start + NOISE_CELLS, cells)]
        noise[: part.size].copyto(part)
    return arrays


class SideBySide(gluon.HybridBlock):
    """Applies one layer to every input, so that the graph holds many calls, as in a real net."""

    def __init__(self, layer: gluon.HybridBlock) -> None:
        super().__init__()
        self.layer = layer

    def hybrid_forward(self, F: Any, *inputs: Any) -> list[Any]:
        return [self.layer(x) for x in inputs]


def training_step(buffers: Buffers, layer: gluon.HybridBlock, hybridize: bool = True) -> Contestant:
    net = SideBySide(layer)
    # A bulk size of 15 is MXNet's default. It must be given here, because operators.py changes the
    # default for the sake of imperative calls.
    net.hybridize(hybridize, static_alloc=True, static_shape=True, backward_bulk_size=15)

    def sweep() -> list[Any]:
        with autograd.record():
            outputs = net(*buffers.inputs)
        autograd.backward(outputs, buffers.heads)
        return outputs

    return Contestant(sweep, len(buffers.inputs))


def graph_forward(buffers: Buffers, layer: gluon.HybridBlock) -> Contestant:
    net = SideBySide(layer)
    net.hybridize(static_alloc=True, static_shape=True)

    def sweep() -> None:
        with autograd.train_mode():
            net(*buffers.inputs)

    return Contestant(sweep, len(buffers.inputs))


def moving_schedule() -> Schedule:
    """Returns a schedule that gives a new rate at each step.

    The rate stays so near the layer's `p` that the layer does as much work as without a schedule.
    """
    return Schedule(lambda position: 1 - position / 1e6)


def scheduled_steps(work: Workload, buffers: Buffers) -> dict[str, Contestant]:
    """Returns contestants that run forward and backward through a layer with a schedule or a seed.

    The "resting" schedule has reached its end, and the "moving" schedule changes at each sweep.
    """

    def stepping(schedule: Schedule) -> Contestant:
        step = training_step(buffers, DropBlock(**work.options, schedule=schedule))

        def sweep() -> list[Any]:
            schedule.step()
            return step.sweep()

        return Contestant(sweep, step.calls)

    return {
        "resting": stepping(LinearSchedule(1)),
        "moving": stepping(moving_schedule()),
        "seeded": training_step(buffers, DropBlock(**work.options, seed=1)),
    }


def other_kind(work: Workload, buffers: Buffers) -> dict[str, Contestant]:
    def fused(options: dict[str, Any]) -> Contestant:
        net = gluon.nn.HybridSequential()
        net.add(gluon.nn.Activation("relu"), DropBlock(**options))
        return training_step(buffers, fuse_dropblock(net))

    return {
        "kind": buffers.each(lambda x, y: mx.nd.GPUDropblock(x, out=y, **work.kind)),
        "fused": fused(work.options),
        "kind fused": fused(work.kind),
    }


def time_schedule_steps() -> dict[int, float]:
    """Returns the median microseconds of `schedule.step()`, for 1 layer and for 40 layers."""
    medians, x = {}, mx.nd.ones((1, 1, 8, 8))
    for layers in (1, 40):
        schedule, net, times = LinearSchedule(10**6), gluon.nn.HybridSequential(), []
        net.add(*(DropBlock(schedule=schedule) for _ in range(layers)))
        net.hybridize(static_alloc=True)
        net(x)
        for _ in range(2000):
            start = time.perf_counter()
            schedule.step()
            times.append(time.perf_counter() - start)
        medians[layers] = 1e6 * float(np.median(times))
    return medians


def forward(work: Workload, buffers: Buffers) -> Contestant:
    if not work.rate_array:
        return buffers.each(
            lambda x, y: mx.nd.GPUDropblock(x, out=y, **work.options), work.group != "inference"
        )
    options = dict(work.options)
    p = options.pop("p")
    graph = mx.nd.CachedOp(mx.sym.GPUDropblock(mx.sym.var("data"), use_rate=True, **options))
    steps = range(1 if work.rate_array == "fixed" else 1000)
    rates = itertools.cycle([mx.nd.full((1,), p + 1e-6 * step) for step in steps])
    return buffers.each(lambda x, y: graph(x, next(rates), out=y))


def backward(work: Workload, buffers: Buffers) -> tuple[Contestant, list[Any]]:
    with autograd.record():
        outputs = [mx.nd.GPUDropblock(x, **work.options) for x in buffers.inputs]

    def sweep() -> None:
        autograd.backward(outputs, buffers.heads, retain_graph=True)

    return Contestant(sweep, len(outputs)), outputs


def gluoncv_dropblock(dtype: str) -> Any:
    """Returns GluonCV's DropBlock class, or None if that class is not to be timed.

    The class is timed only in float32 on a CPU, and only if GluonCV is installed. Its module is
    loaded alone, because importing the whole package needs OpenCV and much else.
    """
    package = importlib.util.find_spec("gluoncv")
    if package is None or dtype != "float32" or mx.current_context().device_type == "gpu":
        return None
    path = Path(package.origin).parent / "nn/dropblock.py"
    spec = importlib.util.spec_from_file_location("gluoncv_dropblock", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.DropBlock


def ends(array: Any) -> np.ndarray:
    """Returns some cells from each end of an array, so that a check need not copy all its cells."""
    flat, count = array.reshape(-1), min(array.size, 1 << 18)
    return np.concatenate([flat[:count].asnumpy(), flat[flat.size - count :].asnumpy()]).astype(
        float
    )


def check(work: Workload, x: Any, y: Any, head: Any = None) -> None:
    """Raises an error if the output `y` is wrong, so that a wrong result's time is never reported.

    If `head` is given, it is the gradient of `y`, and the gradient of `x` is checked too.
    """
    factor = ends(y) / ends(x)
    p = 0 if work.group == "inference" else work.options["p"]
    # A tiny tensor or a shared mask has so few blocks that the fraction dropped can be far from p.
    if work.group != "tiny" and "axes" not in work.options:
        np.testing.assert_allclose((factor == 0).mean(), p, rtol=0.9, err_msg=str(work))
        # The scale comes from the fraction that was really dropped, so it is only near 1 / (1 - p).
        rtol = max(0.05, 0.3 * p)
        np.testing.assert_allclose(factor[factor != 0], 1 / (1 - p), rtol, err_msg=str(work))
    if head is not None:
        np.testing.assert_allclose(ends(x.grad) / ends(head), factor, rtol=3e-3, err_msg=str(work))


def kept_bytes(symbol: Any, work: Workload) -> int:
    """Returns the bytes that the symbol's last node keeps for backward, in its second output."""
    graph = json.loads(symbol.tojson())
    graph["heads"][0][1] = 1
    hidden = mx.sym.load_json(json.dumps(graph))
    (shape,), (dtype,) = hidden.infer_shape(x=work.shape)[1], hidden.infer_type(x=work.dtype)[1]
    return int(np.prod(shape)) * np.dtype(dtype).itemsize


def measure(work: Workload) -> tuple[Timings, dict[str, int]]:
    """Returns the timings of `work`, and the bytes that DropBlock and Dropout keep for backward."""
    buffers, p = Buffers(work), work.options["p"]
    x, head = buffers.inputs[-1], buffers.heads[-1]
    contestants = {
        "copy": buffers.each(lambda x, y: x.copyto(y)),
        "forward": forward(work, buffers),
    }
    if work.group in ("grid", "cliff"):
        contestants["backward"], recorded = backward(work, buffers)
    if work.group in ("grid", "peers", "schedule", "tiny"):
        contestants["both"] = training_step(buffers, DropBlock(**work.options))
        contestants["copy both"] = training_step(buffers, gluon.nn.HybridLambda("identity"))
    if work.group == "grid" and p == 0.1:
        contestants["graph"] = graph_forward(buffers, DropBlock(**work.options))
        contestants["copy graph"] = graph_forward(buffers, gluon.nn.HybridLambda("identity"))
    if work.group == "schedule":
        contestants.update(scheduled_steps(work, buffers))
        contestants["halves"] = buffers.each(
            lambda x, y: mx.nd.DropblockDoMask(x, mx.nd.DropblockGenMask(x, **work.options), out=y)
        )
    if work.kind:
        contestants.update(other_kind(work, buffers))
    if work.group in ("peers", "tiny"):
        contestants["Dropout forward"] = buffers.each(lambda x, y: mx.nd.Dropout(x, p, out=y))
        contestants["Dropout both"] = training_step(buffers, gluon.nn.Dropout(p))
    if work.group == "peers" and (kind := gluoncv_dropblock(work.dtype)):
        peer = kind(p, work.options["block_size"], *work.shape[1:])
        contestants["GluonCV forward"] = buffers.each(lambda x, _: peer(x))
        contestants["GluonCV both"] = training_step(buffers, peer, hybridize=False)
    timings = race(contestants, mx.nd.waitall)

    for name in {"forward", "halves", "kind"} & contestants.keys():
        contestants[name].sweep()
        check(work, x, buffers.outputs[-1])
    if "backward" in contestants:
        contestants["backward"].sweep()
        check(work, x, recorded[-1], head)
    for name in {"both", "resting", "moving", "seeded", "kind fused"} & contestants.keys():
        check(work, x, contestants[name].sweep()[-1], head)
    data = mx.sym.var("x")
    symbols = {"ours": mx.sym.GPUDropblock(data, **work.options), "Dropout": mx.sym.Dropout(data)}
    kept = {name: kept_bytes(symbol, work) for name, symbol in symbols.items()}
    if WHY_PORTABLE:
        # On the portable path, MXNet keeps the operator's input and output too.
        kept["ours"] += 2 * work.bytes
    return timings, kept
