"""A SymbolBlock makes a parameter of each input of its graph, and so of a layer's rate too."""

from __future__ import annotations

from typing import Any

from mxnet.gluon.block import _common_prefix

from .._graph import following
from .._graph.graph import Graph
from .._graph.rate_inputs import drop_settings, offers_rate, rate_from, settings_of


def set_graph(block: Any, graph: Graph) -> None:
    """Give a SymbolBlock a graph with fewer inputs, and the parameters that go with it."""
    symbol = graph.to_symbol()
    block._clear_cached_op()
    block._cached_graph = block._cached_graph[0], symbol
    parameters = block._params._params
    for name in parameters.keys() - set(symbol.list_inputs()):
        del parameters[name]
    start = len(_common_prefix(list(parameters)))
    block._reg_params = {name[start:]: each for name, each in parameters.items()}


def settle(block: Any, graph: Graph) -> None:
    """Keep a new SymbolBlock from initializing its layers' rates at random."""
    living = [n for n in graph.dropblock_nodes() if n.record and not n.record.is_imported]
    if any(map(offers_rate, living)):
        drop_settings(graph, set(living).__contains__)
        set_graph(block, graph)
    for node in graph.dropblock_nodes():
        for producer in settings_of(node).values():
            parameter = block._params._params.get(producer.name)
            if parameter and parameter.init is None:
                parameter.init = producer.attrs.get("__init__")


def read_rates(block: Any) -> None:
    """Let the layers of a SymbolBlock show the rates that its parameters hold."""
    for node in Graph.of(block._cached_graph[1]).dropblock_nodes():
        record = node.record
        if record and following.reads_rate_input(node, record):
            names = (each.name for key, each in settings_of(node).items() if key != "counter")
            factors = [block._params._params.get(name) for name in names]
            if all(each and each._data for each in factors):
                p = rate_from(each._data[0].asnumpy().item() for each in factors)
                record.assign(p=following.as_given(p), applied_p=p)
