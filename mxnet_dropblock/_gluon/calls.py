"""What threads, ramps and schedules need done around each call of a layer or of a graph."""

from __future__ import annotations

from typing import Any, Callable

from .._runtime import ordering, threads
from .._runtime.library import WHY_PORTABLE, warn
from .._runtime.records import Record
from . import schedules, trainers


def _warn_of_no_optimizer(lost: list[Record]) -> None:
    if lost:
        for record in lost:
            record.has_warned = True
        warn(
            f"DropBlock with ramp={lost[0].settings.ramp} is training with no optimizer to follow, "
            "so it drops its full p. Train its net with a gluon.Trainer or a Module; in a loop of "
            "your own, give the layer a schedule in place of the ramp"
        )


def _follow_optimizers(rising: list[Record], is_training: bool) -> None:
    trainers.find_for(rising, is_training)
    for count, record in {record.count: record for record in rising}.items():
        if count:
            count.catch_up()
        if is_training and count and count.owner():
            count.note_training(record)
        elif is_training:
            _warn_of_no_optimizer([r for r in rising if r.count is count and not r.has_warned])


def _drops_a_share(record: Record, is_training: bool) -> bool:
    return bool(record.settings.share) and (is_training or record.settings.mode == "always")


def run(
    call: Callable[[], Any],
    followed: list[Record],
    is_training: bool,
    ctx: Any,
    data: Callable[[], list[Any]],
) -> Any:
    """Returns ``call()``, which runs the `followed` layers on arrays computed from ``data()``."""
    threads.enter(ctx)
    rising = [record for record in followed if record.settings.ramp]
    if is_training:
        schedules.note_training(record.settings.schedule for record in followed)
    # A Function's backward belongs to a step that the optimizer may have counted already.
    if threads.is_callback():
        return call()
    if rising:
        _follow_optimizers(rising, is_training)
    if not WHY_PORTABLE or not any(_drops_a_share(record, is_training) for record in followed):
        return call()
    if rising:
        ordering.hold_back(data())
    outputs = call()
    ordering.note_call(outputs)
    return outputs
