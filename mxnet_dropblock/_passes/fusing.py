"""Makes the graph that MXNet runs, in which a layer is one node with its activation and addition.

Only cached operators and executors get that graph. Every symbol that a user holds stays as it is.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import mxnet as mx

from .._graph import records
from .._graph.graph import Graph, Node, Output
from .._portable import form as portable_form
from .._portable import operators as portable
from .._runtime import registry, symbols
from .._runtime.library import WHY_PORTABLE
from .._runtime.schemas import DROPBLOCK
from . import casts
from .patterns import (
    LEAKY_SLOPE,
    Pattern,
    Uses,
    fewest_added_in_place,
    find_patterns,
    kind_of_activation,
)

_HAS_ONEDNN = mx.runtime.Features().is_enabled("MKLDNN")
OPERATOR = "_fused_GPUDropblock"
MARK = "__fuse__"  # asks for one node what Record.is_fused asks for all of a layer's
# Of the attributes that MXNet would take for its own, these are a layer's.
_HIDDEN = ("__layer__", "__record__", "__revision__", "__salt__")
# Their outputs are dense, and they do not hand a gradient on as it is, to a variable that adds it.
_DENSE_PRODUCERS = (
    "Activation",
    "BatchNorm",
    "Convolution",
    "Deconvolution",
    "LeakyReLU",
    "Pooling",
)


def _is_wanted(record: records.Record | None) -> bool:
    return bool(record and (record.is_fused or record.is_added))


def _can_fuse(node: Node) -> bool:
    if not node.schema or not node.schema.can_be_layer or (WHY_PORTABLE and not node.is_portable):
        return False
    has_usual_inputs = node.argument("auxiliary_rate") and not node.argument("use_counter")
    return (
        node.has_one_output and has_usual_inputs and (MARK in node.attrs or _is_wanted(node.record))
    )


def _treatment_of_nan(pattern: Pattern) -> dict[str, str]:
    """oneDNN's and cuDNN's ReLU turn NaN into 0, as does one that MXNet joins with an addition."""
    is_activation = any(node.op == "Activation" for node in pattern.nodes)
    is_joined = len(pattern.terms) > 1 and os.environ.get("MXNET_USE_FUSION") != "0"
    has_onednn = _HAS_ONEDNN and os.environ.get("MXNET_MKLDNN_ENABLED") != "0"
    return {
        "gpu_zeroes_nan": str(is_activation or is_joined),
        "onednn_zeroes_nan": str(is_activation and has_onednn),
    }


@functools.lru_cache(None)
def _as_mxnet_reads(number: str) -> str:
    """MXNet's parser does not always give the nearest float32, so ask it."""
    zero = mx.nd.zeros(1, mx.cpu())
    return repr(
        registry.invoke("clip", [zero], {"a_min": number, "a_max": number}).asnumpy().item()
    )


def _attributes_of_activation(pattern: Pattern) -> dict[str, str]:
    if not pattern.activation:
        return {}
    kind = kind_of_activation(pattern.activation)
    given = {"slope": LEAKY_SLOPE, **pattern.activation.attrs}
    numbers = {"relu": (), "leaky": ("slope",), "clip": ("a_min", "a_max")}[kind]
    return {
        "activation": kind,
        "activates": pattern.activates,
        **{name: _as_mxnet_reads(given[name]) for name in numbers},
        **_treatment_of_nan(pattern),
    }


def _is_needed(key: str, text: str) -> bool:
    """Of a layer's attribute. On the portable path MXNet copies each several times a call."""
    argument = DROPBLOCK.arguments.get(key)
    if not argument:
        return key in _HIDDEN
    return key == "p" or text != argument.default  # any given p overrides a rate input


def _fuse(pattern: Pattern) -> Node:
    """The last node becomes the fused one, so the output keeps its name."""
    last = pattern.nodes[-1]
    attrs = {key: last.attrs[key] for key in ("__ctx_group__",) if key in last.attrs}
    attrs.update(_attributes_of_activation(pattern), has_rhs=str(len(pattern.terms) > 1))
    inputs = []
    for side, (data, layer) in zip(("lhs", "rhs"), pattern.terms):
        inputs += [data, *(layer.inputs[1:] if layer else ())]
        for key, text in layer.attrs.items() if layer else ():
            if _is_needed(key, text):
                attrs[f"{side}.{key}"] = text
    last.op, last.attrs, last.inputs = OPERATOR, attrs, inputs
    return last


def _make_portable(graph: Graph, nodes: list[Node]) -> None:
    """With one noise for all, and with views of the data only where they may be needed.

    On a GPU, MXNet's own fusion would turn those views into copies.
    """
    noise, uses = Graph.of(portable.noise_for_layers(nodes[0].name)).heads[0].node, Uses(graph)
    for index, node in enumerate(nodes):
        inputs = node.inputs
        portable_form.make_portable(node)
        for at, each in enumerate(inputs):
            if (each.node.op in _DENSE_PRODUCERS or each.node.schema) and not uses.are_many(each):
                node.inputs[at] = each
        # If many nodes had one BlockGrad in common, MXNet would sum their gradients for it.
        if index % max(fewest_added_in_place() - 1, 1) == 0:
            shared = Node(noise.op, f"{node.name}_noise", {"__uid__": str(index)}, [*noise.inputs])
        node.inputs[-1] = Output(shared)


def _fuse_in(graph: Graph) -> bool:
    layers = dict.fromkeys(filter(_can_fuse, graph.nodes()))
    for index, layer in enumerate(layers):
        portable_form.make_full(layer)
        if WHY_PORTABLE:
            layer.attrs["__salt__"] = str(index)
    casts.remove_idle_casts(graph, layers)
    fused = list(map(_fuse, find_patterns(graph, layers)))
    if WHY_PORTABLE and layers:
        _make_portable(graph, [node for node in graph.nodes() if node in layers or node in fused])
    return bool(layers if WHY_PORTABLE else fused)


def to_run(symbol: Any) -> Any:
    """A symbol with the same inputs, outputs and results; `symbol` itself if nothing is fused."""
    if not records.exist() or os.environ.get("MXNET_DROPBLOCK_FUSE") == "0":
        return symbol
    text = symbols.to_json(symbol.handle)
    is_wanted = f'"{MARK}"' in text or any(map(_is_wanted, records.named_in(text)))
    # Mirroring picks single nodes to run again.
    if not is_wanted or records.is_mirroring() or '"__force_mirroring__"' in text:
        return symbol
    graph = Graph.of(symbol)
    changes = list(map(_fuse_in, graph.with_subgraphs()))
    return graph.to_symbol() if any(changes) else symbol
