import contextlib
import functools
import importlib
import os
import sys

import mxnet_dropblock  # noqa: F401
from mxnet_dropblock._runtime.library import WHY_PORTABLE, native

import mxnet as mx
import pytest

from support.helpers import HYBRIDIZE_MODES, ROOT, count_gpus, python_path

ON_GPU = functools.partial(pytest.param, marks=pytest.mark.gpu)
ONE_PATH = pytest.mark.one_path  # both paths run the same kernels
STRATEGIES = [
    ("cpu", "avx2"),
    pytest.param(("cpu", "scalar"), marks=ONE_PATH),
    ON_GPU(("gpu", "auto")),
    *(
        pytest.param(("gpu", name), marks=[pytest.mark.gpu, ONE_PATH])
        for name in ("serial", "small-tiles", "little-memory", "two-launches")
    ),
]


def pytest_collection_modifyitems(config, items):
    if WHY_PORTABLE:
        left_out = [item for item in items if item.get_closest_marker("one_path")]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if not item.get_closest_marker("one_path")]


def pytest_runtest_setup(item):
    if WHY_PORTABLE and item.get_closest_marker("native"):
        pytest.skip("needs the full registration")


@pytest.fixture(autouse=True)
def _drained_engine():
    """oneDNN reads the environment on MXNet's threads, and pytest changes it between tests."""
    yield
    with contextlib.suppress(mx.MXNetError):  # from a call that the test made fail
        mx.nd.waitall()


def context_or_skip(device):
    if device == "gpu" and not count_gpus():
        pytest.skip("MXNet has no GPU here")
    return mx.Context(device)


@pytest.fixture(params=["cpu", ON_GPU("gpu")])
def ctx(request):
    """Runs the test on each device, as the default context, from a fixed seed."""
    with context_or_skip(request.param) as context:
        mx.random.seed(0)
        yield context
        mx.nd.waitall()


@pytest.fixture
def steady_generator(ctx):
    """For tests that a call which draws nothing leaves the next draw as it was."""
    has_several = ctx.device_type == "gpu" and os.environ.get("MXNET_GPU_PARALLEL_RAND_COPY") != "1"
    if WHY_PORTABLE and has_several:
        pytest.skip("each portable call takes the next generator: MXNET_GPU_PARALLEL_RAND_COPY=1")


@pytest.fixture(params=STRATEGIES, ids="-".join)
def every_strategy(request):
    """Runs the test with each CPU instruction set and each GPU strategy."""
    device, name = request.param
    with context_or_skip(device) as context:
        if not native.DropblockForceStrategy(device == "gpu", name.encode()):
            assert name == "avx2", "the library was built without CUDA"
            pytest.skip("this processor has no AVX2")
        yield context
        mx.nd.waitall()
        native.DropblockForceStrategy(device == "gpu", b"auto")


@pytest.fixture(params=HYBRIDIZE_MODES)
def hybridize(request):
    """A function that puts a block into each way of running it."""

    def apply(block):
        block.hybridize(**HYBRIDIZE_MODES[request.param])
        return block

    return apply


@pytest.fixture
def run_on_workers(monkeypatch, capfd):
    """A function that runs a program on two workers of a kvstore, and returns what they print."""
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setenv("PYTHONPATH", python_path())

    def run(*command):
        monkeypatch.setattr(sys, "argv", list(map(str, command)))
        importlib.import_module("distributed").launch(workers=2, seconds=200)
        return capfd.readouterr().out

    return run
