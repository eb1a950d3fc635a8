"""Builds the nodes that run one of our operators in a graph, on the portable path.

MXNet's library API does not tell an operator whether it is training, nor whether it should add to a
gradient or overwrite it. Built-in operators close both gaps:

- The operator gets one more input, the *noise*, which is a Dropout over 64 ones. Outside training
  the noise is all ones, and in training it is random. So it gives both the mode and 64 random bits.
- Each input of data first goes through a *view*, which is a copy and a reshape that change no
  value. Our operator overwrites the view's gradient, and the view's backward pass does any adding.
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
    """Returns a variable's attributes, plus those that it needs in order to be the input `port`."""
    if port.role not in ("mask", "setting"):
        return attributes
    # MXNet overruns a buffer if it asks a library about an input of unknown rank, so we declare a
    # shape. It also refuses an auxiliary state that is not declared dense, which is storage type 0.
    return {"__shape__": f"({port.size or -1},)", "__storage_type__": "0", **attributes}


def _noise(schema: Schema, attributes: Attributes) -> Any:
    """Returns the noise for a node with these attributes. The noise is the node's last input."""
    ones = mx.sym.ones(_NOISE_SHAPE)
    if "__record__" in attributes:
        # This is a layer's node, whose mode and rate may be assigned later. So it gets the noise
        # for the default attributes, which always tells it whether it is training.
        attributes = {}
    draws = schema.draws and text_of(attributes, "seed") is None
    always = schema.value(attributes, "mode") != "training"
    rate = text_of(attributes, "p") or text_of(attributes, "count")
    if (always and not draws) or rate in ("0", "0.0"):
        # The node needs neither the mode nor random bits, so it uses up no random state.
        return ones
    # An executor without gradients runs oneDNN's graph pass for prediction, which removes the first
    # copy or Dropout that reads an operator's output. We put a copy there, so the Dropout stays.
    ones = mx.sym.identity(ones)
    mode = "always" if always else "training"
    # cuDNN is turned off because its Dropout ignores reseeding.
    return mx.sym.BlockGrad(mx.sym.Dropout(ones, 0.5, mode, cudnn_off=True))


def noise_for_node(name: str, schema: Schema, attributes: Attributes) -> Any:
    with mx.name.Prefix(f"{name}_noise_"):
        return _noise(schema, attributes)


def noise_for_layers(name: str) -> Any:
    """Returns noise that suits the node of any layer, so that several such nodes can share it."""
    return noise_for_node(name, DROPBLOCK, {"__record__": ""})


def visible(F: Any, schema: Schema, attributes: Attributes, outputs: Any) -> list[Any]:
    """Returns only those outputs of an operator that the full registration would show.

    The library API cannot hide an output, such as the state that the backward pass reads.
    """
    ports = schema.visible_outputs(attributes)
    if ports[0].role != "data":  # An operator that only draws a mask has no backward pass.
        return [F.BlockGrad(outputs)]
    if isinstance(outputs, mx.nd.NDArray):
        return [outputs]
    return [outputs[index] for index in range(len(ports))]


def _symbol_for(port: Port, symbol: Any, node_name: str) -> Any:
    """Returns the symbol that a node reads as its input `port`, for the caller's `symbol`.

    Data goes through a view. An input that the caller left out becomes a new variable.
    """
    if symbol is None:
        symbol = mx.sym.var(f"{node_name}_{port.name}")
    if port.role in ("data", "shape"):
        # Each copy gets a unique mark. MXNet would otherwise merge the copies of one tensor, and
        # could then ask our backward operator to add to the gradient of the merged copy.
        symbol = mx.sym.identity(symbol, attr={"__uid__": uuid.uuid4().hex})
        # This reshape keeps the shape. It makes sparse data dense, and otherwise costs nothing.
        return mx.sym.reshape(symbol, shape=(-2,))
    if symbol.get_children() is None:
        symbol._set_attr(**declared(port, symbol.list_attr()))
    return symbol


def on_symbols(operator: str, inputs: dict[str, Any], attributes: dict[str, Any], name: str) -> Any:
    """Applies an operator to symbols in the portable form, and returns its visible outputs.

    ``force_mirroring`` makes an executor run a node again during the backward pass, where a seeded
    layer would draw another mask. So the new nodes are exempt from it, as MXNet's Dropout is.
    """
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
    with mx.name.NameManager():  # A new manager adds no prefix, and `name` already has its own.
        outputs = registry.function(mx.sym, PORTABLE_PREFIX + operator)(
            *symbols, name=name, **attributes
        )
    with mx.name.Prefix(f"{name}_mask_"):
        return mx.sym.Group(visible(mx.sym, schema, attributes, outputs))
