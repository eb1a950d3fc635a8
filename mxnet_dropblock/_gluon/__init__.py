"""The Gluon layer, and the code that attaches it to a tree of Gluon blocks."""
