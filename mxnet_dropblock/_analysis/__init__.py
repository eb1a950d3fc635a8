"""Finds a graph's feature maps, activations, units, stages and necks. It changes no graph."""
