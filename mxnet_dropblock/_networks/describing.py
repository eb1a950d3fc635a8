"""Makes the tables that show a model's layers, and the places where more layers can go."""

from __future__ import annotations

import re
from typing import Any, Iterable, Sequence

import mxnet as mx
import numpy as np

from .._gluon.layer import DropBlock, record_of
from .._graph.graph import Graph
from .._graph.records import Record
from .._portable.form import data_of
from . import finding, modules, recipes, shapes
from .naming import Catalogue
from .surveying import Survey

_HEADINGS = ["place", "layer", "map", "block", "rate", "masks"]


def as_text(sizes: Iterable[float]) -> str:
    return "x".join(map(str, sizes))


def as_table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cells_of_block(sizes: tuple[int, ...], layer: DropBlock) -> tuple[float, ...]:
    """Returns the size in cells of the layer's block, as clipped to a map of these `sizes`.

    If the map is unknown, or the block does not suit its number of axes, the result is the layer's
    `block_size` or `block_fraction` as it was given.
    """
    given = record_of(layer).settings.block or tuple(np.ravel(layer.block_fraction))
    if not sizes or len(given) not in (1, len(sizes)):
        return given
    if layer.block_size:
        return tuple(map(min, given * len(sizes), sizes))
    # This rounds as CellsOfShare in src/ops/options.cc does.
    return tuple(max(int(f * n + 0.500001), 1) for f, n in zip(given * len(sizes), sizes))


def block_on(sizes: tuple[int, ...], layer: DropBlock) -> str:
    """Returns the text that describes the layer's block on a map of these `sizes`, such as "7x7".

    A block that covers the map is marked "(whole)", because the layer then drops whole channels.
    The text is "sample" if the layer drops whole samples.
    """
    cells = _cells_of_block(sizes, layer)
    if len(sizes) + 1 == len({axis % (len(sizes) + 2) for axis in np.ravel(layer.axes)} - {0}):
        return "sample"
    return f"{as_text(cells)}(whole)" if cells == sizes else as_text(cells)


def map_of(shape: Sequence[int], layout: str | None) -> tuple[int, ...]:
    return tuple(shape[1:-1] if (layout or "").endswith("C") else shape[2:])


def _row(place: str, layer: DropBlock, shape: Sequence[int], unknown: str) -> list[str]:
    sizes = map_of(shape, layer.layout)
    return [
        place,
        layer.name,
        as_text(sizes) or unknown,
        block_on(sizes, layer),
        f"count={layer.count}" if layer.rate is None else f"{layer.rate:.4g}",
        str(record_of(layer).progress.masks_drawn()),
    ]


def _places_by_node(symbol: Any) -> dict[Record | None, str]:
    """Maps the record of each layer in a symbol to the name that ``after=`` has for its place."""
    names: dict[Record | None, str] = {}
    for node in Graph.of(symbol).dropblock_nodes():
        addition, mark, _ = (node.record.prefix if node.record else "").partition(
            "_shortcut_dropblock_"
        )
        name = f"{addition}:shortcut" if mark else data_of(node).node.name
        names.setdefault(node.record, re.sub("_undropped$", "", name))
    return names


def _shapes_of_layers(model: Any, input_shape: Any) -> dict[Record | None, Sequence[int]]:
    survey = Survey(model)
    inputs = {node.record: node.inputs[0] for node in survey.graph.nodes() if node.record}
    return dict(zip(inputs, shapes.infer(survey, list(inputs.values()), input_shape)))


def describe_dropblock(model: Any, input_shape: Sequence[int] | None = None) -> str:
    """Return a table of the DropBlock layers in a Gluon block, a Symbol or a Module.

    Each row gives a layer's place, its name, the size of its feature map, its block size as clipped
    to that map, its rate, and how many masks it has drawn on all contexts. A block that covers its
    map is marked "(whole)". The function waits until MXNet has run the layers' pending calls.

    By default the table shows the feature maps of each layer's last call. If you give
    `input_shape`, it shows the maps that such an input would give. `input_shape` is the shape of
    one input, with or without the batch axis.
    """
    layers, model = finding.dropblock_layers(model), modules.block_or_symbol(model)
    if not layers:
        return "no DropBlock layers"
    if isinstance(model, mx.sym.Symbol):
        paths = _places_by_node(model)
    else:
        paths = {place.record: place.path for place in finding.layer_paths(model)}
    if input_shape is None:
        seen: dict[Record | None, Sequence[int]] = {
            record_of(e): record_of(e).last_shape() for e in layers
        }
    else:
        seen = _shapes_of_layers(model, input_shape)
    unknown = "never ran" if input_shape is None else "unknown"
    rows = [
        _row(paths.get(record_of(e)) or "-", e, seen.get(record_of(e), ()), unknown) for e in layers
    ]
    return as_table([_HEADINGS, *rows])


def dropblock_places(model: Any, *, recipe: str | None = None) -> str:
    """Return a table of the names that ``after=`` accepts for a Gluon block, a Symbol or a Module.

    The places that `add_dropblock` would choose with this `recipe` are marked with a star, and with
    the number of their stage or of their level in a neck.
    """
    survey, marks = Survey(modules.block_or_symbol(model)), {}
    notes: list[str] = []
    try:
        chosen = recipes.recipe_for(survey, recipe)
        groups = chosen.places(survey, None, None)
        notes += filter(None, [chosen.gap(survey, groups)])
        for number, places in groups.items():
            marks.update(
                {
                    place.name: f"* {chosen.part} {number}"
                    for place in places
                    if place.can_be_reached
                }
            )
    except ValueError as error:
        if recipe is not None:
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
    # The catalogue leaves out a map that has been reshaped, as by a shuffle of its channels.
    listed = {row[0] for row in rows}
    rows += [[name, "", "", mark] for name, mark in marks.items() if name not in listed]
    return "\n".join([as_table(rows), *notes])
