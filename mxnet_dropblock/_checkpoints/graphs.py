"""Joins the graph that a block gets from ``Block.load`` to that block's layers."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import mxnet as mx

from .._gluon import blocks, tracing
from .._graph import records
from .._graph.graph import Graph
from .._ops import operators
from .._passes import following
from .._runtime.instances import ByIdentity

# An attribute with one of these prefixes belongs to the node, and is not an argument of its layer.
_NOT_ARGUMENTS = ("__", "use_", "auxiliary_")


def _rejoined(block: Any, loaded: Graph, own: Graph) -> Graph:
    """Returns the loaded graph, with its nodes following the records of the block's own layers.

    The layers of the two graphs are matched in order. If their numbers differ, this returns `own`.
    """
    loaded_nodes, own_nodes = loaded.dropblock_nodes(), own.dropblock_nodes()
    if len(loaded_nodes) != len(own_nodes):
        # The block was saved with other layers, or with none, so we keep its own graph. Block.load
        # has renamed the parameters, and the graph's variables need the new names.
        names = {each.name: key for key, each in block.collect_params().items()}
        for _, node in own.walk():
            node.name = names.get(node.name, node.name) if node.is_variable else node.name
        return own
    chosen = {node: mine.record for node, mine in zip(loaded_nodes, own_nodes) if mine.record}
    from .._migration import symbols

    symbols.drop_needless_settings(loaded, chosen)
    for node, record in chosen.items():
        if not record.is_imported:
            kept = {key: text for key, text in node.attrs.items() if key.startswith(_NOT_ARGUMENTS)}
            node.attrs = {**kept, **operators.layer_attributes(record)}
        following.follow(node, record)
    return loaded


@contextlib.contextmanager
def following_own_layers(net: Any, prefix: str) -> Iterator[None]:
    """Wraps ``Block.load``, and afterwards joins each loaded graph to the net's own layers.

    ``Block.load`` replaces the cached graph of each block that was saved with one. The loaded nodes
    follow new records, so assigning to the net's layers would not reach them.
    """
    from .._migration import children

    hybrid = [block for _, block in blocks.walk(net) if isinstance(block, mx.gluon.HybridBlock)]
    before = ByIdentity((block, block._cached_graph) for block in hybrid)
    with children.as_the_file_has_them(net, prefix):
        yield
    # Children come first, because tracing a parent copies the graph of any SymbolBlock inside it.
    for block in reversed(hybrid):
        if block._cached_graph is before[block]:
            continue
        inputs, loaded = block._cached_graph
        is_fixed = isinstance(block, mx.gluon.SymbolBlock)
        own = before[block][1] if is_fixed else tracing.trace(block, inputs)
        if records.followed_by(own):
            graph = _rejoined(block, Graph.of(loaded), Graph.of(own))
            block._clear_cached_op()
            block._cached_graph = inputs, graph.to_symbol()
