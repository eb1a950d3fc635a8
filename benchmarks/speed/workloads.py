"""The tensors, options and nets that the speed benchmarks time."""

from __future__ import annotations

import functools
import itertools
import math
import os
from dataclasses import dataclass, field
from typing import Any, Iterator

import numpy as np

# These shapes have their channels first. In float16, each tensor takes 100 to 125 MB. On the CPU
# the batches are a quarter as large.
SHAPES = [
    (256, 1024, 14, 14),
    (512, 2048, 7, 7),
    (1024, 256, 14, 14),
    (64, 256, 56, 56),
    (16, 256, 100, 152),
    (64, 256, 3200),
    (8, 128, 16, 56, 56),
]
PLANE = (1, 1, 2048, 2048)
TINY = (2, 4, 8, 8)
DTYPES = ("float32", "float16")
GROUPS = ("grid", "peers", "cliff", "kind", "schedule", "inference", "scaling", "tiny")
LAST_LAYOUTS = {3: "NWC", 4: "NHWC", 5: "NDHWC"}


@dataclass
class Workload:
    """A tensor and the options with which operators.py times the operator on that tensor."""

    group: str  # one of GROUPS
    label: str
    shape: tuple[int, ...]
    dtype: str
    options: dict[str, Any] = field(default_factory=dict)
    # If this is "fixed" or "changing", the operator reads its rate from an array (`use_rate=True`).
    # A "changing" rate differs from one call to the next.
    rate_array: str = ""
    offset: int = 0  # Each tensor begins this many cells after the start of its allocation.
    # These options select another kind of block, which is timed beside the default kind. They drop
    # about the same fraction of the cells as `options` do.
    kind: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.options = {"p": 0.1, "block_size": 7, **self.options}

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.cells * np.dtype(self.dtype).itemsize


# This table gives the usual nets of trunks.py their batch sizes on a GPU, one for each of DTYPES.
# With smaller batches, a step's time would measure the host and not the GPU.
USUAL_BATCHES = {
    "ResNet-50 v1": (128, 128),
    "ResNet-50 v2": (128, 256),
    "ResNeXt-50": (128, 256),
    "DarkNet-53": (128, 192),
    "DenseNet-121": (128, 256),
    "MobileNet v1": (256, 384),
    "MobileNet v2": (256, 384),
    "VGG-16": (128, 256),
}
USUAL_NETS = tuple(USUAL_BATCHES)


@dataclass
class Network:
    """A net and its input, which networks.py or steps.py times."""

    # The group is "network" for a net in a static graph, "dynamic" for a net without static_alloc,
    # "pattern" for a ResNet's pointwise work alone, or "step" for a net at MXNet's defaults.
    group: str
    label: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    block_size: int = 7
    has_peers: bool = False  # whether other implementations of DropBlock are timed in this net too
    rounds: int = 7


def label(shape: tuple[int, ...]) -> str:
    return "\N{MULTIPLICATION SIGN}".join(map(str, shape))


def grid(shapes: list[tuple[int, ...]]) -> Iterator[Workload]:
    for shape, dtype, last, p, block_size in itertools.product(
        shapes, DTYPES, (False, True), (0.1, 0.5), (7, 3)
    ):
        options = {"p": p, "block_size": block_size}
        if last:
            options["layout"] = LAST_LAYOUTS[len(shape)]
        stored = (shape[0], *shape[2:], shape[1]) if last else shape
        yield Workload("grid", label(shape), stored, dtype, options)


def cliffs(shape: tuple[int, ...], dtype: str) -> Iterator[Workload]:
    """Yields the hard cases, whose options or shapes could make the operator much slower."""
    side = math.isqrt(math.prod(shape))
    odd = (shape[0] + 1, 1023, 13, 15)
    for name, options in {
        "block 1": {"block_size": 1},
        "block 1, p 0.3": {"block_size": 1, "p": 0.3},
        "block 1, p 0.5": {"block_size": 1, "p": 0.5},
        "shared over the batch": {"axes": (0,)},
        "shared over channels": {"axes": (1,)},
        "shared over each plane": {"axes": (2, 3)},
        "scaled per sample": {"normalize": "sample"},
    }.items():
        yield Workload("cliff", name, shape, dtype, options)
    yield Workload("cliff", "odd sizes", odd, dtype)
    yield Workload(
        "cliff", "odd sizes, channels last", (odd[0], 13, 15, 1023), dtype, {"layout": "NHWC"}
    )
    yield Workload("cliff", "unaligned slices", shape, dtype, offset=1)
    yield Workload("cliff", "rate from an array", shape, dtype, rate_array="fixed")
    yield Workload("cliff", "a new rate each call", shape, dtype, rate_array="changing")
    yield Workload("cliff", "one huge plane", (1, 1, side, side), dtype)


