"""Finds the Trainer or Module that trains each layer's net.

A ramp needs it in order to count steps, and a seeded layer needs its list of contexts. Each Trainer
or Module is represented by its *clock* (_rates/clocks.py), which reports its steps.

A layer has no parameters, and Gluon keeps no link from a block to its parent. So this module looks
through all Gluon blocks when a Trainer is made, and before a ramp is first used.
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
    """Returns the parameters of each Trainer, by the Trainer's clock.

    A copied Trainer has no clock yet, so this also finds Trainers through the nets' parameters.
    """
    found = [each._trainer for net in nets for each in list(net.params.values())]
    owners = {id(each): each for each in (*found, *clocks.owners())}.values()
    # A Trainer without this attribute is still being made, or its constructor has failed.
    whole = (each for each in owners if hasattr(each, "_params_to_init"))
    return {clocks.clock_of(each): each._params for each in whole}


def _search(others: Mapping[Any, Iterable[Any]] = {}) -> dict[Record, dict[Any, int]]:
    """Returns, for each layer that needs a Trainer, its Trainers' clocks and their distances.

    A distance is the number of levels from the layer up to the nearest Gluon block that also
    contains one of the Trainer's parameters. If `others` is given, its keys take the place of the
    clocks, and its values take the place of the Trainers' parameters.
    """
    nets = {id(each): each for each in blocks.all_blocks()}
    holders = others or _parameters_by_clock(nets.values())
    trainers: dict[int, set[Any]] = {}  # The holders of each parameter, by the parameter's id.
    for holder, parameters in holders.items():
        for parameter in parameters:
            trainers.setdefault(id(parameter), set()).add(holder)
    found: dict[Record, dict[Any, int]] = {}

    def visit(block: Any) -> tuple[dict[Record, int], set[Any]]:
        """Returns the layers in a block, with their depths, and the holders of its parameters."""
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
        if not record.settings.ramp:
            continue
        for clock, distance in distances.items():
            nearest = ramps.setdefault(record.settings.schedule, {})
            nearest[clock] = min(nearest.get(clock, distance), distance)
    for ramp, nearest in ramps.items():
        ramp.join(nearest)


def introduce(trainer: Any) -> None:
    """Connects a new Trainer to the ramps and the seeded layers of the nets that it trains.

    A seeded layer takes the Trainer's list of contexts, unless another Trainer is nearer to it.
    """
    clock = clocks.clock_of(trainer)
    found = _search() if any(map(_needs_trainer, records.living())) else {}
    _join_ramps(found)
    for record, distances in found.items():
        if record.is_sequence and distances.get(clock) == min(distances.values(), default=0):
            record.number_replicas_by(trainer._contexts)


def layers_beside(parameters: Any) -> list[Record]:
    """Returns the records of the seeded layers in the nets that a ParameterDict belongs to.

    The dictionary may come from one net's `collect_params`, or be merged from several nets.
    """
    if not any(record.is_sequence for record in records.living()):
        return []
    net = _nets_by_parameters[parameters]() if parameters in _nets_by_parameters else None
    if net is None:
        found = [r for r, near in _search({parameters: parameters.values()}).items() if near]
    else:
        found = [r for _, block in blocks.walk(net) for r in blocks.own_records(block)]
    return [record for record in found if record.is_sequence]


def introduce_module(module: Any) -> None:
    """Connects a Module to the ramps in its Symbol, if the Module is bound and has an optimizer."""
    if getattr(module, "binded", False) and module.optimizer_initialized:
        followed = getattr(module._exec_group.execs[0], "followed", ())
        for ramp in {each.settings.schedule for each in followed if each.settings.ramp}:
            ramp.join_module(clocks.clock_of(module._optimizer))


def find_for(ramps: Iterable[Ramp], is_training: bool) -> None:
    """Searches for the Trainers and Modules of these ramps, unless that has been done already.

    The search runs once when a ramp is first used, and once more at its first training call. Only
    then is the layer sure to be in its net.
    """
    wanted = [
        each
        for each in ramps
        if not (each.was_looked_for_in_training if is_training else each.was_looked_for)
    ]
    if wanted:
        found = _search()
        _join_ramps(found)
        if not any(ramp.was_looked_for_in_training for ramp in wanted):
            # No Trainer was found, so we try all Modules. The Module that trains the net may not
            # have run yet: an SVRGModule first runs an inner Module that has no optimizer.
            for module in modules.members():
                introduce_module(module)
        # One search serves the other ramps of those nets too.
        for ramp in (*wanted, *(each.settings.schedule for each in found if each.settings.ramp)):
            ramp.was_looked_for = True
        for ramp in wanted:
            ramp.was_looked_for_in_training |= is_training
