"""The Gluon layer."""

from __future__ import annotations

import copy
import weakref
from typing import Any, Sequence

import mxnet as mx

from .._graph import records
from .._ops import operators
from .._rates.ramps import Ramp
from .._rates.schedules import Schedule
from .._runtime import checks, registry, threads, workers
from .._runtime.library import WHY_PORTABLE
from .._runtime.schemas import DROPBLOCK
from . import calls, idling, trainers

_FIXED = ("axes", "layout", "normalize", "calibrate", "seed", "edges", "block_fraction", "count")


def _fixed(name: str) -> Any:
    """Returns a read-only property for an argument that cannot change once a layer is made."""

    def read(layer: DropBlock) -> Any:
        return layer._record.options.get(name, DROPBLOCK.value({}, name))

    def refuse(layer: DropBlock, value: Any) -> None:
        raise AttributeError(
            f"{name} is fixed once a layer is made, got {value!r}; make a new layer"
        )

    return property(read, refuse, doc=f"The layer's `{name}`, which can only be read.")


def schedule_for(ramp: Any, schedule: Any, count: int | None) -> Schedule | None:
    """Checks these arguments of a layer, and returns the schedule that they give it, if any."""
    checks.alone("ramp", ramp, schedule=schedule)
    if schedule is not None:
        checks.instance("schedule", schedule, Schedule, "a Schedule")
    steps = ramp is not None and checks.integer("ramp", ramp)
    checks.alone("count", count, ramp=steps or None, schedule=schedule)
    return Ramp(steps) if steps else schedule


def _ramp_of(schedule: Schedule | None, ramp: Any) -> int | None:
    """Returns the value for a layer's `ramp`. With ``ramp=0``, that is 0 and there is no Ramp."""
    return schedule.steps if isinstance(schedule, Ramp) else None if ramp is None else 0


