"""Rewrites the two kinds of file whose keys depended on the first release's hidden parameters.

A Trainer's states are keyed by each parameter's index, which the hidden parameters shifted. A
SymbolBlock saved the hidden parameters as its own, and they changed the keys of its real ones.
"""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any, Iterator

import mxnet as mx
from mxnet.gluon.block import _common_prefix

from .._gluon import blocks
from .._gluon.layer import DropBlock, record_of
from .._graph import records
from .._runtime import checks, files
from .parameters import SETTING_NAME, without_unwanted

_ARRAY_FILE = (0x112).to_bytes(8, "little")  # A file of mx.nd.save begins with these bytes.


def _fits(parameter: Any, array: Any) -> bool:
    """Whether an array has a parameter's shape. A size that is still unknown matches any size."""
    shape = parameter.shape or array.shape
    same = (size in (0, -1, other) for size, other in zip(shape, array.shape))
    return len(shape) == array.ndim and all(same)


def _names_in_the_first_release(net: Any) -> list[str]:
    """Returns the keys that ``collect_params()`` had in the first release, with the hidden ones.

    The serial numbers in the hidden parameters' names may differ from those that they had then.
    """
    names = []
    for _, block in blocks.walk(net):
        names += block.params.keys()
        followed = [record_of(block)] if isinstance(block, DropBlock) else []
        if isinstance(block, mx.gluon.SymbolBlock):
            followed = records.followed_by(block._cached_graph[1])
        for record in (each for each in followed if not each.is_imported):
            stem = record.prefix
            if not SETTING_NAME.search(f"{stem}rate"):
                stem += f"dropblock{record.number}_"
            names.append(f"{stem}rate")
            if record.settings.share:
                names.append(f"dropblock_schedule{id(record.settings.share)}_share")
            if record.is_sequence:
                names.append(f"{stem}counter")
    return list(dict.fromkeys(names))


def _arrays_in(state: Any) -> Iterator[Any]:
    if isinstance(state, mx.nd.NDArray):
        yield state
    elif isinstance(state, (tuple, list)):
        for each in state:
            yield from _arrays_in(each)


def _new_indices(net: Any, states: dict[int, Any]) -> dict[int, int]:
    """Returns today's index for each index in a Trainer's saved states.

    A Trainer numbers the parameters of a dictionary by sorted name, and those of a list in the
    list's order. The file does not say which it was given, nor whether the file is upgraded
    already. So this tries each reading, and takes the one in which the states fit the parameters.
    """
    parameters = dict(net.collect_params().items())
    learned = {name for name, each in parameters.items() if each.grad_req != "null"}
    earlier = _names_in_the_first_release(net)

    def read_as(names: list[str], today: list[str], whole: bool) -> dict[int, int] | None:
        named = {index: dict(enumerate(names)).get(index, "") for index in states}
        if not learned.issuperset(named.values()) or (whole and len(named) != len(learned)):
            return None
        pairs = ((name, each) for at, name in named.items() for each in _arrays_in(states[at]))
        if not all(_fits(parameters[name], array) for name, array in pairs):
            return None
        return {index: today.index(name) for index, name in named.items()}

    # With ignore_stale_grad, a parameter may never have been updated, and so have no state.
    for whole in (True, False):
        for order in (sorted, list):
            today = order(parameters)
            readings = [read_as(names, today, whole) for names in (today, order(earlier))]
            found = [each for each in readings if each is not None]
            if found and found[0] != found[-1]:
                raise ValueError("it has too few states to tell whether it is upgraded already")
            if found:
                return found[0]
    raise ValueError(
        f"its {len(states)} optimizer states do not fit the net's {len(learned)} learned parameters"
    )


def _upgraded_states(net: Any, content: bytes) -> bytes:
    try:
        loaded = pickle.loads(content)
    except Exception as error:  # Unpickling may raise anything.
        raise ValueError(f"it holds neither parameters nor a Trainer's states: {error}") from None
    is_pair = isinstance(loaded, tuple) and len(loaded) == 2
    states, optimizer = loaded if is_pair else (None, None)
    if not isinstance(states, dict) or not isinstance(optimizer, mx.optimizer.Optimizer):
        raise ValueError("it holds neither parameters nor a Trainer's states")
    indices = _new_indices(net, states)
    if all(old == new for old, new in indices.items()):
        return content
    for table in (states, *optimizer._all_index_update_counts.values()):
        renumbered = {indices[old]: value for old, value in table.items() if old in indices}
        table.clear()
        table.update(renumbered)
    return pickle.dumps((states, optimizer))


