"""Patches that lead a ramp to its optimizer, and notice a schedule that is never stepped.

They are installed by the first layer that has a ramp or a schedule.
"""

from __future__ import annotations

import contextvars
import inspect
from typing import Any

from mxnet.executor import Executor
from mxnet.gluon import Trainer
from mxnet.module import BaseModule, Module

from .._gluon import calls, ramps, schedules, trainers
from .._graph.sources import GraphLayers
from .._runtime.library import warn
from .._runtime.needs import RISING_RATE
from .wrapping import Function, wraps

_first_epoch = contextvars.ContextVar("first_epoch", default=0)  # of the running Module.fit


def _after_update(optimizer: Any, kvstore: Any, is_on_kvstore: bool) -> None:
    if is_on_kvstore and "dist" in kvstore.type:
        ramps.count_update_on_servers(optimizer)
    schedules.note_update()


@wraps(Trainer, "_update", when=RISING_RATE)
def _update_trainer(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """Count the steps that the optimizer does not count itself."""
    original(self, *args, **kwargs)
    _after_update(self._optimizer, self._kvstore, self._update_on_kvstore)


@wraps(Module, "update", when=RISING_RATE)
def _update_module(original: Function, self: Any) -> None:
    """Count the steps that the optimizer does not count itself."""
    original(self)
    _after_update(self._optimizer, self._kvstore, self._update_on_kvstore)


def _lead_ramps(module: Any) -> list[int]:
    """Make the ramps in a Module's graph follow its optimizer, and return their lengths."""
    rising = [
        record
        for record in GraphLayers.of(module._exec_group.execs[0]).records
        if record.settings.ramp
    ]
    count = ramps.count_of(module._optimizer)
    for record in rising:
        ramps.follow(record, count)
        trainers.settle(record)
    return [record.settings.ramp or 0 for record in rising]


@wraps(Module, "init_optimizer", when=RISING_RATE)
def _init_optimizer(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """A Symbol does not know what trains it."""
    original(self, *args, **kwargs)
    lengths, epoch = _lead_ramps(self), _first_epoch.get()
    if lengths and epoch > 0 and ramps.count_of(self._optimizer).updates() == 0:
        warn(
            f"fit begins at epoch {epoch}, but its optimizer has counted no updates, so DropBlock "
            f"with ramp={lengths[0]} rises from 0 again. To carry on, put begin_num_update into "
            f"optimizer_params: {epoch} times the batches in an epoch"
        )


@wraps(Module, "forward", when=RISING_RATE)
def _run_module(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    """A new bucket borrows its optimizer, and two Modules may take turns with one Symbol."""
    if self.binded and self.optimizer_initialized:
        _lead_ramps(self)
    original(self, *args, **kwargs)


@wraps(BaseModule, "fit", when=RISING_RATE)
def _fit(original: Function, *args: Any, **kwargs: Any) -> None:
    """Only `fit` knows that a run is being resumed."""
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    token = _first_epoch.set(given.get("begin_epoch", 0))
    try:
        original(*args, **kwargs)
    finally:
        _first_epoch.reset(token)


@wraps(Executor, "forward", when=RISING_RATE)
def _run_executor(original: Function, self: Any, is_train: bool = False, **kwargs: Any) -> Any:
    """Give the call its own step's rate. `running.CachedOp` does the same for Gluon."""
    layers = GraphLayers.of(self)
    return calls.run(
        lambda: original(self, is_train, **kwargs),
        layers.records,
        bool(is_train),
        self._ctx,
        lambda: layers.data_among([*self.arg_dict.items(), *self.aux_dict.items()]),
    )
