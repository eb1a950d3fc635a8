"""Saves and restores what a net's parameters do not hold, and upgrades files."""
