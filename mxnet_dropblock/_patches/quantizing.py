"""Wrappers for quantizing. A quantized net only predicts, so it needs no layer."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._passes.stripping import for_prediction


def quantize(original: Any, /, sym: Any, *args: Any, **kwargs: Any) -> Any:
    """Quantizes the symbol without its layers. Each would cost a conversion to float32 and back."""
    return original(for_prediction(sym), *args, **kwargs)


class CalibrationModule(mx.mod.Module):
    """The Module with which ``quantize_model`` measures tensors, here without the layers.

    It must measure the same graph that is quantized, and no tensor may be hidden by fusing.
    """

    def __init__(self, symbol: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(for_prediction(symbol), *args, **kwargs)


def partition(original: Any, /, self: Any, backend: str) -> Any:
    return original(for_prediction(self) if backend == "MKLDNN_QUANTIZE" else self, backend)
