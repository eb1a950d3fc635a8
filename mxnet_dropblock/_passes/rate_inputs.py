"""Nodes that read a rate, a schedule's share or a count of calls from an input, a *setting*."""

from __future__ import annotations

import math
import re
from typing import Iterable

from .._graph import records
from .._graph.graph import Node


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
