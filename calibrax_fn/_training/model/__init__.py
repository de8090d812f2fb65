"""Running the model on a batch."""
