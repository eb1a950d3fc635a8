"""Helpers for nodes that have *settings* among their inputs.

A setting is a small input that holds a node's rate, its schedule's share or its count of calls.
"""

from __future__ import annotations

import math
import re
from typing import Iterable

from .._graph import records
from .._graph.graph import Node


def initial_value(attributes: dict[str, str]) -> float:
    """Returns the constant that initializes a variable with these attributes, or else 0."""
    pattern = r'"constant", *\{"value": *(\d+\.?\d*(e-\d+)?)\}'
    found = re.search(pattern, attributes.get("__init__", ""))
    return float(found[1]) if found else 0.0


def rate_from(factors: Iterable[float]) -> float:
    """Returns the rate that the operator computes from the values of its rate and share inputs."""
    rate = records.to_float32(math.prod(map(records.to_float32, factors)))
    return min(rate, 1.0) if rate > 0 else 0.0


def settings_of(node: Node) -> dict[str, Node]:
    """Returns the nodes that give a node its rate, share and counter, by the name of the input."""
    ports = node.inputs_by_port().items()
    return {port.name: each.node for port, each in ports if port.role == "setting"}
