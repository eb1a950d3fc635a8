"""Times several pieces of code in turn, so that the machine's noise affects them alike.

This module imports no framework, so that the benchmarks of MXNet and of PyTorch can both use it.
"""

from __future__ import annotations

import math
import random
import time
from typing import Any, Callable, Dict, List, NamedTuple

import numpy as np

Quartiles = List[float]  # the lower quartile, median and upper quartile of a call's microseconds
Timings = Dict[str, Quartiles]

ROUNDS = 7
# A contestant gets only SLOW_ROUNDS rounds if one sweep takes SLOW_FACTOR times as long as a round
# is meant to take.
SLOW_ROUNDS, SLOW_FACTOR = 3, 40
MOST_ROUNDS_FACTOR = 4
# A round is long enough that the start of its first call and the wait at its end hardly count.
ROUND_SECONDS = 0.012
NETWORK_ROUND_SECONDS = 0.1
# The inputs and outputs together take this much memory. It is twice the largest cache of any
# machine on which we measured.
WORKING_SET_BYTES = 512 << 20
MOST_BUFFERS = 32
# `compare` clips this percentage of the ratios at each end, since one stall can last many steps.
CLIPPED_PERCENT = 5


class Contestant(NamedTuple):
    """A piece of code to be timed.

    Its function `sweep` queues one call on each of its buffers, and does not wait for the calls.
    """

    sweep: Callable[[], object]
    calls: int  # the number of calls in a sweep


def count_buffers(tensor_bytes: int) -> int:
    """Returns how many tensors to use in turn, so that each leaves the cache between its turns."""
    return min(max(math.ceil(WORKING_SET_BYTES / 2 / tensor_bytes), 2), MOST_BUFFERS)


def race(
    contestants: dict[str, Contestant],
    wait: Callable[[], object],
    round_seconds: float = ROUND_SECONDS,
    rounds: int = ROUNDS,
    is_settled: Callable[[Timings], bool] = lambda timings: True,
) -> Timings:
    """Times the contestants in alternating rounds, so that a noisy spell hits all of them.

    `wait` must block until all queued calls have finished. After `rounds` rounds, more are added
    until `is_settled` accepts the timings, up to MOST_ROUNDS_FACTOR times `rounds` in all.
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
        run(contestant, 1)  # This untimed sweep builds graphs and fills memory pools.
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
    """Returns the seconds that each step took in each round, with the shape (rounds, steps).

    It runs at least `rounds` rounds, and for at least `seconds`. The host's speed drifts within a
    second, so a round runs each step only once, in a random order.
    """
    for step in 2 * steps:  # These untimed steps build graphs and fill memory pools.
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
    """Returns the geometric mean of the ratios of `times` to `baseline` in the same round.

    Both arrays have the shape (rounds, copies), with a column for each copy of a net. The result
    also holds the standard error over the rounds, and the mean of each copy.
    """
    logs = np.log(times) - np.log(baseline).mean(axis=1, keepdims=True)
    logs = logs.clip(*np.percentile(logs, [CLIPPED_PERCENT, 100 - CLIPPED_PERCENT], axis=0))
    return {
        "mean": np.exp(logs.mean()).round(4),
        "error": (logs.mean(axis=1).std(ddof=1) / math.sqrt(len(logs))).round(4),
        "copies": np.exp(logs.mean(axis=0)).round(4).tolist(),
    }
