"""Two workers on this machine, under the real launchers."""

import importlib.util
import json
import shutil
import sys
from pathlib import Path

import mxnet as mx
import pytest

from support import worker
from support.helpers import run_python

pytestmark = [pytest.mark.slow, pytest.mark.one_path]
LAUNCH_PY = f"""
import runpy, threading
from dmlc_tracker import tracker
threading.Thread.isAlive = threading.Thread.is_alive  # which Python 3.9 removed
tracker.get_host_ip = lambda _: "127.0.0.1"
runpy.run_path("{Path(mx.__file__).parent}/tools/launch.py", run_name="__main__")
"""
PROGRAM = "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])"
HOROVODRUN = "-m", "horovod.runner.launch", "-np", 2, "-H", "127.0.0.1:2"
# The launcher as arguments for Python, and how the workers exchange gradients.
LAUNCHERS = {
    "launch.py": (("-c", LAUNCH_PY, "-n", 2, "-s", 1, "--launcher", "local"), "kvstore"),
    "mpirun": ((*PROGRAM, "mpirun", "-n", 2), "mpi"),
    "horovodrun-gloo": ((*HOROVODRUN, "--gloo"), "horovod"),
    "horovodrun-mpi": ((*HOROVODRUN, "--mpi"), "horovod"),
}
ENVIRONMENT = {
    "DMLC_NODE_HOST": "127.0.0.1",
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
}


@pytest.mark.parametrize("name", LAUNCHERS)
def test_workers_have_their_own_masks_and_one_ramp_and_resume(tmp_path, name):
    launcher, exchange = LAUNCHERS[name]
    if "mpi" in name and not shutil.which("mpirun"):
        pytest.skip("there is no mpirun here")
    if exchange == "horovod" and not importlib.util.find_spec("horovod"):
        pytest.skip("Horovod is not installed")

    def train_from(step):
        command = sys.executable, worker.__file__, exchange, tmp_path, step
        run_python(*launcher, *command, environment=ENVIRONMENT, timeout=120)
        return [json.loads((tmp_path / f"{step}-{rank}.json").read_text()) for rank in (0, 1)]

    unbroken, resumed = train_from(0), train_from(worker.SAVED_STEP)
    assert len({each["weights"] for each in unbroken[0]}) == worker.STEPS
    for step, (first, second) in enumerate(zip(*unbroken)):
        assert first["rate"] == second["rate"] == 0.5 * step / worker.STEPS
        assert first["weights"] == second["weights"]
        assert (first["mask"] != second["mask"]) == (step > 0)
    assert resumed == [seen[worker.SAVED_STEP :] for seen in unbroken]
