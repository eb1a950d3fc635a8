"""The operators' schemas: the inputs, outputs and arguments that each declares in C++.

src/ops/schema.h defines a schema, and the library hands all of them to Python as JSON.
"""

from __future__ import annotations

import json
import re
from typing import Any, Mapping, NamedTuple

from .library import native

Attributes = Mapping[str, Any]  # the arguments of a node or a call, as text or as Python values


class Port(NamedTuple):
    """An input or an output of an operator."""

    name: str
    role: str  # 'data', 'shape', 'mask', 'setting' or 'state'
    flag: str | None  # the argument that must be True for a node to have this port, if any
    size: int  # the number of elements, for a port whose role is 'setting'


class Argument(NamedTuple):
    name: str
    type: str
    default: str | None
    # None selects the default, but a user may pass it to turn something off. Where that mistake is
    # likely, this is the advice that the warning gives, such as "to drop nothing, pass p=0".
    if_none: str | None

    def parse(self, text: str) -> Any:
        """Returns the Python value of `text`, which the operator must already have accepted."""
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
    """Returns an attribute as text, or None if it is absent. Operators treat "None" as absent."""
    text = str(attributes.get(name)).strip()
    return None if text == "None" else text


class Schema:
    def __init__(self, fields: list[Any]) -> None:
        self.name: str = fields[0]
        self.description: str = fields[1]
        self.help: list[list[str]] = fields[2]  # each entry's name, type and description
        self._inputs, self._outputs = ([Port(*each) for each in ports] for ports in fields[3:5])
        self.arguments = {each[0]: Argument(*each) for each in fields[5]}
        self.draws: bool = fields[6]  # whether the operator can take random numbers
        self.can_be_layer: bool = fields[7]  # whether its nodes can follow a layer's record
        # The name of the input that the first output equals when nothing is dropped.
        self.passes_through: str | None = fields[8]

    def value(self, attributes: Attributes, name: str) -> Any:
        """Returns an argument's value in `attributes`, or else its default.

        Returns None if the argument has neither, or if this operator has no such argument.
        """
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
        """Whether a boolean argument that switches a port on is True.

        Every such argument is False by default, so an absent argument needs no parsing.
        """
        return flag in attributes and bool(self.value(attributes, flag))


SCHEMAS = {each[0]: Schema(each) for each in json.loads(native.DropblockSchemas(), strict=False)}
PUBLIC = [name for name in SCHEMAS if not name.startswith("_")]
PORTABLE_PREFIX = "_portable_"  # begins each operator's name on the portable path
DROPBLOCK = SCHEMAS["GPUDropblock"]  # the layer's operator
