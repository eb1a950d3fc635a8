"""The Gluon layer."""

from __future__ import annotations

import itertools
import numbers
from typing import Any, Sequence

import mxnet as mx
import numpy as np

from ._rate import Rate


class _Default(float):
    """A default that can be told from the same number given by the caller."""


_DEFAULT_P = _Default(0.1)
_serial_numbers = itertools.count()


def _fraction(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) <= 1:
        raise ValueError(f"DropBlock: {name} must be a number from 0 to 1, got {value!r}")
    return float(value)


class DropBlock(mx.gluon.HybridBlock):
    """Zeroes random contiguous regions of each feature map, and scales up the rest.

    From Ghiasi, Lin and Le, "DropBlock: A regularization method for convolutional networks",
    NeurIPS 2018. The layer is never told a shape, and adds nothing to checkpoints.

    Parameters
    ----------
    p : float, default 0.1
        The expected fraction of cells dropped, 0 to 1. Assigning ``layer.p`` takes effect at the
        next call, also inside a hybridized network.
    block_size : int or tuple of int, default 7
        The size of a block, or one size per spatial axis. Clipped to the map.
    mode : {'training', 'always'}, default 'training'
        Whether to drop only in training mode, or always.
    keep_prob : float, optional
        ``1 - p``. Give at most one of the two.
    axes : tuple of int, default ()
        Axes of the input along which one mask is shared.
    layout : {'NCW', 'NCHW', 'NCDHW', 'NWC', 'NHWC', 'NDHWC'}, optional
        The order of the input's axes. By default channels come first.
    normalize : {'batch', 'sample', 'expected', 'none'}, default 'batch'
        Scale by cells / kept cells of the tensor or of each sample, by ``1 / (1 - p)``, or not.
    calibrate : bool, default True
        False takes the paper's formula, which ignores overlap and drops less than `p`.


    Inputs:
        - **data**: float16, float32 or float64, of 3, 4 or 5 dimensions.

    Outputs:
        - **out**: of the same shape and type as `data`.
    """

    def __init__(
        self,
        p: float = _DEFAULT_P,
        block_size: int | Sequence[int] = 7,
        mode: str = "training",
        *,
        keep_prob: float | None = None,
        axes: Sequence[int] = (),
        layout: str | None = None,
        normalize: str = "batch",
        calibrate: bool = True,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix=prefix, params=params)
        if keep_prob is not None:
            if p is not _DEFAULT_P:
                raise ValueError(
                    f"DropBlock: give p or keep_prob, not both; got p={p!r} and "
                    f"keep_prob={keep_prob!r}"
                )
            p = 1 - _fraction("keep_prob", keep_prob)
        options = {
            "block_size": block_size,
            "mode": mode,
            "axes": axes,
            "layout": layout,
            "normalize": normalize,
            "calibrate": calibrate,
        }
        try:
            checked = mx.sym.GPUDropblock(name="check", **options)
        except mx.MXNetError as error:
            raise ValueError("DropBlock:" + str(error).partition("GPUDropblock:")[2]) from None
        self._options = checked.list_attr()

        # Layers may be given the same prefix, but their rates need different names.
        name = self.prefix + ("rate" if prefix is None else f"rate{next(_serial_numbers)}")
        # Not through Block.__setattr__, which would register the rate for checkpoints.
        self._rate: Rate
        object.__setattr__(self, "_rate", Rate(name, 0.0))
        self.params.update({name: self._rate})
        self.p = p

    @property
    def p(self) -> float:
        """The expected fraction of cells dropped."""
        return self._p

    @p.setter
    def p(self, value: float) -> None:
        self._p = _fraction("p", value)
        self._rate.assign(float(np.float32(self._p)))

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        rate = self._rate
        if F is mx.sym:
            options = {**self._options, "rate": rate.var(), "use_rate": True}
            # MXNet cannot differentiate a foreach, while_loop or cond that holds auxiliary states.
            if "__subgraph_name__" in mx.AttrScope._current.value.get(None):
                options["auxiliary_rate"] = False
            return F.GPUDropblock(x, name="fwd", **options)
        # A high `p` would earn the operator's warning, which is not meant for this layer's users.
        amount = {"p": rate.value} if rate.value <= 0.5 else {"keep_prob": 1 - rate.value}
        return F.GPUDropblock(x, **amount, **self._options)

    def _alias(self) -> str:
        return "dropblock"

    def __repr__(self) -> str:
        defaults = DropBlock.__init__.__kwdefaults__ or {}
        shown = [f"p={self.p:g}", f"block_size={self._options['block_size']}"]
        for name, default in {"mode": "training", **defaults}.items():
            if self._options.get(name, str(default)) != str(default):
                shown.append(f"{name}={self._options[name]}")
        return f"{type(self).__name__}({', '.join(shown)})"
