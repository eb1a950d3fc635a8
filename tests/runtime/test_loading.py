"""Loading the library: without the package, twice, across a fork and in threads."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from mxnet_dropblock import _patches
from mxnet_dropblock._runtime import environment

import mxnet as mx
import numpy as np
import pytest

from support.helpers import drop, run_python, run_script

DROPS = (
    "print((mx.nd.GPUDropblock(mx.nd.ones((8, 64, 32, 32)), mode='always').asnumpy() == 0).any())"
)


@pytest.mark.native
def test_the_library_works_without_the_package():
    script = f"""
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
mx.library.load("{environment.LIBRARY}", verbose=False)
{DROPS}
import mxnet_dropblock
{DROPS}
"""
    assert run_python("-c", script).stdout.split() == ["True", "True"]


def test_loading_again_does_no_harm():
    printed = run_script(f"""
        import importlib
        for _ in range(3):
            importlib.reload(mxnet_dropblock._runtime.library)
        mx.library.load(str(mxnet_dropblock._runtime.environment.LIBRARY), verbose=False)
        {DROPS}
        """)
    assert printed.split() == ["True"]


@pytest.mark.one_path
def test_a_missing_library_says_how_to_build_it(tmp_path):
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(environment.LIBRARY.parent, tmp_path / "mxnet_dropblock", ignore=ignored)
    script = f"import sys; sys.path.insert(0, '{tmp_path}'); import mxnet_dropblock"
    with pytest.raises(
        AssertionError, match=r"ImportError: .* has not been built: run pip install"
    ):
        run_python("-c", script)


@pytest.mark.parametrize("engine", ["ThreadedEnginePerDevice", "NaiveEngine"])
def test_a_forked_child_can_use_the_operator(engine):
    printed = run_script(
        f"""
        import os
        {DROPS}
        if os.fork() == 0:
            {DROPS}
            os._exit(0)
        os.wait()
        """,
        OMP_NUM_THREADS="2",
        MXNET_ENGINE_TYPE=engine,
        PYTHONUNBUFFERED="1",
    )
    assert printed.split() == ["True", "True"]


@pytest.mark.one_path
def test_importing_after_a_fork():
    script = f"""
import numpy, os; vars(numpy).setdefault("bool", bool)
import mxnet as mx
(mx.nd.ones((1000, 1000)) * 2).exp().wait_to_read()
if os.fork() == 0:
    import mxnet_dropblock
    {DROPS}
    os._exit(0)
os.wait()
"""
    variables = dict(OMP_NUM_THREADS="4", MXNET_ENGINE_TYPE="NaiveEngine", PYTHONUNBUFFERED="1")
    assert run_python("-c", script, environment=variables, timeout=60).stdout == "True\n"


@pytest.mark.one_path
def test_no_threads_are_made_for_each_call():
    printed = run_script(
        """
        import os
        x, w, seen = mx.nd.ones((16, 64, 14, 14)), mx.nd.ones((64, 64, 1, 1)), []
        for _ in range(20):
            y = mx.nd.GPUDropblock(x, 0.1, 7, "always")
            mx.nd.Convolution(y, w, kernel=(1, 1), num_filter=64, no_bias=True).wait_to_read()
            seen.append(set(os.listdir("/proc/self/task")))
        print(len(set.union(*seen) - set.union(*seen[:3])))
        """,
        OMP_NUM_THREADS="8",
        OMP_WAIT_POLICY="passive",
    )
    assert printed == "0\n"


def test_patching_again_changes_nothing():
    def patched():
        return mx.gluon.Block.load, mx.gluon.Trainer.__init__, mx.base._LIB.MXSymbolSaveToJSON

    before = patched()
    _patches.install()
    assert patched() == before


def test_threads_get_their_own_masks_and_scales(ctx):
    def work(seed):
        with mx.Context(ctx):
            return [drop((8, 64, 30, 30), p=0.3, seed=seed) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for seed, outputs in enumerate(pool.map(work, range(4))):
            assert (np.array(outputs) == drop((8, 64, 30, 30), p=0.3, seed=seed)).all()


def test_only_the_entry_points_are_exported():
    listing = subprocess.check_output(
        ["nm", "-D", "--defined-only", environment.LIBRARY], text=True
    )
    names = {line.split()[-1] for line in listing.splitlines()}
    assert {"initialize", "_opRegSize"} < names
    assert [
        n for n in names if not re.match("initialize$|_(op|part|pass|msg)[A-Z]|Dropblock", n)
    ] == []


def test_the_library_needs_neither_mxnet_nor_cuda_to_load():
    listing = subprocess.check_output(["readelf", "-d", environment.LIBRARY], text=True)
    needed = " ".join(re.findall(r"NEEDED.*\[(.*)\]", listing))
    assert "libc.so" in needed and not re.search("libcu|mxnet|python", needed)
