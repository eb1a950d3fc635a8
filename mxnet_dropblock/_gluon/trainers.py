"""Finds the Trainer for each layer that has a ramp.

Each Parameter knows its Trainer. A layer has no parameters, so it takes those of the nearest Gluon
block around it.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, Iterable

import mxnet as mx

from .._runtime import records
from .._runtime.records import Record
from . import blocks, ramps

_nets: weakref.WeakSet[Any] = weakref.WeakSet()  # where to look first
_trainers_made = 0
_newest: Callable[[], Any] = lambda: None  # noqa: E731  a weak reference


def note_net(net: Any) -> None:
    with records.lock:
        _nets.add(net)


def note_trainer(trainer: Any) -> None:
    """Each layer then looks again, before its next call."""
    global _trainers_made, _newest
    _trainers_made, _newest = _trainers_made + 1, weakref.ref(trainer)


def _is_current(trainer: Any) -> bool:
    """False once a later Trainer has taken over some of its parameters, as in fine-tuning."""
    return all(each._trainer is trainer for each in trainer._params)


def _trainers_in(
    block: Any, found: dict[Record, list[Any]]
) -> tuple[list[Record], dict[Any, None]]:
    """The block's ramps and its Trainers. Adds each ramp's Trainers to `found`, nearest first."""
    inside = [record for record in blocks.own_records(block) if record.settings.ramp]
    trainers = dict.fromkeys(each._trainer for each in block.params.values() if each._trainer)
    for _, child in blocks.children_of(block):
        of_child = _trainers_in(child, found)
        inside += of_child[0]
        trainers.update(of_child[1])
    for record in inside:
        found.setdefault(record, []).extend(trainers)
    return inside, trainers


def _search(nets: Iterable[Any]) -> set[Record]:
    """Returns the ramps that it came upon."""
    nets = [net for net in nets if "_children" in vars(net)]  # the rest are still being made
    children = {id(child) for net in nets for _, child in blocks.children_of(net)}
    is_current = functools.lru_cache(maxsize=None)(_is_current)
    chosen: dict[Record, Any] = {}
    for net in (net for net in nets if id(net) not in children):
        found: dict[Record, list[Any]] = {}
        _trainers_in(net, found)
        for record, trainers in found.items():
            trainer = next(filter(is_current, trainers), trainers[0]) if trainers else None
            # A layer is in two nets if both are made from one Symbol.
            if chosen.get(record) is None or (trainer and trainer is _newest()):
                chosen[record] = trainer
    for record, trainer in chosen.items():
        if trainer:
            ramps.follow(record, ramps.count_of(trainer))
    return set(chosen)


def settle(record: Record) -> None:
    """Spare a layer the search, as a Module has named its optimizer."""
    record.last_search = _trainers_made, True


def find_for(wanted: list[Record], is_training: bool) -> None:
    """Searches once after each new Trainer, and once more when training begins.

    A layer may have been put into its net only since it was first asked for its rate.
    """
    search = _trainers_made, is_training
    wanted = [record for record in wanted if record.last_search < search]
    if not wanted:
        return
    with records.lock:
        nets = list(_nets)
    seen = _search(nets)
    if any(ramps.updates_of(record) is None for record in wanted):
        seen = _search([*nets, *blocks.all_of_kind(mx.gluon.Block)])
    else:
        seen = {record for record in seen if ramps.updates_of(record) is not None}
    for record in (*wanted, *seen):
        record.last_search = max(record.last_search, search)
