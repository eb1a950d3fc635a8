"""``python -m mxnet_dropblock doctor``: finds what is wrong with an installation.

MXNet is imported in a child process only, so this works where that import fails or crashes.
"""

from __future__ import annotations

import platform
import subprocess
import sys
from importlib import metadata
from typing import Iterator, NamedTuple

from .. import __version__
from .._runtime import environment
from .cuda import Build, Driver, find_driver, remedy_for, why_unusable

_CHECK_SECONDS = 300  # MXNet can take minutes to start on a GPU.
_MXNET_BUILDS = ("mxnet", *(f"mxnet-cu{cuda}" for cuda in (100, 101, 102, *range(110, 118))))
# The oldest and the newest GPU architecture that cuobjdump finds in each of MXNet's wheels. None of
# these wheels holds PTX, so none runs on a later family of cards.
_MXNET_CARDS = {
    **{f"mxnet-cu{cuda}": (30, 75) for cuda in (100, 101, 102)},
    "mxnet-cu110": (50, 80),
    **{f"mxnet-cu{cuda}": (50, 86) for cuda in range(111, 118)},
}


class Finding(NamedTuple):
    subject: str
    text: str
    level: str = "ok"  # or "note", or "FAULT"


def installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def examine_packages() -> Iterator[Finding]:
    yield Finding("package", f"mxnet_dropblock {__version__}")
    python = f"{platform.python_version()} on {platform.machine()}"
    numpy = installed_version("numpy")
    for subject, text, check in (
        ("Python", python, environment.check_python),
        ("NumPy", numpy or "not installed", lambda: environment.check_numpy(numpy or "1.")),
    ):
        try:
            check()
            yield Finding(subject, text)
        except ImportError as error:
            yield Finding(subject, str(error), "FAULT")
    if numpy and numpy.startswith("1.") and int(numpy.split(".")[1]) >= 24:
        text = "MXNet needs numpy.bool: import mxnet_dropblock before mxnet, to restore that alias"
        yield Finding("NumPy", text, "note")
    if numpy and not numpy.startswith("1.") and installed_version("gluoncv"):
        text = "installing GluonCV brings in NumPy 2, unless you give pip --no-deps"
        yield Finding("GluonCV", text, "note")
    onnx = installed_version("onnx")
    if onnx and onnx != "1.13.1":
        yield Finding("onnx", f"mx.onnx may fail with {onnx}: pip install onnx==1.13.1", "note")

    builds = [name for name in _MXNET_BUILDS if installed_version(name)]
    if len(builds) > 1:
        remedy = f"pip uninstall {' '.join(builds)}, then install one"
        yield Finding("MXNet", f"{' and '.join(builds)} overwrite each other: {remedy}", "FAULT")
    elif builds:
        yield Finding("MXNet", f"{builds[0]} {installed_version(builds[0])} is installed")


def mxnet_runs_on(name: str, card: int) -> bool:
    oldest, newest = _MXNET_CARDS[name]
    # Compiled code also runs on later cards of the same family: code for sm_86 runs on sm_89.
    return oldest <= card and card // 10 <= newest // 10


def examine_mxnet_for_card(subject: str, card: int) -> Iterator[Finding]:
    remedy = "build MXNet 1.9 from source"
    if mxnet_runs_on("mxnet-cu112", card):
        remedy = "replace it with mxnet-cu112"
    elif card == 90:
        remedy = f"use NVIDIA's MXNet container, or {remedy}"
    for name, (oldest, newest) in _MXNET_CARDS.items():
        if installed_version(name) and not mxnet_runs_on(name, card):
            text = f"{name} has code for sm_{oldest} to sm_{newest} only: {remedy}"
            yield Finding(subject, text, "note")


def examine_gpu(description: str, driver: Driver | None) -> Iterator[Finding]:
    """Reports on the library's CUDA build, on the driver, and on whether each GPU can be used.

    `description` comes from the library. It holds the CUDA toolkit's version and then the
    architectures, and is empty in a build for the CPU only.
    """
    build = Build.parse(description) if description else None
    yield Finding("CUDA targets", str(build or "none"))
    yield Finding("driver", str(driver or "none"))
    if driver is None:
        return
    for index, (name, card) in enumerate(driver.cards):
        subject = f"gpu({index})"
        yield Finding(subject, f"{name}, sm_{card}")
        # An unusable GPU earns only a note. It does not matter with a CPU build of MXNet, and with
        # a GPU build the self-check reports the fault.
        if reason := why_unusable(build, driver.cuda, card):
            yield Finding(subject, f"{reason}: {remedy_for(driver.cuda, card)}", "note")
        yield from examine_mxnet_for_card(subject, card)


def examine_library() -> Iterator[Finding]:
    try:
        library = environment.open_library()
    except (ImportError, OSError) as error:
        yield Finding("library", str(error), "FAULT")
        return
    yield Finding("instruction set", library.DropblockCpuStrategy().decode())
    yield from examine_gpu(library.DropblockCudaBuild().decode(), find_driver())


def run_self_check() -> Iterator[Finding]:
    root = str(environment.LIBRARY.parents[1])
    source = f"import sys; sys.path.append({root!r}); from {__package__} import self_check as c"
    try:
        child = subprocess.run(
            [sys.executable, "-c", f"{source}; c.main()"],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHECK_SECONDS,
        )
    except subprocess.TimeoutExpired:
        yield Finding("self-check", f"did not finish in {_CHECK_SECONDS} seconds", "FAULT")
        return
    reported = [line.split("\t") for line in child.stdout.splitlines() if line.count("\t") == 2]
    yield from (Finding(*fields) for fields in reported)
    if child.returncode:
        last_line = "".join(child.stderr.strip().splitlines()[-1:])
        text = last_line if child.returncode > 0 else f"killed by signal {-child.returncode}"
        yield Finding("self-check" if reported else "import", text, "FAULT")


def main() -> int:
    """Print the report, and return the exit status."""
    faults = 0
    for examine in (examine_packages, examine_library, run_self_check):
        for subject, text, level in examine():
            print(f"{level:<6}{subject:<17}{text}", flush=True)
            faults += level == "FAULT"
    print(f"\nFaults: {faults}" if faults else "\nNo fault found")
    return int(faults > 0)
