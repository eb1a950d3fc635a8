"""Where pickles of the first release look for these. See _legacy/pickles.py."""

from ._ops.streams import DropBlockStates, _Reserve

__all__ = ["DropBlockStates", "_Reserve"]
