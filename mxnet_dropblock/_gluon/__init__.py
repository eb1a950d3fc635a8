"""The layer, and how it joins a tree of Gluon blocks."""
