"""Every patch to MXNet, each with its reason.

MXNet has no hook for these things. None of them changes what a program without DropBlock does.
"""

from . import files, parameters, replicas, running, training  # noqa: F401
