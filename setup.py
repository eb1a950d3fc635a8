"""Builds the operator library. docs/installing.md describes the DROPBLOCK_* variables."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

if not (3, 8) <= sys.version_info[:2] <= (3, 12):
    sys.exit(
        "mxnet_dropblock needs Python 3.8 to 3.12, as MXNet needs NumPy 1, but this is "
        f"{sys.version.split()[0]}. Make an environment with one: python3.11 -m venv .venv"
    )

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# setuptools makes this general remark on every editable install, and pip shows it as a warning.
warnings.filterwarnings("ignore", "Editable installation")

# MXNet's wheels use libstdc++'s old ABI, so the library must too. Fused multiply-add is turned off.
# With it, the CPU and the GPU could round differently, and so draw different masks.
COMMON_FLAGS = ["-std=c++17", "-O3", "-Isrc", "-D_GLIBCXX_USE_CXX11_ABI=0"]
HOST_FLAGS = ["-ffp-contract=off", "-fno-fast-math", "-fopenmp", "-g0", "-Wall", "-Wextra"]
CUDA_FLAGS = ["--fmad=false", "-Xcompiler=-fPIC,-ffp-contract=off", "--threads=0"]
OLDEST_CUDA = (11, 2)  # the first release whose nvcc has --threads
# Each architecture stands for a family of cards. Its code also runs on the family's later cards.
CUDA_ARCHITECTURES = [50, 60, 70, 75, 80, 90, 100, 120]
# mxnet-cu112 links to these libraries, and to cuDNN.
CUDA_LIBRARIES = "cublas cuda-nvrtc cuda-runtime cufft curand cusolver nccl nvtx"


def announce(message: str) -> None:
    """Print to the build's log, and to the terminal too, since pip hides the log."""
    print(f"mxnet_dropblock: {message}")
    if not sys.stdout.isatty():
        with contextlib.suppress(OSError), open("/dev/tty", "w") as terminal:
            print(f"\nmxnet_dropblock: {message}", file=terminal)


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in Path("src").glob(pattern))


def mxnet_folder() -> Path:
    """Find MXNet without importing it, which fails under most versions of NumPy."""
    spec = importlib.util.find_spec("mxnet")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    if folder is None or not (folder / "src/lib_api.cc").exists():
        raise SystemExit("Building needs lib_api.cc from an MXNet 1.9 wheel: pip install mxnet")
    return folder


def find_nvcc() -> Path | None:
    wanted = os.environ.get("DROPBLOCK_CUDA", "")
    if wanted not in ("", "0", "1"):
        raise SystemExit(f"DROPBLOCK_CUDA must be 0 or 1, got {wanted!r}")
    home = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    found = shutil.which("nvcc") or shutil.which("nvcc", path=f"{home}/bin")
    if wanted == "1" and not found:
        raise SystemExit(f"DROPBLOCK_CUDA=1, but nvcc is neither on PATH nor in {home}/bin")
    return Path(found) if found and wanted != "0" else None


def refuse_nvcc(nvcc: Path, cause: str) -> NoReturn:
    oldest = ".".join(map(str, OLDEST_CUDA))
    raise SystemExit(
        f"mxnet_dropblock cannot be built with {nvcc}, which {cause}\n"
        f"Put a working nvcc of CUDA {oldest} or later first on PATH, set CXX to a g++ that it "
        "accepts, or set DROPBLOCK_CUDA=0 to build for the CPU only."
    )


def run_nvcc(nvcc: Path, task: str, *arguments: str) -> str:
    """Run nvcc and return what it printed.

    If nvcc fails, the build ends with a message in which `task` follows the words "failed to".
    """
    try:
        output = subprocess.check_output([nvcc, *arguments], stderr=subprocess.STDOUT)
    except OSError as error:
        refuse_nvcc(nvcc, f"does not start: {error.strerror}")
    except subprocess.CalledProcessError as error:
        printed = error.output.decode(errors="replace").strip()
        refuse_nvcc(nvcc, f"failed to {task}, with status {error.returncode}:\n{printed}")
    return output.decode(errors="replace")


