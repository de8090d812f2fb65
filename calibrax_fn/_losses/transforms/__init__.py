"""Functions from a loss to a loss."""
