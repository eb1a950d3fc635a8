"""The plain, versioned dictionaries in which random and schedule states are stored."""

from __future__ import annotations

from typing import Any

from . import checks

_VERSIONS = {"net": 3, "stream": 1}


def make(kind: str, **fields: Any) -> dict[str, Any]:
    return {"format": f"mxnet_dropblock.{kind}", "version": _VERSIONS[kind], **fields}


def fields_of(name: str, value: Any, *keys: str) -> list[Any]:
    """The values of a dictionary that must have exactly these keys."""
    if not isinstance(value, dict) or value.keys() != set(keys):
        raise checks.refusal(name, f"a dictionary with the keys {', '.join(keys)}", value)
    return [value[key] for key in keys]


def read(kind: str, document: Any, *keys: str) -> list[Any]:
    """The fields of a document that `make` wrote."""
    expected = make(kind)
    # These come first, as another format or a later version would have other keys too.
    for key in expected if isinstance(document, dict) else ():
        found = document.get(key)
        if type(found) is not type(expected[key]) or found != expected[key]:
            raise checks.refusal(f"the state's {key}", f"{expected[key]!r} in this release", found)
    return fields_of("the state", document, *expected, *keys)[len(expected) :]
