"""Vectors, distances, masks, reductions, and walking a score matrix in blocks of rows."""
