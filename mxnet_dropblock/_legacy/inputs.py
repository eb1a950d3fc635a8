"""Graphs whose layers take a rate, a share or a counter as inputs."""

from __future__ import annotations

from typing import Any, Callable

import mxnet as mx
from mxnet.gluon.block import _common_prefix

from .._graph import following
from .._graph.graph import Graph, Node, Output
from . import settings


def settings_of(node: Node) -> dict[str, Node]:
    """The producers of a node's rate, share and counter, where it has them."""
    ports = node.inputs_by_port().items()
    return {port.name: each.node for port, each in ports if port.role == "setting"}


def drop_settings(whole: Graph, is_chosen: Callable[[Node], bool]) -> None:
    """Take these inputs from the chosen nodes, which must follow records.

    A subgraph must keep all of its inputs. Its nodes keep them too, ignore them, and get zeros.
    """
    in_subgraphs = {}
    for graph, node in list(whole.walk()):
        for port, output in node.inputs_by_port().items() if is_chosen(node) else ():
            if port.role == "setting" and graph.is_subgraph:
                in_subgraphs[output.node.name] = port.size
            elif port.role == "setting":
                node.inputs.remove(output)
                del node.attrs[port.flag or ""]
    for node in whole.nodes():
        if node.is_variable and node.name in in_subgraphs:
            zeros = Node("_zeros", node.name, {"shape": str(in_subgraphs[node.name])})
            whole.replace({Output(node): Output(zeros)})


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


def _is_offered(node: Node) -> bool:
    is_state = node.argument("use_rate") and node.argument("auxiliary_rate")
    return "__layer__" in node.attrs and bool(is_state)


def settle_symbol_block(block: Any, graph: Graph) -> None:
    """A new SymbolBlock has made a parameter of each input, and would initialize it at random."""
    living = [n for n in graph.dropblock_nodes() if n.record and not n.record.is_imported]
    if any(map(_is_offered, living)):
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
                p = settings.rate_from(each._data[0].asnumpy().item() for each in factors)
                record.assign(p=following.as_given(p), applied_p=p)


def offered_rates(symbol: Any) -> dict[str, float]:
    """The value of each auxiliary state that a layer offers, by its name."""
    return {
        node.inputs[1].node.name: node.record.settings.applied_p
        for node in Graph.of(symbol).dropblock_nodes()
        if node.record and _is_offered(node)
    }


def with_offered_rates(symbol: Any, ctx: Any, states: Any) -> Any:
    """The `aux_states` for ``bind``, with the offered rates that the caller has left out."""
    offered, names = offered_rates(symbol), symbol.list_auxiliary_states()
    if not offered or len(states or ()) == len(names):
        return states
    if not isinstance(states, dict):
        states = dict(zip((name for name in names if name not in offered), states or ()))
    return {**{name: mx.nd.full(1, p, ctx) for name, p in offered.items()}, **states}
