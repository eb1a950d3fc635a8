"""Asks for a model's layers to be fused. _passes/fusing.py does it, when the model is run."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._gluon import blocks
from .._graph.graph import Graph
from .._passes import following, fusing
from . import finding, modules


def fuse_dropblock(model: Any) -> Any:
    """Run each layer in one pass with the activation or the addition beside it. No result changes.

    A Gluon block is changed in place and returned, and gains once it is hybridized; so does a
    Module, once it is next bound. For a Symbol, the result is a new one that follows the same
    layers. `add_dropblock` needs no such call.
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
    for block in () if is_module else blocks.with_graphs_of(model):
        block._cached_op = None  # its graph stays
    return model
