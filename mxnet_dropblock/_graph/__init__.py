"""A symbol as a graph of Python objects, and the passes that rewrite one."""
