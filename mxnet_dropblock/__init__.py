"""DropBlock for Apache MXNet 1.9.

Importing this package creates the operators ``GPUDropblock`` (also named ``Dropblock``),
``DropblockGenMask`` and ``DropblockDoMask`` in ``mx.nd`` and ``mx.sym``. `DropBlock` is the Gluon
layer, and `add_dropblock` puts it into an existing network.
"""

from ._environment import is_running_doctor as _is_running_doctor

if not _is_running_doctor():
    # The library comes first, as it imports MXNet.
    from . import _library  # noqa: F401

    # isort: split
    from . import _dictionaries  # noqa: F401
    from ._export import export_without_dropblock
    from ._graphs import portable_symbol, strip_dropblock, upgrade_symbol
    from ._layer import DropBlock
    from ._masks import gen_mask, pack_mask, unpack_mask
    from ._networks import add_dropblock, replace_gluoncv_dropblock
    from ._resume import load_state, save_state
    from ._schedules import (
        CompoundSchedule,
        CosineSchedule,
        LinearSchedule,
        Schedule,
        ScheduleHandler,
    )
    from ._streams import DropBlockStates

__all__ = [
    "CompoundSchedule",
    "CosineSchedule",
    "DropBlock",
    "DropBlockStates",
    "LinearSchedule",
    "Schedule",
    "ScheduleHandler",
    "add_dropblock",
    "export_without_dropblock",
    "gen_mask",
    "load_state",
    "pack_mask",
    "portable_symbol",
    "replace_gluoncv_dropblock",
    "save_state",
    "strip_dropblock",
    "unpack_mask",
    "upgrade_symbol",
]
