"""DropBlock for Apache MXNet 1.9.

Importing this package creates ``mx.nd.GPUDropblock`` and ``mx.sym.GPUDropblock``, also named
``Dropblock``. `DropBlock` is the Gluon layer over them.
"""

from . import _library  # noqa: F401  (first: it imports MXNet and loads the operator)
from ._layer import DropBlock

__all__ = ["DropBlock"]
