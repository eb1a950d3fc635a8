"""Marks a model's layers to be fused. _passes/fusing.py fuses them when the model is run."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._gluon import blocks
from .._graph.graph import Graph
from .._passes import following, fusing
from . import finding, modules


def fuse_dropblock(model: Any) -> Any:
    """Make each DropBlock layer run in one pass with the activation or the addition beside it.

    Fusing changes no result. A Gluon block or a Module is changed in place and returned. Fusing
    takes effect once the block is hybridized, or when the Module is next bound. For a Symbol, the
    result is a new Symbol that shares its layers with the original.

    The layers that `add_dropblock` adds are fused without this call.
    """
    modules.block_or_symbol(model)
    if isinstance(model, mx.sym.Symbol):
        graph = Graph.of(model)
        for node in graph.dropblock_nodes():
            node.attrs[fusing.MARK] = "1"
        return following.with_records(graph)
    is_module = isinstance(model, mx.mod.BaseModule)
    if is_module:
        finding.dropblock_layers(model)
    for place in finding.layer_paths(model):
        place.record.is_fused = True
    if not is_module:
        for block in blocks.with_graphs_of(model):
            block._cached_op = None  # The block keeps its graph, and builds a new operator from it.
    return model
