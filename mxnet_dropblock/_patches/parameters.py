"""Patches for the hidden parameters that layers had in the first release."""

from __future__ import annotations

from typing import Any

from mxnet.gluon import ParameterDict

from .._legacy import offering, settings
from .replicas import records_behind
from .wrapping import Function, wraps


@wraps(ParameterDict, "__getitem__")
def _get_parameter(original: Function, self: Any, key: Any) -> Any:
    """A net does not list the rate that one of its layers offers, but gives it when asked."""
    for record in () if key in self._params else records_behind(self):
        if not record.is_imported and key == f"{record.legacy_stem}rate":
            return offering.OfferedRate(record)
    return original(self, key)


@wraps(ParameterDict, "load_dict")
def _load_parameters(
    original: Function,
    self: Any,
    param_dict: Any,
    ctx: Any = None,
    allow_missing: bool = False,
    ignore_extra: bool = False,
    restore_prefix: str = "",
    *args: Any,
    **kwargs: Any,
) -> None:
    """A file opens whether or not it holds hidden parameters."""
    self = settings.without_settings(self)
    if isinstance(param_dict, dict):
        param_dict = settings.without_unwanted_settings(param_dict, self.keys(), restore_prefix)
    original(self, param_dict, ctx, allow_missing, ignore_extra, restore_prefix, *args, **kwargs)
