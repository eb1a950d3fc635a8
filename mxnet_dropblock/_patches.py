"""Every patch to MXNet, each with its reason.

MXNet has no hook for these things. None of them changes what a program without DropBlock does.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import weakref
from typing import Any, Callable

import mxnet as mx
from mxnet.base import _LIB
from mxnet.contrib import quantization
from mxnet.gluon import Block, HybridBlock, ParameterDict, SymbolBlock, Trainer
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

from ._graph import following, fusing, stripping
from ._graph.graph import Graph
from ._legacy import inputs, offering, pickles, settings
from ._networks import exporting, finding, loading
from ._ops import operators
from ._runtime import records, symbols
from ._runtime.library import WHY_PORTABLE
from ._runtime.replicas import process

Function = Callable[..., Any]


def _wraps(owner: Any, *names: str) -> Callable[[Function], Function]:
    """Put a function in the place of others, once. Its first argument is the original."""

    def patched(wrapper: Function, original: Function) -> Function:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(call)["_is_dropblock_patch"] = True
        return call

    def install(wrapper: Function) -> Function:
        for name in names:
            if not hasattr(getattr(owner, name), "_is_dropblock_patch"):
                setattr(owner, name, patched(wrapper, getattr(owner, name)))
        return wrapper

    return install


# Where a graph becomes text, and text a graph


@_wraps(_LIB, "MXSymbolSaveToJSON", "MXSymbolSaveToFile")
def _write_graph(original: Function, handle: Any, target: Any) -> Any:
    """A written graph holds its layers' values, as a record's number means nothing elsewhere."""
    text = symbols.to_json(handle) if records.exist() else ""
    if '"__record__"' not in text:
        return original(handle, target)
    graph = Graph.from_json(text)
    following.freeze(graph)
    frozen = graph.to_symbol()
    return original(frozen.handle, target)


@_wraps(_LIB, "MXSymbolCreateFromJSON", "MXSymbolCreateFromFile")
def _read_graph(original: Function, source: Any, result: Any) -> Any:
    """The nodes of a loaded graph get records at once, before anything is built on them."""
    status, handle = original(source, result), getattr(result, "_obj", None)
    text = symbols.to_json(handle) if status == 0 and handle else ""
    if handle and "Dropblock" in text:
        graph = Graph.from_json(text)
        for node in graph.dropblock_nodes():
            following.detach(node)
        symbol = following.with_records(graph)
        handle.value, symbol.handle = symbol.handle.value, ctypes.c_void_p(handle.value)
    return status


@_wraps(Block, "load")
def _load_block(original: Function, self: Any, prefix: str) -> None:
    """The graph that it loads follows the layers of the block."""
    if not records.exist() or not finding.places_in(self):
        return original(self, prefix)  # type: ignore[no-any-return]
    with loading.following_own_layers(self, prefix):
        original(self, prefix)


@_wraps(HybridBlock, "__reduce_ex__")
def _pickle_block(original: Function, self: Any, protocol: int) -> Any:
    """The cached graph in a copy or a pickle follows the copied layers."""
    graph = vars(self).get("_cached_graph")
    if graph and records.exist() and records.followed_by(graph[1]):
        self._cached_graph = loading.PicklableGraph(graph)
    return original(self, protocol)


def _unpickle_block(self: Any, state: Any) -> None:
    """As pickle's default, and then a block of the first release becomes one of today."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    vars(self).update(attributes or {})
    for name, value in slots.items():
        setattr(self, name, value)
    if records.exist() or "_settings" in vars(self):
        pickles.convert_block(self)


Block.__setstate__ = _unpickle_block


