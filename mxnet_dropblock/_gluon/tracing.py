"""Traces a block, which means running it on symbols to learn its graph, without changing it."""

from __future__ import annotations

import collections
import contextlib
import inspect
import itertools
import random
import types
from typing import Any, Iterator

import mxnet as mx
import numpy as np
from mxnet.gluon.block import _flatten, _regroup

from . import blocks, splicing
from .changing import Snapshot

_MUTABLE = (list, set, dict, collections.OrderedDict)
_FOR_SYMBOLS = {"nd": mx.sym, "ndarray": mx.sym, "np": mx.sym.np, "npx": mx.sym.npx}


def _symbolic_forward(kind: Any) -> Any:
    """Returns a copy of a class's `forward` that uses ``mx.sym`` in place of ``mx.nd``.

    Returns None if the method is MXNet's own, or is not a plain Python function.
    """
    forward = kind.forward
    if not isinstance(forward, types.FunctionType) or forward.__module__.startswith("mxnet."):
        return None
    swaps = {id(getattr(mx, name)): module for name, module in _FOR_SYMBOLS.items()}
    swaps[id(mx)] = types.SimpleNamespace(**{**vars(mx), **_FOR_SYMBOLS})
    names = {name: swaps.get(id(value), value) for name, value in forward.__globals__.items()}
    twin = types.FunctionType(
        forward.__code__, names, None, forward.__defaults__, forward.__closure__
    )
    twin.__kwdefaults__ = forward.__kwdefaults__
    return twin


def _any_normalization(block: Any, F: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs a normalization block on symbols, or uses an L2Normalization if that fails.

    Some such blocks need arrays, as GluonCV's GroupNorm does. For analysis it matters only that a
    normalization keeps the shape of its feature map.
    """
    try:
        return type(block).hybrid_forward(block, F, x, *args, **kwargs)
    except Exception:  # Each block fails on symbols in its own way.
        return F.L2Normalization(x)


def _code_for_symbols(block: Any, is_rough: bool) -> dict[str, Any]:
    if isinstance(block, mx.gluon.HybridBlock):
        is_normalization = "Norm" in type(block).__name__ and not block._children
        return {"hybrid_forward": _any_normalization} if is_rough and is_normalization else {}
    forward = _symbolic_forward(type(block))
    return {"forward": forward} if forward else {}


@contextlib.contextmanager
def leaving_no_mark(net: Any, is_rough: bool = False) -> Iterator[None]:
    """Lets the body trace `net`, and then undoes the side effects of the trace.

    A trace must not run a hook, use up a name or a random number, or leave an attribute or a shape
    set. With `is_rough`, the graph is for analysis only, so a block that needs arrays may be
    replaced with a similar operator.
    """
    saved = [(block, Snapshot(block), block._scope._counter) for _, block in blocks.walk(net)]
    variables = {each: each._var for block, *_ in saved for each in block.params.values()}
    generators = random.getstate(), np.random.get_state()
    try:
        for block, _, counter in saved:
            # The trace gets copies of the block's lists, sets and dictionaries, because a forward
            # pass may add to them. Faster R-CNN's forward pass adds children, for example.
            vars(block).update({k: v.copy() for k, v in vars(block).items() if type(v) in _MUTABLE})
            block._scope._counter = dict(counter)
            for hooks in ("_forward_pre_hooks", "_forward_hooks"):
                vars(block)[hooks] = collections.OrderedDict()
            vars(block)[splicing.TRACED] = code = _code_for_symbols(block, is_rough)
            for name, function in code.items():
                vars(block).setdefault(name, function.__get__(block))
        with mx.name.NameManager():
            yield
    finally:
        random.setstate(generators[0])
        np.random.set_state(generators[1])
        for block, snapshot, counter in saved:
            snapshot.restore()
            block._scope._counter = counter
        for parameter, variable in variables.items():
            parameter._var = variable


def _count_inputs(block: Any, with_optional: bool) -> int:
    method = splicing.forward_method(block)
    arguments = inspect.signature(getattr(type(block), method)).parameters.values()
    wanted = [
        each
        for each in arguments
        if each.kind is each.POSITIONAL_OR_KEYWORD
        and (each.default is each.empty or (with_optional and each.default is None))
        and each.name not in block._reg_params
    ]
    return max(len(wanted) - len(("self",) if method == "forward" else ("self", "F")), 1)


def _flatten_format(nested: Any) -> list[int]:
    """Flattens the nested lists in which Gluon describes a block's arguments.

    An entry of -1 stands for an argument that is None.
    """
    return [nested] if isinstance(nested, int) else [f for n in nested for f in _flatten_format(n)]


def _variables() -> Iterator[Any]:
    return (mx.sym.var(f"data{index}") for index in itertools.count())


def _of_right_kind(symbols: Iterator[Any]) -> Iterator[Any]:
    return (each.as_np_ndarray() if mx.is_np_array() else each for each in symbols)


def arguments_as_before(block: Any, inputs: list[Any] | None = None) -> list[Any]:
    """Returns `inputs`, nested as the arguments of the block's last cached graph were.

    Without `inputs`, this makes new variables.
    """
    given = _of_right_kind(iter(inputs) if inputs else _variables())
    flat = [None if each == -1 else next(given) for each in _flatten_format(block._in_format)]
    return list(_regroup(flat, block._in_format))


def arguments_by_signature(block: Any, with_optional: bool = False) -> list[Any]:
    variables = _of_right_kind(_variables())
    return [next(variables) for _ in range(_count_inputs(block, with_optional))]


def trace(block: Any, inputs: list[Any] | None = None) -> Any:
    """Traces a HybridBlock afresh, and returns its symbol.

    `inputs` are the variables of the block's cached graph. Without them, the block gets a new
    variable for each argument that it requires.
    """
    arguments = arguments_as_before(block, inputs) if inputs else arguments_by_signature(block)
    with leaving_no_mark(block), block.name_scope():
        parameters = {name: each.var() for name, each in block._reg_params.items()}
        outputs, _ = _flatten(block.hybrid_forward(mx.sym, *arguments, **parameters), "output")
    return mx.sym.Group([each for each in outputs if each is not None])
