"""Time DropBlock beside a copy and beside its peers, and write the tables and the chart."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

# With MXNet's two streams for each kind of work, independent copies would overlap each other.
os.environ["MXNET_GPU_WORKER_NTHREADS"] = os.environ["MXNET_GPU_COPY_NTHREADS"] = "1"
# MXNet waits for the device after each copy. Make it wait after each imperative backward too.
os.environ["MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_BWD"] = "0"
os.environ.setdefault("OMP_NUM_THREADS", str(len(os.sched_getaffinity(0))))

from mxnet_dropblock._runtime.library import WHY_PORTABLE, native

import mxnet as mx
from tqdm import tqdm

import mxnet_side
import report
import workloads

HERE = Path(__file__).resolve().parent


def describe_hardware(device: str) -> str:
    if device == "gpu":
        query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        return subprocess.check_output(query, text=True).strip().replace(", ", ", driver ")
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    threads, instructions = os.environ["OMP_NUM_THREADS"], native.DropblockCpuStrategy().decode()
    return (
        f"{model.group(1) if model else 'unknown CPU'}, OMP_NUM_THREADS={threads}, {instructions}"
    )


def add_torch_peers(results: dict[str, Any], python: str) -> None:
    rows = [row for row in results["rows"] if row["group"] == "peers"]
    request = json.dumps({"device": results["device"], "workloads": rows})
    command = [*shlex.split(python), str(HERE / "torch_side.py")]
    reply = json.loads(subprocess.check_output(command, input=request, text=True))
    results["versions"].update(reply["versions"])
    for row, timings in zip(rows, reply["timings"]):
        row["timings"].update(timings)


def main() -> None:
    has_gpu = mx.runtime.Features().is_enabled("CUDA")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="gpu" if has_gpu else "cpu")
    parser.add_argument("--output", type=Path, default=HERE.parent / "docs", help="a folder")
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
        for work in workloads.all_workloads(args.device, args.shrink)
        if re.search(args.only, f"{work.group} {work.label} {work.dtype}")
    ]
    if not chosen:
        parser.error(f"--only {args.only} matches no workload")

    rows = []
    with mx.Context(args.device) as ctx:
        for work in tqdm(chosen, unit="workload"):
            timings, kept = mxnet_side.measure(work)
            rows.append(
                {**dataclasses.asdict(work), "bytes": work.bytes, "timings": timings, "kept": kept}
            )
        steps = mxnet_side.time_schedule_steps()
        mxnet_side.allocate.cache_clear()
        mx.nd.waitall()
        ctx.empty_cache()
    results = {
        "device": args.device,
        "hardware": describe_hardware(args.device) + ", on the portable path" * bool(WHY_PORTABLE),
        "versions": {"MXNet": mx.__version__},
        "rows": rows,
        "schedule_steps": steps,
    }
    if args.torch_python:
        add_torch_peers(results, args.torch_python)
    args.output.mkdir(parents=True, exist_ok=True)
    (args.output / f"speed-{args.device}.json").write_text(json.dumps(results))
    print(report.write(results, args.output))


if __name__ == "__main__":
    main()
