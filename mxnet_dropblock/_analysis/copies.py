"""Finds the nodes that repeat one computation, as when a part of a net runs twice in a pass."""

from __future__ import annotations

from typing import Hashable

from .._graph.graph import Graph, Node


def find_copies(graph: Graph, images: set[Node]) -> dict[Node, list[Node]]:
    """Maps each node to its *copies*: all the nodes that compute the same, in the graph's order.

    Two nodes are copies if they apply the same operators and weights in the same order, so each
    node is among its own copies. All the nodes in `images` count as one input, so the passes over
    two views of an image are copies too.
    """
    copies: dict[Node, list[Node]] = {}
    by_computation: dict[Hashable, list[Node]] = {}
    for node in graph.nodes():
        computation: Hashable = None if node in images else node.name
        if node not in images and not node.is_variable:
            inputs = tuple(
                (copies[each.node][0], 0 if each.node in images else each.position)
                for each in node.inputs
            )
            computation = node.op, frozenset(node.attrs.items()), inputs
        copies[node] = by_computation.setdefault(computation, [])
        copies[node].append(node)
    return copies
