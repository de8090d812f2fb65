"""An epoch's batches of indices, as pure functions of a key."""
