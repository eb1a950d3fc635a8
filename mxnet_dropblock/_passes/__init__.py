"""Passes that rewrite a graph."""
