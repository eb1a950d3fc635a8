"""Writes a file in such a way that a failure leaves the old file intact."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from pathlib import Path
from typing import Iterator


@contextlib.contextmanager
def replacing(filename: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a temporary path to write to. If the writing succeeds, that file replaces `filename`.

    As with a plain write, a symbolic link stays a link, and the file keeps its permissions.
    """
    given = Path(filename)
    if given.exists() and not given.is_file():  # A pipe or a device cannot be replaced.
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
