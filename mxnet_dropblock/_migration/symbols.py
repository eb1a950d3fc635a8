"""Handles old graphs, whose layers read hidden parameters as inputs.

A loaded graph keeps those inputs, because the weights that were saved with it hold their values.
"""

from __future__ import annotations

from typing import Any, Collection, Mapping

import mxnet as mx

from .._gluon.layer import layer_of
from .._graph import records
from .._graph.graph import Graph, Node, Output
from .._passes.following import as_given
from .._passes.rate_inputs import initial_value, rate_from, settings_of
from .parameters import SETTING_NAME


def mark_layers(graph: Graph) -> None:
    """Gives each layer's nodes the attribute ``__layer__``, which the first release did not write.

    In that release, the nodes of one layer were known only by the rate input that they shared.
    """
    numbers: dict[str, int] = {}
    for node in graph.dropblock_nodes():
        rate = settings_of(node).get("rate")
        if rate and SETTING_NAME.search(rate.name) and "__init__" in rate.attrs:
            node.attrs.setdefault("__layer__", str(numbers.setdefault(rate.name, len(numbers))))


def initial_states(symbol: Any) -> dict[str, Any]:
    """Returns the values that a symbol's hidden rates and shares had when it was written.

    MXNet would leave these auxiliary states at zero, and the layers would then drop nothing.
    """
    names, attributes = symbol.list_auxiliary_states(), symbol.attr_dict()
    return {
        name: mx.nd.full(1, initial_value(attributes[name]), mx.cpu())
        for name in filter(SETTING_NAME.search, names)
        if "__init__" in attributes.get(name, ()) and not name.endswith("_counter")
    }


def fit_states(symbol: Any, states: dict[str, Any]) -> dict[str, Any]:
    """Returns a Module's auxiliary states, with any hidden rates that its old symbol needs.

    In the opposite case, the states hold a rate for a layer that has no input for it today. That
    rate is then assigned to the layer's `p`.
    """
    for record in records.followed_by(symbol):
        names = {f"{record.prefix}rate", f"{record.prefix}dropblock0_rate"} & states.keys()
        if record.is_imported or record.is_counted:
            continue
        for name in names:
            layer_of(record).p = as_given(rate_from([states[name].asscalar()]))
    return {**initial_states(symbol), **states}


def drop_needless_settings(whole: Graph, followed: Mapping[Node, records.Record]) -> None:
    """Takes the hidden parameters from the nodes that are about to follow a net's own layers."""
    needless = [node for node in followed if settings_of(node) and not followed[node].is_imported]
    if needless:
        drop_settings(whole, needless)


def drop_settings(whole: Graph, chosen: Collection[Node]) -> None:
    """Takes the hidden parameters from the inputs of the chosen nodes, which must follow records.

    A subgraph must keep all of its inputs. So a node in a subgraph keeps these inputs and ignores
    them, and the outer graph feeds them zeros.
    """
    in_subgraphs = {}
    for graph, node in list(whole.walk()):
        if node not in chosen:
            continue
        for port, output in node.inputs_by_port().items():
            if port.role == "setting" and graph.is_subgraph:
                in_subgraphs[output.node.name] = port.size
            elif port.role == "setting":
                node.inputs.remove(output)
                del node.attrs[port.flag or ""]
    for node in whole.nodes():
        if node.is_variable and node.name in in_subgraphs:
            zeros = Node("_zeros", node.name, {"shape": str(in_subgraphs[node.name])})
            whole.replace({Output(node): Output(zeros)})
