"""Makes ``ParameterDict`` overlook settings, so that a file opens whether or not it holds them.

It has no optional parameters. ``Block.load_parameters`` also takes that route: for files in the old
format, and for blocks whose parameters are all their own.
"""

from __future__ import annotations

import functools
from typing import Any

from mxnet.gluon import ParameterDict

from ._settings import SETTING_NAME, Setting

_load, _load_dict = ParameterDict.load, ParameterDict.load_dict
_save, _list_ctx = ParameterDict.save, ParameterDict.list_ctx


def _without_settings(parameters: Any) -> Any:
    others = {name: each for name, each in parameters.items() if not isinstance(each, Setting)}
    if len(others) == len(parameters.keys()):
        return parameters
    reduced = ParameterDict(parameters.prefix)
    reduced.update(others)
    return reduced


@functools.wraps(_load)
def load(self: Any, *args: Any, **kwargs: Any) -> None:
    _load(_without_settings(self), *args, **kwargs)


@functools.wraps(_load_dict)
def load_dict(
    self: Any,
    param_dict: Any,
    ctx: Any = None,
    allow_missing: bool = False,
    ignore_extra: bool = False,
    restore_prefix: str = "",
    *args: Any,
    **kwargs: Any,
) -> None:
    self = _without_settings(self)
    if isinstance(param_dict, dict):
        # An imported symbol has its settings as plain parameters, and needs them.
        wanted = self.keys()
        param_dict = {
            key: array
            for key, array in param_dict.items()
            if not SETTING_NAME.search(key) or restore_prefix + key.rpartition(":")[2] in wanted
        }
    _load_dict(self, param_dict, ctx, allow_missing, ignore_extra, restore_prefix, *args, **kwargs)


@functools.wraps(_save)
def save(self: Any, filename: str, strip_prefix: str = "") -> None:
    # With a prefix to strip, the file is a checkpoint. Without, it may go with a saved symbol.
    _save(_without_settings(self) if strip_prefix else self, filename, strip_prefix)


@functools.wraps(_list_ctx)
def list_ctx(self: Any) -> Any:
    # Settings are never told where the others were loaded.
    return _list_ctx(_without_settings(self)) or _list_ctx(self)


ParameterDict.load, ParameterDict.load_dict = load, load_dict
ParameterDict.save, ParameterDict.list_ctx = save, list_ctx
