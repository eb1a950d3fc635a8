"""The table of all our patches to MXNet, each with its reason.

MXNet offers no hook for any of these purposes. Each wrapper gets the original function as its first
argument, or None if the class had no such method. No patch changes the results of a program that
does not use DropBlock.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import mxnet as mx
from mxnet.base import _LIB
from mxnet.contrib import quantization
from mxnet.gluon import Block, HybridBlock, ParameterDict, SymbolBlock, Trainer
from mxnet.gluon.block import _BlockScope
from mxnet.module import BaseModule, Module
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

from .._runtime.library import WHY_PORTABLE
from . import cached, migrating, noting, onnx, quantizing, running, saving, training

Symbol, KVStore = mx.sym.Symbol, mx.kv.KVStore

# fmt: off
# These patches are made at import. A row holds the object to patch, the names of its attributes,
# the wrapper or subclass that replaces them, and what the patch achieves.
PATCHES: list[tuple[Any, str, Callable[..., Any], str]] = [
    (_LIB, "MXSymbolSaveToJSON MXSymbolSaveToFile", saving.write_graph,
     "a written graph holds its layers' present values"),
    (_LIB, "MXSymbolCreateFromJSON MXSymbolCreateFromFile", saving.read_graph,
     "the operators of a loaded graph become layers"),
    (SymbolBlock, "__init__", saving.make_symbol_block,
     "a SymbolBlock's operators become layers before a parent's graph copies them"),
    (Block, "load", saving.load_block,
     "the graph that a net loads follows that net's own layers"),
    (HybridBlock, "__reduce_ex__", saving.pickle_block,
     "the graph of a copied net follows the copied layers"),
    (mx.nd, "CachedOp", cached.CachedOp,
     "a hybridized net runs fused, or without its idle layers, and schedules hear of each call"),
    (Symbol, "bind simple_bind", running.bind,
     "an executor's graph is fused, and schedules hear of each call"),
    (mx.random, "seed", running.seed,
     "the seed also governs the masks of new threads"),
    (Block, "__setattr__", running.assign_attribute,
     "an added layer goes on acting when another library assigns its Gluon block's forward method"),
    (_BlockScope, "__init__", noting.make_scope,
     "a layer can find each Gluon block that holds it"),
    (_BlockScope, "__setstate__", noting.restore_scope,
     "a layer can also find a Gluon block that was unpickled or deeply copied"),
    (Block, "__copy__", noting.copy_block,
     "a layer can also find a shallow copy of a Gluon block"),
    (Module, "__init__", noting.make_module,
     "a ramp can find its Module before the Module has run"),
    (Block, "collect_params", training.collect_parameters,
     "a ParameterDict can be traced to its net, and a replaced block's layer stays in the net"),
    (ParameterDict, "initialize reset_ctx", training.place_parameters,
     "a seeded layer numbers its contexts by their positions in the given list"),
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
     "a net is quantized as it would be without its layers"),
    (quantization, "Module", quantizing.CalibrationModule,
     "calibration measures the tensors of the net without its layers"),
    (Symbol, "get_backend_symbol", quantizing.partition,
     "no layer separates the nodes that MXNet would join before it quantizes"),
    (MXNetGraph, "create_onnx_graph_proto", onnx.export_graph,
     "ONNX export refuses an operator that has an effect in prediction"),
    (ParameterDict, "load_dict", migrating.load_parameters,
     "an old file loads even though it holds rates as parameters"),
    (Module, "init_params", migrating.init_module,
     "a Module's symbol and weights fit even if only one of them holds a rate as a state"),
]
if WHY_PORTABLE:
    PATCHES += [
        (mx.library, "load", running.load_library,
         "on the portable path, the operators outlive the loading of another library"),
        (mx.autograd, "get_symbol", running.get_symbol,
         "on the portable path, a recorded graph does not keep the mode that it was recorded in"),
    ]

# These changes are not wrappers of the kind above, and are listed here only for the reader. A row
# holds what changes, when it changes, the file that changes it, and what the change achieves.
OTHER_PATCHES = [
    ("MXNetGraph.registry_", "at import", "_patches/onnx.py",
     "ONNX export knows our operators, and the Reshape of the portable form"),
    ("sys.meta_path", "at import", "_patches/migrating.py",
     "an old pickle finds the modules of this package that have moved"),
    ("Block.__setstate__ Trainer.__setstate__", "when a pickle older than 0.3.0 is read",
     "_migration/pickles.py", "the objects in that pickle are converted to their current form"),
    ("executor.__class__", "when a Symbol with layers is bound", "_patches/running.py",
     "schedules hear of that executor's calls"),
    ("trainer._init_kvstore", "on a worker, until a distributed Trainer first steps",
     "_runtime/workers.py", "that Trainer takes the kvstore that gave the worker its rank"),
]
# fmt: on


def _wrapped(original: Any, wrapper: Callable[..., Any]) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return functools.wraps(original)(call) if original else call


def install() -> None:
    """Makes the patches. Calling this a second time changes nothing."""
    for owner, names, wrapper, _ in PATCHES:
        for name in names.split():
            original = getattr(owner, name, None)
            if not hasattr(original, "_is_dropblock_patch"):
                patch: Any = wrapper if isinstance(wrapper, type) else _wrapped(original, wrapper)
                patch._is_dropblock_patch = True
                setattr(owner, name, patch)
    noting.note_earlier_blocks()
    onnx.register_converters()
    migrating.serve_moved_modules()
