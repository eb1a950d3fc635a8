"""Saves and restores the positions of a model's schedules and of its seeded layers."""

from __future__ import annotations

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import mxnet as mx

from .._gluon.layer import layer_of
from .._graph.records import Record
from .._networks import finding, modules
from .._networks.finding import LayerPath
from .._networks.surveying import Survey
from .._rates.schedules import Schedule
from .._runtime import checks, documents, files
from .._runtime.library import warn

_MOST_CALLS = 2**48 - 1


def _layers_with_state(net: Any) -> dict[str, LayerPath]:
    return {
        layer.path: layer
        for layer in finding.layer_paths(net)
        if layer.record.settings.schedule or layer.record.is_sequence
    }


def _is_by_device(record: Record, model: Any) -> bool:
    """Whether a layer numbers its replicas by device, as in an executor or an imported graph.

    A *replica* is the copy of a net on one context, and each has its own count of masks.
    """
    return record.is_imported or not isinstance(model, mx.gluon.Block)


def _entry_of(record: Record, model: Any) -> dict[str, Any]:
    schedule = layer_of(record).schedule
    entry = schedule.saved_state() if schedule else {}
    if record.is_sequence:
        progress = record.progress
        # Where replicas go by device, those that this process has not met get the furthest count.
        # All workers draw equally many masks, so the file then also serves a worker on another
        # device.
        others = progress.next_call() if _is_by_device(record, model) else progress.first_call
        entry.update(seed=record.options["seed"], calls=progress.calls_by_replica(others))
    return entry


def save_state(net: Any, filename: str | os.PathLike[str]) -> None:
    """Write the state of a model's schedules, ramps and seeded layers to a JSON file.

    This waits for pending calls. An existing file is replaced only once the new file is complete.
    """
    layers = {path: _entry_of(each.record, net) for path, each in _layers_with_state(net).items()}
    text = json.dumps(documents.make("net", layers=layers), indent=1) + "\n"
    with files.replacing(filename) as path:
        path.write_text(text, encoding="utf-8")


def _may_be_on_shortcut(model: Any, paths: list[str]) -> bool:
    """Whether one of these paths, which the model lacks, may be that of a shortcut's layer."""
    survey = Survey(modules.block_or_symbol(model))
    units = survey.anatomy.units.values()
    # The path of a layer in a graph ends in a number in brackets, which could mean any place. In an
    # old file, the path of a shortcut's layer may end in "downsample".
    if any(re.search(r"\]$|\bshortcut_dropblock$|\bdownsample$", path) for path in paths):
        return bool(units)
    # A shortcut may also have a projection, such as a 1x1 convolution. Its layer is then behind a
    # Gluon block that holds the projection but not the unit's addition.
    hosts = [f"{path.rpartition('.')[0]}." for path in paths]
    return any(
        f"{survey.path_of(node)}.".startswith(host)
        and not f"{survey.path_of(unit.addition)}.".startswith(host)
        for unit in units
        for node in unit.shortcut
        for host in hosts
    )


def _match(model: Any, layers: dict[str, LayerPath], entries: Any) -> None:
    if not isinstance(entries, dict):
        raise checks.refusal("layers", "a dictionary", entries)
    extra, missing = sorted(entries.keys() - layers.keys()), sorted(layers.keys() - entries.keys())
    if extra or missing:
        has, lacks = ("file", "net") if extra else ("net", "file")
        message = (
            f"the {has} has a seeded or scheduled layer {(extra or missing)[0]!r}, but the {lacks} "
            "has none there. Build the net as it was when the file was saved"
        )
        is_auto = any(each.record.recipe == "auto" for each in layers.values())
        if is_auto and _may_be_on_shortcut(model, extra):
            message += ". Layers on shortcuts come from recipe='paper'"
        raise ValueError(message)


def _check(
    layers: dict[str, LayerPath], entries: dict[str, Any], left_out: set[Schedule]
) -> tuple[dict[Schedule, dict[str, Any]], dict[Record, list[int]]]:
    """Checks the file's entries, and returns the schedules' states and the layers' mask counts.

    The schedules in `left_out` are skipped, since an old file holds no state for them.
    """
    states: dict[Schedule, dict[str, Any]] = {}
    calls: dict[Record, list[int]] = {}
    for path, (_, record, _) in layers.items():
        entry, name, schedule = entries[path], f"layer {path!r}", layer_of(record).schedule
        keys = list(schedule.saved_state()) if schedule and schedule not in left_out else []
        sequence_keys = ["seed", "calls"] if record.is_sequence else []
        documents.fields_of(name, entry, *keys, *sequence_keys)
        if schedule and keys:
            state = {key: entry[key] for key in keys}
            schedule.check_saved_state(state, name)
            for key, value in states.setdefault(schedule, state).items():
                if state[key] != value:
                    expected = f"{value}, as for the other layers on its schedule"
                    raise checks.refusal(f"the {key} of {name}", expected, state[key])
        if record.is_sequence:
            seed = record.options["seed"]
            if checks.seed(entry["seed"], f"the seed of {name}") != seed:
                raise checks.refusal(f"the seed of {name}", f"{seed}", entry["seed"])
            if not isinstance(entry["calls"], list):
                raise checks.refusal(f"the calls of {name}", "a list", entry["calls"])
            calls[record] = [
                checks.integer(f"the calls of {name}", count, most=_MOST_CALLS)
                for count in entry["calls"]
            ]
    return states, calls


def _set_calls_by_device(record: Record, calls: list[int]) -> None:
    """Restores each device's count of masks. A device that the file lacks gets the highest."""
    progress = record.progress
    furthest = max(calls, default=progress.first_call)
    counts = {**dict.fromkeys(progress.replicas.values(), furthest), **dict(enumerate(calls))}
    record.progress = replace(progress, first_call=furthest, calls=counts)


def _set_calls(record: Record, calls: list[int]) -> None:
    progress = record.progress
    # Without a list of contexts, replicas are numbered in the order in which their contexts first
    # run. We then keep the numbers, since a static graph would not meet the contexts in order
    # again.
    keeps_replicas = len(progress.replicas) > 1 and not progress.contexts
    replicas = progress.replicas if keeps_replicas else {}
    record.progress = replace(progress, calls=dict(enumerate(calls)), replicas=replicas)


def load_state(net: Any, filename: str | os.PathLike[str]) -> None:
    """Restore what `save_state` wrote, into a model that was built the same way.

    If the file does not fit the model, this raises ``ValueError`` and changes nothing.
    """
    layers = _layers_with_state(net)
    remarks: list[str] = []
    left_out: set[Schedule] = set()
    try:
        document = json.loads(Path(filename).read_bytes())
        if isinstance(document, dict) and document.get("version") in (1, 2):
            from .._migration import states as old_states

            document, layers, left_out, remarks = old_states.upgrade(document, net, layers)
        (entries,) = documents.read("net", document, "layers")
        _match(net, layers, entries)
        states, calls = _check(layers, entries, left_out)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot restore from {os.fspath(filename)}: {error}") from None
    for remark in remarks:
        warn(f"{os.fspath(filename)} {remark}")
    for schedule, state in states.items():
        schedule.restore_state(state)
    for record, counts in calls.items():
        (_set_calls_by_device if _is_by_device(record, net) else _set_calls)(record, counts)
