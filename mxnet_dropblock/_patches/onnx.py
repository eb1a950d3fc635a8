"""Tells MXNet's ONNX exporter that our operators do nothing in prediction."""

from __future__ import annotations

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
    nodes = context["mx_graph"]
    if not any("Dropblock" in each["op"] for each in nodes[: context["idx"]]):
        _refuse_lasting_effects(nodes)
    parts = [{**node, "op": "_copy", "inputs": node["inputs"][:1]}]
    if node.get("attrs", {}).get("output_mask") in ("True", "true", "1"):
        parts.append({**parts[0], "op": "ones_like", "name": f"{node['name']}1"})
    converted = [each for part in parts for each in MXNetGraph.convert_layer(part, **context)[0]]
    return converted


def register_converters() -> None:
    for name in PUBLIC:
        MXNetGraph.register(name)(_convert)
        MXNetGraph.register(PORTABLE_PREFIX + name)(_convert)
