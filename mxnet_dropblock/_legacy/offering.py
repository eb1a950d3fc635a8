"""Where pickles of the second release look for this class."""

from .._gluon.rate_input import OfferedRate

__all__ = ["OfferedRate"]
