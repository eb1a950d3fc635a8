"""Lets a Module stand for its Symbol."""

from __future__ import annotations

from typing import Any

import mxnet as mx

from .._runtime import checks

_KINDS = mx.gluon.Block, mx.sym.Symbol, mx.mod.BaseModule


def symbols_of(module: Any) -> list[Any]:
    if isinstance(module, mx.mod.SequentialModule):
        return [symbol for part in module._modules for symbol in symbols_of(part)]
    if isinstance(module, mx.mod.BucketingModule):
        bound = [each.symbol for each in module._buckets.values()]
        return bound or [module._call_sym_gen(module._default_bucket_key)[0]]
    return [] if module.symbol is None else [module.symbol]


def block_or_symbol(model: Any, name: str = "model") -> Any:
    """Returns a Module's Symbol, and returns a Gluon block or a Symbol as it is.

    If a Module has several buckets or parts, their symbols are grouped into one Symbol. `name` is
    the argument's name, for error messages.
    """
    checks.instance(name, model, _KINDS, "a gluon.Block, a Symbol or a Module")
    if not isinstance(model, mx.mod.BaseModule):
        return model
    symbols = symbols_of(model)
    if not symbols:
        raise checks.refusal(name, "a Module that has a Symbol", model)
    return symbols[0] if len(symbols) == 1 else mx.sym.Group(symbols)
