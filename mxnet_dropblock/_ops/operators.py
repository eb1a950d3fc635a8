"""Puts the operators into ``mx.nd`` and ``mx.sym``, and calls them for the rest of the package.

Arrays and symbols may be of the classic kind or of NumPy's.
"""

from __future__ import annotations

import re
from typing import Any

import mxnet as mx

from .._runtime.library import OPERATORS, WHY_PORTABLE, warn
from .._runtime.records import Record
from . import portable, registry

on_arrays = portable.on_arrays if WHY_PORTABLE else registry.invoke


def on_symbols(operator: str, inputs: dict[str, Any], attributes: dict[str, Any], name: str) -> Any:
    classic = {key: symbol.as_nd_ndarray() for key, symbol in inputs.items()}
    output = getattr(mx.sym, operator)(name=name, **classic, **attributes)
    return output.as_np_ndarray() if isinstance(inputs["data"], mx.sym.np._Symbol) else output


def checked_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """As `read_arguments`. Raises ValueError for those that GPUDropblock would refuse."""
    given = {name: value for name, value in given.items() if value is not None}
    try:
        on_symbols("GPUDropblock", {"data": mx.sym.var("data")}, given, "check")
    except mx.MXNetError as error:
        raise ValueError(str(error).partition("GPUDropblock: ")[2]) from None
    return read_arguments(given)


def _integers(text: str) -> int | tuple[int, ...]:
    numbers = tuple(map(int, re.findall(r"-?\d+", text)))
    return numbers if text[0] in "([" or len(numbers) != 1 else numbers[0]


def read_arguments(attributes: dict[str, Any]) -> dict[str, Any]:
    """What a layer takes from the attributes of a GPUDropblock, as Python values."""
    arguments: dict[str, Any] = {"block_size": 3, "mode": "training"}
    for name in ("block_size", "axes", "seed", "sample_offset", "first_call"):
        if text := portable.text_of(attributes, name):
            arguments[name] = _integers(text)
    for name in ("mode", "layout", "normalize"):
        if text := portable.text_of(attributes, name):
            arguments[name] = text
    if portable.text_of(attributes, "calibrate"):
        arguments["calibrate"] = portable.is_set(attributes, "calibrate")
    return arguments


def layer_attributes(record: Record) -> dict[str, Any]:
    """For a layer's node or call. The record overrides those that it holds."""
    settings = record.settings
    attributes = {
        **record.options,
        "p": settings.applied_rate,
        "block_size": settings.block_size,
        "mode": settings.mode,
        "__layer__": 0,
        "__record__": record.number,
        "__revision__": settings.revision,
    }
    if record.is_sequence:
        attributes["first_call"] = 0
    return {name: str(value) for name, value in attributes.items()}


def warn_of_none(**arguments: Any) -> None:
    """None means the operator's default, but for these it reads like "none at all"."""
    meanings = {
        "normalize": "'batch'; for no scaling, pass normalize='none'",
        "block_size": "3; to drop nothing, pass p=0",
        "calibrate": "True; for the paper's formula, pass False",
    }
    for name, meaning in meanings.items():
        if arguments.get(name, "") is None:
            warn(f"{name}=None means {meaning}")


def amount(rate: float) -> dict[str, float]:
    """The attribute for a rate. A high `p` would earn a warning that is meant for other users."""
    return {"p": rate} if rate <= 0.5 else {"keep_prob": 1 - rate}


def publish() -> None:
    for F in (mx.nd, mx.sym):
        for name in OPERATORS:
            function = (portable if WHY_PORTABLE else registry).function(F, name)
            setattr(F, name, function)
            setattr(F.op, name, function)


publish()
