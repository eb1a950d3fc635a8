"""Checks of arguments. Each error names the argument and its value."""

from __future__ import annotations

import math
import numbers
import reprlib
from typing import Any

LARGEST_SEED, LARGEST_INTEGER = 2**64 - 1, 2**63 - 1


def refusal(name: str, expected: str, value: Any) -> ValueError:
    return ValueError(f"{name} must be {expected}, got {reprlib.repr(value)}")


def is_number(value: Any) -> bool:
    """Whether `value` is a real number. True and False do not count: they are likely mistakes."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def fraction(name: str, value: Any) -> float:
    if not is_number(value) or not 0 <= value <= 1:
        raise refusal(name, "a number from 0 to 1", value)
    return float(value)


def positive(name: str, value: Any, or_zero: bool = False) -> float:
    if not is_number(value) or not (0 < value < math.inf or (or_zero and value == 0)):
        raise refusal(name, f"a finite number {'from 0 up' if or_zero else 'above 0'}", value)
    return float(value)


def integer(name: str, value: Any, least: int = 0, most: int = LARGEST_INTEGER) -> int:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if not whole or not least <= int(value) <= most:
        raise refusal(name, f"an integer from {least} to {most}", value)
    return int(value)


def seed(value: Any, name: str = "seed") -> int:
    return integer(name, value, most=LARGEST_SEED)


def from_text(name: str, text: str, most: int) -> int:
    """Returns the integer, from 0 to `most`, that the text of an environment variable holds."""
    return integer(name, int(text) if text.strip().isdecimal() else text, most=most)


def instance(name: str, value: Any, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise TypeError(f"{name} must be {expected}, got {reprlib.repr(value)}")


class Default(float):
    """A default float, whose type distinguishes it from an equal number that the caller gave."""


class DefaultSize(int):
    """A default integer, whose type distinguishes it from an equal number that the caller gave."""


DEFAULT_P, DEFAULT_BLOCK_SIZE = Default(0.1), DefaultSize(7)  # the defaults of the layer


def is_given(value: Any) -> bool:
    return value is not None and not isinstance(value, (Default, DefaultSize))


def alone(name: str, value: Any, **others: Any) -> None:
    """Raises ValueError if the caller gave the argument `name` together with any of `others`."""
    for other, given in others.items():
        if value is not None and is_given(given):
            raise ValueError(
                f"give {other} or {name}, not both; got {other}={given!r} and {name}={value!r}"
            )


def rate(p: Any, keep_prob: Any) -> float:
    """Returns the fraction to drop, which the caller gave as either `p` or `keep_prob`."""
    alone("keep_prob", keep_prob, p=p)
    return fraction("p", p) if keep_prob is None else 1 - fraction("keep_prob", keep_prob)
