"""Skips the operator in an eager call of a layer that would drop nothing.

Besides dropping, the operator checks its input, and notes the input's shape for
`describe_dropblock`. So a call is skipped only if its input is like the last one that the operator
accepted for this layer.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._graph.records import Record
from .._runtime.library import WHY_PORTABLE
from . import calls

_DENSE = mx.nd.NDArray, mx.np.ndarray


def is_dense(x: Any) -> bool:
    return type(x) in _DENSE


def describe_input(record: Record, x: Any) -> Any:
    """Returns the properties of an input that must stay the same for a call to be skipped.

    For a seeded layer they include the context, because such a layer gives a number to each context
    that it runs on.
    """
    return x.shape[1:], x.dtype, record.is_sequence and x.ctx


def skips_call(record: Record, x: Any) -> bool:
    """Whether the layer can return `x` unchanged.

    If so, this function reports the call to the layer's schedule, as the skipped call would have.
    """
    is_training, settings = mx.autograd.is_training(), record.settings
    # A ramp may move when it is told of a call. So its rate is not known yet, and we cannot skip.
    may_rise = settings.ramp and (is_training or settings.mode == "always")
    if may_rise or record.drops(is_training) or not is_dense(x):
        return False
    # The portable operator can change the memory order, and so the rounding of the next operators.
    # A seed promises that a resumed run ends as an unbroken one does, so every call must be alike.
    if record.is_sequence and WHY_PORTABLE:
        return False
    if record.accepted_input != describe_input(record, x):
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