class DropBlock(mx.gluon.HybridBlock):
    """Zeroes random contiguous regions of each feature map, and scales up the rest.

    The method is from Ghiasi, Lin and Le, "DropBlock: A regularization method for convolutional
    networks", NeurIPS 2018. The layer has no parameters, and you need not tell it a shape.

    You can assign `p`, `keep_prob`, `block_size`, `mode`, `ramp` and `schedule` at any time. The
    new value takes effect at the next call, even inside a hybridized network, a ``SymbolBlock``, a
    Module or an executor.

    Parameters
    ----------
    p : float, default 0.1
        The expected fraction of cells that are dropped, from 0 to 1.
    block_size : int or tuple of int, default 7
        The size of a block, or one size per spatial axis. A block that is larger than the feature
        map is clipped to the map.
    mode : {'training', 'always'}, default 'training'
        Whether to drop only in training mode, or always.
    keep_prob : float, optional
        The expected fraction of cells that are kept, which is ``1 - p``. Give `p` or `keep_prob`,
        but not both.
    axes : tuple of int, default ()
        The axes of the input along which one mask is shared.
    layout : {'NCW', 'NCHW', 'NCDHW', 'NWC', 'NHWC', 'NDHWC'}, optional
        The order of the input's axes. By default channels come first.
    normalize : {'batch', 'sample', 'expected', 'none'}, default 'batch'
        How the kept cells are scaled up. 'batch' multiplies them by the number of all cells over
        the number of kept cells, counted in the whole tensor. 'sample' counts in each sample
        separately. 'expected' multiplies by ``1 / (1 - p)``, and 'none' does not scale.
    calibrate : bool, default True
        Whether to allow for the overlap of blocks, so that the expected fraction dropped is `p`.
        False uses the paper's formula, which ignores overlap and so drops less than `p`.
    seed : int, optional
        A number from 0 to 2**64 - 1 that fixes a sequence of masks. Each call that drops takes the
        next mask of the sequence, so give each layer a different seed. Without a seed, the masks
        depend on ``mx.random.seed``.
    ramp : int, optional
        The rate rises evenly from 0 to `p` over this many steps of the Trainer or Module that
        trains the net. The layer's `schedule` is then a `LinearSchedule` that steps itself. With
        ``ramp=0`` the rate is constant.
    schedule : Schedule, optional
        A schedule that sets what share of `p` is dropped as training goes on. Give it in place of
        `ramp`. Many layers can use the same schedule.
    edges : {'inside', 'centered', 'uniform'}, default 'inside'
        Where blocks may fall. With 'inside' a block lies wholly in the feature map, with 'centered'
        its centre lies in the map, and with 'uniform' it only has to overlap the map.
    block_fraction : float or tuple of float, optional
        The size of a block as a fraction of the feature map's size, or one fraction per spatial
        axis. Give it in place of `block_size`.
    count : int, optional
        The exact number of blocks to drop from each channel of each sample. Give it in place of
        `p`. It cannot be combined with a ramp, a schedule or ``normalize='expected'``.


    Inputs:
        - **data**: a tensor of float16, float32 or float64, with 3, 4 or 5 dimensions.

    Outputs:
        - **out**: a tensor of the same shape and type as `data`.
    """

    def __init__(
        self,
        p: float = checks.DEFAULT_P,
        block_size: int | Sequence[int] = checks.DEFAULT_BLOCK_SIZE,
        mode: str = "training",
        *,
        keep_prob: float | None = None,
        axes: Sequence[int] = (),
        layout: str | None = None,
        normalize: str = "batch",
        calibrate: bool = True,
        seed: int | None = None,
        ramp: int | None = None,
        schedule: Schedule | None = None,
        edges: str = "inside",
        block_fraction: float | Sequence[float] | None = None,
        count: int | None = None,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        super().__init__(prefix=prefix, params=params)
        schedule = schedule_for(ramp, schedule, count)
        checks.alone("count", count, p=p, keep_prob=keep_prob)
        given = {
            **operators.block_attribute(block_size, block_fraction),
            "edges": edges,
            "count": count,
            "mode": mode,
            "axes": axes,
            "layout": layout,
            "normalize": normalize,
            "calibrate": calibrate,
            "seed": None if seed is None else checks.seed(seed),
        }
        operators.warn_of_none(mode=mode, normalize=normalize, calibrate=calibrate)
        p, record = checks.rate(p, keep_prob) if count is None else 0.0, records.Record()
        record.take_arguments(operators.checked_arguments(given))
        record.assign(p=p, applied_p=records.to_float32(p))
        record.assign_schedule(schedule, _ramp_of(schedule, ramp))
        record.is_sequence, record.prefix = seed is not None, self.prefix
        self._hold(record)
        workers.process.join_early()

    def _hold(self, record: records.Record) -> None:
        self._record, record.layer = record, weakref.ref(self)

    def _assign(self, **changes: Any) -> None:
        self._record.assign(**changes)
        self._record.is_assigned = True

    def _assign_argument(self, name: str, value: Any) -> None:
        """Assigns an argument, after the operator has checked it with the other arguments."""
        if name == "block_size" and self.block_fraction:
            raise checks.refusal(
                name, f"left unset in a layer with block_fraction={self.block_fraction}", value
            )
        operators.warn_of_none(**{name: value})
        checked = operators.checked_arguments({**self._record.options, name: value})
        sizes, layout = checked.get("block_size"), self.layout
        if layout and isinstance(sizes, tuple) and len(sizes) not in (1, len(layout) - 2):
            raise checks.refusal(name, f"one size, or one for each spatial axis of {layout}", value)
        self._assign(**{name: checked[name]})

    @property
    def p(self) -> float | None:
        """The expected fraction of cells dropped, once any ramp or schedule has fully risen.

        It is None in a layer that has a `count`.
        """
        return None if self._record.is_counted else self._record.settings.p

    @p.setter
    def p(self, value: float) -> None:
        checks.alone("count", self.count, p=value)
        p, revision = checks.fraction("p", value), self._record.settings.revision + 1
        self._assign(p=p, applied_p=records.to_float32(p), revision=revision, scheduled_p=None)

    @property
    def keep_prob(self) -> float | None:
        """The expected fraction of cells kept, ``1 - p``, or None in a layer with a `count`."""
        return None if self.p is None else 1 - self.p

    @keep_prob.setter
    def keep_prob(self, value: float) -> None:
        checks.alone("count", self.count, keep_prob=value)
        self.p = 1 - checks.fraction("keep_prob", value)

    @property
    def block_size(self) -> int | Sequence[int] | None:
        """The size of a block, or one size per spatial axis.

        It is None in a layer that has a `block_fraction`.
        """
        return self._record.settings.block_size

    @block_size.setter
    def block_size(self, value: int | Sequence[int]) -> None:
        self._assign_argument("block_size", value)

    @property
    def mode(self) -> str:
        """When the layer drops: 'training' means only in training, and 'always' in any mode."""
        return self._record.settings.mode

    @mode.setter
    def mode(self, value: str) -> None:
        self._assign_argument("mode", value)

    @property
    def schedule(self) -> Schedule | None:
        """The layer's schedule, or None. With a ramp, this is the schedule that runs the ramp."""
        schedule: Schedule | None = self._record.settings.schedule
        if isinstance(schedule, Ramp):
            trainers.find_for([schedule], is_training=False)
        return schedule

    @schedule.setter
    def schedule(self, value: Schedule | None) -> None:
        if value is not None and not isinstance(value, Schedule):
            raise checks.refusal("schedule", "a Schedule or None", value)
        self._replace_schedule(schedule_for(None, value, self.count), None)

    @property
    def ramp(self) -> int | None:
        """The number of steps over which the rate rises, or None if the layer has no ramp."""
        return self._record.settings.ramp

    @ramp.setter
    def ramp(self, value: int | None) -> None:
        old = self.schedule
        other = None if isinstance(old, Ramp) else old
        new = schedule_for(value, other, self.count)
        if isinstance(new, Ramp) and isinstance(old, Ramp):
            new.carry_on_from(old)
        self._replace_schedule(new, value)

    def _replace_schedule(self, schedule: Schedule | None, ramp: int | None) -> None:
        # If a graph was written part of the way up a schedule, its loaded layer has the rate of
        # that moment as its p. A new schedule or ramp should rise to the full p again.
        scheduled_p = self._record.settings.scheduled_p
        if scheduled_p is not None and (schedule or ramp is not None):
            self.p = scheduled_p
        self._record.assign_schedule(schedule, _ramp_of(schedule, ramp))
        self._record.is_assigned = True

    @property
    def rate(self) -> float | None:
        """The fraction that the next call drops, which is `p` times the schedule's share.

        It is None in a layer that has a `count`.
        """
        p, schedule = self.p, self.schedule
        is_sampling = (
            self.mode == "always" and isinstance(schedule, Ramp) and schedule.is_progress_unknown
        )
        if p is None or not schedule or (is_sampling and not schedule.position):
            return p
        return p * schedule.share

    axes, layout, normalize, calibrate, seed, edges, block_fraction, count = map(_fixed, _FIXED)

    def hybrid_forward(self, F: Any, x: Any) -> Any:
        if F is not mx.sym:
            return self._on_array(x)
        attributes = operators.layer_attributes(self._record)
        output = operators.on_symbols("GPUDropblock", {"data": x}, attributes, "fwd")
        self._record.keep_for_node(bool(WHY_PORTABLE))
        return output

    def _on_array(self, x: Any) -> Any:
        record = self._record
        if idling.skips_call(record, x):
            return registry.invoke("_copy", [x], {})  # The caller may write into the result.
        calls.announce([record], x.ctx, mx.autograd.is_training(), mx.autograd.is_recording())
        y = operators.on_layer(record, x)
        idling.note_input(record, x)
        return y

    def __copy__(self) -> DropBlock:
        twin = object.__new__(type(self))
        twin.__dict__ = dict(vars(self))
        twin._clear_cached_op()
        twin._hold(copy.copy(self._record))
        return twin

    def __setstate__(self, state: dict[str, Any]) -> None:
        inherited = getattr(super(), "__setstate__", None)  # A mixin or _migration may add one.
        inherited(state) if inherited else self.__dict__.update(state)
        self._hold(self._record)

    def _alias(self) -> str:
        return "dropblock"

    def __repr__(self) -> str:
        shown = [] if self.p is None else [f"p={self.p:g}"]
        shown += [f"block_size={self.block_size}"] if self.block_size else []
        for name in ("mode", *_FIXED, "schedule" if self.ramp is None else "ramp"):
            if getattr(self, name) != DROPBLOCK.value({}, name):
                value = getattr(self, name)
                shown.append(f"{name}={value!r}" if name == "schedule" else f"{name}={value}")
        if self.schedule:
            shown.append(f"rate={self.rate:.4g}")
        return f"{type(self).__name__}({', '.join(shown)})"


def record_of(layer: DropBlock) -> records.Record:
    """Returns the layer's record. Pickles fix the attribute's name, so other folders use this."""
    return layer._record


def layer_of(record: records.Record) -> DropBlock:
    """Returns a record's layer, and makes the layer anew if only a graph still has the record."""
    with threads.lock:
        layer: DropBlock | None = record.layer()
        if layer is None:
            layer = DropBlock.__new__(DropBlock)
            mx.gluon.HybridBlock.__init__(layer, prefix=record.prefix)
            layer._hold(record)
        return layer
