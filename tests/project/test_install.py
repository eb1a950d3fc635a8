"""Installing into clean environments outside the checkout. `make test-install` runs these."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.helpers import ROOT, code_blocks, pretend_installed

pytestmark = pytest.mark.install
FIRST_BLOCK = dict(reversed(code_blocks(ROOT / "README.md")))
# The README's example calls the layer and the operator, and the one in jobs.md trains a net.
EXAMPLES = FIRST_BLOCK["python"] + dict(reversed(code_blocks(ROOT / "docs/jobs.md")))["python"]
PYTHONS = ["python3.8", "python3.11", "python3.12"]
THIS_PYTHON = "python{}.{}".format(*sys.version_info)


def run(*command, **options):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment["PIP_COMPILE"] = "0"  # most of what is installed is never imported
    for variable, compiler in (("CC", "gcc"), ("CXX", "g++")):
        environment[variable] = (
            f"{ROOT}/tests/support/cached-compiler {ROOT}/build/objects {compiler}"
        )
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def succeed(*command, **options):
    process = run(*command, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def make_environment(name, folder):
    from_pyenv = (
        Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser().glob(f"versions/*/bin/{name}")
    )
    for python in filter(None, [shutil.which(name), *from_pyenv]):
        if run(python, "-m", "venv", folder / "venv").returncode == 0:
            return folder / "venv/bin/python"
    pytest.skip(f"there is no {name} here")


def pretend_mxnet(python, distribution):
    (site,) = python.parents[1].glob("lib/*/site-packages")
    (site / "mxnet").mkdir()
    (site / "mxnet/__init__.py").touch()
    pretend_installed(site, distribution, "1.9.1")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The tree as it stands, committed: a checkout may have changes, or no history."""
    folder = tmp_path_factory.mktemp("repository")
    succeed("git", "init", folder)
    git = ("git", "--git-dir", folder / ".git", "--work-tree", ROOT)
    succeed(*git, "add", ".", ":(exclude,glob).*/**", cwd=ROOT)
    succeed(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Add the tree")
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory, repository):
    folder = tmp_path_factory.mktemp("dist")
    # This makes the wheel from the sdist. Each further architecture would only add time.
    build = sys.executable, "-m", "build", "--installer", "uv"
    succeed("env", "DROPBLOCK_CUDA_ARCHS=75", *build, "-o", folder, ROOT)
    (wheel,), (sdist,) = folder.glob("*-py3-none-linux_*.whl"), folder.glob("*.tar.gz")
    git = f"git+file://localhost{repository}"  # pip 23 refuses this URL without a host
    return {"wheel": wheel.as_uri(), "sdist": sdist.as_uri(), "git": git}


@pytest.mark.parametrize("source", ["wheel", "wheel-mxnet-1.9.0", "sdist", "git"])
@pytest.mark.parametrize("name", sorted({*PYTHONS, THIS_PYTHON}))
@pytest.mark.xdist_group("sources")
def test_the_readmes_example_runs(sources, tmp_path, monkeypatch, name, source):
    monkeypatch.setenv("DROPBLOCK_CUDA", "0")  # the wheel was built with it, where there is nvcc
    python = make_environment(name, tmp_path)
    kind, _, version = source.partition("-mxnet-")
    pins = [f"mxnet=={version}"] if version else []
    # uv is quicker, and the run without pins has tried pip.
    installer = [sys.executable, "-m", "uv", "pip"] if pins else [python, "-m", "pip"]
    options = ["--python", python] if pins else []
    succeed(*installer, "install", *options, f"mxnet_dropblock[cpu] @ {sources[kind]}", *pins)
    succeed(python, "-c", EXAMPLES, cwd=tmp_path)
    report = succeed(python, "-m", "mxnet_dropblock", "doctor", cwd=tmp_path)
    assert "full registration" in report and f"mxnet {version or '1.9.1'}" in report
    (package,) = tmp_path.glob("venv/lib/*/site-packages/mxnet_dropblock")
    assert (package / "py.typed").exists()
    assert list(package.parent.glob("mxnet_dropblock-*.dist-info/**/LICENSE"))


def test_the_readmes_example_runs_after_an_install_with_uv(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("DROPBLOCK_CUDA", "0")
    uv, python = (sys.executable, "-m", "uv"), tmp_path / "venv/bin/python"
    succeed("git", "clone", repository, tmp_path / "clone")
    succeed(*uv, "venv", "--python", sys.executable, tmp_path / "venv")
    succeed(*uv, "pip", "install", "--python", python, ".[cpu]", cwd=tmp_path / "clone")
    succeed(python, "-c", EXAMPLES, cwd=tmp_path)
    report = succeed(python, "-m", "mxnet_dropblock", "doctor", cwd=tmp_path)
    assert "full registration" in report and "mxnet 1.9.1" in report


@pytest.mark.parametrize("isolation", ["default", "venv-isolation"])
@pytest.mark.parametrize(
    ("present", "extras"),
    [(None, ["cpu", "cu112"]), ("mxnet", ["cpu"]), ("mxnet-cu112", ["cu112"])],
)
def test_pip_is_not_asked_to_overwrite_an_mxnet(repository, tmp_path, isolation, present, extras):
    """`extras` are those that still ask for their MXNet."""
    if isolation != "default" and sys.version_info < (3, 11):
        pytest.skip("the build's environment does not yet record who made it")
    python = tmp_path / "venv/bin/python"
    succeed(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    if present:
        pretend_mxnet(python, present)
    succeed("git", "clone", repository, tmp_path / "clone")
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--quiet"]
    pip += [] if isolation == "default" else [f"--use-feature={isolation}"]
    report = succeed(*pip, "--dry-run", "--no-deps", "--report", "-", tmp_path / "clone")
    required = "\n".join(json.loads(report)["install"][0]["metadata"]["requires_dist"])
    assert re.findall(r'^mxnet.*extra == "(.*)"', required, re.M) == extras


def test_the_manuals_first_block_runs_in_a_clone(repository, tmp_path, monkeypatch):
    succeed("git", "clone", repository, tmp_path)
    monkeypatch.setenv("DROPBLOCK_CUDA", "0")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    _, block = code_blocks(ROOT / "docs/installing.md")[0]
    assert "No fault found" in succeed("bash", "-ec", block, cwd=tmp_path)


def test_the_readmes_commands_run_in_a_clone(repository, tmp_path, monkeypatch):
    succeed("git", "clone", repository, tmp_path)
    # Of the make that started this test.
    for name in ("MAKEFLAGS", "ARGS", "MXNET", "DROPBLOCK_CUDA", "DROPBLOCK_CUDA_ARCHS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PYTEST_ADDOPTS", "-k golden")
    printed = succeed("bash", "-ec", f"exec 2>&1; {FIRST_BLOCK['sh']}", cwd=tmp_path)
    assert re.findall("building for the CPU( only)?", printed) == [" only"]
    assert "setuptools/" not in printed  # as in a warning's origin
    assert float(re.search(r"test accuracy: ([\d.]+)%", printed).group(1)) > 97
    assert (tmp_path / "dropped-blocks.png").exists() and " passed" in printed


@pytest.mark.xdist_group("sources")
def test_a_python_that_is_too_new_is_told_the_remedy(sources, tmp_path):
    python = make_environment("python3.13", tmp_path)
    process = run(python, "-m", "pip", "install", sources["sdist"])
    assert process.returncode and "Make an environment with one" in process.stderr
