"""Handles the layers in a SymbolBlock that read their rate from an input of the graph.

A SymbolBlock makes a parameter of each input that is not data, and so it makes one of the rate.
"""

from __future__ import annotations

from typing import Any

from .._graph.graph import Graph
from .._passes import following
from .._passes.rate_inputs import rate_from, settings_of


def keep_initial_rates(block: Any, graph: Graph) -> None:
    """Keep a new SymbolBlock from initializing its layers' rates at random."""
    for node in graph.dropblock_nodes():
        for producer in settings_of(node).values():
            parameter = block._params._params.get(producer.name)
            if parameter and parameter.init is None:
                parameter.init = producer.attrs.get("__init__")


def read_rates(block: Any) -> None:
    """Sets the `p` of each layer with a rate input to what the SymbolBlock's parameters hold."""
    for node in Graph.of(block._cached_graph[1]).dropblock_nodes():
        record = node.record
        if record and following.reads_rate_input(node, record):
            names = (each.name for key, each in settings_of(node).items() if key != "counter")
            factors = [block._params._params.get(name) for name in names]
            if all(each and each._data for each in factors):
                p = rate_from(each._data[0].asnumpy().item() for each in factors)
                record.assign(p=following.as_given(p), applied_p=p)