@_wraps(SymbolBlock, "__init__")
def _make_symbol_block(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Its operators become layers, before a parent's graph copies them."""
    original(self, *args, **kwargs)
    variables, symbol = self._cached_graph
    if "Dropblock" in symbols.to_json(symbol.handle):
        graph = Graph.of(symbol)
        if not all(node.record for node in graph.dropblock_nodes()):
            self._cached_graph = variables, following.with_records(graph)
        inputs.settle_symbol_block(self, graph)


@_wraps(MXNetGraph, "create_onnx_graph_proto")
def _export_to_onnx(
    original: Function, self: Any, sym: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    """ONNX gets the graph without our operators, and without the inputs that only they took."""
    if stripping.our_nodes(Graph.of(sym)):
        sym = stripping.strip_dropblock(sym)
        params = exporting.needed_by(sym, params)
    return original(self, sym, params, *args, **kwargs)


@_wraps(quantization, "_quantize_symbol")
def _quantize(original: Function, sym: Any, *args: Any, **kwargs: Any) -> Any:
    """A quantized net only predicts, and each layer in it would cost a round trip to float32."""
    return original(stripping.for_prediction(sym), *args, **kwargs)


@_wraps(mx.sym.Symbol, "get_backend_symbol")
def _partition(original: Function, self: Any, backend: str) -> Any:
    """Before it quantizes, MXNet joins the nodes that a layer would keep apart."""
    is_quantizing = backend == "MKLDNN_QUANTIZE"
    return original(stripping.for_prediction(self) if is_quantizing else self, backend)


# Where a graph begins to run


class CachedOp(mx.nd.CachedOp):
    """MXNet's, on the fused graph. A subclass, as a Cython build's class cannot be changed."""

    __slots__ = ()

    def __init__(self, sym: Any, flags: Any = ()) -> None:
        to_run = fusing.to_run(sym)
        if to_run is not sym:
            # Inlining would hand the private nodes to autograd.get_symbol.
            flags = list({**dict(flags), "inline_limit": 0}.items())
        super().__init__(to_run, flags)


mx.nd.CachedOp = CachedOp


def _bound(original: Function, symbol: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """An executor that runs the fused graph, and names its outputs as `symbol` does."""
    with mx.Context(ctx):  # the portable path learns a CPU's number from this
        executor = original(fusing.to_run(symbol), ctx, *args, **kwargs)
    executor._symbol = copy.copy(symbol)
    return executor


# Which context is which replica of a seeded sequence, and which worker this is

# Weak references to the blocks that each dictionary was collected from.
_owners: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def _records_behind(parameters: Any) -> list[records.Record]:
    is_known = records.exist() and isinstance(parameters, ParameterDict)
    owners = {owner() for owner in _owners.get(parameters, ())} - {None} if is_known else ()
    return [place.record for owner in owners for place in finding.places_in(owner)]


def _declare_contexts(parameters: Any, ctx: Any) -> None:
    for record in _records_behind(parameters):
        if record.is_sequence:
            record.number_replicas_by([ctx] if isinstance(ctx, mx.Context) else ctx or [])


@_wraps(Block, "collect_params")
def _collect_parameters(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Gluon tells its contexts only to parameters, so their dictionary must lead to the layers.

    A rate that a child offers is not listed.
    """
    parameters = original(self, *args, **kwargs)
    if records.exist():
        parameters = settings.without_settings(parameters)
    _owners[parameters] = [weakref.ref(self)]
    return parameters


@_wraps(ParameterDict, "update")
def _merge_parameters(original: Function, self: Any, other: Any) -> None:
    """So must a dictionary that joins those of several nets."""
    original(self, other)
    if isinstance(other, ParameterDict) and other in _owners:
        _owners[self] = [*_owners.get(self, ()), *_owners[other]]


@_wraps(ParameterDict, "initialize")
def _initialize(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """A context's replica is its place in the list of contexts."""
    original(self, *args, **kwargs)
    if records.exist():
        given = args[1] if len(args) > 1 else kwargs.get("ctx")
        _declare_contexts(self, next((each.list_ctx() for each in self.values()), given))


@_wraps(ParameterDict, "reset_ctx")
def _move_parameters(original: Function, self: Any, ctx: Any) -> None:
    """As `_initialize`."""
    original(self, ctx)
    _declare_contexts(self, ctx)


@_wraps(SymbolBlock, "reset_ctx")
def _move_symbol_block(original: Function, self: Any, ctx: Any) -> None:
    """It moves its parameters one by one."""
    original(self, ctx)
    _declare_contexts(self.collect_params(), ctx)


@_wraps(Trainer, "__init__")
def _make_trainer(original: Function, self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    """It knows the contexts of loaded parameters, and the kvstore that will give the rank."""
    original(self, params, *args, **kwargs)
    kind = self._kvstore_params["kvstore"]
    if isinstance(kind, str) and "dist" in kind:
        process.awaited_kvstore = kind
    if records.exist():
        _declare_contexts(params, self._contexts)
        process.update()  # some launchers name the rank only after our import
        process.join_early()


@_wraps(Trainer, "_init_kvstore")
def _start_kvstore(original: Function, self: Any) -> None:
    """It takes the kvstore that was made for it."""
    kind = self._kvstore_params["kvstore"]
    if isinstance(kind, str):
        self._kvstore_params["kvstore"] = process.early_kvstores.pop(kind, kind)
    original(self)


@_wraps(mx.kv.KVStore, "__init__")
def _make_kvstore(original: Function, self: Any, handle: Any) -> None:
    """Only a kvstore knows its worker's rank."""
    original(self, handle)
    process.see_kvstore(self)


def _before_binding(symbol: Any, ctx: Any) -> bool:
    """Whether the symbol has layers. In an executor, a replica is its device's number."""
    followed = records.followed_by(symbol) if records.exist() else []
    if not followed or not isinstance(ctx, mx.Context):
        return False
    for record in followed:
        if record.is_sequence:
            record.number_replica_by_device(ctx)
    return True


@_wraps(mx.sym.Symbol, "simple_bind")
def _simple_bind(original: Function, /, self: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
    """This also fills the rate that a layer offers, since at zero it would drop nothing."""
    if not _before_binding(self, ctx):
        return original(self, ctx, *args, **kwargs)
    executor = _bound(original, self, ctx, *args, **kwargs)
    for name, p in {} if kwargs.get("shared_exec") else inputs.offered_rates(self).items():
        executor.aux_dict[name][:] = p
    return executor


@_wraps(mx.sym.Symbol, "bind")
def _bind(
    original: Function,
    self: Any,
    ctx: Any,
    args: Any,
    args_grad: Any = None,
    grad_req: Any = "write",
    aux_states: Any = None,
    *others: Any,
    **kwargs: Any,
) -> Any:
    """As `_simple_bind`."""
    if not _before_binding(self, ctx):
        return original(self, ctx, args, args_grad, grad_req, aux_states, *others, **kwargs)
    aux_states = inputs.with_offered_rates(self, ctx, aux_states)
    return _bound(original, self, ctx, args, args_grad, grad_req, aux_states, *others, **kwargs)


# For programs and files of the first release


@_wraps(ParameterDict, "__getitem__")
def _get_parameter(original: Function, self: Any, key: Any) -> Any:
    """A net does not list the rate that one of its layers offers, but gives it when asked."""
    for record in () if key in self._params else _records_behind(self):
        if not record.is_imported and key == f"{record.legacy_stem}rate":
            return offering.OfferedRate(record)
    return original(self, key)


@_wraps(ParameterDict, "load_dict")
def _load_parameters(
    original: Function,
    self: Any,
    param_dict: Any,
    ctx: Any = None,
    allow_missing: bool = False,
    ignore_extra: bool = False,
    restore_prefix: str = "",
    *args: Any,
    **kwargs: Any,
) -> None:
    """A file opens whether or not it holds hidden parameters."""
    self = settings.without_settings(self)
    if isinstance(param_dict, dict):
        param_dict = settings.without_unwanted_settings(param_dict, self.keys(), restore_prefix)
    original(self, param_dict, ctx, allow_missing, ignore_extra, restore_prefix, *args, **kwargs)


if WHY_PORTABLE:

    @_wraps(mx.library, "load")
    def _load_library(original: Function, *args: Any, **kwargs: Any) -> None:
        """Loading any library puts the registry's functions in place of the portable ones."""
        original(*args, **kwargs)
        operators.publish()
