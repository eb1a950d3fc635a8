"""Where pickles of the first release look for these. See _legacy/pickles.py."""

from ._legacy.pickles import _blank, _DroppedIdentity, _Spliced

_FollowedBlock = _FollowedHybridBlock = _Spliced

__all__ = ["_DroppedIdentity", "_FollowedBlock", "_FollowedHybridBlock", "_Spliced", "_blank"]
