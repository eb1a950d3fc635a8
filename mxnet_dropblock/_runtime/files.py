"""Writing a file so that a failure leaves the old one whole."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Iterator


@contextlib.contextmanager
def replacing(filename: str | os.PathLike[str]) -> Iterator[Path]:
    """A path to write to, whose file then takes the place of `filename`.

    As with a plain write, a symbolic link stays one, and the file keeps its mode.
    """
    given = Path(filename)
    if given.exists() and not given.is_file():  # a pipe or a device cannot be replaced
        yield given
        return
    target = Path(os.path.realpath(given))
    partial = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        partial.touch()
        if target.exists():
            shutil.copymode(target, partial)
        yield partial
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(filename)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
