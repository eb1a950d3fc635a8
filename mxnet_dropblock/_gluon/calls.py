"""What threads and schedules need done around each call of a layer or of a graph."""

from __future__ import annotations

from typing import Any, Callable

from .._graph.records import Record
from .._portable import ordering
from .._rates.ramps import Ramp
from .._runtime import threads
from .._runtime.library import WHY_PORTABLE
from . import trainers


def run(
    call: Callable[[], Any],
    followed: list[Record],
    ctx: Any,
    data: Callable[[], list[Any]],
    is_training: bool,
    is_recorded: bool,
) -> Any:
    """Returns ``call()``, which runs the `followed` layers on arrays computed from ``data()``."""
    threads.enter(ctx)
    schedules = {record.settings.schedule for record in followed} - {None}
    if schedules and not is_training:
        for schedule in schedules:
            schedule.note_prediction()
        schedules &= {each.settings.schedule for each in followed if each.settings.mode == "always"}
    # A Function's backward belongs to a step that may have been counted already.
    if not schedules or threads.is_callback():
        return call()
    ramps = [each for each in schedules if isinstance(each, Ramp)]
    trainers.find_for(ramps, is_training)
    for schedule in schedules:
        schedule._before_call((followed[0].number, threads.key_of(ctx)), is_training, is_recorded)
    if not WHY_PORTABLE:
        return call()
    if ramps:
        ordering.hold_back(data())
    outputs = call()
    ordering.note_call(outputs)
    return outputs
