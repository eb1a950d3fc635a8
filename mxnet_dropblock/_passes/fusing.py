"""Makes the graph that MXNet runs, in which a layer is one node with its activation and addition.

Only cached operators and executors get that graph. Every symbol that a user holds stays as it is.
"""

from __future__ import annotations

import functools
import os
from typing import Any

import mxnet as mx

from .._graph import records
from .._graph.graph import Graph, Node
from .._portable import form as portable_form
from .._portable import sharing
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
# This attribute asks for one node to be fused. Record.is_fused asks that for all of a layer's
# nodes.
MARK = "__fuse__"
# These attributes are named like MXNet's own. But they belong to a layer, so a fused node needs
# them.
_HIDDEN = ("__layer__", "__record__", "__revision__", "__salt__")
# On the portable path, a layer can read the output of these operators directly. That output is
# dense. And these operators never pass a gradient on unchanged, so the layer's backward pass is not
# asked to add to the gradient of a variable before them.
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
    """Returns the attributes that make the fused ReLU treat NaN as the separate ReLU would.

    The ReLUs of oneDNN and cuDNN turn NaN into 0. So does a ReLU that MXNet's own fusion joins with
    an addition on a GPU.
    """
    is_activation = any(node.op == "Activation" for node in pattern.nodes)
    is_joined = len(pattern.terms) > 1 and os.environ.get("MXNET_USE_FUSION") != "0"
    has_onednn = _HAS_ONEDNN and os.environ.get("MXNET_MKLDNN_ENABLED") != "0"
    return {
        "gpu_zeroes_nan": str(is_activation or is_joined),
        "onednn_zeroes_nan": str(is_activation and has_onednn),
    }


@functools.lru_cache(None)
def _as_mxnet_reads(number: str) -> str:
    """Returns `number` as MXNet parses it. Its parser does not always give the nearest float32."""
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
    """Whether the fused node needs this attribute of a layer.

    Defaults are left out, because on the portable path MXNet copies each attribute several times in
    each call.
    """
    argument = DROPBLOCK.arguments.get(key)
    if not argument:
        return key in _HIDDEN
    # Even a p with the default value stays, because a given p overrides a rate input.
    return key == "p" or text != argument.default


def _needed_attributes(node: Node) -> dict[str, str]:
    """Returns the attributes that our operator reads, of a layer's node or of a fused node."""
    if node.op == OPERATOR:
        return {key: text for key, text in node.attrs.items() if key != "__ctx_group__"}
    return {key: text for key, text in node.attrs.items() if _is_needed(key, text)}


def _fuse(pattern: Pattern) -> Node:
    """Turns a pattern's last node into the fused node, so that the output keeps its name."""
    last = pattern.nodes[-1]
    attrs = {key: last.attrs[key] for key in ("__ctx_group__",) if key in last.attrs}
    attrs.update(_attributes_of_activation(pattern), has_rhs=str(len(pattern.terms) > 1))
    inputs = []
    for side, (data, layer) in zip(("lhs", "rhs"), pattern.terms):
        inputs.append(data)
        if not layer:
            continue
        inputs += layer.inputs[1:]
        attrs.update({f"{side}.{key}": text for key, text in _needed_attributes(layer).items()})
    last.op, last.attrs, last.inputs = OPERATOR, attrs, inputs
    return last


def _make_portable(graph: Graph, nodes: list[Node]) -> None:
    """Puts these nodes into the portable form, with as few views as possible.

    _portable/operators.py describes that form's views. Here data goes through a view only where it
    may need one. On a GPU, MXNet's own fusion would turn each view into a real copy.
    """
    uses = Uses(graph)
    for node in nodes:
        inputs = node.inputs
        portable_form.make_portable(node)
        for at, each in enumerate(inputs):
            if (each.node.op in _DENSE_PRODUCERS or each.node.schema) and not uses.are_many(each):
                node.inputs[at] = each


def _in_small_groups(nodes: list[Node]) -> list[list[Node]]:
    """Splits the readers of the noise into groups, each of which gets its own copy of it.

    If many nodes read the same array, MXNet would sum their gradients for it, even though nothing
    needs that sum.
    """
    size = max(fewest_added_in_place() - 1, 1)
    return [nodes[at : at + size] for at in range(0, len(nodes), size)]


def _fuse_in(graph: Graph, is_cached: bool) -> bool:
    """Fuses the layers of one graph or subgraph. Returns whether the graph needs a new symbol."""
    layers = dict.fromkeys(filter(_can_fuse, graph.nodes()))
    # A layer without a record may count its calls in its operator's state. If there is such a
    # layer, every layer keeps its own state.
    shares_state = is_cached and not graph.is_subgraph and all(each.record for each in layers)
    for index, layer in enumerate(layers):
        portable_form.make_full(layer)
        if WHY_PORTABLE:
            # The layers will share their random bits. Each adds its own salt to get its own mask.
            layer.attrs["__salt__"] = str(index)
    casts.remove_idle_casts(graph, layers)
    fused = list(map(_fuse, find_patterns(graph, layers)))
    if not (WHY_PORTABLE and layers):
        return bool(fused)
    nodes = [node for node in graph.nodes() if node in layers or node in fused]
    # A user's own attributes may hold any text, even the separators of packed attributes. So we
    # note the needed ones now, before `_make_portable` adds those of the current AttrScope.
    needed = {node: _needed_attributes(node) for node in nodes}
    _make_portable(graph, nodes)
    if shares_state:
        for node in nodes:
            node.attrs = needed[node]
        sharing.share_state(graph, _in_small_groups(nodes))
    else:
        sharing.share_noise(_in_small_groups(nodes))
    return True


def to_run(symbol: Any, is_cached: bool = False) -> Any:
    """Returns the fused symbol, which has the same inputs, outputs and results as `symbol`.

    If there is nothing to fuse, this returns `symbol` itself. `is_cached` says that a cached
    operator will run the symbol, and not an executor.
    """
    if not records.exist() or os.environ.get("MXNET_DROPBLOCK_FUSE") == "0":
        return symbol
    text = symbols.to_json(symbol.handle)
    is_wanted = f'"{MARK}"' in text or any(map(_is_wanted, records.named_in(text)))
    # Mirroring picks single nodes to run again during backward, so those must stay separate.
    if not is_wanted or records.is_mirroring() or '"__force_mirroring__"' in text:
        return symbol
    graph = Graph.of(symbol)
    changes = [_fuse_in(each, is_cached) for each in graph.with_subgraphs()]
    return graph.to_symbol() if any(changes) else symbol
