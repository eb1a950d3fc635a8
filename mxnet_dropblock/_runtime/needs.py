"""Tells the patches to MXNet when a program first needs them."""

from __future__ import annotations

import threading
from typing import Callable


class Need:
    """Something that a program may come to use, with the work that is put off until it does."""

    def __init__(self) -> None:
        self._waiting: list[Callable[[], None]] = []
        self._has_arisen = False
        self._lock = threading.RLock()

    def when_it_arises(self, work: Callable[[], None]) -> None:
        self._waiting.append(work)
        if self._has_arisen:
            self.arise()

    def arise(self) -> None:
        with self._lock:
            self._has_arisen = True
            while self._waiting:
                self._waiting.pop(0)()


LAYER = Need()  # any layer, also one that is loaded from a file
SEED = Need()  # a layer with a seed
OFFERED_RATE = Need()  # a layer that is called on a Symbol directly
RISING_RATE = Need()  # a layer with a ramp or a schedule
