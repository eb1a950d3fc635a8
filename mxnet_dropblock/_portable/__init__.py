"""The code that only the portable path needs.

On MXNet's official x86-64 Linux wheels, our operators are registered as built-in operators are.
That is the *full registration*. Any other build of MXNet takes the *portable path*, which uses only
the *library API*, MXNet's public interface for operator libraries. That API leaves gaps, which
these modules close:

- `operators` builds an operator's nodes in a graph, and `form` converts the nodes of a whole graph.
- `eager` calls an operator on arrays.
- `functions` makes the functions for ``mx.nd`` and ``mx.sym``.
- `ordering` and `sources` make a change of rate take effect between the right two calls.
"""
