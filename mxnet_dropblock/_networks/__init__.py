"""Whole networks: adding, finding and removing layers, exporting, and resuming."""
