"""Finds what trains each layer's net, for a ramp's steps and a seeded layer's contexts.

A layer has no parameters, and Gluon keeps no link from a block to its parent. So the nets are
sought among all objects: when a Trainer is made, and before a ramp is first used.
"""

from __future__ import annotations

import weakref
from typing import Any, Iterable, Mapping

import mxnet as mx

from .._graph import records
from .._graph.records import Record
from .._rates import clocks
from .._rates.ramps import Ramp
from .._runtime.threads import lock
from . import blocks

_nets: weakref.WeakSet[Any] = weakref.WeakSet()  # gc.freeze() would hide these from the search
_nets_by_parameters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def note_net(net: Any, parameters: Any = None) -> None:
    with lock:
        _nets.add(net)
        if parameters is not None:
            _nets_by_parameters[parameters] = weakref.ref(net)


def _needs_trainer(record: Record) -> bool:
    return bool(record.settings.ramp or record.is_sequence)


def _search(others: Mapping[Any, Iterable[Any]] = {}) -> dict[Record, dict[Any, int]]:
    """Each layer's Trainers, with the number of blocks from the layer up to their parameters.

    `others` are holders of parameters, to seek in place of the Trainers.
    """
    with lock:
        known = [*_nets, *clocks.owners()]
    objects = [*known, *blocks.all_of_kind((mx.gluon.Block, mx.gluon.Trainer))]
    # Those without these attributes are still being made, or their constructor has failed.
    nets = {id(each): each for each in objects if "_children" in vars(each)}
    holders = others or {each: each._params for each in objects if "_params_to_init" in vars(each)}
    trainers: dict[int, set[Any]] = {}  # by parameter
    for holder, parameters in holders.items():
        for parameter in parameters:
            trainers.setdefault(id(parameter), set()).add(holder)
    found: dict[Record, dict[Any, int]] = {}

    def visit(block: Any) -> tuple[dict[Record, int], set[Any]]:
        """The block's layers, each with its depth, and the Trainers of its parameters."""
        layers = dict.fromkeys(filter(_needs_trainer, blocks.own_records(block)), 0)
        inside = {t for each in block.params.values() for t in trainers.get(id(each), ())}
        for _, child in blocks.children_of(block):
            deeper, of_child = visit(child)
            layers.update({record: depth + 1 for record, depth in deeper.items()})
            inside |= of_child
        for record, depth in layers.items():
            distances = found.setdefault(record, {})
            distances.update({each: min(distances.get(each, depth), depth) for each in inside})
        return layers, inside

    children = {id(child) for net in nets.values() for _, child in blocks.children_of(net)}
    for key in nets.keys() - children:
        visit(nets[key])
    return found


def _join_ramps(found: dict[Record, dict[Any, int]]) -> None:
    ramps: dict[Ramp, dict[clocks.Clock, int]] = {}
    for record, distances in found.items():
        for trainer, distance in distances.items() if record.settings.ramp else ():
            nearest = ramps.setdefault(record.settings.schedule, {})
            clock = clocks.clock_of(trainer)
            nearest[clock] = min(nearest.get(clock, distance), distance)
    for ramp, nearest in ramps.items():
        ramp.join(nearest)


def introduce(trainer: Any) -> None:
    """A new Trainer, to the layers of its nets."""
    clocks.clock_of(trainer)
    found = _search() if any(map(_needs_trainer, records.living())) else {}
    _join_ramps(found)
    for record, distances in found.items():
        if record.is_sequence and distances.get(trainer) == min(distances.values(), default=0):
            record.number_replicas_by(trainer._contexts)


def layers_beside(parameters: Any) -> list[Record]:
    """The seeded layers of the nets that a ParameterDict is of, or was merged from."""
    if not any(record.is_sequence for record in records.living()):
        return []
    net = _nets_by_parameters[parameters]() if parameters in _nets_by_parameters else None
    if net is None:
        found = [r for r, near in _search({parameters: parameters.values()}).items() if near]
    else:
        found = [r for _, block in blocks.walk(net) for r in blocks.own_records(block)]
    return [record for record in found if record.is_sequence]


def introduce_module(module: Any) -> None:
    """To the ramps of its Symbol, if it has an optimizer."""
    if getattr(module, "binded", False) and module.optimizer_initialized:
        followed = getattr(module._exec_group.execs[0], "followed", ())
        for ramp in {each.settings.schedule for each in followed if each.settings.ramp}:
            ramp.join_module(clocks.clock_of(module._optimizer))


def find_for(ramps: Iterable[Ramp], is_training: bool) -> None:
    """Searches once, and again when training begins: only then is a layer sure to be in its net."""
    wanted = [each for each in ramps if not (each.is_placed if is_training else each.is_sought)]
    if wanted:
        found = _search()
        _join_ramps(found)
        if not any(ramp.is_placed for ramp in wanted):  # an SVRGModule first runs a helper
            for module in blocks.all_of_kind(mx.mod.Module):
                introduce_module(module)
        # One search serves the other ramps of those nets too.
        for ramp in (*wanted, *(each.settings.schedule for each in found if each.settings.ramp)):
            ramp.is_sought = True
        for ramp in wanted:
            ramp.is_placed |= is_training
