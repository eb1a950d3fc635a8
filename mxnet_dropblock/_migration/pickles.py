"""Converts the objects in old pickles into today's objects.

In the first release, a layer, its schedule and a SymbolBlock that contained the layer shared hidden
parameters. Today they share a Record or a Share instead. They may be unpickled in any order, so
each hidden parameter makes its Record or Share once, for whichever of them asks first.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import mxnet as mx
import numpy as np
from mxnet.gluon.block import _common_prefix

from .._gluon import blocks, shortcuts, splicing
from .._gluon.layer import DropBlock
from .._graph import records
from .._graph.graph import Graph
from .._ops import operators
from .._passes import following
from .._passes.rate_inputs import settings_of
from .._rates import clocks
from .._rates.ramps import Ramp
from .._rates.schedules import Schedule
from .._runtime.threads import key_of
from . import children
from .parameters import SETTING_NAME, HiddenParameter
from .symbols import drop_settings

_made_ramps: weakref.WeakSet[Ramp] = weakref.WeakSet()


class OldRecord(records.Record):
    """A record of the second or third release. It becomes a Record when its state is restored."""

    def __setstate__(self, old: Any) -> None:
        self.__class__ = records.Record  # type: ignore[assignment]
        attributes = {name: old[name] for name in records._COPIED if name in old}
        records.Record.__setstate__(self, (attributes, old["settings"], old["progress"]))
        if self.settings.ramp:
            self.assign_schedule(Ramp(self.settings.ramp), self.settings.ramp)
            _made_ramps.add(self.settings.schedule)


class SteppingUpdate(clocks.Followers):
    """The object that replaced ``_update`` in a Trainer which schedules followed.

    `_convert_trainer` turns it into the Trainer's `Followers`, once the Trainer has been restored.
    """

    def __setstate__(self, state: Any) -> None:
        old, gradients = state
        new = {"_trainer": old["_trainer"], "_schedules": old["schedules"], "_token": old["token"]}
        super().__setstate__((new, gradients))


class Number(HiddenParameter):
    """The hidden parameter that held a layer's rate or a schedule's share."""

    value: float

    @functools.cached_property
    def share(self) -> records.Share:
        return records.Share(self.value)

    @functools.cached_property
    def record(self) -> records.Record:
        return records.Record()


class Counter(HiddenParameter):
    """The hidden parameter that held a seeded layer's count of calls."""

    def progress(self) -> records.Progress:
        calls, replicas = dict(enumerate(self._calls)), {}
        for ctx, array in self._arrays.items():
            digits = array.asnumpy()[:6].astype(np.uint8)
            calls[self._replicas[ctx]] = int.from_bytes(digits.tobytes(), "little")
            replicas[key_of(ctx)] = self._replicas[ctx]
        return records.Progress(0, calls, replicas, list(map(key_of, self._ctx_list or ())))


def _record_of(settings: dict[str, Any], attributes: dict[str, str]) -> records.Record:
    rate: Number = settings["rate"]
    record = rate.record
    if not record.is_added:
        record.take_arguments(operators.read_arguments(attributes))
        record.assign(p=following.as_given(rate.value), applied_p=rate.value)
        record.prefix = rate.name[: -len("rate")]
        # The pickle does not say whether the layer was added. True lets remove_dropblock work.
        record.is_added = True
        if "share" in settings:
            record.assign(share=settings["share"].share)
        if "counter" in settings:
            record.is_sequence, record.progress = True, settings["counter"].progress()
    return record


def _convert_layer(layer: Any) -> None:
    state = vars(layer)
    record = _record_of(state.pop("_settings"), state.pop("_options"))
    record.assign(p=state.pop("_p"), schedule=state.pop("_schedule"))
    record.prefix = layer.prefix
    del state["_seed"]
    layer._hold(record)


