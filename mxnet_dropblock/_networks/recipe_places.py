"""Finds the places where a recipe puts its layers when the caller names none, stage by stage.

A stage is made of *members*, each of which is a residual unit's addition or an activation outside
the units. A *tower* is the members of one network that may run beside others, as in a two-stream
net.
"""

from __future__ import annotations

import os
from typing import Any, Iterable, Sequence

from .._analysis.activations import function_of
from .._analysis.anatomy import Edge
from .._analysis.backbones import predicts_on_levels
from .._analysis.coverage import Coverage
from .._analysis.maps import is_convolution, upstream
from .._analysis.necks import neck_levels
from .._analysis.stages import find_stages, in_unrecognised_units
from .._graph.graph import Node, Output
from .._runtime import checks
from .places import Finder, Place
from .surveying import Survey


def _chosen(stages: Any, found: list[Any]) -> dict[int, Any]:
    """Checks ``stages=``, and returns the items of `found` that it selects, by their number from 1.

    By default the last two items are selected.
    """
    if stages is None:
        stages = range(1, len(found) + 1)[-2:]
    if not isinstance(stages, (list, tuple, range)) or not stages:
        raise checks.refusal("stages", "a list of stage numbers", stages)
    numbers = [checks.integer("each item of stages=", each, 1, len(found)) for each in stages]
    if numbers != sorted(set(numbers)):
        raise checks.refusal("stages", "in rising order", stages)
    return {number: found[number - 1] for number in numbers}


def _common_path(survey: Survey, nodes: Iterable[Node]) -> Sequence[str]:
    """Returns the steps of the path to the innermost Gluon block that holds all these nodes."""
    return os.path.commonprefix([(survey.path_of(node) or "").split(".") for node in nodes])


def _name_of(survey: Survey, tower: list[Node]) -> str:
    """Returns the path of the block that holds a tower, or else names its first and last nodes."""
    return ".".join(_common_path(survey, tower)) or f"{tower[0].name} to {tower[-1].name}"


def _weights_of(survey: Survey, tower: list[Node]) -> frozenset[str]:
    nodes = filter(is_convolution, upstream(tower[:1], survey.anatomy.maps))
    return frozenset(node.inputs[1].node.name for node in nodes)


def _backbone(survey: Survey) -> list[Node]:
    """Returns the members of the tower that holds the net's backbone, or refuses an unclear net.

    Towers that share their weights, as in a Siamese net, count as one backbone. A tower with a
    single stage is taken for a head if the net also has a deeper tower. If no tower is deeper, all
    the towers are kept.
    """
    anatomy, name = survey.anatomy, type(survey.model).__name__
    towers = anatomy.towers()
    deep = [tower for tower in towers if anatomy.count_stages(tower) > 1]
    distinct = {_weights_of(survey, tower): tower for tower in deep}
    if len(distinct) > 1:
        choices = sorted(_name_of(survey, tower) for tower in distinct.values())
        raise ValueError(
            f"this {name} has several backbones, {choices}: pass one of them instead of the whole "
            "net, or name the places with after="
        )
    if survey.failure and not deep and len(towers) != 1:
        raise ValueError(
            f"cannot find the stages of this {name}, as it does not run on symbols "
            f"({survey.failure}); use after= to name the Gluon blocks that layers should follow"
        )
    if not towers:
        raise ValueError(
            f"this {name} has no residual unit, and no convolution with an activation; name the "
            "places with after="
        )
    members = {node for tower in deep or towers for node in tower}
    return [node for node in anatomy.maps if node in members]


def stages_of(survey: Survey) -> list[list[Node]]:
    """Returns the members of each of the backbone's stages."""
    # A net may be a mere wrapper of another, for instance to run it on two views of an image. The
    # parts are then the children of the innermost block that holds all the convolutions.
    convolutions = filter(is_convolution, survey.anatomy.maps)
    wrappers = len(_common_path(survey, convolutions))

    def part_of(node: Node) -> str:
        """Returns a name for the part of the net that holds the node.

        The name is the path of one of the net's children. A bare graph has no children, so there
        the kind of activation stands for the part.
        """
        path = survey.path_of(node)
        return function_of(node) if path is None else ".".join(path.split(".")[: wrappers + 1])

    return find_stages(survey.anatomy, _backbone(survey), part_of)


def _free_stages(survey: Survey) -> list[list[Node]]:
    """Returns the backbone's stages, or refuses a backbone that already has a layer."""
    found = stages_of(survey)
    if any(survey.anatomy.has_layer(member) for stage in found for member in stage):
        raise ValueError("net already has DropBlock in its backbone; assign p on those layers")
    return found


