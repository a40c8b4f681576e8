"""A node's ends of the edges between stages."""
