"""Time the DropBlock operator, and write the tables and the chart.

The operator is compared with a copy of the tensor, and with its peers, which are other
implementations of DropBlock and of dropout.
"""

from __future__ import annotations

import dataclasses
import json
import os

# By default MXNet has two GPU streams for operators and two for copies. Independent copies would
# then overlap each other, so each kind of work gets one stream.
os.environ["MXNET_GPU_WORKER_NTHREADS"] = os.environ["MXNET_GPU_COPY_NTHREADS"] = "1"
# MXNet waits for the device after each copy. Make it wait after each imperative backward too.
os.environ["MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN_BWD"] = "0"

import command

# isort: split
import mxnet as mx
from tqdm import tqdm

import mxnet_side
import report
import workloads


def main() -> None:
    args, chosen = command.parse_arguments(__doc__, workloads.all_workloads)
    rows = []
    with mx.Context(args.device) as ctx:
        for work in tqdm(chosen, unit="workload", disable=None):
            timings, kept = mxnet_side.measure(work)
            rows.append(
                {**dataclasses.asdict(work), "bytes": work.bytes, "timings": timings, "kept": kept}
            )
        steps = mxnet_side.time_schedule_steps()
        mxnet_side.allocate.cache_clear()
        mx.nd.waitall()
        ctx.empty_cache()
    results = {**command.results_of(args.device, rows), "schedule_steps": steps}
    peers = [row for row in rows if row["group"] == "peers"]
    command.add_torch_peers(results, peers, args.torch_python)
    (args.output / f"speed-{args.device}.json").write_text(json.dumps(results))
    print(report.write(results, args.output))


if __name__ == "__main__":
    main()
