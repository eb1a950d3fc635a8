"""The places that a recipe gives layers when none are named, stage by stage."""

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
    """Its block's path, or else its first and last nodes."""
    return ".".join(_common_path(survey, tower)) or f"{tower[0].name} to {tower[-1].name}"


def _weights_of(survey: Survey, tower: list[Node]) -> frozenset[str]:
    nodes = filter(is_convolution, upstream(tower[:1], survey.anatomy.maps))
    return frozenset(node.inputs[1].node.name for node in nodes)


def _backbone(survey: Survey) -> list[Node]:
    """The members of the net's one backbone.

    Towers that share their weights, as in a Siamese net, count as one. Towers of a single stage are
    taken for heads beside a deeper one, and are otherwise all kept.
    """
    anatomy, name = survey.anatomy, type(survey.model).__name__
    towers = anatomy.towers()
    deep = [tower for tower in towers if anatomy.count_stages(tower) > 1]
    distinct = {_weights_of(survey, tower): tower for tower in deep}
    if len(distinct) > 1:
        choices = sorted(_name_of(survey, tower) for tower in distinct.values())
        raise ValueError(
            f"this {name} has several backbones, {choices}: pass one of them in its place, or name "
            "the places with after="
        )
    if survey.failure and not deep and len(towers) != 1:
        raise ValueError(
            f"cannot find the stages of this {name}, as it does not run on symbols "
            f"({survey.failure}); name the Gluon blocks to follow with after="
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
    # A net may only wrap another, for instance to run it on two views of an image.
    convolutions = filter(is_convolution, survey.anatomy.maps)
    wrappers = len(_common_path(survey, convolutions))

    def part_of(node: Node) -> str:
        """Names the net's child that holds the node. In a bare graph the activation must do."""
        path = survey.path_of(node)
        return function_of(node) if path is None else ".".join(path.split(".")[: wrappers + 1])

    return find_stages(survey.anatomy, _backbone(survey), part_of)


def _free_stages(survey: Survey) -> list[list[Node]]:
    found = stages_of(survey)
    if any(survey.anatomy.has_layer(member) for stage in found for member in stage):
        raise ValueError("net already has DropBlock in its backbone; assign p on those layers")
    return found


def _places_at(
    survey: Survey, numbers: Iterable[int], edges: dict[Edge, int]
) -> dict[int, list[Place]]:
    """Grouped by the edges' numbers. A group may stay empty."""
    groups: dict[int, list[Place]] = {number: [] for number in numbers}
    taken = set()  # a block that is called twice is one place
    for edge, place in Finder(survey).at_edges(edges).items():
        if place.key not in taken:
            taken.add(place.key)
            place.node = edge.output.node
            groups[edges[edge]].append(place)
    return groups


def backbone_places(survey: Survey, stages: Any, shortcuts: bool) -> dict[int, list[Place]]:
    """Those of each of `stages`, by its number. Some may be out of reach."""
    chosen = _chosen(stages, _free_stages(survey))
    edges = {
        edge: number
        for number, stage in chosen.items()
        for member in stage
        for edge in survey.anatomy.edges_of(member, shortcuts)
    }
    return _places_at(survey, chosen, edges)


def missed_in_backbone(survey: Survey, numbers: list[int]) -> list[Node]:
    """What belongs with these stages and gets no layer."""
    return Coverage(survey.anatomy, stages_of(survey)).missed(numbers)


def missed_branches(survey: Survey, numbers: list[int]) -> list[Node]:
    """The activations in these stages' units that were not recognised."""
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
    """The end of each residual unit's branch, by default in all stages."""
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
    # No block may give the product with a squeeze-and-excitation's gate. Zeros pass through that.
    edges = {
        end if places[end].can_be_reached else Edge(anatomy.end_of_branch(unit)): units[unit]
        for unit, end in ends.items()
    }
    return _places_at(survey, chosen, edges)


def levels_of(survey: Survey) -> list[Node]:
    found = stages_of(survey) if survey.anatomy.towers() else []
    return neck_levels(survey.anatomy, [member for stage in found for member in stage])


def is_detector(survey: Survey) -> bool:
    """Whether it has a neck, which feeds heads on several levels."""
    return predicts_on_levels(survey.anatomy.maps) and len(levels_of(survey)) > 1


def neck_places(survey: Survey, stages: Any, shortcuts: bool) -> dict[int, list[Place]]:
    """One on each level, by default on all. Level 1 is the finest."""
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