def _places_at(
    survey: Survey, numbers: Iterable[int], edges: dict[Edge, int]
) -> dict[int, list[Place]]:
    """Returns the places at the edges, grouped by the stage or level that `edges` gives for each.

    Each of `numbers` gets a group, which may be empty.
    """
    groups: dict[int, list[Place]] = {number: [] for number in numbers}
    taken = set()  # A block that is called twice gives two edges, but only one place.
    for edge, place in Finder(survey).at_edges(edges).items():
        if place.key not in taken:
            taken.add(place.key)
            place.node = edge.output.node
            groups[edges[edge]].append(place)
    return groups


def backbone_places(survey: Survey, stages: Any, shortcuts: bool) -> dict[int, list[Place]]:
    """Returns the places in each of `stages`, by the stage's number. Some may be out of reach."""
    chosen = _chosen(stages, _free_stages(survey))
    edges = {
        edge: number
        for number, stage in chosen.items()
        for member in stage
        for edge in survey.anatomy.edges_of(member, shortcuts)
    }
    return _places_at(survey, chosen, edges)


def missed_in_backbone(survey: Survey, numbers: list[int]) -> list[Node]:
    """Returns the convolutions and loops that belong with these stages but get no layer."""
    return Coverage(survey.anatomy, stages_of(survey)).missed(numbers)


def missed_branches(survey: Survey, numbers: list[int]) -> list[Node]:
    """Returns these stages' activations that lie in residual units which were not recognised."""
    stages, bypassed = stages_of(survey), in_unrecognised_units(survey.anatomy)
    members = (node for stage in (stages[number - 1] for number in numbers) for node in stage)
    return [node for node in members if node in bypassed and node not in survey.anatomy.units]


def _unfit(recipe: str, survey: Survey, needs: str) -> ValueError:
    kind = type(survey.model).__name__
    return ValueError(
        f"recipe={recipe!r} needs {needs}, but this {kind} has none; use recipe='auto', or name "
        "the places with after="
    )


def _refuse_shortcuts(recipe: str, shortcuts: bool) -> None:
    if shortcuts:
        raise ValueError(f"recipe={recipe!r} has no places on shortcuts, got shortcuts=True")


def branch_ends(survey: Survey, stages: Any, shortcuts: bool) -> dict[int, list[Place]]:
    """Returns the places at the end of each residual unit's branch, by default in all stages."""
    _refuse_shortcuts("stochastic-depth", shortcuts)
    anatomy = survey.anatomy
    if not anatomy.units:
        raise _unfit("stochastic-depth", survey, "residual units")
    found = _free_stages(survey)
    chosen = _chosen(range(1, len(found) + 1) if stages is None else stages, found)
    members = {member: number for number, stage in chosen.items() for member in stage}
    units = {
        unit: members[addition] for addition, unit in anatomy.units.items() if addition in members
    }
    ends = {unit: Edge(unit.end) for unit in units}
    places = Finder(survey).at_edges(ends.values())
    # A branch may end in a product with a squeeze-and-excitation's gate, which no block returns.
    # The layer then goes before the product, since a dropped branch stays zero when multiplied.
    edges = {
        end if places[end].can_be_reached else Edge(anatomy.end_of_branch(unit)): units[unit]
        for unit, end in ends.items()
    }
    return _places_at(survey, chosen, edges)


def levels_of(survey: Survey) -> list[Node]:
    """Returns for each level of the neck, from the finest, the node that a layer goes behind."""
    found = stages_of(survey) if survey.anatomy.towers() else []
    return neck_levels(survey.anatomy, [member for stage in found for member in stage])


def is_detector(survey: Survey) -> bool:
    """Whether the net has a neck that feeds heads on several levels."""
    return predicts_on_levels(survey.anatomy.maps) and len(levels_of(survey)) > 1


def neck_places(survey: Survey, stages: Any, shortcuts: bool) -> dict[int, list[Place]]:
    """Returns the places on the neck's levels, by default on all levels. Level 1 is the finest."""
    _refuse_shortcuts("neck", shortcuts)
    anatomy, levels = survey.anatomy, levels_of(survey)
    if not levels:
        raise _unfit("neck", survey, "a neck or a feature pyramid that merges enlarged maps")
    if any(each.schema for node in levels for each in (node, *anatomy.consumers[node])):
        raise ValueError("net already has DropBlock in its neck; assign p on those layers")
    chosen = _chosen(range(1, len(levels) + 1) if stages is None else stages, levels)
    edges = {
        Edge(Output(copy)): number
        for number, node in chosen.items()
        for copy in anatomy.copies[node]
    }
    return _places_at(survey, chosen, edges)
