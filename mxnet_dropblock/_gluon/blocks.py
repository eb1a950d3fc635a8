"""Walking a network's tree of blocks, and tracing it."""

from __future__ import annotations

import contextlib
import inspect
from typing import Any, Iterator

import mxnet as mx
from mxnet.gluon.block import _flatten, _regroup

from .._runtime import checks
from . import splicing


def children_of(block: Any) -> list[tuple[str, Any]]:
    """With the layer that is spliced onto the block, which MXNet does not count as its child."""
    splice = splicing.splice_of(block)
    return [*block._children.items(), *([(splicing.KEY, splice.layer)] if splice else [])]


def path_of(parent: str, key: str) -> str:
    return f"{parent}.{key}" if parent else key


def walk(net: Any) -> Iterator[tuple[str, Any]]:
    """Each block once, parents first, with its path as ``save_parameters`` spells it."""
    checks.instance("net", net, mx.gluon.Block, "a gluon.Block")
    seen, pending = set(), [("", net)]
    while pending:
        path, block = pending.pop()
        if id(block) not in seen:
            seen.add(id(block))
            yield path, block
            pending += [(path_of(path, key), each) for key, each in reversed(children_of(block))]


def forget_graphs(net: Any) -> None:
    for _, block in walk(net):
        if isinstance(block, mx.gluon.HybridBlock):
            block._clear_cached_op()


@contextlib.contextmanager
def _leaving_no_mark(net: Any) -> Iterator[None]:
    """A trace must run no hook, use up no name, and fix no parameter's shape or type."""
    blocks = [block for _, block in walk(net)]
    hooks = [(block._forward_pre_hooks, block._forward_hooks) for block in blocks]
    variables = {each: each._var for block in blocks for each in block.params.values()}
    for block in blocks:
        block._forward_pre_hooks, block._forward_hooks = {}, {}
    try:
        with mx.name.NameManager():
            yield
    finally:
        for block, kept in zip(blocks, hooks):
            block._forward_pre_hooks, block._forward_hooks = kept
        for parameter, variable in variables.items():
            parameter._var = variable


def _count_inputs(block: Any) -> int:
    arguments = inspect.signature(type(block).hybrid_forward).parameters.values()
    required = [
        each
        for each in arguments
        if each.kind is each.POSITIONAL_OR_KEYWORD
        and each.default is each.empty
        and each.name not in block._reg_params
    ]
    return max(len(required) - len(("self", "F")), 1)


def trace(block: Any, inputs: list[Any] | None = None) -> Any:
    """A HybridBlock's graph, made afresh. `inputs` are the variables of its cached graph."""
    if inputs is None:
        arguments = [mx.sym.var(f"data{index}") for index in range(_count_inputs(block))]
    else:
        given = iter(inputs)
        formats = _flatten_format(block._in_format)
        arguments = _regroup([None if f == -1 else next(given) for f in formats], block._in_format)
    if mx.is_np_array():
        arguments = [x.as_np_ndarray() if isinstance(x, mx.sym.Symbol) else x for x in arguments]
    with _leaving_no_mark(block), block.name_scope():
        parameters = {name: each.var() for name, each in block._reg_params.items()}
        outputs, _ = _flatten(block.hybrid_forward(mx.sym, *arguments, **parameters), "output")
    return mx.sym.Group([each for each in outputs if each is not None])


def _flatten_format(nested: Any) -> list[int]:
    """Gluon describes a block's arguments by nested lists, with -1 for each that is None."""
    return [nested] if isinstance(nested, int) else [f for n in nested for f in _flatten_format(n)]
