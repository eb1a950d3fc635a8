"""Tells whether a build of the library runs on a GPU, and if not, which nvcc to rebuild it with.

A *card* is a GPU's architecture as a number, such as 86 for sm_86. A driver's version is the newest
CUDA version that the driver supports.
"""

from __future__ import annotations

import ctypes
from typing import NamedTuple

# The oldest release of NVIDIA's driver for each major version of CUDA. A driver runs compiled code
# from any toolkit of its own major version, even if the toolkit has a later minor version.
_OLDEST_DRIVERS = {11: 450, 12: 525, 13: 580}
_REBUILD = (
    "first on PATH, and run pip install --force-reinstall --no-deps --no-cache-dir on "
    "mxnet_dropblock's source"
)


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Driver(NamedTuple):
    cuda: Version
    cards: list[tuple[str, int]]  # each GPU's name and architecture

    def __str__(self) -> str:
        return f"for CUDA {self.cuda}, with {len(self.cards)} GPUs"


class Build(NamedTuple):
    cuda: Version
    targets: list[int]  # the compiled architectures, ascending; the last is also built as PTX

    @classmethod
    def parse(cls, description: str) -> Build:
        version, *targets = description.split()
        return cls(Version(*map(int, version.split("."))), list(map(int, targets)))

    def __str__(self) -> str:
        return f"sm {', '.join(map(str, self.targets))} and PTX, from CUDA {self.cuda}"


def find_driver() -> Driver | None:
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    version, count, major, minor = (ctypes.c_int() for _ in range(4))
    cuda.cuDriverGetVersion(ctypes.byref(version))
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    cards, name = [], ctypes.create_string_buffer(256)
    for index in range(count.value):
        cuda.cuDeviceGetName(name, len(name), index)
        cuda.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), index)
        cards.append((name.value.decode(), 10 * major.value + minor.value))
    return Driver(Version(*divmod(version.value // 10, 100)), cards)


def why_unusable(build: Build | None, driver: Version, card: int) -> str | None:
    """Returns why a build cannot run on this card and driver, or None if it can."""
    if build is None:
        return "this build is for the CPU only"
    if driver.major < build.cuda.major:
        oldest = _OLDEST_DRIVERS.get(build.cuda.major, f"for CUDA {build.cuda.major}")
        return f"this build, from CUDA {build.cuda}, needs driver {oldest}"
    # Compiled code also runs on later cards of the same family: code for sm_80 runs on sm_89.
    if any(card // 10 * 10 <= target <= card for target in build.targets):
        return None
    if card < build.targets[-1]:
        return "this build has no code for it"
    if driver < build.cuda:
        return f"this build has only PTX for it, which needs a driver for CUDA {build.cuda}"
    return None


def remedy_for(driver: Version, card: int) -> str:
    if card < 35:
        return "use the CPU, as no nvcc that can build the operator knows this card"
    if driver.major < 11:
        return f"update the driver to {_OLDEST_DRIVERS[11]} or later, and run doctor again"
    if driver.major == 11:
        kepler = f"set DROPBLOCK_CUDA_ARCHS={card}, " if card < 50 else ""
        return f"{kepler}put an nvcc 11.2 to 11.8 {_REBUILD}"
    return f"put an nvcc 12.9, such as conda-forge's cuda-nvcc-impl, {_REBUILD}"
