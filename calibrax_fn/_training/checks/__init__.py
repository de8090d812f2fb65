"""What `fit` checks before training and watches during it."""
