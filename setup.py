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
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

if not (3, 8) <= sys.version_info[:2] <= (3, 12):
    sys.exit(
        "mxnet_dropblock needs Python 3.8 to 3.12, as MXNet needs NumPy 1, but this is "
        f"{sys.version.split()[0]}. Make an environment with one: python3.11 -m venv .venv"
    )

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

# MXNet's wheels use libstdc++'s old ABI. Fused multiply-add would make devices disagree.
COMMON_FLAGS = ["-std=c++17", "-O3", "-Isrc", "-D_GLIBCXX_USE_CXX11_ABI=0"]
HOST_FLAGS = ["-ffp-contract=off", "-fno-fast-math", "-fopenmp", "-g0", "-Wall", "-Wextra"]
CUDA_FLAGS = ["--fmad=false", "-Xcompiler=-fPIC,-ffp-contract=off", "--threads=0"]
# One for each family of cards; its code also runs on the family's later members.
CUDA_ARCHITECTURES = [50, 60, 70, 75, 80, 90, 100, 120]
# With cuDNN, what mxnet-cu112 links to.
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


def cuda_version(nvcc: Path) -> str:
    return re.findall(r"release (\d+\.\d+)", subprocess.check_output([nvcc, "-V"], text=True))[0]


def cuda_architectures(nvcc: Path) -> list[int]:
    chosen = os.environ.get("DROPBLOCK_CUDA_ARCHS", "")
    if not chosen:
        offered = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
        return [number for number in CUDA_ARCHITECTURES if f"compute_{number}" in offered]
    if not re.fullmatch(r"\d+(,\d+)*", chosen):
        raise SystemExit(f"DROPBLOCK_CUDA_ARCHS must look like 70,86, got {chosen!r}")
    return sorted(int(number) for number in chosen.split(","))


def cuda_library_flags(nvcc: Path) -> list[str]:
    """Ask nvcc where its libraries are: toolkits differ, and it may be a wrapper script."""
    command = [nvcc, "--dryrun", "-shared", "none.o"]
    plan = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    return [flag for line in re.findall("LIBRARIES=(.*)", plan) for flag in shlex.split(line)]


class BuildLibrary(build_ext):
    """Builds a plain shared library, which MXNet loads and Python never imports."""

    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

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
            objects = [name for job in jobs for name in job.result()]
        self.compiler.link_shared_object(
            objects,
            self.get_ext_fullpath(extension.name),
            extra_postargs=[*link_flags, "-ldl", "-lpthread"],
            target_lang="c++",
        )
        # Python started in this folder imports the source, not the installed copy.
        self.copy_extensions_to_source()

    def compile_cuda(self, nvcc: Path, source: str) -> list[str]:
        numbers = cuda_architectures(nvcc)
        announce(f"building for the CPU, and with {nvcc} for sm {numbers}")
        targets = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
        targets.append(f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}")
        output = f"{self.build_temp}/{Path(source).name}.o"
        command = [nvcc, *COMMON_FLAGS, *CUDA_FLAGS, *targets, "-c", source, "-o", output]
        subprocess.run(command, check=True)
        return [output]


class BuildWheel(bdist_wheel):
    """The library uses nothing of Python's, so one wheel serves every version."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def require_mxnet(distribution: str) -> list[str]:
    """Ask for an MXNet, unless pip would write it over another: they all own one folder."""
    # NumPy 1.24 removed a name that MXNet uses, and Python 3.12 a module.
    support = [
        "numpy>=1.17,<1.24; python_version < '3.12'",
        "numpy<2; python_version >= '3.12'",
        "setuptools; python_version >= '3.12'",
    ]
    # pip builds with the target environment's interpreter, though it hides that one's packages.
    if "PIP_BUILD_TRACKER" in os.environ or "PIP_REQ_TRACKER" in os.environ:
        schemes = (sysconfig.get_paths(), sysconfig.get_paths("posix_user"))
        in_venv = Path(schemes[0]["data"], "pyvenv.cfg").exists()
        for site in (Path(scheme["purelib"]) for scheme in schemes[: 1 if in_venv else 2]):
            same = any(site.glob(f"{distribution.replace('-', '_')}-1.9.*.dist-info"))
            if (site / "mxnet/__init__.py").exists() and not same:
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
        "examples": ["matplotlib", "scikit-learn", "tqdm"],
        "dev": [
            "build",
            "clang-format==19.1.7",
            "hypothesis",
            "mypy",
            "portalocker",  # all that GluonCV needs beside the examples' packages
            "pytest",
            "pytest-xdist",
            "ruff==0.14.0",
            # mx.onnx fails with later versions, and this one has no wheel for Python 3.12.
            "onnx==1.13.1; python_version < '3.12'",
            "onnxruntime; python_version < '3.12'",
        ],
    },
)
