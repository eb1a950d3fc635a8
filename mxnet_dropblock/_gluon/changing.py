"""Makes sure that a change to a net is either completed or undone."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from mxnet import autograd

from . import blocks, splicing


class Snapshot:
    """Holds an object's class and attributes. The attributes' own contents are not copied."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._kind = owner, type(owner)
        self._dictionary, self._attributes = vars(owner), dict(vars(owner))

    def restore(self) -> None:
        # The dictionary is never empty in between, since another thread may be running the net.
        self._dictionary.update(self._attributes)
        for name in self._dictionary.keys() - self._attributes.keys():
            del self._dictionary[name]
        object.__setattr__(self._owner, "__dict__", self._dictionary)
        object.__setattr__(self._owner, "__class__", self._kind)


@contextlib.contextmanager
def whole_or_undone(net: Any) -> Iterator[None]:
    """Puts the net back as it was if the body raises any exception, Ctrl-C included.

    The body may assign attributes of the net's Gluon blocks and of their splices. It may also clear
    the cached graphs of other blocks, which then build the same graphs again.
    """
    members = [block for _, block in blocks.walk(net)]
    splices = [splice for block in members for splice in splicing.splices_of(block)]
    snapshots = list(map(Snapshot, (*members, *splices, *(block._scope for block in members))))
    is_training, is_recording = autograd.is_training(), autograd.is_recording()
    try:
        yield
    except BaseException:
        # A trace changes these modes, and Ctrl-C can strike just as MXNet is putting them back.
        autograd.set_training(is_training)
        autograd.set_recording(is_recording)
        for snapshot in snapshots:
            snapshot.restore()
        raise
