"""Finds what trains each layer's net, for a ramp's steps and a seeded layer's contexts.

A layer has no parameters, and Gluon keeps no link from a block to its parent. So this module
looks through all Gluon blocks when a Trainer is made, and before a ramp is first used.
"""

from __future__ import annotations

import weakref
from typing import Any, Iterable, Mapping

from .._graph import records
from .._graph.records import Record
from .._rates import clocks
from .._rates.ramps import Ramp
from .._runtime import instances
from .._runtime.threads import lock
from . import blocks

modules = instances.Register()
_nets_by_parameters: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def note_net(net: Any, parameters: Any) -> None:
    with lock:
        _nets_by_parameters[parameters] = weakref.ref(net)


def _needs_trainer(record: Record) -> bool:
    return bool(record.settings.ramp or record.is_sequence)


def _parameters_by_clock(nets: Iterable[Any]) -> dict[clocks.Clock, list[Any]]:
    """Returns those of each Trainer. A copied one has no clock yet, but its parameters know it."""
    found = [each._trainer for net in nets for each in list(net.params.values())]
    owners = {id(each): each for each in (*found, *clocks.owners())}.values()
    # A Trainer without this attribute is still being made, or its constructor has failed.
    whole = (each for each in owners if hasattr(each, "_params_to_init"))
    return {clocks.clock_of(each): each._params for each in whole}


def _search(others: Mapping[Any, Iterable[Any]] = {}) -> dict[Record, dict[Any, int]]:
    """Returns the clocks of each layer's Trainers, each with its distance from the layer.

    That is the number of Gluon blocks from the layer up to the Trainer's parameters. `others` are
    holders of parameters, to look for in place of the Trainers.
    """
    nets = {id(each): each for each in blocks.all_blocks()}
    holders = others or _parameters_by_clock(nets.values())
    trainers: dict[int, set[Any]] = {}  # by parameter
    for holder, parameters in holders.items():
        for parameter in parameters:
            trainers.setdefault(id(parameter), set()).add(holder)
    found: dict[Record, dict[Any, int]] = {}

    def visit(block: Any) -> tuple[dict[Record, int], set[Any]]:
        """The block's layers, each with its depth, and the Trainers of its parameters."""
        layers = dict.fromkeys(filter(_needs_trainer, blocks.own_records(block)), 0)
        inside = {t for each in list(block.params.values()) for t in trainers.get(id(each), ())}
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
        for clock, distance in distances.items() if record.settings.ramp else ():
            nearest = ramps.setdefault(record.settings.schedule, {})
            nearest[clock] = min(nearest.get(clock, distance), distance)
    for ramp, nearest in ramps.items():
        ramp.join(nearest)


def introduce(trainer: Any) -> None:
    """A new Trainer, to the layers of its nets."""
    clock = clocks.clock_of(trainer)
    found = _search() if any(map(_needs_trainer, records.living())) else {}
    _join_ramps(found)
    for record, distances in found.items():
        if record.is_sequence and distances.get(clock) == min(distances.values(), default=0):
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
    wanted = [
        each
        for each in ramps
        if not (each.was_looked_for_in_training if is_training else each.was_looked_for)
    ]
    if wanted:
        found = _search()
        _join_ramps(found)
        if not any(
            ramp.was_looked_for_in_training for ramp in wanted
        ):  # an SVRGModule first runs a helper
            for module in modules.members():
                introduce_module(module)
        # One search serves the other ramps of those nets too.
        for ramp in (*wanted, *(each.settings.schedule for each in found if each.settings.ramp)):
            ramp.was_looked_for = True
        for ramp in wanted:
            ramp.was_looked_for_in_training |= is_training
