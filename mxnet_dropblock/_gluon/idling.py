"""Skips the operator in an eager call of a layer that would drop nothing.

Besides dropping, the operator checks its input, and notes the input's shape for
`describe_dropblock`. So a call is skipped only if its input is like the last one that the operator
accepted for this layer.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import mxnet as mx
from mxnet.base import _LIB

from .._graph.records import Record
from .._runtime.library import WHY_PORTABLE, native
from . import calls

_DENSE = mx.nd.NDArray, mx.np.ndarray
_hash_of_kind: Callable[[Any], int] = functools.partial(
    native.DropblockHashOfKind, _LIB.MXNDArrayGetDType, _LIB.MXNDArrayGetShapeEx
)


def kind_of(x: Any) -> int | None:
    """Returns a number that stands for an array's dtype and for its shape without the batch axis.

    It returns None for anything but a dense array, since the operator makes sparse data dense. It
    returns 0 if MXNet cannot tell the dtype or the shape. A call on either input is never skipped.
    """
    return _hash_of_kind(x.handle) if type(x) in _DENSE else None


def note_input(record: Record, x: Any) -> None:
    """Notes that the operator has accepted `x`, so that later calls like it may be skipped."""
    # The portable operator can change the memory order, and so the rounding of the next operators.
    # A seed promises that a resumed run ends as an unbroken one does, so every call must be alike.
    # A seeded layer's input is therefore never noted there, and its calls are never skipped.
    if not (record.is_sequence and WHY_PORTABLE):
        record.accepted_input = kind_of(x), record.is_sequence and x.ctx


def skips_call(record: Record, x: Any) -> bool:
    """Whether the layer can return `x` unchanged.

    If so, this function reports the call to the layer's schedule, as the skipped call would have.
    """
    is_training, settings = mx.autograd.is_training(), record.settings
    # A ramp may move when it is told of a call. So its rate is not known yet, and we cannot skip.
    if (is_training or settings.mode == "always") and (settings.ramp or record.drops(True)):
        return False
    # A seeded layer gives a number to each context that it runs on, so the context must match too.
    kind = kind_of(x)
    if not kind or record.accepted_input != (kind, record.is_sequence and x.ctx):
        return False
    if settings.schedule and is_training:
        calls.announce([record], x.ctx, is_training, mx.autograd.is_recording())
    elif settings.schedule:
        settings.schedule.note_prediction()
    return True


def skips_layer(layer: Any, x: Any) -> bool:
    """Whether a layer that was added to a net need not be called at all."""
    is_watched = layer._forward_hooks or layer._forward_pre_hooks
    return not is_watched and skips_call(layer._record, x)
