"""Hides SciPy from the tests' subprocesses. MXNet does without it, and starts a second sooner."""

raise ImportError("hidden by the tests")
