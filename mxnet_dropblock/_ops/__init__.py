"""The operators as Python functions, and what is built directly on them."""
