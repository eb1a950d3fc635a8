"""The operators on a build of MXNet that offers nothing but its public library API.

That API tells an operator neither the mode nor whether to add to a gradient. So built-in operators
help. A Dropout over ones, the *noise*, gives the mode and 64 random bits. A view of each input of
data does the adding.
"""

from __future__ import annotations

import inspect
import uuid
from typing import Any

import mxnet as mx
from mxnet.ndarray.ndarray import _new_empty_handle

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


def _noise(F: Any, schema: Schema, attributes: Attributes, **where: Any) -> Any:
    """The last input of each portable operator."""
    ones = F.ones(_NOISE_SHAPE, **where)
    if F is mx.sym and "__record__" in attributes:
        attributes = {}  # the node's mode and rate may change, so it always has to learn the mode
    draws = schema.draws and text_of(attributes, "seed") is None
    always = schema.value(attributes, "mode") != "training"
    rate = text_of(attributes, "p") or text_of(attributes, "count")
    if (always and not draws) or rate in ("0", "0.0"):
        return ones  # and no random state is used up
    if F is mx.sym:
        # oneDNN's pass for prediction removes one copy or Dropout behind an operator, and executors
        # without a gradient run that pass. It takes this copy, and so leaves the Dropout.
        ones = F.identity(ones)
    # cuDNN's Dropout ignores reseeding.
    return F.BlockGrad(F.Dropout(ones, 0.5, "always" if always else "training", cudnn_off=True))


def noise_for_node(name: str, schema: Schema, attributes: Attributes) -> Any:
    with mx.name.Prefix(f"{name}_noise_"):
        return _noise(mx.sym, schema, attributes)


def noise_for_layers(name: str) -> Any:
    """Noise that suits any node that follows a record."""
    return noise_for_node(name, DROPBLOCK, {"__record__": ""})


def _visible(F: Any, schema: Schema, attributes: Attributes, outputs: Any) -> list[Any]:
    ports = schema.outputs(attributes)
    if len(ports) == 1:
        return [outputs if ports[0].role == "data" else F.BlockGrad(outputs)]
    return [outputs[index] for index in range(len(schema.visible_outputs(attributes)))]


def _copy(source: Any, target: Any) -> None:
    if target.ctx.device_type != "gpu" and target.stype == "default":
        # `target` may be a slice of an array in oneDNN's layout, which a plain write would make
        # MXNet forget, scrambling the rest. An operator in place first reorders the whole array.
        cells = target.detach()
        mx.nd.BlockGrad(cells, out=cells)
    mx.nd.identity(source, out=target)


def _run_into(
    targets: list[Any], schema: Schema, inputs: list[Any], attributes: dict[str, Any]
) -> None:
    # On the CPU a target may be in oneDNN's layout, which the library API cannot write.
    is_plain = all(each.ctx.device_type == "gpu" and each.stype == "default" for each in targets)
    if is_plain and not mx.autograd.is_recording():
        # MXNet allocates the outputs that come as empty handles.
        rest = [
            mx.nd.NDArray(_new_empty_handle()) for _ in schema.outputs(attributes)[len(targets) :]
        ]
        registry.invoke(PORTABLE_PREFIX + schema.name, inputs, attributes, targets + rest)
        return
    outputs = registry.invoke(PORTABLE_PREFIX + schema.name, inputs, attributes)
    for output, target in zip(_visible(mx.nd, schema, attributes, outputs), targets):
        _copy(output, target)


def _array_for(port: Port, array: Any) -> Any:
    if array.stype != "default":
        return array.tostype("default")
    # Outside a graph, only a variable's gradient is ever added to. A view can do that.
    may_add = port.role == "data" and mx.autograd.is_recording() and array.grad is not None
    return array.reshape(array.shape) if may_add and array.size else array


def on_arrays(operator: str, inputs: list[Any], attributes: dict[str, Any], out: Any = None) -> Any:
    schema = SCHEMAS[operator]
    noise = _noise(mx.nd, schema, attributes, ctx=inputs[0].ctx)
    classic = (array.as_nd_ndarray() for array in inputs)
    arrays = [*map(_array_for, schema.inputs(attributes), classic), noise]
    if out is not None:
        _run_into(
            list(out) if isinstance(out, (list, tuple)) else [out], schema, arrays, attributes
        )
        return out
    outputs = registry.invoke(PORTABLE_PREFIX + operator, arrays, attributes)
    outputs = _visible(mx.nd, schema, attributes, outputs)
    if isinstance(inputs[0], mx.np.ndarray):
        outputs = [output.as_np_ndarray() for output in outputs]
    return outputs if len(outputs) > 1 else outputs[0]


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
        return mx.sym.Group(_visible(mx.sym, schema, attributes, outputs))


def function(F: Any, operator: str) -> Any:
    """What MXNet would generate in `F` if it knew the operator's arguments."""
    schema = SCHEMAS[operator]
    names, types, descriptions = map(list, zip(*schema.help))
    kind, plain = mx.nd.NDArray if F is mx.nd else mx.sym.Symbol, inspect.Parameter
    last = ["out", "name"] if F is mx.nd else ["name", "attr", "out"]
    signature = inspect.Signature(
        [plain(name, plain.POSITIONAL_OR_KEYWORD, default=None) for name in names + last]
        + [plain("kwargs", plain.VAR_KEYWORD)]
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(signature.bind(*args, **kwargs).arguments)
        given.update(given.pop("kwargs", {}), **(given.pop("attr", None) or {}))
        name, out = given.pop("name", None), given.pop("out", None)
        inputs = {port.name: given.pop(port.name, None) for port in schema.inputs(given)}
        for key, value in inputs.items():
            if not isinstance(value, kind) and (value is not None or F is mx.nd):
                raise TypeError(f"{operator}: {key} must be of type {kind.__name__}, got {value!r}")
        if F is mx.nd:
            return on_arrays(operator, list(inputs.values()), given, out)
        manager = getattr(mx.name.NameManager._current, "value", None) or mx.name.NameManager()
        return on_symbols(operator, inputs, given, manager.get(name, operator.lower()))

    call.__name__ = call.__qualname__ = operator
    call.__doc__ = f"{schema.description}\n{mx.base.build_param_doc(names, types, descriptions)}"
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call
