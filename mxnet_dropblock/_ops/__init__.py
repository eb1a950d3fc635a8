"""The operators as Python functions, with the packed masks and streams that are built on them."""
