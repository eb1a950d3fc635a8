"""Makes the operators' functions for ``mx.nd`` and ``mx.sym`` on the portable path.

The library API cannot declare an operator's arguments. So the function that MXNet generates would
take neither a positional argument nor an input by name.
"""

from __future__ import annotations

import inspect
from typing import Any

import mxnet as mx

from .._runtime.schemas import SCHEMAS
from .eager import on_arrays
from .operators import on_symbols


def function(F: Any, operator: str) -> Any:
    """Returns the function that MXNet would generate in `F` if it knew the operator's arguments."""
    schema = SCHEMAS[operator]
    names, types, descriptions = map(list, zip(*schema.help))
    kind, plain = mx.nd.NDArray if F is mx.nd else mx.sym.Symbol, inspect.Parameter
    positional = names + (["out", "name"] if F is mx.nd else ["name", "attr", "out"])
    signature = inspect.Signature(
        [plain(name, plain.POSITIONAL_OR_KEYWORD, default=None) for name in positional]
        + [plain("kwargs", plain.VAR_KEYWORD)]
    )

    def call(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(positional, args), **kwargs)
        if len(given) != len(args) + len(kwargs):
            # An argument is surplus or was given twice, and `bind` raises Python's usual error for
            # that. `bind` is too slow to use for every call.
            signature.bind(*args, **kwargs)
        given.update(given.pop("attr", None) or {})
        name, out = given.pop("name", None), given.pop("out", None)
        inputs = {port.name: given.pop(port.name, None) for port in schema.inputs(given)}
        for key, value in inputs.items():
            if not isinstance(value, kind) and (value is not None or F is mx.nd):
                raise TypeError(f"{operator}: {key} must be of type {kind.__name__}, got {value!r}")
        if F is mx.nd:
            return on_arrays(operator, list(inputs.values()), given, out)
        manager = getattr(mx.name.NameManager._current, "value", None) or mx.name.NameManager()
        return on_symbols(operator, inputs, given, manager.get(name, operator.lower()))

    call.__name__ = call.__qualname__ = operator
    call.__doc__ = f"{schema.description}\n{mx.base.build_param_doc(names, types, descriptions)}"
    call.__signature__ = signature  # type: ignore[attr-defined]
    return call
