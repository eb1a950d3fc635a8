"""What the build does with an nvcc that it cannot use, and when make builds."""

import os
import shutil
import subprocess
import sys

import pytest

from support.helpers import ROOT

pytestmark = pytest.mark.one_path
# The answers of a sound nvcc, after a case for the one that goes wrong.
NVCC = """#!/bin/sh
case "$*" in
    {}
    -V) echo "Cuda compilation tools, release 12.4, V12.4.131" ;;
    --list-gpu-arch) echo compute_80 ;;
esac
"""
BAD_NVCCS = {
    "too old: it is from CUDA 10.2": NVCC.format("-V) echo release 10.2, V10.2.89 ;;"),
    "too old: it is from CUDA 11.1": NVCC.format("-V) echo release 11.1, V11.1.105 ;;"),
    "does not start: Exec format error": "not a program",
    "version, with status 127:\nno libnvvm": NVCC.format("-V) echo no libnvvm >&2; exit 127 ;;"),
    "names no release in its version, 'hello'": NVCC.format("-V) echo hello ;;"),
    "failed to list its architectures": NVCC.format("--list-gpu-arch) exit 1 ;;"),
    "but ['compute_35']": NVCC.format("--list-gpu-arch) echo compute_35 ;;"),
    "failed to name its libraries": NVCC.format("--dryrun*) exit 1 ;;"),
    "kernels.cu, with status 1:\nunsupported GNU version": NVCC.format(
        "*.cu*) echo unsupported GNU version >&2; exit 1 ;;"
    ),
}


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The real build files, over empty sources, so that a build takes no time."""
    for folder in ("bin", "mxnet_dropblock", "src/cuda", "src/mxnet"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("Makefile", "README.md", "pyproject.toml", "setup.py", "src/mxnet/exports.map"):
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "mxnet_dropblock/__init__.py", tmp_path / "mxnet_dropblock")  # the version
    for name in ("src/cuda/kernels.cu", "src/library.cc"):
        (tmp_path / name).touch()
    for name in ("DROPBLOCK_CUDA", "DROPBLOCK_CUDA_ARCHS", "MAKEFLAGS", "MXNET", "CC", "CXX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.mark.parametrize("cause", BAD_NVCCS)
def test_a_bad_nvcc_is_named_with_the_cause_and_the_remedy(project, cause):
    write_program(project / "bin/nvcc", BAD_NVCCS[cause])
    command = [sys.executable, "setup.py", "build_ext"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1 and "Traceback" not in process.stderr
    assert f"{project}/bin/nvcc" in process.stderr and cause in process.stderr
    assert "DROPBLOCK_CUDA=0" in process.stderr.splitlines()[-1]


@pytest.mark.parametrize("command", ["{}", "env {} -g0"])
def test_nvcc_gets_the_compiler_that_cxx_names(project, monkeypatch, command):
    write_program(project / "bin/nvcc", NVCC.format('*.cu*) echo "$*" >&2; exit 1 ;;'))
    (project / "bin/old-g++").symlink_to(shutil.which("g++"))
    monkeypatch.setenv("CXX", command.format("old-g++"))
    process = subprocess.run([sys.executable, "setup.py", "build_ext"], capture_output=True)
    assert b" -ccbin old-g++ " in process.stderr


def test_make_builds_cuda_code_on_request_or_for_a_gpu_build_of_mxnet(project):
    def make(*settings):
        command = ["make", "mxnet_dropblock/libdropblock.so", *settings]
        process = subprocess.run(command, capture_output=True, text=True)
        if "is too old" in process.stderr:
            return "used nvcc"
        assert process.returncode == 0, process.stderr
        return f"built {process.stdout.count('building for the CPU only')}"

    write_program(project / "bin/nvcc", NVCC.format("-V) echo release 10.2 ;;"))
    (project / ".venv/bin").mkdir(parents=True)
    write_program(project / ".venv/bin/python", f'#!/bin/sh\nexec "{sys.executable}" "$@"')
    (project / ".venv/cpu.installed").touch()
    assert [make(), make(), make("DROPBLOCK_CUDA=0")] == ["built 1", "built 0", "built 0"]
    assert make("DROPBLOCK_CUDA=1") == make("DROPBLOCK_CUDA_ARCHS=80") == "used nvcc"
    (project / ".venv/cu112.installed").touch()
    assert make("MXNET=cu112") == "used nvcc"
    assert make("MXNET=cu112", "DROPBLOCK_CUDA=0") == "built 1"
