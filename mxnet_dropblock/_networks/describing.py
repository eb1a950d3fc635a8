"""Tables of what a model's layers have done, and of where more can go."""

from __future__ import annotations

from typing import Any, Iterable

import numpy as np

from .._gluon.layer import DropBlock
from . import finding, modules, recipes
from .naming import Catalogue
from .surveying import Survey

_HEADINGS = ["place", "layer", "map", "block", "rate", "masks"]


def _sizes(sizes: Iterable[float]) -> str:
    return "x".join(map(str, sizes))


def _table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _block_on(sizes: tuple[int, ...], layer: DropBlock) -> tuple[float, ...]:
    """In cells, or as it was given where no map fits it."""
    given = layer._record.settings.block or tuple(np.ravel(layer.block_fraction))
    if not sizes or len(given) not in (1, len(sizes)):
        return given
    if layer.block_size:
        return tuple(map(min, given * len(sizes), sizes))
    # As CellsOfShare in src/ops/options.cc.
    return tuple(max(int(f * n + 0.500001), 1) for f, n in zip(given * len(sizes), sizes))


def _row(place: str, layer: DropBlock) -> list[str]:
    shape = layer._record.last_shape()
    sizes = shape[1:-1] if (layer.layout or "").endswith("C") else shape[2:]
    return [
        place,
        layer.name,
        _sizes(sizes) or "never ran",
        _sizes(_block_on(sizes, layer)),
        f"count={layer.count}" if layer.rate is None else f"{layer.rate:.4g}",
        str(layer._record.progress.masks_drawn()),
    ]


def describe_dropblock(model: Any) -> str:
    """A table of the layers of a Gluon block, a Symbol or a Module. Waits for pending calls.

    It gives each layer's place, the map that it last saw, its block as clipped to that map, its
    rate, and how many masks it has drawn on all contexts.
    """
    layers = finding.dropblock_layers(model)
    if not layers:
        return "no DropBlock layers"
    paths = {place.record: place.path for place in finding.places_in(model)}
    rows = [_HEADINGS, *(_row(paths.get(each._record) or "-", each) for each in layers)]
    return _table(rows)


def dropblock_places(model: Any, *, recipe: str | None = None) -> str:
    """A table of the names that ``after=`` takes in a Gluon block, a Symbol or a Module.

    The places that `add_dropblock` takes with this `recipe` are marked with a star and their stage.
    """
    chosen, survey = recipes.recipe_named(recipe), Survey(modules.block_or_symbol(model))
    marks, notes, part = {}, [], "level" if recipe == "neck" else "stage"
    try:
        for number, places in chosen.places(survey, None, None).items():
            marks.update({place.name: f"* {part} {number}" for place in places})
    except ValueError as error:
        if recipe:
            raise
        notes.append(f"no default: {error}")
    rows = [["place", "name", "kind", recipe or "default"]]
    for entry in Catalogue(survey).entries:
        name = "" if entry.block is None else entry.block.name
        is_in_code = (
            survey.call_of(entry.edge.output.node) and entry.block is None and not entry.edge.unit
        )
        if entry.names[0] and not is_in_code:
            rows.append([entry.names[0], name, entry.kind, marks.get(entry.names[0], "")])
    return "\n".join([_table(rows), *notes])
