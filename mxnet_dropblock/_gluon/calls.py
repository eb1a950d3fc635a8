"""The work that threads and schedules need before and after each call of a layer or a graph."""

from __future__ import annotations

from typing import Any, Callable

from .._graph.records import Record
from .._portable import ordering
from .._rates.ramps import Ramp
from .._rates.schedules import Schedule
from .._runtime import threads
from .._runtime.library import WHY_PORTABLE
from . import trainers


def announce(
    followed: list[Record], ctx: Any, is_training: bool, is_recorded: bool
) -> set[Schedule]:
    """Tells the schedules of the `followed` records that their layers are about to be called.

    Returns the schedules that act in this call. A ramp may move when it is told, so the layers'
    rates are known only after this returns.
    """
    threads.enter(ctx)
    schedules = {record.settings.schedule for record in followed} - {None}
    if schedules and not is_training:
        for schedule in schedules:
            schedule.note_prediction()
        schedules &= {each.settings.schedule for each in followed if each.settings.mode == "always"}
    # A call on one of MXNet's own threads, as in the backward pass of an autograd.Function, is not
    # announced. It belongs to a step that may have been counted already.
    if not schedules or threads.is_callback():
        return set()
    trainers.find_for([each for each in schedules if isinstance(each, Ramp)], is_training)
    for schedule in schedules:
        schedule.note_call((followed[0].number, threads.key_of(ctx)), is_training, is_recorded)
    return schedules


def run_graph(
    call: Callable[[], Any], schedules: set[Schedule], data: Callable[[], list[Any]]
) -> Any:
    """Runs a graph by calling `call`, and returns its outputs.

    On the portable path, this also keeps the call in order with the changes of the `schedules` that
    `announce` returned. For that, ``data()`` gives the arrays that the layers' data comes from.
    """
    if not (WHY_PORTABLE and schedules):
        return call()
    if any(isinstance(each, Ramp) for each in schedules):
        ordering.hold_back(data())
    outputs = call()
    ordering.note_call(outputs)
    return outputs
