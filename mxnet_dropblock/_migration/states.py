"""Upgrades the files of `save_state` from versions 1 and 2 of their format.

The first three releases wrote version 1, and release 0.3.0 wrote version 2.
"""

from __future__ import annotations

import re
from typing import Any, Dict

import mxnet as mx

from .._analysis.maps import is_upsampling
from .._analysis.rounds import refined_predictions
from .._networks import modules
from .._networks.finding import LayerPath
from .._networks.surveying import Survey
from .._rates.schedules import Schedule
from .._runtime import documents

Layers = Dict[str, LayerPath]
Entries = Dict[str, Dict[str, Any]]

# This matches the end of the path of a shortcut's layer in the model zoos' ResNets, both in its old
# spelling and in today's.
_ON_SHORTCUT = re.compile(r"(\.downsample(\.\d+)?)?(\.(shortcut_)?dropblock)?$")


def _by_todays_paths(layers: Layers, entries: Entries) -> Entries:
    new = {_ON_SHORTCUT.sub("", path): path for path in layers.keys() - entries.keys()}
    moved = {path: new.get(_ON_SHORTCUT.sub("", path)) for path in entries.keys() - layers.keys()}
    return {moved.get(path) or path: entry for path, entry in entries.items()}


def _may_have_moved_since_version_2(survey: Survey) -> bool:
    """Whether a recipe may give this net other places than 0.3.0 gave it.

    The places of an ordinary classifier are the same, so a state that does not fit is refused.
    """
    anatomy = survey.anatomy
    return (
        not anatomy.is_classifier
        or any(map(is_upsampling, anatomy.maps))
        or any(map(anatomy.holds_shortcut, anatomy.plain))
        or bool(refined_predictions(anatomy))
    )


def _has_shortcuts(survey: Survey, paths: set[str], version: int) -> bool:
    """Whether one of these paths may be that of a shortcut's layer."""
    if any("shortcut_" in path for path in paths):
        return True
    units = survey.anatomy.units.values()
    # The path of a layer in a graph is only a number, so we go by the version. Shortcuts had layers
    # by default only in version 1.
    if not isinstance(survey.model, mx.gluon.Block) or any(path.endswith("]") for path in paths):
        return bool(paths and units) and version == 1
    hosts = {survey.path_of(node) for unit in units for node in (unit.addition, *unit.shortcut)}
    return any(
        host and f"{host}.".startswith(f"{_ON_SHORTCUT.sub('', path)}.")
        for path in paths
        for host in hosts
    )


def _for_todays_places(
    net: Any, layers: Layers, entries: Entries, version: int
) -> tuple[Entries, list[str]]:
    """Adapts the entries to a net whose recipe has changed its places since the file was saved.

    Returns the entries and any warning. A layer that is still there keeps its count of masks, even
    if its seed has changed because the layers are numbered differently. A new layer starts with a
    count of 0, and its schedule takes the position of the other layers.
    """
    found = {path: layer.record for path, layer in layers.items() if layer.record.recipe}
    saved = {path: entry for path, entry in entries.items() if path in found or path not in layers}
    if not saved or not found or saved.keys() == found.keys():
        return entries, []
    survey = Survey(modules.block_or_symbol(net))
    if version == 2 and not _may_have_moved_since_version_2(survey):
        return entries, []
    is_auto = any(record.recipe == "auto" for record in found.values())
    if is_auto and _has_shortcuts(survey, saved.keys() - found.keys(), version):
        # The file has layers on shortcuts, so it needs recipe='paper'. load_state will refuse it.
        return entries, []
    corrected = {path: entry for path, entry in entries.items() if path not in saved}
    for path, record in found.items():
        entry = corrected[path] = dict(saved.get(path, next(iter(saved.values()))))
        if record.is_sequence and "seed" in entry:
            entry.update(seed=record.options["seed"], **({} if path in saved else {"calls": []}))
    return corrected, [
        "was saved with layers in other default places, which have since been corrected. The "
        f"schedules and the {len(entries.keys() & corrected.keys())} layers that remain are "
        "restored, and the new layers start their masks afresh"
    ]


def _mend_sequences(net: Any, layers: Layers, entries: Entries) -> None:
    """Corrects the seeded layers' entries for two faults of the second release."""
    seeds = [layer.record.options.get("seed") for layer in layers.values() if layer.record.is_added]
    twins = [entry.get("seed") for entry in entries.values()]
    for path in layers.keys() & entries.keys():
        record, entry, calls = layers[path].record, entries[path], entries[path].get("calls")
        if not record.is_sequence or not isinstance(calls, list):
            continue
        # Two calls of add_dropblock with the same seed gave their layers the same seeds. Today
        # those seeds differ, so the entry takes the seed that its layer has today.
        if entry.get("seed") in seeds and any(twins.count(each) > 1 for each in seeds):
            entry["seed"] = record.options["seed"]
        # A process that used a single device wrote the starting count for all devices with lower
        # numbers. Those devices get the count of the device that was used.
        is_by_device = record.is_imported or not isinstance(net, mx.gluon.Block)
        is_padded = len(calls) > 1 and calls[:-1] == calls[:1] * (len(calls) - 1)
        if is_by_device and is_padded and calls[0] in (0, record.progress.first_call):
            entry["calls"] = calls[-1:] * len(calls)


def _with_reference(entry: dict[str, Any]) -> dict[str, Any]:
    """Gives an AdaptiveSchedule's entry the reference of 1, which version 2 took for granted.

    That reference means that the training data and the validation data are alike.
    """
    return {"reference": 1.0, **entry} if "ratios" in entry else entry


def upgrade(
    document: dict[str, Any], net: Any, layers: Layers
) -> tuple[dict[str, Any], Layers, set[Schedule], list[str]]:
    """Converts an old document into today's format.

    Returns the new document, the layers that it has to cover, the ramps for which it holds no
    position, and any warnings.
    """
    version = document["version"]
    document = {**document, "version": documents.make("net")["version"]}
    document.pop("corrected_places", None)
    entries = document.get("layers")
    if not isinstance(entries, dict) or not all(isinstance(e, dict) for e in entries.values()):
        return document, layers, set(), []  # load_state will refuse this malformed document.
    if version == 2:
        entries = {path: _with_reference(entry) for path, entry in entries.items()}
        entries, remarks = _for_todays_places(net, layers, entries, version)
        return {**document, "layers": entries}, layers, set(), remarks

    # A ramp had no position, so a layer with a ramp and no seed had no entry.
    ramps = {each.record.settings.schedule for each in layers.values() if each.record.settings.ramp}
    ramps -= {
        layers[path].record.settings.schedule
        for path in layers.keys() & entries.keys()
        if "position" in entries[path]
    }
    layers = {
        path: layer
        for path, layer in layers.items()
        if layer.record.is_sequence or layer.record.settings.schedule not in ramps
    }
    entries, remarks = _for_todays_places(net, layers, _by_todays_paths(layers, entries), version)
    # The first release stored nothing for the layers that only a graph holds.
    in_graphs = {path for path, layer in layers.items() if layer.is_in_graph}
    if in_graphs and not in_graphs & entries.keys():
        layers = {path: layer for path, layer in layers.items() if path not in in_graphs}
        remarks.append(
            f"holds nothing for the {len(in_graphs)} layers inside a SymbolBlock or a Symbol: set "
            "their schedule's position yourself"
        )
    _mend_sequences(net, layers, entries)
    return {**document, "layers": entries}, layers, ramps, remarks
