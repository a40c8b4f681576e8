"""A node: a pool of threads that runs the instances placed on it."""
