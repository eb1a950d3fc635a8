"""Loading the library: without the package, twice, across a fork and in threads."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

from mxnet_dropblock import _environment

import mxnet as mx
import numpy as np
import pytest

from helpers import drop, run_python, run_script

DROPS = (
    "print((mx.nd.GPUDropblock(mx.nd.ones((8, 64, 32, 32)), mode='always').asnumpy() == 0).any())"
)


@pytest.mark.native
def test_the_library_works_without_the_package():
    script = f"""
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
mx.library.load("{_environment.LIBRARY}", verbose=False)
{DROPS}
import mxnet_dropblock
{DROPS}
"""
    assert run_python("-c", script).stdout.split() == ["True", "True"]


def test_loading_again_does_no_harm():
    printed = run_script(f"""
        import importlib
        for _ in range(3):
            importlib.reload(mxnet_dropblock._library)
        mx.library.load(str(mxnet_dropblock._environment.LIBRARY), verbose=False)
        {DROPS}
        """)
    assert printed.split() == ["True"]


def test_a_missing_library_says_how_to_build_it(tmp_path):
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(_environment.LIBRARY.parent, tmp_path / "mxnet_dropblock", ignore=ignored)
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


def test_threads_get_their_own_masks_and_scales(ctx):
    def work(seed):
        with mx.Context(ctx):
            return [drop((8, 64, 30, 30), p=0.3, seed=seed) for _ in range(20)]

    with ThreadPoolExecutor(4) as pool:
        for seed, outputs in enumerate(pool.map(work, range(4))):
            assert (np.array(outputs) == drop((8, 64, 30, 30), p=0.3, seed=seed)).all()


def test_only_the_entry_points_are_exported():
    listing = subprocess.check_output(
        ["nm", "-D", "--defined-only", _environment.LIBRARY], text=True
    )
    names = {line.split()[-1] for line in listing.splitlines()}
    assert {"initialize", "_opRegSize"} < names
    assert [
        n for n in names if not re.match("initialize$|_(op|part|pass|msg)[A-Z]|Dropblock", n)
    ] == []


def test_the_library_needs_neither_mxnet_nor_cuda_to_load():
    listing = subprocess.check_output(["readelf", "-d", _environment.LIBRARY], text=True)
    needed = " ".join(re.findall(r"NEEDED.*\[(.*)\]", listing))
    assert "libc.so" in needed and not re.search("libcu|mxnet|python", needed)
