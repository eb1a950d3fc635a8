"""Saves and restores all of a network's DropBlock state."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import mxnet as mx

from .._gluon.schedules import Schedule
from .._runtime import checks, documents, files
from .._runtime.library import warn
from .._runtime.records import Record
from . import finding

_MOST_CALLS = 2**48 - 1
_MARK = "corrected_places"  # the second release put some nets' default layers in other places


def _places_with_state(net: Any) -> dict[str, finding.LayerPath]:
    return {
        place.path: place
        for place in finding.places_in(net)
        if place.record.settings.schedule or place.record.is_sequence
    }


def _is_by_device(record: Record, model: Any) -> bool:
    """Whether its replicas are its devices' numbers, as in an executor or an imported graph."""
    return record.is_imported or not isinstance(model, mx.gluon.Block)


def _entry_of(record: Record, model: Any) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    if record.settings.schedule:
        entry["position"] = record.settings.schedule.position
    if record.is_sequence:
        progress = record.progress
        # Workers count alike, so the file then serves one on any other device too.
        others = progress.next_call() if _is_by_device(record, model) else progress.first_call
        entry.update(seed=record.options["seed"], calls=progress.calls_by_replica(others))
    return entry


def save_state(net: Any, filename: str | os.PathLike[str]) -> None:
    """Write the positions of a model's schedules, and of its seeded layers, to a JSON file.

    Waits for pending calls. An existing file is replaced only once the new one is whole.
    """
    places = _places_with_state(net)
    layers = {path: _entry_of(place.record, net) for path, place in places.items()}
    marks = {_MARK: True} if any(each.record.is_found_in_graph for each in places.values()) else {}
    text = json.dumps(documents.make("net", **marks, layers=layers), indent=1) + "\n"
    with files.replacing(filename) as path:
        path.write_text(text, encoding="utf-8")


def _for_todays_places(places: dict[str, finding.LayerPath], entries: Any) -> dict[str, Any]:
    """The entries of a file without the mark, which may have other default places than today's.

    A layer that is still there keeps its count of masks, even if its seed has changed with its
    number. A new one starts at 0, at the position of the others.
    """
    found = {path: place.record for path, place in places.items() if place.record.is_found_in_graph}
    if not found or not isinstance(entries, dict):
        return entries  # type: ignore[no-any-return]
    saved = {path: entry for path, entry in entries.items() if path in found or path not in places}
    is_sound = all(isinstance(entry, dict) for entry in saved.values())
    if not saved or not is_sound or saved.keys() == found.keys():
        return entries
    corrected = {path: entry for path, entry in entries.items() if path not in saved}
    for path, record in found.items():
        entry = corrected[path] = dict(saved.get(path, next(iter(saved.values()))))
        if record.is_sequence and "seed" in entry:
            entry.update(seed=record.options["seed"], **({} if path in saved else {"calls": []}))
    return corrected


def _match(places: dict[str, finding.LayerPath], entries: Any) -> dict[str, Record]:
    """The record for each of a file's entries."""
    if not isinstance(entries, dict):
        raise checks.refusal("layers", "a dictionary", entries)
    in_graphs = {path for path, place in places.items() if place.is_in_graph}
    # The first release stored nothing for those.
    expected = places.keys() - (set() if in_graphs & entries.keys() else in_graphs)
    for path in sorted(expected ^ entries.keys()):
        has, lacks = ("net", "file") if path in places else ("file", "net")
        raise ValueError(
            f"the {has} has a seeded or scheduled layer {path!r}, but the {lacks} has none there. "
            "Build the net as it was when the file was saved"
        )
    return {path: place.record for path, place in places.items() if path in entries}


