"""Wrappers that learn what trains a net, on which contexts and workers, and when it steps."""

from __future__ import annotations

import inspect
from typing import Any

import mxnet as mx
from mxnet.base import _as_list

from .._gluon import hosts, trainers
from .._graph import records
from .._networks import finding
from .._rates import clocks
from .._runtime.workers import process


def collect_parameters(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> Any:
    """Notes which net the parameters belong to, and restores the layers of replaced blocks.

    Every net passes through ``collect_params`` before it trains, so this is the moment to do that.
    """
    hosts.restore_layers(self)
    parameters = original(self, *args, **kwargs)
    trainers.note_net(self, parameters)
    return parameters


def place_parameters(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    """Tells a net's seeded layers the contexts that the net's parameters have been put on.

    Gluon gives the list of contexts only to parameters, so we read it from the first parameter. For
    a net without parameters, we use the call's `ctx` argument.
    """
    original(self, *args, **kwargs)
    for record in trainers.layers_beside(self):
        given = inspect.signature(original).bind(self, *args, **kwargs).arguments.get("ctx")
        ctx = next((each.list_ctx() for each in self.values()), given)
        record.number_replicas_by([ctx] if isinstance(ctx, mx.Context) else ctx or [])


def make_trainer(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    trainers.introduce(self)
    process.see_trainer(self)
    if records.exist():
        process.update()  # Some launchers set the worker's rank only after our import.
        process.join_early()


def step_trainer(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    if not clocks.has_clock(self):  # The Trainer is a copy, or is older than our import.
        trainers.introduce(self)
    with clocks.clock_of(self).stepping():
        original(self, *args, **kwargs)


def run_module(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    """Connects a Module to its ramps, and then runs its forward pass.

    This is done at every call. A new bucket of a BucketingModule borrows an optimizer without
    making one, and a layer can be given a ramp at any time.
    """
    trainers.introduce_module(self)
    if self.optimizer_initialized:
        clocks.clock_of(self._optimizer).updated_modules.clear()
    original(self, *args, **kwargs)


def step_module(original: Any, /, self: Any) -> Any:
    if not self.optimizer_initialized:
        return original(self)  # MXNet raises its own error.
    clock = clocks.clock_of(self._optimizer)
    # The parts of a SequentialModule update one after the other, with no forward pass between them.
    # Those updates count as one step.
    is_new_step = not clock.updated_modules or id(self) in clock.updated_modules
    if is_new_step:
        clock.updated_modules.clear()
    clock.updated_modules.add(id(self))
    with clock.stepping(is_new_step):
        return original(self)


def fit(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    """Runs ``fit``, and advances the ramps by the steps of the epochs before `begin_epoch`.

    The length of an epoch is known only at its end, so the ramps catch up after the first epoch.
    """
    given = inspect.signature(original).bind(self, *args, **kwargs)
    first, batches = given.arguments.get("begin_epoch", 0), [0]

    def count(batch: Any) -> None:
        batches[0] = batch.nbatch + 1

    def catch_up(epoch: int, *_: Any) -> None:
        if epoch != first:
            return
        for _path, record, _in_graph in finding.layer_paths(self):
            if record.settings.ramp:
                record.settings.schedule.allow_for(first * batches[0], counted=batches[0])

    if first > 0 and records.exist():
        for name, ours in (("batch_end_callback", count), ("epoch_end_callback", catch_up)):
            given.arguments[name] = [ours, *_as_list(given.arguments.get(name) or [])]
    original(*given.args, **given.kwargs)


def make_kvstore(original: Any, /, self: Any, handle: Any) -> None:
    original(self, handle)
    process.see_kvstore(self)
