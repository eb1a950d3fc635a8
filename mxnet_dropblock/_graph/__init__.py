"""The graph type, and the records that hold the changeable values of its layers' nodes."""