def _check(
    records: dict[str, Record], entries: dict[str, Any]
) -> tuple[dict[Schedule, int], dict[Record, list[int]]]:
    positions: dict[Schedule, int] = {}
    calls: dict[Record, list[int]] = {}
    for path, record in records.items():
        entry, name, schedule = entries[path], f"layer {path!r}", record.settings.schedule
        keys = ["position"] * bool(schedule) + ["seed", "calls"] * record.is_sequence
        documents.fields_of(name, entry, *keys)
        if schedule:
            position = checks.integer(f"the position of {name}", entry["position"])
            schedule._share_at(position)
            if positions.setdefault(schedule, position) != position:
                expected = f"{positions[schedule]}, as for the others on its schedule"
                raise checks.refusal(f"the position of {name}", expected, position)
        if record.is_sequence:
            seed = record.options["seed"]
            if checks.seed(entry["seed"], f"the seed of {name}") not in (seed, record.earlier_seed):
                raise checks.refusal(f"the seed of {name}", f"{seed}", entry["seed"])
            if not isinstance(entry["calls"], list):
                raise checks.refusal(f"the calls of {name}", "a list", entry["calls"])
            calls[record] = [
                checks.integer(f"the calls of {name}", count, most=_MOST_CALLS)
                for count in entry["calls"]
            ]
    return positions, calls


def _set_calls_by_device(record: Record, calls: list[int]) -> None:
    """A device that the file does not know carries on from the furthest one."""
    progress = record.progress
    furthest = max(calls, default=progress.first_call)
    # The second release wrote the first call for each device below the only one in use.
    is_of_one_device = len(set(calls[:-1])) == 1 and calls[0] in (0, progress.first_call)
    known = {} if is_of_one_device else dict(enumerate(calls))
    counts = {**dict.fromkeys((*range(len(calls)), *progress.replicas.values()), furthest), **known}
    record.progress = replace(progress, first_call=furthest, calls=counts)


def _set_calls(record: Record, calls: list[int]) -> None:
    progress = record.progress
    # Undeclared contexts keep their replicas, since a static graph would not meet them in order.
    keeps_replicas = len(progress.replicas) > 1 and not progress.contexts
    replicas = progress.replicas if keeps_replicas else {}
    record.progress = replace(progress, calls=dict(enumerate(calls)), replicas=replicas)


def load_state(net: Any, filename: str | os.PathLike[str]) -> None:
    """Restore what `save_state` wrote, into a model that was built the same way.

    If the file does not fit the model, this raises ``ValueError`` and changes nothing.
    """
    places = _places_with_state(net)
    try:
        document = json.loads(Path(filename).read_bytes())
        marks = [_MARK] if isinstance(document, dict) and _MARK in document else []
        saved, *_ = documents.read("net", document, "layers", *marks)
        entries = saved if marks else _for_todays_places(places, saved)
        records = _match(places, entries)
        positions, calls = _check(records, entries)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot restore from {os.fspath(filename)}: {error}") from None
    if entries is not saved:
        warn(
            f"{os.fspath(filename)} was saved with layers in other default places, which have "
            f"since been corrected. The schedules and the {len(saved.keys() & entries.keys())} "
            "layers that remain are restored, and the new layers start their masks afresh"
        )
    if len(records) < len(places):
        warn(
            f"{os.fspath(filename)} holds nothing for the {len(places) - len(records)} layers "
            "inside a SymbolBlock or a Symbol: set their schedule's position yourself"
        )
    for schedule, position in positions.items():
        schedule.position = position
    for record, counts in calls.items():
        (_set_calls_by_device if _is_by_device(record, net) else _set_calls)(record, counts)


def upgrade_checkpoint(net: Any, old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    """Rewrite a file of the first release, whose layers had hidden parameters, for today's.

    That is a file of ``Trainer.save_states``, or of ``save_parameters`` for a network that holds a
    ``SymbolBlock``. `net` must be built as it was when the file was written. A file that needs
    nothing is copied. One that does not fit raises ``ValueError``, and nothing is written.
    """
    from .._legacy import checkpoints  # few programs need it

    checkpoints.upgrade(net, old, new)
