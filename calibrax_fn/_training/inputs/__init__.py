"""Inputs and labels, in memory or streamed."""
