"""Takes the layers that were added to a network out again."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._gluon import blocks, changing, hosts, splicing
from .._gluon.layer import DropBlock, layer_of, record_of
from .._graph import records
from .._graph.graph import Graph
from .._passes import inserting, stripping


def _remove_from_graph(block: Any) -> list[DropBlock]:
    inputs, symbol = block._cached_graph
    added = [record for record in records.followed_by(symbol) if record.is_added]
    if added:
        graph = Graph.of(symbol)
        stripping.strip(graph, lambda node: node.record in added)
        inserting.restore_outputs(graph)
        block._cached_graph = inputs, graph.to_symbol()
    return list(map(layer_of, added))


def remove_dropblock(net: Any) -> list[DropBlock]:
    """Undo `add_dropblock` in place, and return the layers that it had added.

    Layers that are part of the network's own code stay. To turn such a layer off, set its `p` to 0.
    Any exception, Ctrl-C included, leaves the network as it was.
    """
    removed = []
    with changing.whole_or_undone(net):
        for _, block in list(blocks.walk(net)):
            for splice in reversed(splicing.splices_of(block)):
                splice.undo()
                removed.append(splice.layer)
            if isinstance(block, mx.gluon.SymbolBlock):
                removed += _remove_from_graph(block)
            hosts.forget(block)
        if removed:
            blocks.forget_graphs(net)
        return sorted(set(removed), key=lambda layer: record_of(layer).number)
