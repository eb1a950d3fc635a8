"""Opens pickles of the first release, as today's objects.

A layer, its schedule and a SymbolBlock over it shared hidden parameters, and may be unpickled in
any order. So each of those parameters makes its successor once, for whichever asks first.
"""

from __future__ import annotations

import functools
from typing import Any

import mxnet as mx
import numpy as np

from .._gluon import splicing, symbol_blocks
from .._gluon.layer import DropBlock
from .._gluon.rate_input import Setting
from .._graph import following
from .._graph.graph import Graph
from .._graph.rate_inputs import SETTING_NAME, drop_settings, settings_of
from .._networks import resnets
from .._ops import operators
from .._runtime import records

__all__ = ["DropBlock"]  # for _layer.py, since a layer alone must bring the conversion too


class Number(Setting):
    """A layer's rate or a schedule's share. It lives on in a pickled Trainer, as a placeholder."""

    value: float

    @functools.cached_property
    def share(self) -> records.Share:
        return records.Share(self.value)

    @functools.cached_property
    def record(self) -> records.Record:
        return records.Record()


class Counter(Setting):
    """A seeded layer's count of calls."""

    def progress(self) -> records.Progress:
        calls, replicas = dict(enumerate(self._calls)), {}
        for ctx, array in self._arrays.items():
            digits = array.asnumpy()[:6].astype(np.uint8)
            calls[self._replicas[ctx]] = int.from_bytes(digits.tobytes(), "little")
            replicas[records.key_of(ctx)] = self._replicas[ctx]
        return records.Progress(0, calls, replicas, list(map(records.key_of, self._ctx_list or ())))


def _record_of(settings: dict[str, Any], attributes: dict[str, str]) -> records.Record:
    rate: Number = settings["rate"]
    record = rate.record
    if not record.legacy_stem:
        record.take_arguments(operators.read_arguments(attributes))
        record.assign(p=following.as_given(rate.value), applied_p=rate.value)
        record.prefix = record.legacy_stem = rate.name[: -len("rate")]
        record.is_added = True  # unknown; this lets remove_dropblock work on such a net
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
    drop_settings(graph, chosen.__contains__)
    symbol_blocks.set_graph(block, graph)


class _Spliced:
    """A block with a layer was an instance of a subclass, made with one of these."""

    splice: Any = splicing.Splice


class _DroppedIdentity(_Spliced):
    splice = staticmethod(resnets.splice_shortcut_of_v2)


def _blank(mixin: type[_Spliced], kind: type) -> Any:
    block: Any = object.__new__(kind)
    vars(block)["_was_spliced"] = mixin
    return block


def _convert_block(block: Any) -> None:
    """For any block, once its state is restored."""
    state = vars(block)
    if isinstance(block, mx.gluon.SymbolBlock):
        if any(isinstance(each, Number) for each in block._params.values()):
            _convert_symbol_block(block)
    elif state.get("_cached_graph") and any(
        map(SETTING_NAME.search, block._cached_graph[1].list_inputs())
    ):
        block._clear_cached_op()
    if isinstance(block, DropBlock) and "_settings" in state:
        _convert_layer(block)
    if "_was_spliced" in state:
        del block._children["dropblock"]
        state.pop("_was_spliced").splice(block, state.pop("dropblock"))


def _unpickle_block(self: Any, state: Any) -> None:
    """As without it, and then a block of the first release becomes one of today."""
    inherited = getattr(super(mx.gluon.Block, self), "__setstate__", None)
    attributes, slots = state if isinstance(state, tuple) and not inherited else (state, {})
    inherited(state) if inherited else vars(self).update(attributes or {})
    for name, value in slots.items():
        setattr(self, name, value)
    _convert_block(self)


# A pickle imports this module on meeting its first old class, before any block that holds one of
# those is restored.
mx.gluon.Block.__setstate__ = _unpickle_block
