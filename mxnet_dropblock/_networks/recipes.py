"""The recipes: places and settings that go by a name. A released one never changes."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Callable, Dict, List

from .._graph.graph import Node
from .._graph.maps import is_convolution, numbers
from .._runtime import checks
from . import defaults
from .places import Place
from .surveying import Survey

Groups = Dict[int, List[Place]]  # by the number of the stage, or of the neck's level


def _quarter_before_the_last(groups: list[list[Place]]) -> list[float]:
    return [1 if group is groups[-1] else 0.25 for group in groups for _ in group]


def _everywhere_alike(groups: list[list[Place]]) -> list[float]:
    return [1 for group in groups for _ in group]


def _rising_with_depth(groups: list[list[Place]]) -> list[float]:
    count = sum(map(len, groups))
    return [index / (count - 1) for index in range(count)] if count > 1 else [1]


def _rate_for_the_run(survey: Survey, ramp: Any) -> float:
    """A narrow net or a short run underfits, and a high rate then harms. See docs/accuracy.md."""
    if ramp is None or checks.integer("ramp", ramp) == 0:
        return 0.05  # the run's length is unknown
    convolutions = filter(is_convolution, survey.anatomy.maps)
    width = max((n for node in convolutions for n in numbers(node, "num_filter")), default=256)
    share = min(ramp * min(width, 256) / 2e6, 1)
    # Squared, since even a rate of 0.01 harmed a fine-tuning of 585 steps.
    return max(round(0.1 * share**2, 3), 0.001)


@dataclass(frozen=True)
class Recipe:
    find_places: Callable[[Survey, Any, bool], Groups]  # given stages= and shortcuts=
    shares: Callable[[list[list[Place]]], list[float]]  # of p, at each place
    find_missed: Callable[[Survey, list[int]], list[Node]] = lambda survey, stages: []
    shortcuts: bool = False
    settings: dict[str, Any] = field(default_factory=dict)  # where the caller gives none
    find_rate: Callable[[Survey, Any], float] | None = None  # given ramp=, where there is no p
    drops_samples: bool = False
    needs_rising_rate: bool = False

    def places(self, survey: Survey, stages: Any, shortcuts: bool | None) -> Groups:
        groups = self.find_places(
            survey, stages, self.shortcuts if shortcuts is None else shortcuts
        )
        for number, group in groups.items():
            for place in group:
                place.stage = number
        return groups

    def gap(self, survey: Survey, groups: Groups) -> str:
        """Names what belongs with these places and has none, or is empty."""
        missed = self.find_missed(survey, list(groups))
        if not missed:
            return ""
        names = list(dict.fromkeys(survey.name_of(node) for node in missed))
        return (
            f"{names} get no DropBlock, as no residual unit or activation was recognised there. "
            "To drop there too, name the places with after="
        )


_PAPER = Recipe(
    defaults.default_places, _quarter_before_the_last, defaults.missed_by_default, shortcuts=True
)
RECIPES = {
    "auto": replace(_PAPER, shortcuts=False, find_rate=_rate_for_the_run, needs_rising_rate=True),
    "paper": _PAPER,
    "neck": Recipe(defaults.neck_places, _everywhere_alike, settings={"block_size": 3}),
    "stochastic-depth": Recipe(
        defaults.branch_ends,
        _rising_with_depth,
        defaults.missed_branches,
        settings={"normalize": "expected"},
        drops_samples=True,
    ),
}
# A caller who gives one of a group gets none of the recipe's settings from that group.
_ALTERNATIVES = [("p", "keep_prob", "count"), ("block_size", "block_fraction")]


def recipe_named(name: Any) -> Recipe:
    if name is not None and not (isinstance(name, str) and name in RECIPES):
        raise checks.refusal("recipe", f"one of {', '.join(map(repr, RECIPES))}", name)
    return RECIPES[name or "paper"]


def with_settings_of(recipe: Recipe, survey: Survey, arguments: dict[str, Any]) -> dict[str, Any]:
    """The caller's arguments, and the recipe's for the rest."""
    given = {name for name, value in arguments.items() if checks.is_given(value)}
    given.update(*(group for group in _ALTERNATIVES if not given.isdisjoint(group)))
    rate = {"p": recipe.find_rate(survey, arguments["ramp"])} if recipe.find_rate else {}
    settings = {**recipe.settings, **rate}
    return {**arguments, **{k: value for k, value in settings.items() if k not in given}}
