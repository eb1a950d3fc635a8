"""Finds the DropBlock layers of our *peers*, GluonCV and ``resnest``, and turns them into ours."""

from __future__ import annotations

import functools
import importlib
from typing import Any

from . import blocks
from .layer import DropBlock

# The module of each peer's layer, by the name of our class for that peer. Pickles hold these names.
_MODULES = {"FromGluonCV": "gluoncv.nn.dropblock", "FromResNeSt": "resnest.gluon.dropblock"}


@functools.lru_cache
def __getattr__(name: str) -> Any:
    """Returns a class that derives from both our DropBlock and the peer's DropBlock.

    The peer's scheduler ignores any layer that is not an instance of the peer's class. The class is
    made on demand, because neither peer has to be installed.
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
    """Turns a peer's layer into `ours` in place, by changing its class and its attributes.

    The object stays the same, so it does not matter how its parent refers to it.
    """
    theirs.__class__, theirs.__dict__ = __getattr__(_class_name_for(theirs)), vars(ours)
    theirs._hold(ours._record)
    # If the scope still led to `ours`, copying the net would meet two objects with one __dict__.
    theirs._scope._block = theirs
