"""What the speed benchmarks' commands share. Import it before MXNet, as it sets the threads."""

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
    """The arguments, and the chosen ones of `workloads(device, shrink)`."""
    has_gpu = mx.runtime.Features().is_enabled("CUDA")
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu" if has_gpu else "cpu")
    parser.add_argument(
        "--output", type=Path, default=HERE.parents[1] / "docs/results", help="a folder"
    )
    parser.add_argument("--only", default="", help="a pattern for 'group label dtype'")
    parser.add_argument("--shrink", type=int, default=1, help="divide batch sizes by this")
    parser.add_argument(
        "--torch-python",
        default=sys.executable if importlib.util.find_spec("torch") else "",
        help="a command that starts a Python with PyTorch",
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
    """The rows, with what they were measured on."""
    hardware = _describe_device(device) + ", on the portable path" * bool(WHY_PORTABLE)
    versions = {"MXNet": mx.__version__}
    return {"device": device, "hardware": hardware, "versions": versions, "rows": rows}


def add_torch_peers(results: dict[str, Any], rows: list[Any], python: str) -> None:
    """Time PyTorch's peers on some of the results' rows, and put the timings into those."""
    if not python or not rows:
        return
    request = json.dumps({"device": results["device"], "workloads": rows})
    command = [*shlex.split(python), str(HERE / "torch_side.py")]
    reply = json.loads(subprocess.check_output(command, input=request, text=True))
    results["versions"].update(reply["versions"])
    for row, timings in zip(rows, reply["timings"]):
        row["timings"].update(timings)
