"""Fast algorithms behind particular losses, each with a note on why it is right."""
