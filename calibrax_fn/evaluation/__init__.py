"""Search, metrics and decisions."""
