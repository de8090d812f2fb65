"""State, step, epoch, `fit` and checkpoints."""
