"""Replaces one of MXNet's functions."""

from __future__ import annotations

import functools
from typing import Any, Callable

from .._runtime.needs import Need

Function = Callable[..., Any]


def wraps(owner: Any, *names: str, when: Need | None = None) -> Callable[[Function], Function]:
    """Put a function in the place of others, once. Its first argument is the original.

    That happens now, or `when` a program first needs it.
    """

    def patched(wrapper: Function, original: Function) -> Function:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        vars(call)["_is_dropblock_patch"] = True
        return call

    def install(wrapper: Function) -> None:
        for name in names:
            if not hasattr(getattr(owner, name), "_is_dropblock_patch"):
                setattr(owner, name, patched(wrapper, getattr(owner, name)))

    def register(wrapper: Function) -> Function:
        if when:
            when.when_it_arises(lambda: install(wrapper))
        else:
            install(wrapper)
        return wrapper

    return register
