"""The part of ``doctor`` that needs MXNet, which doctor runs in a child process.

It prints each finding as one line: a subject, a text and a level, separated by tabs.
"""

from __future__ import annotations

import hashlib
from typing import Any

import mxnet as mx
import numpy as np

from .._gluon.layer import DropBlock
from .._runtime.library import WHY_PORTABLE

_SHAPE = (4, 64, 14, 14)
# The start of the SHA-256 of the first mask that DropBlock(seed=1) draws for _SHAPE. The rules in
# docs/mask-format.md fix that mask.
_DIGEST = "af6dfbc0c43c6305"


def _check(ctx: Any) -> None:
    layer, x = DropBlock(seed=1), mx.nd.ones(_SHAPE, ctx)
    layer.hybridize()
    x.attach_grad()
    if (layer(x).asnumpy() != 1).any():
        raise ArithmeticError("the input changed outside training")
    with mx.autograd.record():
        y = layer(x)
    y.backward()
    kept = y.asnumpy() != 0
    if not hashlib.sha256(np.packbits(kept).tobytes()).hexdigest().startswith(_DIGEST):
        raise ArithmeticError("the mask differs from the known mask for seed=1")
    if not np.allclose([y.asnumpy(), x.grad.asnumpy()], kept / kept.mean()):
        raise ArithmeticError("the output or the gradient has the wrong scale")


def _report(subject: str, text: object, level: str = "ok") -> None:
    print(subject, " ".join(str(text).split()), level, sep="\t", flush=True)


def main() -> None:
    features = [
        name for name in ("CUDA", "CUDNN", "MKLDNN") if mx.runtime.Features().is_enabled(name)
    ]
    _report("MXNet", f"{mx.__version__} ({', '.join(features) or 'plain'}) in {mx.__path__[0]}")
    if WHY_PORTABLE:
        _report("path", f"portable, which is slower: {WHY_PORTABLE}", "note")
    else:
        _report("path", "full registration")
    try:
        gpus = mx.context.num_gpus()
    except mx.MXNetError as error:
        gpus = 0
        _report("self-check", f"MXNet cannot count the GPUs: {error}", "FAULT")
    for ctx in [mx.cpu(), *map(mx.gpu, range(gpus))]:
        try:
            _check(ctx)
            _report("self-check", f"passed on {ctx}")
        except (mx.MXNetError, ArithmeticError) as error:
            _report("self-check", f"failed on {ctx}: {str(error).splitlines()[-1]}", "FAULT")
