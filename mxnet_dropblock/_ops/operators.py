"""Puts the operators into ``mx.nd`` and ``mx.sym``, and calls them for the rest of the package.

Arrays and symbols may be of the classic kind or of NumPy's.
"""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._graph.records import Record
from .._portable import eager, functions
from .._runtime import checks, registry, symbols
from .._runtime.library import WHY_PORTABLE, warn
from .._runtime.schemas import DROPBLOCK, PUBLIC

DEFAULT_P = checks.Default(DROPBLOCK.value({}, "p"))
DEFAULT_BLOCK_SIZE = checks.DefaultSize(DROPBLOCK.value({}, "block_size"))
_LAYER_ARGUMENTS = [
    "block_size",
    "mode",
    "axes",
    "layout",
    "normalize",
    "calibrate",
    "seed",
    "sample_offset",
    "edges",
    "block_fraction",
    "count",
]

_NEEDLESS_IN_A_CALL = {(name, each.default) for name, each in DROPBLOCK.arguments.items()}

on_arrays = eager.on_arrays if WHY_PORTABLE else registry.invoke


def on_symbols(operator: str, inputs: dict[str, Any], attributes: dict[str, Any], name: str) -> Any:
    classic = {key: symbol.as_nd_ndarray() for key, symbol in inputs.items()}
    output = getattr(mx.sym, operator)(name=name, **classic, **attributes)
    return output.as_np_ndarray() if symbols.is_numpy(inputs["data"]) else output


def checked_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Checks a layer's arguments, and returns them as `read_arguments` does.

    Raises ValueError if GPUDropblock would refuse them.
    """
    given = {name: value for name, value in given.items() if value is not None}
    try:
        # Making a node makes the library check its attributes, on the portable path too.
        registry.function(mx.sym, "GPUDropblock")(mx.sym.var("data"), name="check", **given)
    except mx.MXNetError as error:
        raise ValueError(str(error).partition("GPUDropblock: ")[2]) from None
    return read_arguments(given)


def read_arguments(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns a layer's arguments as Python values, read from a GPUDropblock's attributes."""
    values = {name: DROPBLOCK.value(attributes, name) for name in _LAYER_ARGUMENTS}
    if values["block_fraction"]:
        del values["block_size"]
    if values["edges"] == "inside":  # This is the default, which written graphs leave out.
        del values["edges"]
    return {name: value for name, value in values.items() if value is not None}


def layer_attributes(record: Record) -> dict[str, Any]:
    """Returns the operator's attributes for a layer's node, or for an eager call of the layer.

    When a node runs, the record's current values override the rate, block size and mode given here.
    """
    settings = record.settings
    attributes = {
        **record.options,
        "p": None if record.is_counted else settings.applied_rate,
        "block_size": settings.block_size,
        "mode": settings.mode,
        "__layer__": 0,
        "__record__": record.number,
        "__revision__": settings.revision,
    }
    if record.is_sequence:
        attributes["first_call"] = 0
    return {name: str(value) for name, value in attributes.items() if value is not None}


def on_layer(record: Record, x: Any) -> Any:
    """Runs a layer's operator on an array.

    MXNet copies each attribute many times in a call, so this leaves out the attributes that have
    their default value.
    """
    attributes = dict(layer_attributes(record).items() - _NEEDLESS_IN_A_CALL)
    del attributes["__revision__"]  # Only a node that reads its rate from an input needs this.
    return on_arrays("GPUDropblock", [x], attributes)


def warn_of_none(**arguments: Any) -> None:
    """Warns of each argument that is None where a user may think that None turns something off.

    To the operator, None always means the default. So ``normalize=None`` still normalizes.
    """
    for name, argument in DROPBLOCK.arguments.items():
        if argument.if_none and arguments.get(name, "") is None:
            warn(f"{name}=None means {DROPBLOCK.value({}, name)!r}; {argument.if_none}")


def rate_attribute(p: Any, keep_prob: Any, count: Any) -> dict[str, Any]:
    """Returns the one attribute that says how much is dropped: `count`, `p` or `keep_prob`."""
    checks.alone("count", count, p=p, keep_prob=keep_prob)
    if count is not None:
        return {"count": count}
    rate = checks.rate(p, keep_prob)
    # For a high p, the operator warns that p is not the fraction kept. `keep_prob` avoids that.
    return {"p": rate} if rate <= 0.5 else {"keep_prob": 1 - rate}


def block_attribute(block_size: Any, block_fraction: Any) -> dict[str, Any]:
    """Returns the one attribute that says how large a block is: its size or its fraction."""
    checks.alone("block_fraction", block_fraction, block_size=block_size)
    if block_fraction is not None:
        return {"block_fraction": block_fraction}
    warn_of_none(block_size=block_size)
    return {"block_size": block_size}


def publish() -> None:
    for F in (mx.nd, mx.sym):
        for name in PUBLIC:
            function = (functions if WHY_PORTABLE else registry).function(F, name)
            setattr(F, name, function)
            setattr(F.op, name, function)


publish()
