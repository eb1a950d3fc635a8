"""What each operator declares in C++ (src/ops/schema.h), for Python to read."""

from __future__ import annotations

import json
import re
from typing import Any, Mapping, NamedTuple

from .library import native

Attributes = Mapping[str, Any]  # of a node or a call, as text or as Python values


class Port(NamedTuple):
    """An input or an output."""

    name: str
    role: str  # 'data', 'shape', 'mask', 'setting' or 'state'
    flag: str | None  # the argument that must be True for a node to have it
    size: int  # of a setting


class Argument(NamedTuple):
    name: str
    type: str
    default: str | None
    if_none: str | None  # where None reads like "none at all": what to pass for that

    def parse(self, text: str) -> Any:
        """For text that the operator has accepted."""
        if self.type == "boolean":
            return text in ("True", "true", "1")
        if "int" in self.type:
            numbers: tuple[float, ...] = tuple(map(int, re.findall(r"-?\d+", text)))
        elif "float" in self.type:
            numbers = tuple(map(float, re.findall(r"[^][(), ]+", text)))
        else:
            return text
        return numbers if text[0] in "([" else numbers[0]


def text_of(attributes: Attributes, name: str) -> str | None:
    """An attribute as the operator sees it, to which None is the same as absent."""
    text = str(attributes.get(name)).strip()
    return None if text == "None" else text


class Schema:
    def __init__(self, fields: list[Any]) -> None:
        self.name: str = fields[0]
        self.description: str = fields[1]
        self.help: list[list[str]] = fields[2]  # each entry's name, type and description
        self._inputs, self._outputs = ([Port(*each) for each in ports] for ports in fields[3:5])
        self.arguments = {each[0]: Argument(*each) for each in fields[5]}
        self.draws: bool = fields[6]
        self.can_be_layer: bool = fields[7]
        self.passes_through: str | None = fields[8]

    def value(self, attributes: Attributes, name: str) -> Any:
        """An argument's value or default. None if it has neither, or is not this operator's."""
        argument = self.arguments.get(name)
        text = argument and (text_of(attributes, name) or argument.default)
        return argument.parse(text) if argument and text else None

    def inputs(self, attributes: Attributes) -> list[Port]:
        return self._present(self._inputs, attributes)

    def outputs(self, attributes: Attributes) -> list[Port]:
        return self._present(self._outputs, attributes)

    def visible_outputs(self, attributes: Attributes) -> list[Port]:
        shows_state = self._is_set(attributes, "output_state")
        return [each for each in self.outputs(attributes) if each.role != "state" or shows_state]

    def _present(self, ports: list[Port], attributes: Attributes) -> list[Port]:
        return [each for each in ports if not each.flag or self._is_set(attributes, each.flag)]

    def _is_set(self, attributes: Attributes, flag: str) -> bool:
        """Every flag of a port is off by default, so most calls have nothing to parse."""
        return flag in attributes and bool(self.value(attributes, flag))


SCHEMAS = {each[0]: Schema(each) for each in json.loads(native.DropblockSchemas(), strict=False)}
PUBLIC = [name for name in SCHEMAS if not name.startswith("_")]
PORTABLE_PREFIX = "_portable_"  # of each operator's name on the portable path
DROPBLOCK = SCHEMAS["GPUDropblock"]  # the layer's operator