def cuda_version(nvcc: Path) -> str:
    printed = run_nvcc(nvcc, "tell its version", "-V")
    release = re.search(r"release (\d+\.\d+)", printed)
    if not release:
        refuse_nvcc(nvcc, f"names no release in its version, {printed.strip()!r}")
    if tuple(map(int, release[1].split("."))) < OLDEST_CUDA:
        refuse_nvcc(nvcc, f"is too old: it is from CUDA {release[1]}")
    return release[1]


def cuda_architectures(nvcc: Path) -> list[int]:
    chosen = os.environ.get("DROPBLOCK_CUDA_ARCHS", "")
    if not chosen:
        offered = run_nvcc(nvcc, "list its architectures", "--list-gpu-arch").split()
        numbers = [number for number in CUDA_ARCHITECTURES if f"compute_{number}" in offered]
        if not numbers:
            refuse_nvcc(nvcc, f"offers none of sm {CUDA_ARCHITECTURES}, but {offered}")
        return numbers
    if not re.fullmatch(r"\d+(,\d+)*", chosen):
        raise SystemExit(f"DROPBLOCK_CUDA_ARCHS must look like 70,86, got {chosen!r}")
    return sorted(int(number) for number in chosen.split(","))


def host_compiler_flags() -> list[str]:
    """Return the flags that make nvcc use the compiler that CXX names.

    nvcc itself ignores CXX, and the default g++ may be newer than nvcc accepts.
    """
    # -ccbin takes a single program, but CXX may be a command such as "ccache g++ -g".
    programs = [word for word in shlex.split(os.environ.get("CXX", "")) if shutil.which(word)]
    return ["-ccbin", programs[-1]] if programs else []


def cuda_library_flags(nvcc: Path) -> list[str]:
    """Return the linker flags that locate CUDA's libraries.

    They come from nvcc itself, since toolkits differ in layout and nvcc may be a wrapper script.
    """
    arguments = ["--dryrun", *host_compiler_flags(), "-shared", "none.o"]
    plan = run_nvcc(nvcc, "name its libraries", *arguments)
    return [flag for line in re.findall("LIBRARIES=(.*)", plan) for flag in shlex.split(line)]


class BuildLibrary(build_ext):
    """Builds a plain shared library, which MXNet loads and Python never imports."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def run(self) -> None:
        # The Makefile sets DROPBLOCK_BUILD_LATER. It builds the library with a rule of its own, and
        # runs pip only to install the packages.
        if not (self.editable_mode and os.environ.get("DROPBLOCK_BUILD_LATER")):
            super().run()

    def build_extension(self, extension: Extension) -> None:
        mxnet, nvcc = mxnet_folder(), find_nvcc()
        flags = [*COMMON_FLAGS, *HOST_FLAGS, f"-isystem{mxnet}/include", f"-isystem{mxnet}/src"]
        link_flags = ["-fopenmp", "-Wl,--version-script=src/mxnet/exports.map"]
        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            jobs = []
            if nvcc:
                build = " ".join(map(str, [cuda_version(nvcc), *cuda_architectures(nvcc)]))
                flags.append(f'-DDROPBLOCK_WITH_CUDA="{build}"')
                link_flags += [*cuda_library_flags(nvcc), "-lcudart_static", "-lrt"]
                jobs += [pool.submit(self.compile_cuda, nvcc, f) for f in sources("cuda/*.cu")]
            else:
                announce("building for the CPU only, without nvcc: GPU arrays will be refused")
            jobs += [
                pool.submit(self.compiler.compile, [source], self.build_temp, extra_postargs=flags)
                for source in extension.sources
            ]
            try:
                objects = [name for job in jobs for name in job.result()]
            finally:
                # Cancel the jobs that have not started, so that a failure does not wait for them.
                for job in jobs:
                    job.cancel()
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(extension.name),
            extra_postargs=[*link_flags, "-ldl", "-lpthread"],
            target_lang="c++",
        )
        # A Python that is started in this folder imports the package from the source tree, and not
        # the installed copy. So the source tree needs the library too.
        self.copy_extensions_to_source()

    def compile_cuda(self, nvcc: Path, source: str) -> list[str]:
        numbers = cuda_architectures(nvcc)
        announce(f"building for the CPU, and with {nvcc} for sm {numbers}")
        targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
        targets.append(f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}")
        output = f"{self.build_temp}/{Path(source).name}.o"
        flags = [*COMMON_FLAGS, *CUDA_FLAGS, *host_compiler_flags(), *targets]
        arguments = [*flags, "-c", source, "-o", output]
        print(run_nvcc(nvcc, f"compile {source}", *arguments), end="", file=sys.stderr)
        return [output]


class BuildWheel(bdist_wheel):
    """Tags the wheel for every Python 3, since the library does not use Python's C API."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def target_python() -> str | None:
    """Return the path of the Python that pip is installing for, or None if that is unknown.

    Under any other installer the result is None. uv does not tell the build its target, and it
    reuses a build's requirements in other environments and in lock files.
    """
    if "PIP_BUILD_TRACKER" not in os.environ and "PIP_REQ_TRACKER" not in os.environ:
        return None
    if not Path(sys.prefix).name.startswith("pip-build-env-"):
        return sys.executable
    # With pip's venv-isolation, the build runs in a temporary environment. From Python 3.11 on, an
    # environment's pyvenv.cfg records which Python created it.
    maker = re.search("^command = (.*) -m venv ", Path(sys.prefix, "pyvenv.cfg").read_text(), re.M)
    return maker[1] if maker else None


