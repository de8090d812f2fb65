"""What losses learn or carry, and the marks for frozen parameters and state."""
