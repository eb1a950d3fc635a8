"""A table of what a model's layers have done."""

from __future__ import annotations

from typing import Any, Iterable

from .._gluon.layer import DropBlock
from . import finding

_HEADINGS = ["place", "layer", "map", "block", "rate", "masks"]


def _sizes(sizes: Iterable[int]) -> str:
    return "x".join(map(str, sizes))


def _row(place: str, layer: DropBlock) -> list[str]:
    shape, block = layer._record.last_shape(), layer._record.settings.block
    sizes = shape[1:-1] if (layer.layout or "").endswith("C") else shape[2:]
    if sizes and len(block) in (1, len(sizes)):
        block = tuple(map(min, block * len(sizes), sizes))
    masks = sum(layer._record.progress.calls.values())
    return [
        place,
        layer.name,
        _sizes(sizes) or "never ran",
        _sizes(block),
        f"{layer.rate:.4g}",
        str(masks),
    ]


def describe_dropblock(model: Any) -> str:
    """A table of the layers of a Gluon block or of a Symbol. Waits for pending calls.

    It gives each layer's place, the map that it last saw, its block as clipped to that map, its
    rate, and how many masks it has drawn on all contexts.
    """
    layers = finding.dropblock_layers(model)
    if not layers:
        return "no DropBlock layers"
    paths = {place.record: place.path for place in finding.places_in(model)}
    rows = [_HEADINGS, *(_row(paths.get(each._record) or "-", each) for each in layers)]
    widths = [max(map(len, column)) for column in zip(*rows)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
