"""Distances, normalisation, masks and reductions."""