def _is_setting(name: str) -> bool:
    """Whether a SymbolBlock's key is that of a hidden parameter.

    A SymbolBlock cuts the common prefix from its keys, and that may include the start of
    "dropblock".
    """
    return any(SETTING_NAME.search("dropblock"[:cut] + name) for cut in range(10))


def _renamed_for(path: str, block: Any, arrays: dict[str, Any]) -> dict[str, Any]:
    """Returns the arrays, with today's keys for those that belong to the SymbolBlock at `path`."""
    start = f"{path}." if path else ""
    own = {key[len(start) :]: each for key, each in arrays.items() if key.startswith(start)}
    if own.keys() != block._reg_params.keys():
        own = {name: each for name, each in own.items() if not _is_setting(name)}
        # In a block with no real parameters, the cut can leave too little of a hidden parameter's
        # name to recognize it. It is then known by its size, which is at most 8.
        own = own if block._reg_params else {k: v for k, v in own.items() if v.size > 8}
        cut = len(_common_prefix(list(own)))
        own = {name[cut:]: each for name, each in own.items()}
    if not path:
        # If no key has a dot, load_parameters reads the keys as the parameters' full names.
        own = {getattr(block._reg_params.get(k), "name", k): v for k, v in own.items()}
    others = {key: each for key, each in arrays.items() if not key.startswith(start)}
    return {**others, **{start + name: each for name, each in own.items()}}


def _misfit(parameters: dict[str, Any], arrays: dict[str, Any]) -> str | None:
    for key, array in arrays.items():
        if key not in parameters:
            return f"the net has no parameter {key!r}"
        if not _fits(parameters[key], array):
            wanted = parameters[key].shape
            return f"{key!r} has the shape {array.shape} in the file, but {wanted} in the net"
    present = {parameters[key] for key in arrays}  # A shared parameter may be stored only once.
    missing = (key for key, parameter in parameters.items() if parameter not in present)
    return next((f"it lacks the net's parameter {key!r}" for key in missing), None)


def _upgraded_parameters(net: Any, arrays: Any) -> dict[str, Any] | None:
    """Returns a file's arrays under today's keys, or None if the file loads as it is."""
    if not isinstance(arrays, dict) and arrays:
        raise ValueError("its arrays have no names")
    arrays = dict(arrays)
    by_name = dict(net.collect_params().items())
    if not any("." in key for key in arrays):
        for prefix in ("", net.prefix):
            named = {prefix + key.rpartition(":")[2]: each for key, each in arrays.items()}
            if not _misfit(by_name, without_unwanted(named, by_name, "")):
                return None
    keys = arrays.keys()
    for path, block in blocks.walk(net):
        if isinstance(block, mx.gluon.SymbolBlock):
            arrays = _renamed_for(path, block, arrays)
    is_bare = isinstance(net, mx.gluon.SymbolBlock)
    if misfit := _misfit(by_name if is_bare else net._collect_params_with_prefix(), arrays):
        raise ValueError(misfit)
    return None if arrays.keys() == keys else arrays


def upgrade(net: Any, old: str | os.PathLike[str], new: str | os.PathLike[str]) -> None:
    checks.instance("net", net, mx.gluon.Block, "a gluon.Block")
    content, arrays = Path(old).read_bytes(), None
    load, save = (mx.npx.load, mx.npx.save) if mx.is_np_array() else (mx.nd.load, mx.nd.save)
    try:
        if content.startswith(_ARRAY_FILE):
            arrays = _upgraded_parameters(net, load(os.fspath(old)))
        else:
            content = _upgraded_states(net, content)
    except (ValueError, mx.MXNetError) as error:
        reason = str(error).strip().splitlines()[-1]
        raise ValueError(f"cannot upgrade {os.fspath(old)}: {reason}") from None
    with files.replacing(new) as path:
        path.write_bytes(content) if arrays is None else save(str(path), arrays)
