"""Takes the layers that were added to a network out again."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._gluon import blocks, hosts, splicing
from .._gluon.layer import DropBlock
from .._graph import stripping
from .._graph.graph import Graph
from .._runtime import records
from . import resnets


def _is_added(layer: Any) -> bool:
    return isinstance(layer, DropBlock) and layer._record.is_added


def _remove_from_graph(block: Any) -> list[DropBlock]:
    inputs, symbol = block._cached_graph
    added = [record for record in records.followed_by(symbol) if record.is_added]
    if added:
        graph = Graph.of(symbol)
        stripping.strip(graph, lambda node: node.record in added)
        block._cached_graph = inputs, graph.to_symbol()
    return list(map(DropBlock._of, added))


def remove_dropblock(net: Any) -> list[DropBlock]:
    """Undo `add_dropblock` in place, and return the layers that it had added.

    Layers that are part of the network's own code stay. To turn those off, assign ``p = 0``.
    """
    removed = []
    for _, block in list(blocks.walk(net)):
        children = block._children
        for splice in reversed(splicing.splices_of(block)):
            splice.undo()
            removed.append(splice.layer)
        if _is_added(children.get("downsample")):
            removed.append(resnets.remove_projection(block))
        # In a pickle of the first release, a layer behind a container is its last child.
        if _is_added(children.get(splicing.KEY)) and splicing.KEY not in vars(block):
            removed.append(children.pop(splicing.KEY))
        if isinstance(block, mx.gluon.SymbolBlock):
            removed += _remove_from_graph(block)
        hosts.forget(block)
    if removed:
        blocks.forget_graphs(net)
    return sorted(set(removed), key=lambda layer: layer._record.number)
