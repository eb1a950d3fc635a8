"""DropBlock for Apache MXNet 1.9.

Importing this package creates the operators ``GPUDropblock`` (also named ``Dropblock``),
``DropblockGenMask`` and ``DropblockDoMask`` in ``mx.nd`` and ``mx.sym``. `DropBlock` is the Gluon
layer, and `add_dropblock` puts it into an existing network.
"""

from ._runtime.environment import is_running_doctor as _is_running_doctor

__version__ = "0.4.0"

if not _is_running_doctor():
    # The library comes first, as it imports MXNet.
    from ._runtime import library as _library  # noqa: F401

    # isort: split
    from . import _patches
    from ._checkpoints.states import load_state, save_state
    from ._checkpoints.upgrading import upgrade_checkpoint, upgrade_symbol
    from ._gluon.layer import DropBlock
    from ._networks.adding import add_dropblock, insert_dropblock, replace_gluoncv_dropblock
    from ._networks.describing import describe_dropblock, dropblock_places
    from ._networks.exporting import export_without_dropblock
    from ._networks.finding import dropblock_layers
    from ._networks.marking import fuse_dropblock
    from ._networks.removing import remove_dropblock
    from ._ops.masks import gen_mask, pack_mask, unpack_mask
    from ._ops.streams import DropBlockStates
    from ._passes.stripping import strip_dropblock
    from ._portable.form import portable_symbol
    from ._rates.adaptive import AdaptiveSchedule
    from ._rates.handler import ScheduleHandler
    from ._rates.schedules import CompoundSchedule, CosineSchedule, LinearSchedule, Schedule

    _patches.install()

__all__ = [
    "AdaptiveSchedule",
    "CompoundSchedule",
    "CosineSchedule",
    "DropBlock",
    "DropBlockStates",
    "LinearSchedule",
    "Schedule",
    "ScheduleHandler",
    "add_dropblock",
    "describe_dropblock",
    "dropblock_layers",
    "dropblock_places",
    "export_without_dropblock",
    "fuse_dropblock",
    "gen_mask",
    "insert_dropblock",
    "load_state",
    "pack_mask",
    "portable_symbol",
    "remove_dropblock",
    "replace_gluoncv_dropblock",
    "save_state",
    "strip_dropblock",
    "unpack_mask",
    "upgrade_checkpoint",
    "upgrade_symbol",
]
