"""A private stream of masks, for code that runs its own backward pass."""

from __future__ import annotations

import os
import secrets
from dataclasses import dataclass
from typing import Any, Sequence

import mxnet as mx

from .._runtime import checks, documents
from .._runtime.library import native
from . import operators

_SEED_VARIABLE = "MXNET_DROPBLOCK_SEED"


@dataclass(frozen=True, repr=False)
class _Reserve:
    """The mask and the scales of one call."""

    state: Any
    shape: tuple[int, ...]
    per_sample: bool


class DropBlockStates:
    """Applies DropBlock from a stream of masks that nothing else draws from.

    Instances share no state, so different threads can each use their own instance.

    Parameters
    ----------
    seed : int, optional
        The seed of the stream, from 0 to 2**64 - 1. By default it comes from the environment
        variable ``MXNET_DROPBLOCK_SEED``, or from the system's entropy if that is not set.
    """

    def __init__(self, seed: int | None = None) -> None:
        if seed is None and os.environ.get(_SEED_VARIABLE):
            text = os.environ[_SEED_VARIABLE]
            seed = checks.from_text(_SEED_VARIABLE, text, checks.LARGEST_SEED)
        self._seed = secrets.randbits(64) if seed is None else checks.seed(seed)
        self._calls = 0

    def forward(
        self,
        x: Any,
        p: float = operators.DEFAULT_P,
        block_size: int | Sequence[int] = operators.DEFAULT_BLOCK_SIZE,
        *,
        keep_prob: float | None = None,
        axes: Sequence[int] = (),
        layout: str | None = None,
        normalize: str = "batch",
        calibrate: bool = True,
        sample_offset: int = 0,
        edges: str = "inside",
        block_fraction: float | Sequence[float] | None = None,
        count: int | None = None,
    ) -> tuple[Any, Any]:
        """Drop blocks from `x` with the stream's next mask, whether or not MXNet is training.

        The arguments are those of ``mx.nd.GPUDropblock``. A rate of 0 uses up no mask.

        Returns
        -------
        reserve
            The object to pass to `backward`. It holds the mask, as one bit per cell, and the
            scales.
        y : NDArray
            The result, which has the shape and type of `x`.
        """
        checks.instance("x", x, mx.nd.NDArray, "an NDArray")
        rate = operators.rate_attribute(p, keep_prob, count)
        operators.warn_of_none(normalize=normalize, calibrate=calibrate)
        attributes = dict(
            rate,
            **operators.block_attribute(block_size, block_fraction),
            edges=edges,
            axes=axes,
            layout=layout,
            normalize=normalize,
            calibrate=calibrate,
            sample_offset=sample_offset,
            seed=native.DropblockSequenceKey(self._seed, self._calls),
            mode="always",
            output_state=True,
        )
        y, state = operators.on_arrays("GPUDropblock", [x], attributes)
        if 0 not in (rate.get("p"), count):
            self._calls += 1
        return _Reserve(state.detach(), x.shape, normalize == "sample"), y

    def backward(self, gy: Any, reserve: Any) -> Any:
        """Return the gradient of `x` for the `forward` call that returned `reserve`.

        `gy` is the gradient of that call's result.
        """
        checks.instance("gy", gy, mx.nd.NDArray, "an NDArray")
        checks.instance("reserve", reserve, _Reserve, "the first result of forward")
        if gy.shape != reserve.shape:
            raise checks.refusal("gy's shape", f"{reserve.shape}, as in forward", gy.shape)
        if gy.ctx != reserve.state.ctx:
            raise checks.refusal("gy's context", f"{reserve.state.ctx}, as in forward", gy.ctx)
        inputs, attributes = [gy, reserve.state], {"per_sample": reserve.per_sample}
        with mx.autograd.pause():
            return operators.on_arrays("_backward_GPUDropblock", inputs, attributes)

    def get_state(self) -> dict[str, Any]:
        """Return the stream's seed and its count of masks, as a dictionary that JSON can store."""
        return documents.make("stream", seed=self._seed, calls=self._calls)

    def set_state(self, state: dict[str, Any]) -> None:
        """Continue the stream from a state that `get_state` returned, on any instance."""
        seed, calls = documents.read("stream", state, "seed", "calls")
        self._seed, self._calls = checks.seed(seed), checks.integer("calls", calls)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with seed {self._seed}, after {self._calls} masks>"
