"""The operators on a build of MXNet that offers nothing but its public library API.

That API tells an operator neither the mode nor whether to add to a gradient. So built-in operators
help: a Dropout over ones gives the mode and 64 random bits, and a copy of the data does the adding.
"""

from __future__ import annotations

import inspect
import uuid
from typing import Any

import mxnet as mx

from .._runtime.library import FUSED, native
from . import registry

PREFIX = "_portable_"
_SHAPES = {"mask": "(-1,)", "rate": "(1,)", "share": "(1,)", "counter": "(8,)"}
_NOISE_SHAPE = (4, 4, 4)


def text_of(attributes: dict[str, Any], name: str) -> str | None:
    text = str(attributes.get(name)).strip()
    return None if text == "None" else text


def is_set(attributes: dict[str, Any], name: str) -> bool:
    return text_of(attributes, name) in ("True", "true", "1")


def mode_of(operator: str, attributes: dict[str, Any]) -> str:
    return text_of(attributes, "mode") or ("training" if operator in FUSED else "always")


def input_names(operator: str, attributes: dict[str, Any]) -> list[str]:
    settings = [name for name in ("rate", "share", "counter") if is_set(attributes, f"use_{name}")]
    return ["data", "mask"] if operator == "DropblockDoMask" else ["data", *settings]


def declared(key: str, attributes: dict[str, str]) -> dict[str, str]:
    """A variable's attributes, with those that it needs to be the input `key`."""
    if key not in _SHAPES:
        return attributes
    # When MXNet asks a library about an input, it overruns a buffer if the rank is unknown, and
    # refuses an auxiliary state that is not declared dense.
    return {"__shape__": _SHAPES[key], "__storage_type__": "0", **attributes}


def _noise(F: Any, operator: str, attributes: dict[str, Any], **where: Any) -> Any:
    """The last input of each portable operator."""
    ones = F.ones(_NOISE_SHAPE, **where)
    if F is mx.sym and "__record__" in attributes:
        attributes = {}  # the node's mode and rate may change, so it always has to learn the mode
    draws = operator in (*FUSED, "DropblockGenMask") and text_of(attributes, "seed") is None
    always = mode_of(operator, attributes) == "always"
    if (always and not draws) or text_of(attributes, "p") in ("0", "0.0"):
        return ones  # and no random state is used up
    if F is mx.sym:
        # oneDNN's pass for prediction removes one copy or Dropout behind an operator, and executors
        # without a gradient run that pass. It takes this copy, and so leaves the Dropout.
        ones = F.identity(ones)
    # cuDNN's Dropout ignores reseeding.
    return F.BlockGrad(F.Dropout(ones, 0.5, "always" if always else "training", cudnn_off=True))


def noise_for_node(name: str, operator: str, attributes: dict[str, Any]) -> Any:
    with mx.name.Prefix(f"{name}_noise_"):
        return _noise(mx.sym, operator, attributes)


def _visible(F: Any, operator: str, attributes: dict[str, Any], outputs: Any) -> list[Any]:
    if operator == "DropblockGenMask":
        return [F.BlockGrad(outputs)]
    if operator.startswith("_backward"):
        return [outputs]
    count = 1 + is_set(attributes, "output_mask") + is_set(attributes, "output_state")
    return [outputs[index] for index in range(count)]


def _copy(source: Any, target: Any) -> None:
    if source.ctx.device_type == "gpu" or target.stype != "default" or not source.size:
        mx.nd.identity(source, out=target)
        return
    # `target` may be a slice of an array in oneDNN's layout. Unless the slice is an input too,
    # MXNet forgets that layout, and so scrambles the rest of the array.
    everywhere = mx.nd.ones(len(source), source.ctx)
    mx.nd.where(everywhere, source, target.detach(), out=target)


def on_arrays(operator: str, inputs: list[Any], attributes: dict[str, Any], out: Any = None) -> Any:
    data, *others = (array.as_nd_ndarray() for array in inputs)
    others.append(_noise(mx.nd, operator, attributes, ctx=data.ctx))
    if data.stype != "default":
        data = data.tostype("default")
    elif mx.autograd.is_recording():
        data = mx.nd.identity(data)
    outputs = registry.invoke(PREFIX + operator, [data, *others], attributes)
    outputs = _visible(mx.nd, operator, attributes, outputs)
    if out is not None:
        for output, target in zip(outputs, out if isinstance(out, (list, tuple)) else [out]):
            _copy(output, target)
        return out
    if isinstance(inputs[0], mx.np.ndarray):
        outputs = [output.as_np_ndarray() for output in outputs]
    return outputs if len(outputs) > 1 else outputs[0]


def _input(key: str, symbol: Any, node_name: str) -> Any:
    if symbol is None:
        symbol = mx.sym.var(f"{node_name}_{key}")
    if key in _SHAPES and symbol.get_children() is None:
        symbol._set_attr(**declared(key, symbol.list_attr()))
    return symbol


def on_symbols(operator: str, inputs: dict[str, Any], attributes: dict[str, Any], name: str) -> Any:
    data, *others = (_input(key, inputs[key], name) for key in input_names(operator, attributes))
    with mx.name.Prefix(f"{name}_"):
        # MXNet would merge equal copies, and then ask one backward operator to add.
        data = mx.sym.identity(data, attr={"__uid__": uuid.uuid4().hex})
        data = mx.sym.reshape(data, shape=(-2,))  # makes sparse data dense, and is otherwise free
    others.append(noise_for_node(name, operator, attributes))
    with mx.name.NameManager():  # `name` has its prefix already
        create = registry.function(mx.sym, PREFIX + operator)
        outputs = create(data, *others, name=name, **attributes)
    with mx.name.Prefix(f"{name}_mask_"):
        return mx.sym.Group(_visible(mx.sym, operator, attributes, outputs))


def function(F: Any, operator: str) -> Any:
    """What MXNet would generate in `F` if it knew the operator's arguments."""
    description, *fields = native.DropblockHelp(operator.encode()).decode().split("\t")
    names, types, descriptions = fields[::3], fields[1::3], fields[2::3]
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
        inputs = {key: given.pop(key, None) for key in input_names(operator, given)}
        for key, value in inputs.items():
            if not isinstance(value, kind) and (value is not None or F is mx.nd):
                raise TypeError(f"{operator}: {key} must be of type {kind.__name__}, got {value!r}")
        if F is mx.nd:
            return on_arrays(operator, list(inputs.values()), given, out)
        manager = getattr(mx.name.NameManager._current, "value", None) or mx.name.NameManager()
        return on_symbols(operator, inputs, given, manager.get(name, operator.lower()))

    call.__name__ = call.__qualname__ = operator
    call.__doc__ = f"{description}\n{mx.base.build_param_doc(names, types, descriptions)}"
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call
