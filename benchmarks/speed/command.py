"""The options and the handling of results that the speed benchmarks' scripts share.

Import this module before MXNet, because it sets OMP_NUM_THREADS.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any, Callable

os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))

from mxnet_dropblock._runtime.library import WHY_PORTABLE, native

import mxnet as mx

HERE = Path(__file__).resolve().parent


def parse_arguments(
    description: str, workloads: Callable[[str, int], list[Any]]
) -> tuple[Any, list[Any]]:
    """Returns the parsed arguments, and the workloads that --only selects.

    `workloads(device, shrink)` must return all the script's workloads.
    """
    has_gpu = mx.runtime.Features().is_enabled("CUDA")
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu" if has_gpu else "cpu")
    parser.add_argument(
        "--output",
        type=Path,
        default=HERE.parents[1] / "docs/results",
        help="the folder for the results",
    )
    parser.add_argument(
        "--only",
        default="",
        help="time only the workloads that match this regular expression. It is searched for in "
        "a workload's group, label and dtype, joined by spaces",
    )
    parser.add_argument("--shrink", type=int, default=1, help="divide batch sizes by this number")
    parser.add_argument(
        "--torch-python",
        default=sys.executable if importlib.util.find_spec("torch") else "",
        help="a command that starts a Python with PyTorch; give '' to skip PyTorch's timings",
    )
    args = parser.parse_args()
    if args.shrink < 1:
        parser.error(f"--shrink must be at least 1, got {args.shrink}")
    chosen = [
        work
        for work in workloads(args.device, args.shrink)
        if re.search(args.only, f"{work.group} {work.label} {work.dtype}")
    ]
    if not chosen:
        parser.error(f"--only {args.only} matches no workload")
    args.output.mkdir(parents=True, exist_ok=True)
    return args, chosen


def _describe_device(device: str) -> str:
    if device == "gpu":
        query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).strip().replace(", ", ", driver ")
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    threads, instructions = os.environ["OMP_NUM_THREADS"], native.DropblockCpuStrategy().decode()
    return (
        f"{model.group(1) if model else 'unknown CPU'}, OMP_NUM_THREADS={threads}, {instructions}"
    )


def results_of(device: str, rows: list[Any]) -> dict[str, Any]:
    """Returns a run's results: the rows, with the hardware and the versions that they came from."""
    hardware = _describe_device(device) + (", on the portable path" if WHY_PORTABLE else "")
    versions = {"MXNet": mx.__version__}
    return {"device": device, "hardware": hardware, "versions": versions, "rows": rows}


def add_torch_peers(results: dict[str, Any], rows: list[Any], python: str) -> None:
    """Times the peers in PyTorch on the workloads of `rows`, and adds the timings to those rows.

    A *peer* is another implementation of DropBlock or of dropout. `python` is the command that
    starts a Python with PyTorch. The peers' versions are added to `results`.
    """
    if not python or not rows:
        return
    request = json.dumps({"device": results["device"], "workloads": rows})
    command = [*shlex.split(python), str(HERE / "torch_side.py")]
    reply = json.loads(subprocess.check_output(command, input=request, text=True))
    results["versions"].update(reply["versions"])
    for row, timings in zip(rows, reply["timings"]):
        row["timings"].update(timings)
