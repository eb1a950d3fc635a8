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

    Instances share nothing, so each can be used from a thread of its own.

    Parameters
    ----------
    seed : int, optional
        0 to 2**64 - 1. By default it is ``MXNET_DROPBLOCK_SEED``, or else the system's entropy.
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
        """Drop blocks with the stream's next mask, whatever MXNet's mode is.

        The arguments are those of ``mx.nd.GPUDropblock``. A rate of 0 uses up no mask.

        Returns
        -------
        reserve
            What `backward` needs: a bit per cell, and the scales.
        y : NDArray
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
        self._calls += 0 not in (rate.get("p"), count)
        return _Reserve(state.detach(), x.shape, normalize == "sample"), y

    def backward(self, gy: Any, reserve: Any) -> Any:
        """The gradient of the input of the `forward` call that returned `reserve`."""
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
        """The stream's seed and place, as a dictionary that can be saved as JSON."""
        return documents.make("stream", seed=self._seed, calls=self._calls)

    def set_state(self, state: dict[str, Any]) -> None:
        """Carry on from where `get_state` was called, on this or another instance."""
        seed, calls = documents.read("stream", state, "seed", "calls")
        self._seed, self._calls = checks.seed(seed), checks.integer("calls", calls)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} with seed {self._seed}, after {self._calls} masks>"
