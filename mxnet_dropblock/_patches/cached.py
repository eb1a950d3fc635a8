"""The cached operator that runs a hybridized net."""

from __future__ import annotations

import functools
import re
from typing import Any, Callable

import mxnet as mx

from .._gluon import calls, idling
from .._graph import records
from .._passes import fusing, stripping
from .._portable.sources import Sources
from .._runtime import threads

_MxnetCachedOp = mx.nd.CachedOp


class _PlainGraph:
    """Runs a graph without its layers, for the calls in which none of them drops anything.

    The layers also check their inputs, and note the inputs' shapes for `describe_dropblock`. So the
    first call runs the layers, and so does a call whose data is sparse, or has a new dtype or a new
    shape apart from the batch axis.

    Under ``static_alloc`` a graph keeps its memory, and two graphs would keep twice as much. So in
    that case the plain graph is given up for good once the graph with the layers has to take over.
    """

    def __init__(self, symbol: Any, with_layers: Any, flags: dict[str, Any]) -> None:
        self._symbol, self._with_layers, self._flags = symbol, with_layers, list(flags.items())
        self._is_static = str(flags.get("static_alloc")).lower() in ("true", "1")
        self.is_in_use = True
        # Gluon says which inputs are data. For any other caller, we take the first input as data.
        self._data = list(map(int, re.findall(r"\d+", str(flags.get("data_indices", 0)))))
        self._last_inputs: list[Any] | None = None  # the kinds of data that the last call had

    @functools.cached_property
    def _operator(self) -> Any:
        plain = stripping.without_layers(self._symbol)
        return None if plain is None else _MxnetCachedOp(plain, self._flags)

    def run(self, fused: Callable[..., Any], is_idle: bool, args: Any, kwargs: Any) -> Any:
        """Runs one call on the plain graph if it can, and otherwise on the graph with the layers.

        `fused` runs the graph with the layers. `is_idle` says that no layer drops in this call.
        """
        inputs = [idling.kind_of(args[at]) for at in self._data]
        earlier, operator = self._last_inputs, None
        is_idle = is_idle and all(inputs)
        if is_idle and earlier == inputs:
            operator = self._operator
        elif is_idle and earlier is None and self._is_static and self._operator:
            # The first call must run the layers. It gets a temporary operator, whose static memory
            # is freed after the call, or after its backward pass if the call is recorded.
            operator = _MxnetCachedOp(self._with_layers, self._flags)
        if operator is None and self._is_static:
            self._operator, self.is_in_use = None, False
        outputs = (operator or fused)(*args, **kwargs)
        self._last_inputs = inputs
        return outputs


class CachedOp(mx.nd.CachedOp):
    """MXNet's CachedOp, changed to run the fused graph and to tell schedules of each call.

    This is a subclass, because in a Cython build of MXNet the class itself cannot be patched.
    """

    __slots__ = ("_plain", "_records", "_representatives", "_sources")

    def __init__(self, sym: Any, flags: Any = ()) -> None:
        to_run, flags = fusing.to_run(sym, is_cached=True), dict(flags)
        if to_run is not sym:
            flags["inline_limit"] = 0  # Inlining would show autograd.get_symbol the private nodes.
        super().__init__(to_run, list(flags.items()))
        self._records = records.followed_by(sym) if records.exist() else []
        self._representatives = records.Representatives(self._records)
        self._sources = Sources(sym)
        # A seed promises that a resumed run ends as an unbroken one does. The plain graph can round
        # differently from the layers, and the two runs would not use it for the same calls.
        is_seeded = any(record.is_sequence for record in self._records)
        self._plain = _PlainGraph(sym, to_run, flags) if self._records and not is_seeded else None

    def _register_op_hook(self, *args: Any, **kwargs: Any) -> None:
        self._plain = None  # A hook should see the same nodes in every call.
        super()._register_op_hook(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._records and args):
            return super().__call__(*args, **kwargs)
        # The device may be idle until the call is queued, so this code should be short. It
        # passes `args` on as one tuple, since each unpacking would touch all the net's parameters.
        followed, is_training = self._representatives.get(), mx.autograd.is_training()
        schedules = calls.announce(followed, args[0].ctx, is_training, mx.autograd.is_recording())
        return calls.run_graph(
            lambda: self._run(followed, is_training, args, kwargs),
            schedules,
            lambda: self._sources.among(zip(self._sources.input_names, args)),
        )

    def _run(
        self, followed: list[records.Record], is_training: bool, args: Any, kwargs: Any
    ) -> Any:
        if not (self._plain and self._plain.is_in_use):
            return super().__call__(*args, **kwargs)
        drops = any(record.drops(is_training) for record in followed)
        # On the portable path, a schedule's step must wait for a CustomOp's pending calls. The
        # library learns of those calls only when a layer runs on the CustomOp's thread.
        is_idle = not (drops or threads.is_callback())
        return self._plain.run(super().__call__, is_idle, args, kwargs)
