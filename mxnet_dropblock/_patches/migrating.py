"""Wrappers that notice when MXNet reads a file of an earlier release, and load `_migration` then.

Such a file shows itself by a *hidden rate*: a parameter or an auxiliary state that holds a layer's
rate. An old pickle shows itself by naming a module that has moved.
"""

from __future__ import annotations

import importlib.machinery
import inspect
import re
import sys
from typing import Any, Iterable

from .._graph.graph import Graph

_HIDDEN_RATE = re.compile(r"(?<!gpu)dropblock\d+_rate$")


def _has_hidden_rate(names: Iterable[str]) -> bool:
    return any(map(_HIDDEN_RATE.search, names))


def upgraded(graph: Graph) -> Graph:
    if _has_hidden_rate(node.name for _, node in graph.walk() if node.is_variable):
        from .._migration import symbols

        symbols.mark_layers(graph)
    return graph


def initial_states(symbol: Any) -> dict[str, Any]:
    """Returns the initial values of the auxiliary states that only an old symbol has, by name."""
    if not _has_hidden_rate(symbol.list_auxiliary_states()):
        return {}
    from .._migration import symbols

    return symbols.initial_states(symbol)


def load_parameters(original: Any, /, self: Any, param_dict: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(param_dict, dict) and _has_hidden_rate(param_dict):
        from .._migration import parameters

        given = inspect.signature(original).bind(self, param_dict, *args, **kwargs).arguments
        prefix = given.get("restore_prefix", "")
        param_dict = parameters.without_unwanted(param_dict, self.keys(), prefix)
    return original(self, param_dict, *args, **kwargs)


def init_module(original: Any, /, self: Any, *args: Any, **kwargs: Any) -> None:
    given = inspect.signature(original).bind(self, *args, **kwargs)
    states = given.arguments.get("aux_params")
    if states is not None and _has_hidden_rate([*states, *self._aux_names]):
        from .._migration import symbols

        given.arguments["aux_params"] = symbols.fit_states(self.symbol, states)
    original(*given.args, **given.kwargs)


class _MovedModules:
    """An import finder that supplies the modules which old pickles name.

    It is the last of Python's finders, so it is asked only for a module that does not exist.
    """

    @staticmethod
    def find_spec(name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        if not name.startswith("mxnet_dropblock._") or "._migration" in name:
            return None
        from .._migration import moved

        return moved.find_spec(name)


def serve_moved_modules() -> None:
    """Installs the finder. A pickle needs it, since it names the module that each class was in."""
    if _MovedModules not in sys.meta_path:
        sys.meta_path.append(_MovedModules)
