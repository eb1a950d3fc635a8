"""The plain, versioned dictionaries in which random and schedule states are stored."""

from __future__ import annotations

from typing import Any

from . import checks

_VERSIONS = {"net": 3, "stream": 1}


def make(kind: str, **fields: Any) -> dict[str, Any]:
    return {"format": f"mxnet_dropblock.{kind}", "version": _VERSIONS[kind], **fields}


def fields_of(name: str, value: Any, *keys: str) -> list[Any]:
    """Returns a dictionary's values in the order of `keys`. It must have exactly those keys."""
    if not isinstance(value, dict) or value.keys() != set(keys):
        raise checks.refusal(name, f"a dictionary with the keys {', '.join(keys)}", value)
    return [value[key] for key in keys]


def read(kind: str, document: Any, *keys: str) -> list[Any]:
    """Returns the values for `keys` from a dictionary that `make` built for this `kind`."""
    expected = make(kind)
    # The format and the version are checked first. Another format or a later version would have
    # other keys too, and an error about those keys would hide the cause.
    if isinstance(document, dict):
        for key, wanted in expected.items():
            found = document.get(key)
            if type(found) is not type(wanted) or found != wanted:
                raise checks.refusal(f"the state's {key}", f"{wanted!r} in this release", found)
    return fields_of("the state", document, *expected, *keys)[len(expected) :]
