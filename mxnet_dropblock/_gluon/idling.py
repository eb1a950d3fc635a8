"""Spares an eager call the operator when its layer drops nothing.

The operator also checks its input, and notes the map for `describe_dropblock`. So a call is left
out only if the operator has accepted an input like it in the layer's call before.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._graph.records import Record
from . import calls

_DENSE = mx.nd.NDArray, mx.np.ndarray


def describe_input(record: Record, x: Any) -> Any:
    """Returns what must stay the same. A seeded layer numbers each context that it meets."""
    return x.shape[1:], record.is_sequence and x.ctx


def skips_call(record: Record, x: Any) -> bool:
    """Whether the layer can return `x` unchanged. If so, this tells its schedule of the call."""
    is_training, settings = mx.autograd.is_training(), record.settings
    # A ramp may move when it hears of a call, so only the full call knows its rate.
    may_rise = settings.ramp and (is_training or settings.mode == "always")
    if may_rise or record.drops(is_training) or type(x) not in _DENSE:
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
