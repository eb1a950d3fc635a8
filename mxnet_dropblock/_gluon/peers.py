"""Finds the DropBlock layers of GluonCV and of ``resnest``, and turns them into ours."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from . import blocks
from .layer import DropBlock

# By the name of our class for each, which pickles hold.
_MODULES = {"FromGluonCV": "gluoncv.nn.dropblock", "FromResNeSt": "resnest.gluon.dropblock"}


@functools.lru_cache
def __getattr__(name: str) -> Any:
    """A class of ours that is also the peer's, since its scheduler passes over any other.

    It is made on demand, as neither package need be installed.
    """
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    bases = DropBlock, importlib.import_module(_MODULES[name]).DropBlock
    members = {"__module__": __name__, "__qualname__": name, "drop_prob": DropBlock.p}
    return type(DropBlock.__name__, bases, members)


def _class_name_for(block: Any) -> str | None:
    modules = {kind.__module__ for kind in type(block).__mro__}
    return next((name for name in _MODULES if _MODULES[name] in modules), None)


def layers_in(net: Any) -> list[Any]:
    others = (block for _, block in blocks.walk(net) if not isinstance(block, DropBlock))
    return list(filter(_class_name_for, others))


def convert(theirs: Any, ours: DropBlock) -> None:
    """The object stays, so it makes no difference how its parent holds it."""
    theirs.__class__, theirs.__dict__ = __getattr__(_class_name_for(theirs)), vars(ours)
    theirs._hold(ours._record)
    theirs._scope._block = theirs  # or a copy would meet two objects with one __dict__
