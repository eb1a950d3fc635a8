"""Runs the accuracy study, which is in the folder accuracy_study. See --help."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples"))
# More worker threads let several training runs overlap on one GPU. The large bulk size makes MXNet
# wait for the GPU less often.
os.environ.setdefault("MXNET_GPU_WORKER_NTHREADS", "8")
os.environ.setdefault("MXNET_EXEC_BULK_EXEC_MAX_NODE_TRAIN", "1000")

from accuracy_study.study import main

main()