def _convert_symbol_block(block: Any) -> None:
    parameters, graph = block._params._params, Graph.of(block._cached_graph[1])
    chosen = set()
    for node in graph.dropblock_nodes():
        found = {key: parameters.get(each.name) for key, each in settings_of(node).items()}
        if isinstance(found.get("rate"), Number):
            record = _record_of(found, node.attrs)
            following.follow(node, record)
            node.attrs.update(operators.layer_attributes(record))
            chosen.add(node)
    drop_settings(graph, chosen)
    symbol = graph.to_symbol()
    block._clear_cached_op()
    block._cached_graph = block._cached_graph[0], symbol
    for name in parameters.keys() - set(symbol.list_inputs()):
        del parameters[name]
    start = len(_common_prefix(list(parameters)))
    block._reg_params = {name[start:]: each for name, each in parameters.items()}


class Spliced:
    """Stands in for the first release's mixins, and says which splice replaces them.

    In that release, a block with an added layer got a subclass that was made with such a mixin.
    """

    splice: Any = splicing.Splice


class DroppedIdentity(Spliced):
    splice = staticmethod(functools.partial(shortcuts.OnInput, readers=["bn1"]))


def blank_block(mixin: type[Spliced], kind: type) -> Any:
    block: Any = object.__new__(kind)
    vars(block)["_was_spliced"] = mixin
    return block


def _share_ramps(net: Any) -> None:
    """Makes a net's added layers share one Ramp for each length of ramp.

    `OldRecord` makes a Ramp for each record, but today the layers from one call of `add_dropblock`
    hold the same Ramp.
    """
    first: dict[int | None, Ramp] = {}
    for record in (each for _, block in blocks.walk(net) for each in blocks.own_records(block)):
        schedule, ramp = record.settings.schedule, record.settings.ramp
        if record.is_added and ramp and schedule in _made_ramps:
            record.assign_schedule(first.setdefault(ramp, schedule), ramp)


def _convert_block(block: Any) -> None:
    state = vars(block)
    if isinstance(block, mx.gluon.SymbolBlock):
        if any(isinstance(each, Number) for each in block._params.values()):
            _convert_symbol_block(block)
    elif state.get("_cached_graph") and any(
        map(SETTING_NAME.search, block._cached_graph[1].list_inputs())
    ):
        block._clear_cached_op()
    state.pop("_offered_rate", None)
    if isinstance(block, DropBlock) and "_settings" in state:
        _convert_layer(block)
    behind = state.pop("_was_spliced", None)
    if behind:
        del block._children["dropblock"]
    children.splice_children(block)
    if behind:
        behind.splice(block, state.pop("dropblock"))
    if "_dropblock_hosts" in state:  # add_dropblock was called on this block.
        _share_ramps(block)


def _convert_schedule(schedule: Any) -> None:
    if isinstance(schedule._share, Number):
        schedule._share, schedule._has_moved = schedule._share.share, schedule._position > 0


def _convert_trainer(trainer: Any) -> None:
    if isinstance(vars(trainer).get("_update"), SteppingUpdate):
        followers = vars(trainer)[clocks.FOLLOWERS] = vars(trainer).pop("_update")
        followers.__class__ = clocks.Followers


def _convert_once_restored(kind: Any, convert: Any) -> None:
    def restore(self: Any, state: Any) -> None:
        inherited = getattr(super(kind, self), "__setstate__", None)
        attributes, slots = state if isinstance(state, tuple) and not inherited else (state, {})
        inherited(state) if inherited else vars(self).update(attributes or {})
        for name, value in slots.items():
            setattr(self, name, value)
        convert(self)

    kind.__setstate__ = restore


def convert_from_now_on() -> None:
    """Makes each Gluon block, Trainer and schedule convert itself when it is unpickled.

    It is enough to call this when a pickle imports its first old module. That happens before any
    object which holds an instance of an old class is restored.
    """
    _convert_once_restored(mx.gluon.Block, _convert_block)
    _convert_once_restored(mx.gluon.Trainer, _convert_trainer)
    _convert_once_restored(Schedule, _convert_schedule)
