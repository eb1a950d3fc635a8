"""Loading the library: into MXNet builds known and unknown, twice, across a fork and in threads."""

import ctypes
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from mxnet_dropblock import _library

import mxnet as mx
import numpy as np
import pytest

from helpers import drop, run_python, run_script

DROPS = (
    "print((mx.nd.GPUDropblock(mx.nd.ones((8, 64, 32, 32)), mode='always').asnumpy() == 0).any())"
)


def test_an_unknown_build_is_refused_before_anything_is_registered(tmp_path):
    real = Path(mx.libinfo.find_lib_path()[0])
    forged = tmp_path / real.name
    forged.write_bytes(real.read_bytes().replace(b"GCC: (GNU) 4.8.5", b"GCC: (GNU) 9.4.0"))
    script = f"""
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
try:
    import mxnet_dropblock
except ImportError as error:
    print(error)
try:
    mx.library.load("{_library._PATH}")
except mx.MXNetError as error:
    print(error)
print(hasattr(mx.nd, "GPUDropblock"), mx.nd.ones(3).sum().asscalar())
"""
    for dependency in real.parent.glob("lib*.so.*"):
        (tmp_path / dependency.name).symlink_to(dependency)
    printed = run_python("-c", script, environment={"MXNET_LIBRARY_PATH": str(forged)}).stdout
    forged.unlink()
    assert printed.count("but this MXNet was built by GCC: (GNU) 9.4.0") == 2
    assert printed.endswith("False 3.0\n")


def test_the_library_works_without_the_package():
    script = f"""
import numpy; vars(numpy).setdefault("bool", bool)
import mxnet as mx
mx.library.load("{_library._PATH}", verbose=False)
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
        mx.library.load(str(mxnet_dropblock._library._PATH), verbose=False)
        {DROPS}
        """)
    assert printed.split() == ["True"]


def test_a_missing_library_says_how_to_build_it(tmp_path):
    ignored = shutil.ignore_patterns("*.so")
    shutil.copytree(_library._PATH.parent, tmp_path / "mxnet_dropblock", ignore=ignored)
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
    library = ctypes.CDLL(str(_library._PATH))
    assert hasattr(library, "_opRegSize") and not hasattr(library, "cudaLaunchKernel")
