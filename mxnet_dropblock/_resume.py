"""Saves and restores all of a network's DropBlock state."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from . import _blocks, _checks, _documents
from ._layer import DropBlock
from ._schedules import Schedule
from ._settings import Counter


def _layers_with_state(net: Any) -> dict[str, DropBlock]:
    return {
        path: block
        for path, block in _blocks.walk(net)
        if isinstance(block, DropBlock) and (block.schedule or block._counter)
    }


def _entry_of(layer: DropBlock) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    if layer.schedule:
        entry["position"] = layer.schedule.position
    if layer._counter:
        entry.update(seed=layer.seed, calls=layer._counter.get_calls())
    return entry


def save_state(net: Any, filename: str | os.PathLike[str]) -> None:
    """Write the positions of a network's schedules, and of its seeded layers, to a JSON file.

    Waits for pending calls. An existing file is replaced only once the new one is whole.
    """
    layers = {path: _entry_of(layer) for path, layer in _layers_with_state(net).items()}
    text = json.dumps(_documents.make("net", layers=layers), indent=1) + "\n"
    partial = Path(f"{os.fspath(filename)}.{os.getpid()}.partial")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(Path(filename))
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, os.fspath(filename)) from None


def _check(
    layers: dict[str, DropBlock], document: Any
) -> tuple[dict[Schedule, int], dict[Counter, list[int]]]:
    (entries,) = _documents.read("net", document, "layers")
    if not isinstance(entries, dict):
        raise _checks.refusal("layers", "a dictionary", entries)
    for path in sorted(layers.keys() ^ entries.keys()):
        has, lacks = ("net", "file") if path in layers else ("file", "net")
        raise ValueError(f"the {has} has a seeded or scheduled layer {path!r}, but the {lacks} not")

    positions: dict[Schedule, int] = {}
    calls: dict[Counter, list[int]] = {}
    for path, layer in layers.items():
        entry, name = entries[path], f"layer {path!r}"
        keys = ["position"] * bool(layer.schedule) + ["seed", "calls"] * bool(layer._counter)
        _documents.fields_of(name, entry, *keys)
        if layer.schedule:
            position = _checks.integer(f"the position of {name}", entry["position"])
            layer.schedule._share_at(position)
            if positions.setdefault(layer.schedule, position) != position:
                expected = f"{positions[layer.schedule]}, as for the others on its schedule"
                raise _checks.refusal(f"the position of {name}", expected, position)
        if layer._counter:
            if _checks.seed(entry["seed"], f"the seed of {name}") != layer.seed:
                raise _checks.refusal(f"the seed of {name}", f"{layer.seed}", entry["seed"])
            if not isinstance(entry["calls"], list):
                raise _checks.refusal(f"the calls of {name}", "a list", entry["calls"])
            calls[layer._counter] = [
                _checks.integer(f"the calls of {name}", count, most=Counter.MOST_CALLS)
                for count in entry["calls"]
            ]
    return positions, calls


def load_state(net: Any, filename: str | os.PathLike[str]) -> None:
    """Restore what `save_state` wrote, into a network that was built the same way.

    If the file does not fit the network, this raises ``ValueError`` and changes nothing.
    """
    layers = _layers_with_state(net)
    try:
        positions, calls = _check(layers, json.loads(Path(filename).read_bytes()))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot restore from {os.fspath(filename)}: {error}") from None
    for schedule, position in positions.items():
        schedule.position = position
    for counter, counts in calls.items():
        counter.set_calls(counts)
