"""What tells one graph from another, in terms that a checkpoint can store."""
