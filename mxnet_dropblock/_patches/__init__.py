"""Every patch to MXNet, each with its reason.

MXNet has no hook for these things. None of them changes what a program without DropBlock does.
Each says when it is installed, or else that is at import. docs/patches.md lists them.
"""

from . import files, parameters, replicas, running, training  # noqa: F401
