"""Tells MXNet's ONNX exporter that our operators do nothing in prediction."""

from __future__ import annotations

import functools
import json
from typing import Any

from mxnet.onnx.mx2onnx._export_onnx import MXNetGraph

from .._graph.graph import Graph
from .._passes import stripping
from .._runtime.schemas import PORTABLE_PREFIX, PUBLIC


def _refuse_lasting_effects(nodes: list[dict[str, Any]]) -> None:
    read = {at for node in nodes for at, *_ in node["inputs"]}
    heads = [[at, 0] for at in range(len(nodes)) if at not in read]
    stripping.strip_all(Graph.from_json(json.dumps({"nodes": nodes, "heads": heads})))


def _convert(node: dict[str, Any], **context: Any) -> list[Any]:
    """An Identity, and ones where a mask is put out."""
    _refuse_lasting_effects(context["mx_graph"])
    number = "0" if node["op"].startswith(PORTABLE_PREFIX) else ""  # that one has several outputs
    parts = [{**node, "op": "_copy", "name": node["name"] + number, "inputs": node["inputs"][:1]}]
    if node.get("attrs", {}).get("output_mask") in ("True", "true", "1"):
        parts.append({**parts[0], "op": "ones_like", "name": f"{node['name']}1"})
    return [each for part in parts for each in MXNetGraph.convert_layer(part, **context)[0]]


def _convert_reshape(original: Any, node: dict[str, Any], **context: Any) -> Any:
    """The portable form has one that keeps the shape, which MXNet's own converter refuses."""
    if node["attrs"].get("shape") == "(-2,)":
        _refuse_lasting_effects(context["mx_graph"])  # before MXNet stumbles on the noise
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
