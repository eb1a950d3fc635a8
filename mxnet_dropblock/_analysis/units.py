"""Finds residual units: additions of two paths that part at one tensor."""

from __future__ import annotations

from dataclasses import dataclass

from .._graph.graph import Node, Output
from .maps import (
    Maps,
    downstream,
    is_convolution,
    is_upsampling,
    kernel_cells,
    kind_of,
    producers,
    upstream,
)

_ADDITIONS = ("elemwise_add", "broadcast_add", "add_n", "_npi_add")


@dataclass(eq=False)
class Unit:
    addition: Node
    side: int  # the addition's input that is the shortcut
    end: Output  # its other operand
    branch: list[Node]  # in the graph's order, from after the fork up to the operand
    shortcut: list[Node]


def is_addition(node: Node) -> bool:
    """NVIDIA's MXNet also has one that is joined with a BatchNorm and a ReLU."""
    return (node.op in _ADDITIONS and len(node.inputs) == 2) or kind_of(node) == "BatchNormAddRelu"


def convolutions_in(path: list[Node], maps: Maps) -> list[Node]:
    return [node for node in path if is_convolution(node) and not maps[node].is_point]


def dominators(maps: Maps) -> dict[Node, Node | None]:
    """For each node, the last one before it that all its data has passed through."""
    order = {node: at for at, node in enumerate(maps)}
    found: dict[Node, Node | None] = {}

    def common(one: Node | None, other: Node | None) -> Node | None:
        while one and other and one is not other:
            one, other = (found[one], other) if order[one] > order[other] else (one, found[other])
        return one and other

    for node in maps:
        inputs = producers(node, maps)
        found[node] = inputs[0] if inputs else None
        for each in inputs[1:]:
            found[node] = common(found[node], each)
    return found


def _unit_at(addition: Node, fork: Node, maps: Maps, order: dict[Node, int]) -> Unit | None:
    operands = producers(addition, maps)
    if len(operands) != 2 or any(maps[each].is_point for each in operands):
        return None
    paths = [sorted(upstream([each], maps, fork), key=order.__getitem__) for each in operands]
    kernels = [list(map(kernel_cells, convolutions_in(path, maps))) for path in paths]
    sizes = [(len(each), sum(each)) for each in kernels]
    side = sizes.index(min(sizes))
    # A path that goes down in resolution and up again belongs to a pyramid or a decoder.
    is_pyramid = any(is_upsampling(node) for path in paths for node in path)
    if len(kernels[side]) > 1 or sizes[0] == sizes[1] or is_pyramid:
        return None
    places = [at for at, each in enumerate(addition.inputs) if each.node in maps]
    end = addition.inputs[places[1 - side]]
    return Unit(addition, places[side], end, paths[1 - side], paths[side])


def find_corrections(maps: Maps) -> list[Node]:
    """The additions that add most of the net to the image itself, as in super-resolution."""
    convolutions = [node for node in maps if is_convolution(node)]
    computed, found = downstream(convolutions, maps), []
    for addition in filter(is_addition, maps):
        operands = producers(addition, maps)
        if len(operands) == 2 and len(computed.intersection(operands)) == 1:
            spanned = sum(map(is_convolution, upstream([addition], maps)))
            found += [addition] * (2 * spanned > len(convolutions))
    return found


def find_units(maps: Maps, forks: dict[Node, Node | None]) -> list[Unit]:
    """In the graph's order. None lies inside another."""
    order = {node: at for at, node in enumerate(maps)}
    corrections = find_corrections(maps)
    units: dict[Node, Unit] = {}

    def is_whole(unit: Unit) -> bool:
        """Unlike the small additions inside the units of Res2Net and P3D."""
        return len(convolutions_in(unit.branch, maps)) > 1 and not any(
            map(is_addition, unit.branch)
        )

    for addition in filter(is_addition, maps):
        fork = forks[addition]
        unit = (
            _unit_at(addition, fork, maps, order) if fork and addition not in corrections else None
        )
        inner = [units[node] for node in unit.branch if node in units] if unit else []
        if unit and not any(map(is_whole, inner)):  # or else it is a long skip over several units
            for each in inner:
                del units[each.addition]
            units[addition] = unit
    return list(units.values())
