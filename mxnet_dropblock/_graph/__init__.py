"""The graph type, and the records that its nodes follow."""
