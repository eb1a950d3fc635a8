"""Joins nodes to records when a graph is read, and separates them when it is written.

In memory, a layer's node *follows* a record: it reads the layer's current values from there. In a
file the node stands alone, with the record's values among its attributes. The attribute
``__layer__`` marks a layer's node. In a file its value numbers the layers, so that the nodes of one
layer can be recognized.
"""

from __future__ import annotations

import uuid
from typing import Any

from .._graph import records
from .._graph.graph import Graph, Node
from .._graph.records import Record
from .._ops import operators
from .._portable import form as portable_form
from .._portable import operators as portable
from .._rates.adaptive import AdaptiveSchedule
from .._rates.ramps import Ramp
from .._runtime import checks
from .._runtime.library import WHY_PORTABLE
from .._runtime.schemas import text_of
from . import fusing, rate_inputs

_RAMP, _SCHEDULED_P = "__ramp__", "__scheduled_p__"
_OF_THE_LAYER = "__layer__", _RAMP, _SCHEDULED_P


def detach(node: Node) -> None:
    for name in ("__record__", "__revision__", fusing.MARK):
        node.attrs.pop(name, None)


def reads_rate_input(node: Node, record: Record) -> bool:
    """Whether the node takes its rate from an input, as it does only until `p` is assigned."""
    is_given = any(text_of(node.attrs, name) for name in ("p", "keep_prob"))
    is_current = int(node.attrs.get("__revision__", 0)) == record.settings.revision
    return "rate" in node.named_inputs() and is_current and not is_given


def _write_rate(node: Node, record: Record) -> None:
    """Writes the layer's rate, and the `p` that it rises to, into the node's attributes.

    Training should not change a graph's text, which MXNet's own ``fit.py`` compares when it
    resumes. So a ramp is written without its position, and an adaptive rate is written as 0. Only a
    layer that drops in prediction too keeps its adaptive rate, since the predictions depend on it.
    """
    settings = record.settings
    rate = settings.applied_p if settings.ramp else settings.applied_rate
    if isinstance(settings.schedule, AdaptiveSchedule) and settings.mode == "training":
        rate = 0.0
    if not record.is_counted and (settings.schedule or not reads_rate_input(node, record)):
        node.attrs.pop("keep_prob", None)
        node.attrs["p"] = repr(rate)
    scheduled_p = settings.p if rate != settings.applied_p else settings.scheduled_p
    for name, value in ((_RAMP, settings.ramp), (_SCHEDULED_P, scheduled_p)):
        node.attrs.pop(name, None)
        if value is not None:
            node.attrs[name] = repr(value)


def _read_rise(node: Node, record: Record, ramps: dict[int, Ramp]) -> None:
    """Gives a record the ramp and the full `p` that `_write_rate` wrote into its node.

    `ramps` holds the graph's ramps by their length. Layers whose ramps are equally long would be at
    the same position, so they share one Ramp.
    """
    if _SCHEDULED_P in node.attrs:
        record.assign(scheduled_p=checks.fraction(_SCHEDULED_P, float(node.attrs[_SCHEDULED_P])))
    if _RAMP in node.attrs:
        steps = checks.from_text(_RAMP, node.attrs[_RAMP], checks.LARGEST_INTEGER)
        if steps and steps not in ramps:
            ramps[steps] = Ramp(steps)
        record.assign_schedule(ramps.get(steps), steps)


def freeze(graph: Graph) -> None:
    """Writes each record's current values into its nodes, and detaches the nodes from it."""
    numbers: dict[Record, int] = {}
    for node in graph.dropblock_nodes():
        record = node.record
        if record and (record.is_assigned or "__layer__" in node.attrs):
            settings = record.settings
            _write_rate(node, record)
            if settings.block_size:
                node.attrs["block_size"] = str(settings.block_size)
            node.attrs["mode"] = settings.mode
            node.attrs["__layer__"] = str(numbers.setdefault(record, len(numbers)))
        if record and record.is_sequence:
            node.attrs["first_call"] = str(record.progress.next_call())
        detach(node)
    # In the portable form, each copy node has a random mark that keeps MXNet from merging it with
    # another. We number the marks instead, so that the same graph always gives the same text.
    for index, node in enumerate(_marked_copies(graph)):
        node.attrs["__uid__"] = str(index)


def _marked_copies(graph: Graph) -> list[Node]:
    return [node for _, node in graph.walk() if "__uid__" in node.attrs]


def after_reading(graph: Graph) -> Any:
    """Returns the symbol for a graph that has just been read from text.

    The symbol's nodes follow new records, and on the portable path they are in the portable form.
    """
    for node in graph.dropblock_nodes():
        detach(node)
    if WHY_PORTABLE:
        portable_form.make_all_portable(graph)
    for node in _marked_copies(graph):
        node.attrs["__uid__"] = uuid.uuid4().hex
    return with_records(graph)


def as_given(p: float) -> float:
    """Returns the short number that a float32 rate stands for, such as 0.3 for 0.300000012."""
    short = float(f"{p:.7g}")
    return short if records.to_float32(short) == p else p


def _rate_of(node: Node) -> float:
    inputs = node.named_inputs()
    if text_of(node.attrs, "keep_prob"):
        return float(1 - node.argument("keep_prob"))
    if text_of(node.attrs, "p") or "rate" not in inputs:
        return float(node.argument("p"))
    factors = (inputs[name].node for name in ("rate", "share") if name in inputs)
    return rate_inputs.rate_from(rate_inputs.initial_value(each.attrs) for each in factors)


def _record_for(node: Node, ramps: dict[int, Ramp]) -> Record:
    record, p = Record(), _rate_of(node)
    first_call = node.argument("first_call")
    record.take_arguments(operators.read_arguments(node.attrs))
    record.assign(p=as_given(p), applied_p=p)
    _read_rise(node, record, ramps)
    record.progress = records.Progress(first_call or 0, by_device=True)
    record.is_sequence, record.is_imported = first_call is not None, True
    record.prefix = node.name[: -len("fwd")] if node.name.endswith("_fwd") else f"{node.name}_"
    return record


def _layer_of(node: Node) -> Any:
    """Returns a key that is equal for all the nodes of one layer."""
    if "__layer__" in node.attrs:
        # The key leaves out MXNet's own attributes. They can differ between the nodes of one layer,
        # since they tell where a node is, such as in which loop's body.
        own = (key for key in node.attrs if not key.startswith("__") or key in _OF_THE_LAYER)
        return frozenset((key, node.attrs[key]) for key in own)
    return node


def follow(node: Node, record: Record) -> None:
    node.attrs.update(__record__=str(record.number), __revision__=str(record.settings.revision))
    if node.schema and node.is_portable and len(node.inputs) > 1:
        # A portable node's last input, its noise, was made for a fixed mode and rate. A record can
        # change both, so the node needs new noise.
        noise = portable.noise_for_node(node.name, node.schema, node.attrs)
        node.inputs[-1] = Graph.of(noise).heads[0]


def with_records(graph: Graph) -> Any:
    """Returns the graph's symbol, after giving a new record to each layer that had none."""
    made: dict[Any, Record] = {}
    ramps: dict[int, Ramp] = {}
    for node in graph.dropblock_nodes():
        if not node.record:
            layer = _layer_of(node)
            made[layer] = made.get(layer) or _record_for(node, ramps)
            follow(node, made[layer])
    return graph.to_symbol()
