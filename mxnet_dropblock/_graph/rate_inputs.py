"""Nodes that read a rate, a schedule's share or a count of calls from an input.

Those inputs are a node's *settings*. A layer that is called on a Symbol directly offers its rate
as one, and every layer in a graph of the first release has them.
"""

from __future__ import annotations

import math
import re
from typing import Callable, Iterable

from .._runtime import records
from .graph import Graph, Node, Output

# Matches the names of settings. The numbers depend on what else a process had made.
SETTING_NAME = re.compile(r"dropblock(\d+_rate|\d+_counter|_schedule\d+_share)$")


def initial_value(attributes: dict[str, str]) -> float:
    """The constant that a variable is initialized with, or else 0."""
    pattern = r'"constant", *\{"value": *(\d+\.?\d*(e-\d+)?)\}'
    found = re.search(pattern, attributes.get("__init__", ""))
    return float(found[1]) if found else 0.0


def rate_from(factors: Iterable[float]) -> float:
    """The rate that the operator makes of its rate and share inputs."""
    rate = records.to_float32(math.prod(map(records.to_float32, factors)))
    return min(rate, 1.0) if rate > 0 else 0.0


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


def offers_rate(node: Node) -> bool:
    is_state = node.argument("use_rate") and node.argument("auxiliary_rate")
    return "__layer__" in node.attrs and bool(is_state)


def offered_rates(graph: Graph) -> dict[Node, records.Record]:
    """The variable of each auxiliary state that a layer offers, with that layer's record."""
    nodes = (node for node in graph.dropblock_nodes() if offers_rate(node))
    return {node.inputs[1].node: record for node in nodes if (record := node.record)}


def rename_twins(graph: Graph) -> bool:
    """Layers may have one prefix, but auxiliary states need names of their own."""
    offered = offered_rates(graph)
    names, taken = {variable.name for variable in offered}, set()
    if len(names) == len(offered):
        return False
    for variable in offered:
        if variable.name in taken:
            stem = SETTING_NAME.sub("", variable.name)
            free = (f"{stem}dropblock{number}_rate" for number in range(2 * len(offered)))
            variable.name = next(name for name in free if name not in names)
            names.add(variable.name)
        taken.add(variable.name)
    return True
