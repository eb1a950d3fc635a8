"""Every patch to MXNet, with its reason. All are made at import.

MXNet has no hook for these things. Each wrapper gets the original function first, and changes
nothing for a program without DropBlock.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import mxnet as mx
from mxnet.base import _LIB
from mxnet.contrib import quantization
from mxnet.gluon import Block, HybridBlock, ParameterDict, SymbolBlock, Trainer
from mxnet.module import BaseModule, Module

from .._runtime.library import WHY_PORTABLE
from . import migrating, onnx, quantizing, running, saving, training

Symbol, KVStore = mx.sym.Symbol, mx.kv.KVStore

# fmt: off
# The owner, the names, the wrapper or subclass, and what it is for.
PATCHES: list[tuple[Any, str, Callable[..., Any], str]] = [
    (_LIB, "MXSymbolSaveToJSON MXSymbolSaveToFile", saving.write_graph,
     "a written graph holds its layers' present values"),
    (_LIB, "MXSymbolCreateFromJSON MXSymbolCreateFromFile", saving.read_graph,
     "the operators of a loaded graph become layers"),
    (SymbolBlock, "__init__", saving.make_symbol_block,
     "its operators become layers before a parent's graph copies them"),
    (Block, "load", saving.load_block,
     "the graph that a net loads follows that net's own layers"),
    (HybridBlock, "__reduce_ex__", saving.pickle_block,
     "the graph of a copied net follows the copied layers"),
    (mx.nd, "CachedOp", running.CachedOp,
     "the graph that runs is fused, and schedules hear of each call"),
    (Symbol, "bind simple_bind", running.bind,
     "the same for an executor"),
    (mx.random, "seed", running.seed,
     "it governs the masks of new threads"),
    (Block, "__setattr__", running.assign_attribute,
     "an added layer goes on acting when a tool assigns its Gluon block's code"),
    (Block, "collect_params", training.collect_parameters,
     "parameters lead to their net's layers, and a replaced Gluon block keeps its layer"),
    (ParameterDict, "initialize reset_ctx", training.place_parameters,
     "a seeded layer numbers its contexts by their places in the list"),
    (Trainer, "__init__", training.make_trainer,
     "a ramp finds a new Trainer, and a worker knows its rank before its first mask"),
    (Trainer, "step update", training.step_trainer,
     "schedules count a Trainer's steps"),
    (Module, "forward", training.run_module,
     "a ramp finds the Module that trains its Symbol"),
    (Module, "update", training.step_module,
     "schedules count a Module's steps"),
    (BaseModule, "fit", training.fit,
     "a ramp allows for the epochs before `begin_epoch`"),
    (KVStore, "__init__", training.make_kvstore,
     "a worker learns its rank"),
    (quantization, "_quantize_symbol", quantizing.quantize,
     "a quantized net is that of the plain net"),
    (quantization, "Module", quantizing.CalibrationModule,
     "calibration measures the tensors of that net"),
    (Symbol, "get_backend_symbol", quantizing.partition,
     "no layer keeps apart the nodes that MXNet joins before it quantizes"),
    (ParameterDict, "load_dict", migrating.load_parameters,
     "a file loads though it holds rates as parameters"),
    (Module, "init_params", migrating.init_module,
     "a Module's symbol and weights fit, whichever of them holds a rate as a state"),
]
if WHY_PORTABLE:
    PATCHES += [
        (mx.library, "load", running.load_library,
         "on the portable path, the operators outlive the loading of another library"),
    ]
# fmt: on


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return call


def install() -> None:
    """A second call changes nothing."""
    for owner, names, wrapper, _ in PATCHES:
        for name in names.split():
            original = getattr(owner, name)
            if not hasattr(original, "_is_dropblock_patch"):
                patch: Any = wrapper if isinstance(wrapper, type) else _wrapped(original, wrapper)
                patch._is_dropblock_patch = True
                setattr(owner, name, patch)
    onnx.register_converters()
    migrating.serve_moved_modules()
