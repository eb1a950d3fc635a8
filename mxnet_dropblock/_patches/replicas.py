"""Patches that learn which context is which replica, and which worker this is."""

from __future__ import annotations

import weakref
from typing import Any

import mxnet as mx
from mxnet.gluon import Block, ParameterDict, SymbolBlock, Trainer

from .._gluon import hosts, rate_input, trainers
from .._networks import finding
from .._runtime import records
from .._runtime.needs import LAYER, SEED
from .._runtime.replicas import process, see_earlier_trainers
from .wrapping import Function, wraps

# Weak references to the blocks that each dictionary was collected from.
_owners: weakref.WeakKeyDictionary[Any, list[Any]] = weakref.WeakKeyDictionary()


def records_behind(parameters: Any) -> list[records.Record]:
    is_known = records.exist() and isinstance(parameters, ParameterDict)
    owners = {owner() for owner in _owners.get(parameters, ())} - {None} if is_known else ()
    return [place.record for owner in owners for place in finding.places_in(owner)]


def _declare_contexts(parameters: Any, ctx: Any) -> None:
    for record in records_behind(parameters):
        if record.is_sequence:
            record.number_replicas_by([ctx] if isinstance(ctx, mx.Context) else ctx or [])


@wraps(Block, "collect_params")
def _collect_parameters(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Gluon tells its contexts only to parameters, so their dictionary must lead to the layers.

    A rate that a child offers is not listed. And a net whose blocks were replaced passes here
    before it trains, which is the moment to give it back its layers.
    """
    hosts.restore_layers(self)
    parameters = original(self, *args, **kwargs)
    if records.exist():
        parameters = rate_input.without_settings(parameters)
    _owners[parameters] = [weakref.ref(self)]
    trainers.note_net(self)
    return parameters


@wraps(ParameterDict, "update")
def _merge_parameters(original: Function, self: Any, other: Any) -> None:
    """Remember which nets a merged ParameterDict came from, so that it leads to their layers."""
    original(self, other)
    if isinstance(other, ParameterDict) and other in _owners:
        _owners[self] = [*_owners.get(self, ()), *_owners[other]]


@wraps(ParameterDict, "initialize", when=SEED)
def _initialize(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """A context's replica is its place in the list of contexts."""
    original(self, *args, **kwargs)
    if records.exist():
        given = args[1] if len(args) > 1 else kwargs.get("ctx")
        _declare_contexts(self, next((each.list_ctx() for each in self.values()), given))


@wraps(ParameterDict, "reset_ctx", when=SEED)
def _move_parameters(original: Function, self: Any, ctx: Any) -> None:
    """Number the replicas by their places in the new list of contexts."""
    original(self, ctx)
    _declare_contexts(self, ctx)


@wraps(SymbolBlock, "reset_ctx", when=SEED)
def _move_symbol_block(original: Function, self: Any, ctx: Any) -> None:
    """A SymbolBlock moves its parameters one by one, and not through their dictionary."""
    original(self, ctx)
    _declare_contexts(self.collect_params(), ctx)


@wraps(Trainer, "__init__", when=LAYER)
def _make_trainer(original: Function, self: Any, params: Any, *args: Any, **kwargs: Any) -> None:
    """A Trainer knows the contexts of loaded parameters, and the kvstore that gives the rank."""
    original(self, params, *args, **kwargs)
    trainers.note_trainer(self)
    process.see_trainer(self)
    if records.exist():
        _declare_contexts(params, self._contexts)
        process.update()  # some launchers name the rank only after our import
        process.join_early()


LAYER.when_it_arises(see_earlier_trainers)


@wraps(Trainer, "_init_kvstore", when=LAYER)
def _start_kvstore(original: Function, self: Any) -> None:
    """Give the Trainer the kvstore that was made early, for the sake of the worker's rank."""
    kind = self._kvstore_params["kvstore"]
    if isinstance(kind, str):
        self._kvstore_params["kvstore"] = process.early_kvstores.pop(kind, kind)
    original(self)


@wraps(mx.kv.KVStore, "__init__")
def _make_kvstore(original: Function, self: Any, handle: Any) -> None:
    """Only a kvstore knows its worker's rank."""
    original(self, handle)
    process.see_kvstore(self)
