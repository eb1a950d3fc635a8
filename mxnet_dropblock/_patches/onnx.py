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
    """Returns the ONNX nodes for one of our nodes: an Identity, and ones for any output mask."""
    name, is_portable = node["name"], node["op"].startswith(PORTABLE_PREFIX)
    # The exporter refers to an output by the node's name followed by the output's number. It leaves
    # the number out if MXNet's name for the output ends in "_output". That holds for a node's first
    # output, unless the node is in the portable form.
    parts = {f"{name}0" if is_portable else name: "_copy"}
    if node.get("attrs", {}).get("output_mask") in ("True", "true", "1"):
        parts[f"{name}1"] = "ones_like"
        if not is_portable:
            parts[f"{name}_mask"] = "ones_like"  # An output of the graph goes by its own name.
    converted = (
        MXNetGraph.convert_layer({"op": op, "name": part, "inputs": node["inputs"][:1]}, **context)
        for part, op in parts.items()
    )
    return [each for nodes, _ in converted for each in nodes]


def _convert_reshape(original: Any, node: dict[str, Any], **context: Any) -> Any:
    """Converts a Reshape, and treats one that keeps the shape as a copy.

    The portable form has such a Reshape, and MXNet's own converter refuses it.
    """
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
