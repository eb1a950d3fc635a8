"""Keeps track of objects by their identity, since a Gluon block need not be hashable."""

from __future__ import annotations

import gc
import weakref
from typing import Any, Iterable, Iterator, Mapping, TypeVar

from .environment import WAS_MXNET_IMPORTED_FIRST

Value = TypeVar("Value")


class Register:
    """A set of objects that does not keep its members alive. Any thread may use it."""

    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def add(self, member: Any) -> None:
        self._members[id(member)] = member

    def members(self) -> list[Any]:
        found = (reference() for reference in self._members.valuerefs())
        return [each for each in found if each is not None]


class ByIdentity(Mapping[Any, Value]):
    """A mapping that compares its keys with ``is``."""

    def __init__(self, pairs: Iterable[tuple[Any, Value]] = ()) -> None:
        self._pairs = {id(key): (key, value) for key, value in pairs}

    def __getitem__(self, key: Any) -> Value:
        return self._pairs[id(key)][1]

    def __iter__(self) -> Iterator[Any]:
        return (key for key, _ in self._pairs.values())

    def __len__(self) -> int:
        return len(self._pairs)


def _with_subclasses(kind: type) -> list[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    return [kind, *(each for subclass in subclasses for each in _with_subclasses(subclass))]


def search_heap(*kinds: type) -> list[Any]:
    """Returns the instances of these classes, except for those that ``gc.freeze()`` has hidden.

    This takes longer the more objects the program has, so use it only as a last resort.

    It asks the garbage collector only for the objects that refer to the classes. A list of all
    objects would hold the tuples that other threads are still building, and those threads would
    then die of a SystemError.
    """
    classes = [each for kind in kinds for each in _with_subclasses(kind)]
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), kinds)]


def made_before_import(*kinds: type) -> list[Any]:
    """Returns the instances of these MXNet classes that exist while this package is imported.

    Our patches did not see them being made. They can exist only if MXNet was imported first.
    """
    return search_heap(*kinds) if WAS_MXNET_IMPORTED_FIRST else []
