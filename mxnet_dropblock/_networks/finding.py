"""Finds a model's layers."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple

import mxnet as mx

from .._gluon import blocks, hosts, symbol_blocks, tracing
from .._gluon.layer import DropBlock, layer_of, record_of
from .._graph import records
from .._graph.graph import Graph
from .._graph.records import Record
from .._passes import following
from . import modules


class LayerPath(NamedTuple):
    path: str  # "features.3", or "backbone[2]" for the third layer in a SymbolBlock's graph
    record: Record
    is_in_graph: bool = False


def _places_in_graph(path: str, symbol: Any) -> Iterator[LayerPath]:
    for index, record in enumerate(records.followed_by(symbol)):
        yield LayerPath(f"{path}[{index}]", record, True)


def layer_paths(model: Any) -> list[LayerPath]:
    """Each layer that is a child, or in a SymbolBlock's or a Symbol's graph, once."""
    model = modules.block_or_symbol(model, "net")
    if isinstance(model, mx.sym.Symbol):
        return list(_places_in_graph("", model))
    hosts.restore_layers(model)
    children: list[LayerPath] = []
    in_graphs: list[LayerPath] = []
    for path, block in blocks.walk(model):
        if isinstance(block, DropBlock):
            children.append(LayerPath(path, record_of(block)))
        elif isinstance(block, mx.gluon.SymbolBlock):
            in_graphs += _places_in_graph(path, block._cached_graph[1])
    first: dict[Record, LayerPath] = {}
    for place in children + in_graphs:
        first.setdefault(place.record, place)
    return list(first.values())


def _in_own_graph(block: Any) -> list[Record]:
    if isinstance(block, DropBlock):
        return [record_of(block)]
    if not isinstance(block, mx.gluon.HybridBlock):
        return []
    if block._cached_graph:
        return records.followed_by(block._cached_graph[1])
    last = records.last_number()
    try:
        traced = records.followed_by(tracing.trace(block))
    except Exception:  # many blocks run on arrays only, and each fails on symbols in its own way
        return []
    return [record for record in traced if record.number < last]


def _in_graph_order(block: Any) -> list[Record]:
    """Where a block has no graph, the order of its children stands in."""
    return _in_own_graph(block) or [
        record for _, child in blocks.children_of(block) for record in _in_graph_order(child)
    ]


def _make_operators_layers(model: Any) -> None:
    """In place, for the operators of a Symbol or a Module that follow no record yet."""
    is_module = isinstance(model, mx.mod.BaseModule)
    for symbol in modules.symbols_of(model) if is_module else [model]:
        graph = Graph.of(symbol)
        bare = [node.name for node in graph.dropblock_nodes() if not node.record]
        if bare and is_module and model.binded:
            raise ValueError(
                f"this Module was bound with the plain operator {bare[0]!r}, which cannot become a "
                "layer any more. Call dropblock_layers on its Symbol before you bind it"
            )
        if bare:
            adopted = following.with_records(graph)
            symbol.handle, adopted.handle = adopted.handle, symbol.handle


def dropblock_layers(model: Any) -> list[DropBlock]:
    """The layers of a Gluon block, a Symbol or a Module, in the order of its graph.

    That includes those inside a ``SymbolBlock``. The operators of an imported graph become layers,
    so they can be assigned to and scheduled. Layers that the graph leaves out come last.
    """
    if isinstance(modules.block_or_symbol(model), mx.sym.Symbol):
        _make_operators_layers(model)
        return [layer_of(place.record) for place in layer_paths(model)]
    hosts.restore_layers(model)
    for _, block in blocks.walk(model):
        if isinstance(block, mx.gluon.SymbolBlock):
            symbol_blocks.read_rates(block)
    found = [*_in_graph_order(model), *(place.record for place in layer_paths(model))]
    return list(map(layer_of, dict.fromkeys(found)))
