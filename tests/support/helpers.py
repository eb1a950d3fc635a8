import collections
import contextlib
import functools
import io
import json
import os
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

from mxnet_dropblock import portable_symbol
from mxnet_dropblock._runtime.library import WHY_PORTABLE

import mxnet as mx
import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
GOLDEN = ROOT / "tests/golden"
DTYPES = ["float16", "float32", "float64"]
HYBRIDIZE_MODES = {
    "imperative": {"active": False},
    "dynamic": {},
    "static_alloc": {"static_alloc": True},
    "static_shape": {"static_alloc": True, "static_shape": True},
}


@functools.lru_cache(None)
def count_gpus():
    try:
        return mx.context.num_gpus()
    except mx.MXNetError:  # a CUDA build with no driver
        return 0


def gluoncv_module(name):
    return pytest.importorskip(f"gluoncv.{name}")


def noise(shape, dtype="float32", seed=0):
    """Values of both signs and none near zero, so that a zero can only be a dropped cell."""
    values = np.random.RandomState(seed).uniform(-1, 1, shape)
    return (values + np.sign(values)).astype(dtype)


def array(values, ctx=None):
    return mx.nd.array(values, ctx=ctx, dtype=values.dtype)


def drop(data, **options):
    """The output for a NumPy array, or for float32 ones of a shape, in training mode."""
    data = mx.nd.ones(data) if isinstance(data, tuple) else array(data)
    return in_training(functools.partial(mx.nd.GPUDropblock, **options), data)


def in_training(function, *inputs):
    with mx.autograd.train_mode():
        return function(*inputs).asnumpy()


def runnable(symbol):
    """A stored graph in the form that the path under test takes."""
    return portable_symbol(symbol) if WHY_PORTABLE else symbol


def import_golden(name, ctx):
    symbol = runnable(mx.sym.load(str(GOLDEN / f"{name}-symbol.json")))
    block = mx.gluon.SymbolBlock(symbol, mx.sym.var("data"))
    block.collect_params().load(str(GOLDEN / f"{name}-0000.params"), ctx)
    return block


def differentiate(function, data, head=None, train_mode=True):
    """The output and the input's gradient, as NumPy arrays."""
    x = array(data)
    x.attach_grad()
    with mx.autograd.record(train_mode=train_mode):
        y = function(x)
    y.backward(None if head is None else array(head), train_mode=train_mode)
    return y.asnumpy(), x.grad.asnumpy()


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    as_bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(
        actual.view(as_bits), np.ascontiguousarray(expected).view(as_bits)
    )


def assert_gradient_matches(data, output, head, gradient):
    """The gradient must have the mask and the scale that the output had."""
    assert 0 < (output == 0).mean() < 1
    np.testing.assert_allclose(gradient / head, output / data, rtol=1e-5, atol=0)


def code_blocks(page):
    """The language and the text of each."""
    return re.findall("^```(.*?)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


def pretend_installed(folder, name, version):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")


def python_path():
    folders = ROOT, ROOT / "tests", ROOT / "tests/support/startup", os.environ.get("PYTHONPATH", "")
    return os.pathsep.join(map(str, folders))


def run_python(*arguments, environment=None, timeout=600, folder=None):
    """Run Python on this checkout, require success, and return the finished process."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "PYTHONPATH": python_path(), **(environment or {})},
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process


def run_main(program, *arguments):
    """Like `run_python`, for a file or a module, but in this process, which has MXNet imported."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    is_file = isinstance(program, Path)
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(sys, "argv", [str(program), *map(str, arguments)])
        patch.syspath_prepend(program.parent if is_file else ROOT)
        # Blocks are numbered from 0, as in a new process: a Trainer orders its states by name.
        stack.enter_context(mx.name.NameManager())
        stack.enter_context(contextlib.redirect_stdout(out))
        stack.enter_context(contextlib.redirect_stderr(err))
        try:
            (runpy.run_path if is_file else runpy.run_module)(str(program), run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    assert not status, out.getvalue() + err.getvalue()
    return subprocess.CompletedProcess(sys.argv, 0, out.getvalue(), err.getvalue())


def run_script(source, **environment):
    """What a script prints in a new process that has imported the package, `mx` and `np`."""
    prelude = "import mxnet_dropblock, mxnet as mx, numpy as np\n"
    return run_python("-c", prelude + textwrap.dedent(source), environment=environment).stdout


def operators_in(call, folder):
    """Returns how many times each operator runs in a call. The profiler writes into `folder`."""
    mx.nd.waitall()
    mx.profiler.set_config(aggregate_stats=True, filename=str(folder / "profile.json"))
    mx.profiler.set_state("run")
    call()
    mx.nd.waitall()
    mx.profiler.set_state("stop")
    times = json.loads(mx.profiler.dumps(reset=True, format="json"))["Time"]["operator"]
    return collections.Counter({name: each["Count"] for name, each in times.items()})


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
