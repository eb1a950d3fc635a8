"""Where pickles of the first release look for these. See _legacy/pickles.py."""

from ._legacy.pickles import Counter, Number

__all__ = ["Counter", "Number"]
