"""Timing that is fair to the contestants. It imports no framework, so that all can share it."""

from __future__ import annotations

import math
import random
import time
from typing import Any, Callable, Dict, List, NamedTuple

import numpy as np

Quartiles = List[float]  # microseconds a call: lower quartile, median, upper quartile
Timings = Dict[str, Quartiles]

ROUNDS = 7
SLOW_ROUNDS, SLOW_FACTOR = 3, 40  # fewer rounds where one sweep is this many times too long
MOST_ROUNDS_FACTOR = 4
ROUND_SECONDS = 0.012  # long enough that the first call's start and the last wait hardly count
NETWORK_ROUND_SECONDS = 0.1
# Inputs and outputs together. Twice the largest cache measured on.
WORKING_SET_BYTES = 512 << 20
MOST_BUFFERS = 32
CLIPPED_PERCENT = 5  # at each end, since a stall can take many steps' time


class Contestant(NamedTuple):
    sweep: Callable[[], object]  # queues one call on each buffer, and does not wait
    calls: int


def count_buffers(tensor_bytes: int) -> int:
    """How many tensors to take turns with, so that none is still cached when its turn comes."""
    return min(max(math.ceil(WORKING_SET_BYTES / 2 / tensor_bytes), 2), MOST_BUFFERS)


def race(
    contestants: dict[str, Contestant],
    wait: Callable[[], object],
    round_seconds: float = ROUND_SECONDS,
    rounds: int = ROUNDS,
    is_settled: Callable[[Timings], bool] = lambda timings: True,
) -> Timings:
    """Time the contestants in alternating rounds, so that a noisy spell hits all of them.

    Rounds are added, up to MOST_ROUNDS_FACTOR times as many, until `is_settled` holds.
    """

    def run(contestant: Contestant, sweeps: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(sweeps):
            contestant.sweep()
        wait()
        return time.perf_counter() - start

    seconds = {}
    for name, contestant in contestants.items():
        run(contestant, 1)  # builds graphs, and fills memory pools
        seconds[name] = run(contestant, 1)
    samples: dict[str, list[float]] = {name: [] for name in contestants}
    for number in range(MOST_ROUNDS_FACTOR * rounds):
        for name, contestant in contestants.items():
            if number < SLOW_ROUNDS or seconds[name] < SLOW_FACTOR * round_seconds:
                sweeps = math.ceil(round_seconds / seconds[name])
                samples[name].append(run(contestant, sweeps) / sweeps / contestant.calls)
        if number + 1 < rounds:
            continue
        timings = {
            name: (1e6 * np.percentile(times, [25, 50, 75])).tolist()
            for name, times in samples.items()
        }
        if is_settled(timings):
            break
    return timings


def take_turns(
    steps: list[Callable[[], object]], wait: Callable[[], object], rounds: int, seconds: float
) -> np.ndarray:
    """Each step's seconds in each round, for at least so many rounds and so long.

    A host's speed drifts within a second, so the turns are single steps, in a random order.
    """
    for step in 2 * steps:  # builds graphs, and fills memory pools
        step()
        wait()
    times: list[np.ndarray] = []
    end, order = time.perf_counter() + seconds, random.Random(0)
    while len(times) < rounds or time.perf_counter() < end:
        times.append(np.empty(len(steps)))
        for at in order.sample(range(len(steps)), len(steps)):
            start = time.perf_counter()
            steps[at]()
            wait()
            times[-1][at] = time.perf_counter() - start
    return np.array(times)


def compare(times: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    """Their ratio within a round, as a geometric mean. Both are of shape (rounds, copies)."""
    logs = np.log(times) - np.log(baseline).mean(axis=1, keepdims=True)
    logs = logs.clip(*np.percentile(logs, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT], axis=0))
    return {
        "mean": np.exp(logs.mean()).round(4),
        "error": (logs.mean(axis=1).std(ddof=1) / math.sqrt(len(logs))).round(4),
        "copies": np.exp(logs.mean(axis=0)).round(4).tolist(),
    }
