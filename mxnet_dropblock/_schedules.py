"""Where pickles of the first release look for these. See _legacy/pickles.py."""

from ._gluon.schedules import (
    CompoundSchedule,
    CosineSchedule,
    LinearSchedule,
    Schedule,
    ScheduleHandler,
)

__all__ = ["CompoundSchedule", "CosineSchedule", "LinearSchedule", "Schedule", "ScheduleHandler"]
