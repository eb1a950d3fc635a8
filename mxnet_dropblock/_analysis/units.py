"""Finds residual units. A unit is two paths that part at one tensor and are added again.

The tensor where the paths part is the *fork*. The *shortcut* is the path with at most one
convolution, and the other path is the *branch*.
"""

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
    side: int  # the index of the shortcut among the addition's inputs
    end: Output  # the end of the branch, which is the addition's other operand
    branch: list[Node]  # the nodes after the fork, up to and including `end`, in the graph's order
    shortcut: list[Node]  # the shortcut's nodes after the fork; an identity shortcut has none


def is_addition(node: Node) -> bool:
    """Whether the node adds two tensors. The ``BatchNormAddRelu`` of NVIDIA's MXNet counts too."""
    return (node.op in _ADDITIONS and len(node.inputs) == 2) or kind_of(node) == "BatchNormAddRelu"


def convolutions_in(path: list[Node], maps: Maps) -> list[Node]:
    """Returns the path's convolutions, except those on 1x1 maps, as in squeeze-and-excitation."""
    return [node for node in path if is_convolution(node) and not maps[node].is_point]


def dominators(maps: Maps) -> dict[Node, Node | None]:
    """Maps each node to the last earlier node that all its data has passed through, or to None."""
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
    """Returns the unit that ends in this addition, or None if the two paths make no unit.

    The shortcut is the path with fewer convolutions or, if the numbers are equal, with smaller
    kernels.
    """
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
    """Returns the additions that add a correction to the image itself, as in super-resolution.

    More than half of the net's convolutions lead to such an addition. It ends no residual unit.
    """
    convolutions = [node for node in maps if is_convolution(node)]
    computed, found = downstream(convolutions, maps), []
    for addition in filter(is_addition, maps):
        operands = producers(addition, maps)
        if len(operands) == 2 and len(computed.intersection(operands)) == 1:
            spanned = sum(map(is_convolution, upstream([addition], maps)))
            if 2 * spanned > len(convolutions):
                found.append(addition)
    return found


def find_units(maps: Maps, forks: dict[Node, Node | None]) -> list[Unit]:
    """Returns the residual units, in the graph's order. No unit lies in the branch of another."""
    order = {node: at for at, node in enumerate(maps)}
    corrections = find_corrections(maps)
    units: dict[Node, Unit] = {}

    def is_whole(unit: Unit) -> bool:
        """Whether this is a full unit, unlike the small additions in Res2Net's and P3D's units."""
        return len(convolutions_in(unit.branch, maps)) > 1 and not any(
            map(is_addition, unit.branch)
        )

    for addition in filter(is_addition, maps):
        fork = forks[addition]
        unit = (
            _unit_at(addition, fork, maps, order) if fork and addition not in corrections else None
        )
        inner = [units[node] for node in unit.branch if node in units] if unit else []
        # An addition whose branch holds a full unit is a long skip connection, and no unit itself.
        if unit and not any(map(is_whole, inner)):
            for each in inner:
                del units[each.addition]
            units[addition] = unit
    return list(units.values())
