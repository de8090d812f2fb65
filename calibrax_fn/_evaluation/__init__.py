"""Exact nearest-neighbour search, and retrieval and verification metrics."""
