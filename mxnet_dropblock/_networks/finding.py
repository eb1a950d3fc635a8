"""Finds a model's layers.

A layer is identified by its *record*, which holds the layer's changeable values. A node of a graph
*follows* a record if the node holds that record's number.
"""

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
    path: str  # a path such as "features.3", or "backbone[2]" for a SymbolBlock's third layer
    record: Record
    is_in_graph: bool = False  # whether the layer is a node of a Symbol or a SymbolBlock


def _places_in_graph(path: str, symbol: Any) -> Iterator[LayerPath]:
    for index, record in enumerate(records.followed_by(symbol)):
        yield LayerPath(f"{path}[{index}]", record, True)


def layer_paths(model: Any) -> list[LayerPath]:
    """Returns the path of each of the model's layers, with each layer listed once.

    The layers that are Gluon blocks of the net come first, and then the layers in the graph of a
    SymbolBlock or a Symbol.
    """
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
    """Returns the records of the layers in the block's graph, or [] if no graph can be had.

    A block with no cached graph is traced. Any layer that its code creates during the trace is left
    out.
    """
    if isinstance(block, DropBlock):
        return [record_of(block)]
    if not isinstance(block, mx.gluon.HybridBlock):
        return []
    if block._cached_graph:
        return records.followed_by(block._cached_graph[1])
    last = records.last_number()
    try:
        traced = records.followed_by(tracing.trace(block))
    except Exception:  # Many blocks run only on arrays, and may raise any error on symbols.
        return []
    return [record for record in traced if record.number < last]


def _in_graph_order(block: Any) -> list[Record]:
    """Returns the records of the block's layers, in the order of its graph.

    Where a block has no graph, the order of its children stands in.
    """
    return _in_own_graph(block) or [
        record for _, child in blocks.children_of(block) for record in _in_graph_order(child)
    ]


def _make_operators_layers(model: Any) -> None:
    """Turns the plain DropBlock operators of a Symbol or a Module into layers, in place.

    Each operator that follows no record yet is given a new record.
    """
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
    """Return the DropBlock layers of a Gluon block, a Symbol or a Module, in its graph's order.

    The list includes the layers inside a ``SymbolBlock``. The DropBlock operators of an imported
    graph become layers, so you can assign their settings and give them a schedule. Layers that the
    graph does not use come last.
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
