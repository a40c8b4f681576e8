"""A node's part in checkpoints: pausing, saving and restoring instances."""
