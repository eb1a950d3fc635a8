"""Imports MXNet despite common faults of its installation, and names a remedy if that fails."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import inspect
import re
import sys
from ctypes import c_bool, c_char_p, c_double, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any

PACKAGE = __name__.partition(".")[0]
LIBRARY = Path(__file__).resolve().parent.with_name("libdropblock.so")
WAS_MXNET_IMPORTED_FIRST = "mxnet" in sys.modules

# The CUDA libraries that mxnet-cu112 to cu117 link to. Each key is the library's folder in NVIDIA's
# pip packages. A library comes after the libraries that it depends on.
_CUDA_LIBRARIES = {
    "cuda_runtime": "libcudart.so.11.0",
    "cublas": "libcublas.so.11",
    "cufft": "libcufft.so.10",
    "curand": "libcurand.so.10",
    "cusolver": "libcusolver.so.11",
    "cusparse": "libcusparse.so.11",
    "cuda_nvrtc": "libnvrtc.so.11.2",
    "nvtx": "libnvToolsExt.so.1",
    "nccl": "libnccl.so.2",
    "cudnn": "libcudnn.so.8",
}
_ARRAY = c_void_p, c_size_t
# The result type, and then the argument types, of each function that src/mxnet exports.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "WhyPortable": (c_char_p,),
    "Schemas": (c_char_p,),
    "CudaBuild": (c_char_p,),
    "CpuStrategy": (c_char_p,),
    "ForceStrategy": (c_bool, c_bool, c_char_p),
    "SetProcessIdentity": (None, c_uint32, c_uint64),
    "SetThreadIdentity": (None, c_uint64, c_bool),
    "SequenceKey": (c_uint64, c_uint64, c_uint64),
    "HashOfKind": (c_uint64, c_void_p, c_void_p, c_void_p),
    "CreateShare": (c_void_p,),
    "FreeShare": (None, c_void_p),
    "AssignShare": (None, c_void_p, c_double),
    "ShareWaitNeeded": (c_int, c_void_p),
    "CreateShareChange": (c_void_p, c_void_p, c_double),
    "CreateRecord": (c_void_p, c_uint64),
    "FreeRecord": (None, c_void_p),
    "AssignRecord": (None, c_void_p, c_double, c_uint64, c_bool, *_ARRAY, c_void_p),
    "RecordHasViews": (c_bool, c_void_p),
    "RecordNeedsWait": (c_bool, c_void_p),
    "RecordIsHeld": (c_bool, c_void_p),
    "GetLastShape": (c_char_p, c_void_p),
    "GetProgress": (c_char_p, c_void_p),
    "SetProgress": (None, c_void_p, c_uint64, *_ARRAY, *_ARRAY, *_ARRAY, c_bool),
}
_IN_THE_SOURCE = "in mxnet_dropblock's source folder, run"
_NUMPY = 'pip install "numpy<1.24"' if sys.version_info < (3, 12) else 'pip install "numpy<2"'
# Each key is a regular expression for the text of an import error. The first match decides.
_REMEDIES = {
    "No module named '(mxnet|numpy)'": (
        f'{_IN_THE_SOURCE} pip install ".[cpu]", or ".[cu112]" for the GPU'
    ),
    "No module named 'distutils": (
        "from Python 3.12 on, MXNet needs setuptools: run pip install setuptools"
    ),
    r"libgomp\.so": "install the system's libgomp1 (on Red Hat, libgomp)",
    r"libquadmath\.so": "install the system's libquadmath0 (on Red Hat, libquadmath)",
    r"libcuda\.so": (
        "a GPU build of MXNet needs NVIDIA's driver even to load: install that, or else "
        "uninstall this build and pip install mxnet"
    ),
    r"libcusparse\.so\.11": (
        "mxnet-cu113 to cu117 also need cuSPARSE: pip install nvidia-cusparse-cu11, "
        "and import mxnet_dropblock before mxnet"
    ),
    r"lib(cudart|cublas|cusolver|nvrtc)\.so\.10": (
        "this MXNet needs the CUDA 10 libraries: install those, or replace it with mxnet-cu112"
    ),
    "|".join(map(re.escape, _CUDA_LIBRARIES.values())): (
        "a GPU build of MXNet needs the CUDA libraries, cuDNN 8 and NCCL 2: for mxnet-cu112 to "
        f'cu117, {_IN_THE_SOURCE} pip install ".[cuda-libs]", '
        "and import mxnet_dropblock before mxnet"
    ),
    "onnx": (
        "MXNet imports onnx whenever onnx is installed: pip install onnx==1.13.1, or uninstall onnx"
    ),
    "numpy|NumPy": f"a package was built for another NumPy: {_NUMPY}, and reinstall that package",
}


def is_running_doctor() -> bool:
    """Whether the package is being imported for ``python -m mxnet_dropblock doctor``.

    ``python -m`` imports the package before it runs the command. That import must then leave MXNet
    out, because doctor has to work where MXNet is broken.
    """
    return sys.argv[:2] == ["-m", "doctor"] and any(
        each.frame.f_locals.get("mod_name") == PACKAGE
        for each in inspect.stack(0)
        if each.frame.f_globals.get("__name__") == "runpy"
    )


def _remedy_for(error: str) -> str | None:
    return next((text for key, text in _REMEDIES.items() if re.search(key, error)), None)


def check_python() -> None:
    if sys.version_info >= (3, 13):
        raise ImportError(
            f"MXNet needs NumPy 1, which stops at Python 3.12, but this is Python "
            f"{sys.version.split()[0]}: make an environment with Python 3.8 to 3.12"
        )


def check_numpy(version: str) -> None:
    if not version.startswith("1."):
        raise ImportError(f"MXNet needs NumPy 1, but this is NumPy {version}: run {_NUMPY}")


def _load_cuda_libraries() -> None:
    """Loads the CUDA libraries from NVIDIA's pip packages, if those are installed.

    MXNet does not search the folders of those packages, but it finds a library that is loaded.
    """
    package = importlib.util.find_spec("nvidia")
    for root in (package and package.submodule_search_locations) or ():
        for folder, name in _CUDA_LIBRARIES.items():
            with contextlib.suppress(OSError):
                ctypes.CDLL(f"{root}/{folder}/lib/{name}")


def _import_mxnet() -> Any:
    """Imports MXNet. If a CUDA library is missing, loads it from pip's packages and tries again.

    The plain import comes first, so that no CUDA library is loaded for an MXNet that needs none,
    or on a system that has its own CUDA libraries.
    """
    try:
        return importlib.import_module("mxnet")
    except OSError as error:
        if not any(name in str(error) for name in _CUDA_LIBRARIES.values()):
            raise
    _load_cuda_libraries()
    for name in [name for name in sys.modules if name.startswith("mxnet.")]:
        del sys.modules[name]
    return importlib.import_module("mxnet")


def import_mxnet() -> Any:
    check_python()
    with _naming_the_remedy():
        numpy = importlib.import_module("numpy")
    check_numpy(numpy.__version__)
    # MXNet uses this alias, which NumPy 1.24 removed. Testing for it with hasattr would warn.
    vars(numpy).setdefault("bool", bool)
    with _naming_the_remedy():
        mxnet = _import_mxnet()
    if not mxnet.__version__.startswith("1.9."):
        raise ImportError(
            f"mxnet_dropblock needs MXNet 1.9, but this is {mxnet.__version__}: run "
            "pip install mxnet==1.9.1, or mxnet-cu112==1.9.1 for the GPU"
        )
    return mxnet


@contextlib.contextmanager
def _naming_the_remedy() -> Any:
    try:
        yield
    except Exception as error:
        remedy = _remedy_for(str(error))
        if remedy is None:
            raise
        first_line = str(error).strip().partition("\n")[0]
        raise ImportError(f"MXNet cannot be imported ({first_line}): {remedy}") from error


def open_library() -> ctypes.CDLL:
    """Opens libdropblock.so and declares its functions. This needs no MXNet and no GPU driver."""
    if not LIBRARY.exists():
        raise ImportError(f"{LIBRARY} has not been built: run pip install . in the source folder")
    with _naming_the_remedy():
        library = ctypes.CDLL(str(LIBRARY))
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"Dropblock{name}")
        function.restype, function.argtypes = result, arguments
    return library
