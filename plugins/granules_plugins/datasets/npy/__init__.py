"""numpy's `.npy` files."""