def has_another_mxnet(python: str, distribution: str) -> bool:
    source = "import importlib.util as u; s = u.find_spec('mxnet'); print(s and s.origin or '')"
    # -E ignores PYTHONPATH, through which pip hides the environment's packages from the build.
    found = subprocess.check_output([python, "-E", "-c", source], text=True).strip()
    name = distribution.replace("-", "_")
    return bool(found) and not any(Path(found).parents[1].glob(f"{name}-1.9.*.dist-info"))


def require_mxnet(distribution: str) -> list[str]:
    """Return the requirements for an MXNet distribution and the packages that it needs.

    All MXNet distributions install into the same folder. So if a different one is installed
    already, `distribution` is left out, and pip does not overwrite the installed one.
    """
    # NumPy 1.24 removed a name that MXNet uses. Python 3.12 removed distutils, which setuptools
    # supplies.
    support = [
        "numpy>=1.17,<1.24; python_version < '3.12'",
        "numpy<2; python_version >= '3.12'",
        "setuptools; python_version >= '3.12'",
    ]
    python = target_python()
    if python and has_another_mxnet(python, distribution):
        return support
    return [f"{distribution}>=1.9,<1.10", *support]


setup(
    ext_modules=[Extension("mxnet_dropblock.libdropblock", sources("**/*.cc"))],
    cmdclass={"build_ext": BuildLibrary, "bdist_wheel": BuildWheel},
    license="Apache-2.0",
    extras_require={
        "cpu": require_mxnet("mxnet"),
        "cu112": require_mxnet("mxnet-cu112"),
        "cuda-libs": [
            *(f"nvidia-{name}-cu11" for name in CUDA_LIBRARIES.split()),
            "nvidia-cudnn-cu11<9",
        ],
        "examples": ["matplotlib", "pillow", "scikit-learn", "tqdm"],
        "dev": [
            "build",
            "clang-format==19.1.7",
            "gluoncv2==0.0.64",  # a zoo of many more kinds of net
            "hypothesis",
            "mpi4py",
            "mypy",
            # GluonCV needs only this package besides those of the examples.
            "portalocker",
            "pytest",
            "pytest-xdist",
            "ruff==0.14.0",
            "uv",
            # mx.onnx fails with later versions of onnx, and 1.13.1 has no wheel for Python 3.12.
            "onnx==1.13.1; python_version < '3.12'",
            "onnxruntime; python_version < '3.12'",
        ],
    },
)
