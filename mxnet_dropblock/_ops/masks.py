"""Draws packed masks, which hold one bit per cell, and converts them to and from arrays."""

from __future__ import annotations

import math
from typing import Any, Sequence

import mxnet as mx
import numpy as np

from .._runtime import checks
from . import operators

_MOST_CELLS = 2**31 - 1
_PADDED_TO = 128  # A mask is padded to a multiple of this many bits, which is 16 bytes.


def _sizes(shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, (tuple, list)) or not shape:
        raise checks.refusal("shape", "a tuple of sizes", shape)
    least = 0 if mx.is_np_shape() else 1  # Outside NumPy's shape mode, a size of 0 means unknown.
    sizes = tuple(checks.integer(f"each size of shape {shape}", n, least) for n in shape)
    if math.prod(sizes) > _MOST_CELLS:
        raise checks.refusal("shape", "of fewer than 2**31 cells", shape)
    return sizes


def _mask_bytes(cells: int) -> int:
    return -(-cells // _PADDED_TO) * _PADDED_TO // 8


def _like(array: Any, is_numpy: bool) -> Any:
    return array.as_np_ndarray() if is_numpy else array


def gen_mask(
    shape: Sequence[int],
    p: float = operators.DEFAULT_P,
    block_size: int | Sequence[int] = operators.DEFAULT_BLOCK_SIZE,
    *,
    keep_prob: float | None = None,
    count: int | None = None,
    block_fraction: float | Sequence[float] | None = None,
    ctx: Any = None,
    **options: Any,
) -> Any:
    """Draw a packed mask, with one bit per cell, for data of the given shape.

    The mask is drawn on `ctx`, or by default on the current context. The other arguments are those
    of ``mx.nd.DropblockGenMask``.
    """
    sizes = _sizes(shape)
    if ctx is not None:
        checks.instance("ctx", ctx, mx.Context, "a Context")
    rate = operators.rate_attribute(p, keep_prob, count)
    # The operator wants an input as large as its result, on the context to draw on.
    room = mx.nd.empty((_mask_bytes(math.prod(sizes)),), ctx, "uint8")
    operators.warn_of_none(**options)
    block = operators.block_attribute(block_size, block_fraction)
    attributes = {**options, **rate, **block, "shape": sizes}
    return operators.on_arrays("DropblockGenMask", [_like(room, mx.is_np_array())], attributes)


def unpack_mask(mask: Any, shape: Sequence[int], dtype: Any = "float32") -> Any:
    """Return a packed mask as an array of 0 and 1 with the given shape, where 1 means kept.

    The array is on the mask's context. `dtype` must be float16, float32 or float64.
    """
    checks.instance("mask", mask, mx.nd.NDArray, "an NDArray")
    if dtype not in map(np.dtype, ("float16", "float32", "float64")):
        raise checks.refusal("dtype", "float16, float32 or float64", dtype)
    with mx.autograd.pause():
        ones = _like(mx.nd.ones(_sizes(shape), mask.ctx, dtype), isinstance(mask, mx.np.ndarray))
        return operators.on_arrays("DropblockDoMask", [ones, mask], {"normalize": "none"})


def pack_mask(array: Any) -> Any:
    """Return the packed mask for an NDArray or a NumPy array of 0 and 1, where 1 means kept.

    The work is done on the array's context. The call waits until the array has been computed, in
    order to check its values.
    """
    is_numpy = isinstance(array, mx.np.ndarray)
    if isinstance(array, np.ndarray):
        array, is_numpy = mx.nd.array(array, dtype="float64"), mx.is_np_array()
    checks.instance("array", array, mx.nd.NDArray, "an NDArray or a NumPy array")
    if array.size == 0:
        return _like(mx.nd.empty((0,), array.ctx, "uint8"), is_numpy)
    with mx.autograd.pause():
        cells = array.as_nd_ndarray().reshape(-1)
        kept = mx.nd.cast(cells == 1, "float32")
        if (kept + mx.nd.cast(cells == 0, "float32")).min() == 0:
            values = cells.asnumpy()
            stray = values[(values != 0) & (values != 1)][0]
            raise checks.refusal("each cell of array", "0 or 1", float(stray))
        bits = mx.nd.zeros((8 * _mask_bytes(array.size),), array.ctx)
        bits[: array.size] = kept
        weights = mx.nd.array([[1 << bit for bit in range(8)]], array.ctx)
        return _like(mx.nd.cast((bits.reshape(-1, 8) * weights).sum(axis=1), "uint8"), is_numpy)
