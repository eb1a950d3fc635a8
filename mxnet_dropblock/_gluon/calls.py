"""What threads and schedules need done around each call of a layer or of a graph."""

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
    """Tells the schedules of these layers of a call. Returns those that act in it.

    A ramp may move here, so the layers' rates are known only afterwards.
    """
    threads.enter(ctx)
    schedules = {record.settings.schedule for record in followed} - {None}
    if schedules and not is_training:
        for schedule in schedules:
            schedule.note_prediction()
        schedules &= {each.settings.schedule for each in followed if each.settings.mode == "always"}
    # A Function's backward belongs to a step that may have been counted already.
    if not schedules or threads.is_callback():
        return set()
    trainers.find_for([each for each in schedules if isinstance(each, Ramp)], is_training)
    for schedule in schedules:
        schedule.note_call((followed[0].number, threads.key_of(ctx)), is_training, is_recorded)
    return schedules


def run_graph(
    call: Callable[[], Any], schedules: set[Schedule], data: Callable[[], list[Any]]
) -> Any:
    """Returns ``call()``, which runs a graph whose layers' data is computed from ``data()``.

    On the portable path, this orders the call among the changes of the announced `schedules`.
    """
    if not (WHY_PORTABLE and schedules):
        return call()
    if any(isinstance(each, Ramp) for each in schedules):
        ordering.hold_back(data())
    outputs = call()
    ordering.note_call(outputs)
    return outputs
