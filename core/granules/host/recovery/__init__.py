"""The host's part in checkpoints: taking, storing and resuming from them."""
