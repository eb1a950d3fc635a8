"""Where pickles of the first release look for these. See _legacy/pickles.py."""

from ._legacy.pickles import DropBlock

__all__ = ["DropBlock"]
