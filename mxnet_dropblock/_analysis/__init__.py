"""Reads graphs, and changes none: maps, activations, units, stages and necks."""
