"""The Gluon layer."""

from __future__ import annotations

import itertools
import re
from typing import Any, Sequence

import mxnet as mx
import numpy as np

from . import _checks, _operators, _replicas
from ._schedules import Schedule
from ._settings import SETTING_NAME, Counter, Number

_serial_numbers = itertools.count()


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
    seed : int, optional
        0 to 2**64 - 1. Each call that drops then takes the next mask of a sequence that the seed
        fixes, so give each layer its own. Without it, ``mx.random.seed`` governs.
    schedule : Schedule, optional
        Sets the share of `p` that is dropped. Many layers may hold one schedule.


    Inputs:
        - **data**: float16, float32 or float64, of 3, 4 or 5 dimensions.

    Outputs:
        - **out**: of the same shape and type as `data`.
    """

    def __init__(
        self,
        p: float = _checks.DEFAULT_P,
        block_size: int | Sequence[int] = 7,
        mode: str = "training",
        *,
        keep_prob: float | None = None,
        axes: Sequence[int] = (),
        layout: str | None = None,
        normalize: str = "batch",
        calibrate: bool = True,
        seed: int | None = None,
        schedule: Schedule | None = None,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix=prefix, params=params)
        if schedule is not None:
            _checks.instance("schedule", schedule, Schedule, "a Schedule")
        self._schedule = schedule
        self._seed = None if seed is None else _checks.seed(seed)
        options = {
            "block_size": block_size,
            "mode": mode,
            "axes": axes,
            "layout": layout,
            "normalize": normalize,
            "calibrate": calibrate,
        }
        if seed is not None:
            options["seed"] = self._seed
        self._options = _operators.checked_attributes(options)

        # Layers may be given the same prefix, but their settings need different names.
        stem = self.prefix
        if prefix is not None or not SETTING_NAME.search(f"{stem}rate"):
            stem += f"dropblock{next(_serial_numbers)}_"
        settings: dict[str, Any] = {"rate": Number(f"{stem}rate")}
        if schedule is not None:
            settings["share"] = schedule._share
        if seed is not None:
            settings["counter"] = Counter(f"{stem}counter")
        self._settings = settings  # as attributes, they would go into checkpoints
        self.p = _checks.rate(p, keep_prob)

    @property
    def p(self) -> float:
        """The expected fraction of cells dropped; with a schedule, at its full share."""
        return self._p

    @p.setter
    def p(self, value: float) -> None:
        self._p = _checks.fraction("p", value)
        self._settings["rate"].assign(self._p)

    @property
    def seed(self) -> int | None:
        """The seed of the layer's sequence of masks, or None."""
        return self._seed

    @property
    def schedule(self) -> Schedule | None:
        """The schedule that the layer holds, or None."""
        return self._schedule

    @property
    def _counter(self) -> Counter | None:
        return self._settings.get("counter")

    def collect_params(self, select: str | None = None) -> Any:
        parameters = super().collect_params(select)
        for setting in self._settings.values():
            if not select or re.match(select, setting.name):
                # Block.load gives a block the name it was saved with, and its parameters follow.
                key = setting.name.replace(self.prefix.rstrip("_"), self.name.rstrip("_"), 1)
                parameters.update({key: setting})
        return parameters

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        return self._on_symbol(x) if F is mx.sym else self._on_array(x)

    def _on_symbol(self, x: Any) -> Any:
        inputs = {"data": x, **{name: setting.var() for name, setting in self._settings.items()}}
        attributes = {**self._options, **{f"use_{name}": True for name in self._settings}}
        # MXNet cannot differentiate a foreach, while_loop or cond that holds auxiliary states.
        if "__subgraph_name__" in mx.AttrScope._current.value.get(None):
            attributes["auxiliary_rate"] = False
        return _operators.on_symbols("GPUDropblock", inputs, attributes, "fwd")

    def _on_array(self, x: Any) -> Any:
        _replicas.join_early(self._settings["rate"]._trainer)
        rate = self._settings["rate"].value
        if self._schedule:
            rate = float(np.float32(rate * self._schedule.share))  # as the operator would
        inputs, attributes = [x], {**self._options, **_operators.amount(rate)}
        if self._counter:
            inputs.append(self._counter.array_on(x.ctx))
            attributes["use_counter"] = True
        return _operators.on_arrays("GPUDropblock", inputs, attributes)

    def _alias(self) -> str:
        return "dropblock"

    def __repr__(self) -> str:
        defaults = DropBlock.__init__.__kwdefaults__ or {}
        values = {**self._options, "schedule": str(self._schedule)}
        shown = [f"p={self.p:g}", f"block_size={values['block_size']}"]
        for name, default in {"mode": "training", **defaults}.items():
            if values.get(name, str(default)) != str(default):
                shown.append(f"{name}={values[name]}")
        return f"{type(self).__name__}({', '.join(shown)})"
