"""Wrappers for the parts of MXNet that save, load or copy a graph."""

from __future__ import annotations

import ctypes
from typing import Any

from mxnet.gluon import HybridBlock

from .._checkpoints import graphs
from .._gluon import symbol_blocks
from .._graph import records
from .._graph.graph import Graph
from .._networks import finding, loading
from .._passes import following
from .._runtime import symbols
from . import migrating


def write_graph(original: Any, /, handle: Any, target: Any) -> Any:
    """Writes a graph with its layers' current values in place of their records' numbers.

    A record's number would mean nothing in another process.
    """
    text = symbols.to_json(handle) if records.exist() else ""
    if '"__record__"' not in text:
        return original(handle, target)
    graph = Graph.from_json(text)
    following.freeze(graph)
    frozen = graph.to_symbol()
    return original(frozen.handle, target)


def read_graph(original: Any, /, source: Any, result: Any) -> Any:
    """Reads a graph, and gives its nodes their records before anything can be built on them."""
    status, handle = original(source, result), getattr(result, "_obj", None)
    text = symbols.to_json(handle) if status == 0 and handle else ""
    if handle and "Dropblock" in text:
        symbol = following.after_reading(migrating.upgraded(Graph.from_json(text)))
        handle.value, symbol.handle = symbol.handle.value, ctypes.c_void_p(handle.value)
    return status


def make_symbol_block(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    variables, symbol = self._cached_graph
    if "Dropblock" in symbols.to_json(symbol.handle):
        graph = Graph.of(symbol)
        if not all(node.record for node in graph.dropblock_nodes()):
            self._cached_graph = variables, following.with_records(graph)
        symbol_blocks.keep_initial_rates(self, graph)


def load_block(original: Any, /, self: Any, prefix: str) -> Any:
    if not records.exist() or not finding.layer_paths(self):
        return original(self, prefix)
    with graphs.following_own_layers(self, prefix):
        return original(self, prefix)


def pickle_block(original: Any, /, self: Any, protocol: int) -> Any:
    graph = vars(self).get("_cached_graph")
    if graph and records.exist() and records.followed_by(graph[1]):
        self._cached_graph = loading.PicklableGraph(graph)
    return super(HybridBlock, self).__reduce_ex__(protocol)  # This may be a mixin's method.
