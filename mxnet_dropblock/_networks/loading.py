"""Joins the graph that a block gets from a file or a pickle to that block's layers."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Any, Iterator

import mxnet as mx

from .._gluon import blocks, splicing, tracing
from .._graph import following, rate_inputs
from .._graph.graph import Graph
from .._ops import operators
from .._runtime import records
from .._runtime.records import Record

# How the attributes begin that belong to a node, and not to its layer.
_NOT_ARGUMENTS = ("__", "use_", "auxiliary_")


class PicklableGraph(tuple):  # type: ignore[type-arg]
    """A block's cached graph, whose copy follows the copies of its layers."""

    def __reduce__(self) -> Any:
        inputs, symbol = self
        followed = {str(record.number): record for record in records.followed_by(symbol)}
        graph = Graph.of(symbol)
        return _unpickle_graph, (inputs, graph.to_json(), graph.is_numpy, followed)


def _unpickle_graph(inputs: Any, text: str, is_numpy: bool, copies: dict[str, Record]) -> Any:
    graph = Graph.from_json(text)
    graph.is_numpy = is_numpy
    for node in graph.dropblock_nodes():
        record = copies.get(node.attrs.pop("__record__", ""))
        if record:
            node.attrs["__record__"] = str(record.number)
    return inputs, graph.to_symbol()


def _count_blocks(block: Any) -> int:
    return 1 + sum(map(_count_blocks, block._children.values()))


@contextlib.contextmanager
def _as_the_file_has_them(net: Any, prefix: str) -> Iterator[None]:
    """In a file of the first release, a spliced layer is a child of its block."""
    splices = [each for _, block in blocks.walk(net) for each in splicing.splices_of(block)]
    saved = Path(f"{prefix}-model.json").read_bytes().count(b'{"orig_name":') if splices else 0
    children = splices if saved > _count_blocks(net) else []
    for splice in children:
        splice.block._children[splice.key] = splice.layer
    try:
        yield
    finally:
        for splice in children:
            del splice.block._children[splice.key]


def _rejoined(block: Any, loaded: Graph, own: Graph) -> Graph:
    """The loaded graph, with each layer's node following its match in the block's own graph."""
    loaded_nodes, own_nodes = loaded.dropblock_nodes(), own.dropblock_nodes()
    if len(loaded_nodes) != len(own_nodes):
        # It was saved with other layers, or with none. Block.load has renamed the parameters.
        names = {each.name: key for key, each in block.collect_params().items()}
        for _, node in own.walk():
            node.name = names.get(node.name, node.name) if node.is_variable else node.name
        return own
    chosen = {node: mine.record for node, mine in zip(loaded_nodes, own_nodes) if mine.record}
    rate_inputs.drop_settings(loaded, lambda node: node in chosen and not chosen[node].is_imported)
    for node, record in chosen.items():
        if not record.is_imported:
            kept = {key: text for key, text in node.attrs.items() if key.startswith(_NOT_ARGUMENTS)}
            node.attrs = {**kept, **operators.layer_attributes(record)}
        following.follow(node, record)
    return loaded


@contextlib.contextmanager
def following_own_layers(net: Any, prefix: str) -> Iterator[None]:
    """Around ``Block.load``, which replaces the graph of each block that was saved with one."""
    hybrid = [block for _, block in blocks.walk(net) if isinstance(block, mx.gluon.HybridBlock)]
    before = {block: block._cached_graph for block in hybrid}
    with _as_the_file_has_them(net, prefix):
        yield
    for block in reversed(hybrid):  # a parent's trace takes in the graph of a SymbolBlock
        if block._cached_graph is before[block]:
            continue
        inputs, loaded = block._cached_graph
        is_fixed = isinstance(block, mx.gluon.SymbolBlock)
        own = before[block][1] if is_fixed else tracing.trace(block, inputs)
        if records.followed_by(own):
            graph = _rejoined(block, Graph.of(loaded), Graph.of(own))
            block._clear_cached_op()
            block._cached_graph = inputs, graph.to_symbol()