def kinds(small: tuple[int, ...], large: tuple[int, ...], dtype: str) -> Iterator[Workload]:
    """Yields the workloads that compare other kinds of block with the default kind.

    The shape `small` must have maps of 14x14, and the shape `large` must have maps of 56x56.
    """
    for (shape, block), edges in itertools.product(
        [(small, 7), (small, 3), (large, 7)], ("centered", "uniform")
    ):
        options = {"p": 0.1, "block_size": block}
        name = f"edges {edges}, block {block}, {label(shape)}"
        yield Workload("kind", name, shape, dtype, options, kind={**options, "edges": edges})
    fraction = {"p": 0.1, "block_fraction": 0.5}
    yield Workload("kind", f"block_fraction 0.5, {label(small)}", small, dtype, kind=fraction)
    for shape, block, count, p in [(small, 7, 1, 0.25), (small, 3, 2, 0.09), (large, 7, 7, 0.1)]:
        name = f"count {count}, block {block}, {label(shape)}"
        options, counted = {"p": p, "block_size": block}, {"count": count, "block_size": block}
        yield Workload("kind", name, shape, dtype, options, kind=counted)


def all_workloads(device: str, shrink: int = 1) -> list[Workload]:
    divisor = shrink * (1 if device == "gpu" else 4)
    shapes = [(max(batch // divisor, 1), *rest) for batch, *rest in SHAPES]
    batch, *sample = shapes[0]
    half = (max(batch // 2, 1), *sample)
    workloads = [*grid([*shapes, PLANE])]
    workloads += [Workload("grid", label(half), half, "float32", {"block_size": b}) for b in (7, 3)]
    for dtype in DTYPES:
        for shape in (half, shapes[0], shapes[1], shapes[3]):
            workloads.append(Workload("peers", label(shape), shape, dtype))
        workloads += [Workload("schedule", label(s), s, dtype) for s in (shapes[0], shapes[1])]
        workloads += [*cliffs(shapes[0], dtype), *kinds(shapes[0], shapes[3], dtype)]
        workloads.append(Workload("inference", "outside training", shapes[0], dtype))
    for name, shape in {
        "base": half,
        "batch": (10 * half[0], *sample),
        "plane": (*half[:2], 2 * sample[1], 5 * sample[2]),
    }.items():
        workloads.append(Workload("scaling", name, shape, "float32"))
    return [*workloads, Workload("tiny", label(TINY), TINY, "float32", {"block_size": 3})]


def all_networks(device: str, shrink: int = 1) -> list[Network]:
    def batch(size: int, *sample: int) -> tuple[int, ...]:
        return max(size // shrink, 1), *sample

    if device == "cpu":
        threads = min(int(os.environ["OMP_NUM_THREADS"]), 16)
        images = batch(threads, 3, 224, 224)
        # Fewer threads get more rounds, because a few cores of a shared machine are disturbed far
        # more than a whole machine is.
        network = functools.partial(
            Network, "network", rounds=max(max(90 // threads, 7) // shrink, 3)
        )
        return [
            *(network(name, images, has_peers=name == USUAL_NETS[0]) for name in USUAL_NETS),
            network("eight convolutions", batch(16, 64, 14, 14), block_size=3),
        ]
    networks = [
        Network("network", name, batch(size, 3, 224, 224), dtype, has_peers=name == USUAL_NETS[0])
        for name, sizes in USUAL_BATCHES.items()
        for dtype, size in zip(DTYPES, sizes)
    ]
    networks += [
        Network("network", "ArcFace ResNet-50", batch(256, 3, 112, 112), "float16"),
        Network("network", "EfficientNet-B0", batch(256, 3, 224, 224), "float16"),
        Network("dynamic", "ResNet-50 v1", batch(256, 3, 224, 224), "float16"),
    ]
    networks.append(Network("network", "ResNet-34", batch(128, 3, 32, 32), block_size=3))
    for name, (dtype, size) in itertools.product(
        ("ReLU", "addition and ReLU"), zip(DTYPES, (128, 256))
    ):
        networks.append(Network("pattern", name, batch(size, 1024, 14, 14), dtype))
    return networks


def all_steps(device: str, shrink: int = 1) -> list[Network]:
    """Returns the nets that steps.py times, with batch sizes that are usual in training.

    On a CPU the batches are a quarter as large as on a GPU.
    """
    sizes = {**dict.fromkeys(USUAL_NETS, 32), "ResNet-18 v2": 64, "CIFAR ResNet-56": 128}
    sizes.update(
        dict.fromkeys(["ResNet-50 v1", "ResNet-50 v2", "MobileNet v1", "MobileNet v2"], 64)
    )
    divisor, dtypes = (shrink, DTYPES) if device == "gpu" else (4 * shrink, DTYPES[:1])
    steps = []
    for (name, size), dtype in itertools.product(sizes.items(), dtypes):
        side = 32 if "CIFAR" in name else 224
        shape = max(size // divisor, 1), 3, side, side
        steps.append(Network("step", name, shape, dtype, rounds=max(20 // shrink, 3)))
    return steps
