"""Defines the recipes. A recipe is a named choice of places and settings for the layers."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, List

from .._analysis.maps import is_convolution, numbers
from .._graph.graph import Node
from .._rates.adaptive import AdaptiveSchedule
from .._rates.schedules import FiniteSchedule
from .._runtime import checks
from . import recipe_places
from .places import Place
from .surveying import Survey

Groups = Dict[int, List[Place]]  # the places, by the number of their stage or neck level

# These are the constants of 'auto'. docs/accuracy.md has the runs that they rest on.
_ADAPTIVE_P = 0.3  # the p for an AdaptiveSchedule, which leaves it room to raise the rate
_GENTLE_P = 0.1  # the p for a long run of a wide net, if no AdaptiveSchedule watches the run
_LONG_RUN, _WIDE = 40_000, 256  # the steps of a long run, and the channels of a wide net


def _quarter_before_the_last(groups: list[list[Place]]) -> list[float]:
    return [1 if group is groups[-1] else 0.25 for group in groups for _ in group]


def _everywhere_alike(groups: list[list[Place]]) -> list[float]:
    return [1 for group in groups for _ in group]


def _rising_with_depth(groups: list[list[Place]]) -> list[float]:
    count = sum(map(len, groups))
    return [index / (count - 1) for index in range(count)] if count > 1 else [1]


def _gentle_p(survey: Survey, steps: int) -> float:
    """Returns `_GENTLE_P`, lowered for a narrow net or for a run of few `steps`.

    A narrow net or a short run tends to underfit, and a high rate then does harm.
    """
    convolutions = filter(is_convolution, survey.anatomy.maps)
    width = max((n for node in convolutions for n in numbers(node, "num_filter")), default=_WIDE)
    share = min(steps / _LONG_RUN, 1) * min(width / _WIDE, 1) ** 2
    return max(round(_GENTLE_P * share, 4), 0.001)


def rate_of_auto(survey: Survey, ramp: Any, schedule: Any) -> dict[str, Any]:
    """Returns the `p` that 'auto' chooses for a call that gives no rate.

    If the call gives no ramp or schedule either, the result also holds a `ramp`.
    """
    if isinstance(schedule, AdaptiveSchedule):
        return {"p": _ADAPTIVE_P}
    if ramp is None and schedule is None:
        return {"p": _gentle_p(survey, _LONG_RUN), "ramp": _LONG_RUN}
    steps = (
        schedule.end_of_rise
        if isinstance(schedule, FiniteSchedule)
        else checks.integer("ramp", ramp or 0)
    )
    # With ramp=0, or a schedule of unknown length, nothing tells how long the run is.
    return {"p": _gentle_p(survey, steps or _LONG_RUN // 2)}


@dataclass(frozen=True)
class Recipe:
    name: str
    find_places: Callable[[Survey, Any, bool], Groups]  # It takes the survey, stages and shortcuts.
    shares: Callable[[list[list[Place]]], list[float]]  # It returns each place's share of p.
    find_missed: Callable[[Survey, list[int]], list[Node]] = lambda survey, stages: []
    shortcuts: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # the defaults for the layers' arguments
    drops_samples: bool = False  # whether the layers drop whole samples instead of blocks
    part: str = "stage"  # the word for a group of the recipe's places: "stage" or "level"

    def places(self, survey: Survey, stages: Any, shortcuts: bool | None) -> Groups:
        groups = self.find_places(
            survey, stages, self.shortcuts if shortcuts is None else shortcuts
        )
        for number, group in groups.items():
            for place in group:
                place.stage = number
        return groups

    def gap(self, survey: Survey, groups: Groups) -> str:
        """Returns a warning that names what gets no layer in these stages, or else ""."""
        missed = self.find_missed(survey, list(groups))
        if not missed:
            return ""
        names = list(dict.fromkeys(survey.name_of(node) for node in missed))
        return (
            f"{names} get no DropBlock, as no residual unit or activation was recognised there. "
            "To drop there too, name the places with after="
        )


_IN_BACKBONE = (
    recipe_places.backbone_places,
    _quarter_before_the_last,
    recipe_places.missed_in_backbone,
)
_RECIPES = [
    Recipe("auto", *_IN_BACKBONE),
    Recipe("paper", *_IN_BACKBONE, shortcuts=True),
    Recipe(
        "neck",
        recipe_places.neck_places,
        _everywhere_alike,
        settings={"block_size": 3},
        part="level",
    ),
    Recipe(
        "stochastic-depth",
        recipe_places.branch_ends,
        _rising_with_depth,
        recipe_places.missed_branches,
        settings={"normalize": "expected"},
        drops_samples=True,
    ),
]
RECIPES = {recipe.name: recipe for recipe in _RECIPES}
# The arguments in each group are alternatives. If the caller gives one of them, the recipe supplies
# no argument from that group.
_ALTERNATIVES = [("p", "keep_prob", "count"), ("block_size", "block_fraction")]


def recipe_named(name: Any) -> Recipe:
    if name is not None and not (isinstance(name, str) and name in RECIPES):
        raise checks.refusal("recipe", f"one of {', '.join(map(repr, RECIPES))}", name)
    return RECIPES[name or "auto"]


def recipe_for(
    survey: Survey, name: Any, stages: Any = None, shortcuts: Any = None, after: Any = None
) -> Recipe:
    """Returns the recipe for a call with these arguments.

    In a detector, 'auto' takes the places and the block size of 'neck'. It does not if the call
    gives `after`, or gives `stages` or ``shortcuts=True``, which refer to the backbone.
    """
    if after is not None and name is None:
        return RECIPES["paper"]  # This recipe leaves the layer's own defaults as they are.
    recipe, is_free = recipe_named(name), stages is None and after is None and not shortcuts
    if recipe.name == "auto" and is_free and recipe_places.is_detector(survey):
        return replace(RECIPES["neck"], name="auto")
    return recipe


def with_settings_of(recipe: Recipe, survey: Survey, arguments: dict[str, Any]) -> dict[str, Any]:
    """Returns the caller's arguments, with the recipe's settings for any that were not given."""
    given = {name for name, value in arguments.items() if checks.is_given(value)}
    given.update(*(group for group in _ALTERNATIVES if not given.isdisjoint(group)))
    settings = {name: value for name, value in recipe.settings.items() if name not in given}
    if recipe.name == "auto" and "p" not in given:
        settings.update(rate_of_auto(survey, arguments["ramp"], arguments["schedule"]))
    return {**arguments, **settings}
