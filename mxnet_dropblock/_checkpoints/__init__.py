"""Saves and restores the state that a net's parameters do not hold, and upgrades old files."""
