"""Losses that compare each example with a table of classes."""
