"""Patches for where a graph becomes text, and text a graph."""

from __future__ import annotations

import ctypes
from typing import Any

import mxnet as mx
from mxnet.base import _LIB
from mxnet.contrib import quantization
from mxnet.gluon import Block, HybridBlock, SymbolBlock
from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

from .._gluon import symbol_blocks
from .._graph import following, stripping
from .._graph.graph import Graph
from .._networks import exporting, finding, loading
from .._runtime import records, symbols
from .._runtime.needs import LAYER
from .wrapping import Function, wraps


@wraps(_LIB, "MXSymbolSaveToJSON", "MXSymbolSaveToFile", when=LAYER)
def _write_graph(original: Function, handle: Any, target: Any) -> Any:
    """A written graph holds its layers' values, as a record's number means nothing elsewhere."""
    text = symbols.to_json(handle) if records.exist() else ""
    if '"__record__"' not in text:
        return original(handle, target)
    graph = Graph.from_json(text)
    following.freeze(graph)
    frozen = graph.to_symbol()
    return original(frozen.handle, target)


@wraps(_LIB, "MXSymbolCreateFromJSON", "MXSymbolCreateFromFile")
def _read_graph(original: Function, source: Any, result: Any) -> Any:
    """The nodes of a loaded graph get records at once, before anything is built on them."""
    status, handle = original(source, result), getattr(result, "_obj", None)
    text = symbols.to_json(handle) if status == 0 and handle else ""
    if handle and "Dropblock" in text:
        symbol = following.after_reading(Graph.from_json(text))
        handle.value, symbol.handle = symbol.handle.value, ctypes.c_void_p(handle.value)
    return status


@wraps(Block, "load", when=LAYER)
def _load_block(original: Function, self: Any, prefix: str) -> None:
    """The graph that it loads follows the layers of the block."""
    if not records.exist() or not finding.places_in(self):
        return original(self, prefix)  # type: ignore[no-any-return]
    with loading.following_own_layers(self, prefix):
        original(self, prefix)


@wraps(HybridBlock, "__reduce_ex__", when=LAYER)
def _pickle_block(original: Function, self: Any, protocol: int) -> Any:
    """The cached graph in a copy or a pickle follows the copied layers."""
    graph = vars(self).get("_cached_graph")
    if graph and records.exist() and records.followed_by(graph[1]):
        self._cached_graph = loading.PicklableGraph(graph)
    return super(HybridBlock, self).__reduce_ex__(protocol)  # which may be a mixin's


@wraps(SymbolBlock, "__init__")
def _make_symbol_block(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Its operators become layers, before a parent's graph copies them."""
    original(self, *args, **kwargs)
    variables, symbol = self._cached_graph
    if "Dropblock" in symbols.to_json(symbol.handle):
        graph = Graph.of(symbol)
        if not all(node.record for node in graph.dropblock_nodes()):
            self._cached_graph = variables, following.with_records(graph)
        symbol_blocks.settle(self, graph)


@wraps(MXNetGraph, "create_onnx_graph_proto")
def _export_to_onnx(
    original: Function, self: Any, sym: Any, params: Any, *args: Any, **kwargs: Any
) -> Any:
    """ONNX gets the graph without our operators, and without the inputs that only they took."""
    if stripping.our_nodes(Graph.of(sym)):
        sym = stripping.strip_dropblock(sym)
        params = exporting.needed_by(sym, params)
    return original(self, sym, params, *args, **kwargs)


@wraps(quantization, "_quantize_symbol")
def _quantize(original: Function, sym: Any, *args: Any, **kwargs: Any) -> Any:
    """A quantized net only predicts, and each layer in it would cost a round trip to float32."""
    return original(stripping.for_prediction(sym), *args, **kwargs)


class _CalibrationModule(mx.mod.Module):
    """``quantize_model`` must measure the tensors of the graph that it quantizes, unfused."""

    def __init__(self, symbol: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(stripping.for_prediction(symbol), *args, **kwargs)


LAYER.when_it_arises(lambda: setattr(quantization, "Module", _CalibrationModule))


@wraps(mx.sym.Symbol, "get_backend_symbol")
def _partition(original: Function, self: Any, backend: str) -> Any:
    """Before it quantizes, MXNet joins the nodes that a layer would keep apart."""
    is_quantizing = backend == "MKLDNN_QUANTIZE"
    return original(stripping.for_prediction(self) if is_quantizing else self, backend)
