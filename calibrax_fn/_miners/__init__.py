"""Choosing the tuples of a batch that a loss should see."""
