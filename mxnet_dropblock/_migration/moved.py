"""Supplies the modules that old pickles name, filled with today's stand-ins for their classes."""

from __future__ import annotations

import importlib.machinery
from types import ModuleType
from typing import Any

from .._gluon.layer import DropBlock
from .._graph import records
from .._ops import streams
from .._rates import schedules
from .._rates.handler import ScheduleHandler
from . import parameters, pickles

_CURVES = "Schedule", "LinearSchedule", "CosineSchedule", "CompoundSchedule"
_SCHEDULES = {
    **{name: getattr(schedules, name) for name in _CURVES},
    "ScheduleHandler": ScheduleHandler,
    "_SteppingUpdate": pickles.SteppingUpdate,
}
_SETTINGS = {"Number": pickles.Number, "Counter": pickles.Counter}
_OFFERED = {"OfferedRate": parameters.HiddenParameter}
MOVED: dict[str, dict[str, Any]] = {
    "_layer": {"DropBlock": DropBlock},
    "_schedules": _SCHEDULES,
    "_settings": _SETTINGS,
    "_splice": {
        "_blank": pickles.blank_block,
        "_DroppedIdentity": pickles.DroppedIdentity,
        **dict.fromkeys(("_Spliced", "_FollowedBlock", "_FollowedHybridBlock"), pickles.Spliced),
    },
    "_streams": {"DropBlockStates": streams.DropBlockStates, "_Reserve": streams._Reserve},
    "_legacy": {},
    "_legacy.offering": _OFFERED,
    "_legacy.pickles": _SETTINGS,
    "_gluon.rate_input": _OFFERED,
    "_gluon.schedules": _SCHEDULES,
    "_runtime.records": {"Record": pickles.OldRecord, "Share": records.Share},
}


class _Loader:
    def create_module(self, spec: Any) -> None:
        """Returns None, which tells Python to make an ordinary empty module."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(MOVED[module.__name__.partition(".")[2]])
        pickles.convert_from_now_on()


def find_spec(name: str) -> importlib.machinery.ModuleSpec | None:
    if name.partition(".")[2] not in MOVED:
        return None
    loader: Any = _Loader()
    return importlib.machinery.ModuleSpec(name, loader, is_package=True)
