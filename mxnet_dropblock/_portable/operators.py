"""The operators in a graph, on a build of MXNet that offers nothing but its public library API.

That API tells an operator neither the mode nor whether to add to a gradient, so built-in operators
help. A Dropout over ones, the *noise*, gives the mode and 64 random bits. A view of each input of
data does the adding.
"""

from __future__ import annotations

import uuid
from typing import Any

import mxnet as mx

from .._runtime import registry
from .._runtime.schemas import (
    DROPBLOCK,
    PORTABLE_PREFIX,
    SCHEMAS,
    Attributes,
    Port,
    Schema,
    text_of,
)

_NOISE_SHAPE = (4, 4, 4)


def declared(port: Port, attributes: dict[str, str]) -> dict[str, str]:
    """A variable's attributes, with those that it needs to be this input."""
    if port.role not in ("mask", "setting"):
        return attributes
    # When MXNet asks a library about an input, it overruns a buffer if the rank is unknown, and
    # refuses an auxiliary state that is not declared dense.
    return {"__shape__": f"({port.size or -1},)", "__storage_type__": "0", **attributes}


def _noise(schema: Schema, attributes: Attributes) -> Any:
    """Returns the last input of a portable operator."""
    ones = mx.sym.ones(_NOISE_SHAPE)
    if "__record__" in attributes:
        attributes = {}  # the node's mode and rate may change, so it always has to learn the mode
    draws = schema.draws and text_of(attributes, "seed") is None
    always = schema.value(attributes, "mode") != "training"
    rate = text_of(attributes, "p") or text_of(attributes, "count")
    if (always and not draws) or rate in ("0", "0.0"):
        return ones  # and no random state is used up
    # oneDNN's pass for prediction removes one copy or Dropout behind an operator, and executors
    # without a gradient run that pass. It takes this copy, and so leaves the Dropout.
    ones = mx.sym.identity(ones)
    # cuDNN's Dropout ignores reseeding.
    mode = "always" if always else "training"
    return mx.sym.BlockGrad(mx.sym.Dropout(ones, 0.5, mode, cudnn_off=True))


def noise_for_node(name: str, schema: Schema, attributes: Attributes) -> Any:
    with mx.name.Prefix(f"{name}_noise_"):
        return _noise(schema, attributes)


def noise_for_layers(name: str) -> Any:
    """Noise that suits any node that follows a record."""
    return noise_for_node(name, DROPBLOCK, {"__record__": ""})


def visible(F: Any, schema: Schema, attributes: Attributes, outputs: Any) -> list[Any]:
    """Returns those of an operator's outputs that the full registration would show."""
    ports = schema.visible_outputs(attributes)
    if ports[0].role != "data":  # An operator that only draws a mask has no backward pass.
        return [F.BlockGrad(outputs)]
    if isinstance(outputs, mx.nd.NDArray):
        return [outputs]
    return [outputs[index] for index in range(len(ports))]


def _symbol_for(port: Port, symbol: Any, node_name: str) -> Any:
    if symbol is None:
        symbol = mx.sym.var(f"{node_name}_{port.name}")
    if port.role in ("data", "shape"):
        # MXNet would merge equal copies, and then ask one backward operator to add.
        symbol = mx.sym.identity(symbol, attr={"__uid__": uuid.uuid4().hex})
        return mx.sym.reshape(symbol, shape=(-2,))  # makes sparse data dense, and is otherwise free
    if symbol.get_children() is None:
        symbol._set_attr(**declared(port, symbol.list_attr()))
    return symbol


def on_symbols(operator: str, inputs: dict[str, Any], attributes: dict[str, Any], name: str) -> Any:
    """Exempt from force_mirroring, as Dropout is. Run again, a seeded layer draws another mask."""
    scope = getattr(mx.AttrScope._current, "value", None) or mx.AttrScope()
    given = {*scope.get(None), *attributes}
    exempt = dict.fromkeys(given & {"force_mirroring", "__force_mirroring__"}, "False")
    with mx.AttrScope(**exempt):
        return _nodes_for(operator, inputs, {**attributes, **exempt}, name)


def _nodes_for(operator: str, inputs: dict[str, Any], attributes: dict[str, Any], name: str) -> Any:
    schema = SCHEMAS[operator]
    with mx.name.Prefix(f"{name}_"):
        symbols = [_symbol_for(port, inputs[port.name], name) for port in schema.inputs(attributes)]
    symbols.append(noise_for_node(name, schema, attributes))
    with mx.name.NameManager():  # `name` has its prefix already
        outputs = registry.function(mx.sym, PORTABLE_PREFIX + operator)(
            *symbols, name=name, **attributes
        )
    with mx.name.Prefix(f"{name}_mask_"):
        return mx.sym.Group(visible(mx.sym, schema, attributes, outputs))
