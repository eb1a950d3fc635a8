"""Tells MXNet's ONNX exporter that our operators do nothing in prediction."""

from __future__ import annotations

import functools
from typing import Any

from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

from .._passes.stripping import strip_dropblock
from .._runtime import symbols
from .._runtime.schemas import PORTABLE_PREFIX, PUBLIC


def export_graph(original: Any, /, self: Any, sym: Any, *args: Any, **kwargs: Any) -> Any:
    """Refuses a graph in which one of our operators has an effect in prediction.

    The converters cannot check that, as they are not told which tensors are the graph's outputs.
    """
    if "Dropblock" in symbols.to_json(sym.handle):
        strip_dropblock(sym)
    return original(self, sym, *args, **kwargs)


def _convert(node: dict[str, Any], **context: Any) -> list[Any]:
    """Returns an Identity for the data, and ones for a mask that the node puts out."""
    name, is_portable = node["name"], node["op"].startswith(PORTABLE_PREFIX)
    # The exporter knows the outputs of a node by their numbers. The first needs none if its name
    # ends in "_output", as it does unless the node is portable.
    parts = {f"{name}0" if is_portable else name: "_copy"}
    if node.get("attrs", {}).get("output_mask") in ("True", "true", "1"):
        parts[f"{name}1"] = "ones_like"
        if not is_portable:
            parts[f"{name}_mask"] = "ones_like"  # An output of the graph is known by its own name.
    converted = (
        MXNetGraph.convert_layer({"op": op, "name": part, "inputs": node["inputs"][:1]}, **context)
        for part, op in parts.items()
    )
    return [each for nodes, _ in converted for each in nodes]


def _convert_reshape(original: Any, node: dict[str, Any], **context: Any) -> Any:
    """The portable form has a Reshape that keeps the shape, which MXNet's converter refuses."""
    if node["attrs"].get("shape") == "(-2,)":
        return MXNetGraph.convert_layer({**node, "op": "_copy"}, **context)[0]
    return original(node, **context)


def register_converters() -> None:
    for version, converters in MXNetGraph.registry_.items():
        if "Reshape" in converters:
            convert = functools.partial(_convert_reshape, converters["Reshape"])
            MXNetGraph.register("Reshape", version)(convert)
    for name in PUBLIC:
        MXNetGraph.register(name)(_convert)
        MXNetGraph.register(PORTABLE_PREFIX + name)(_convert)
