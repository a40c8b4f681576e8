"""Turning a checkpoint into one of a changed graph, or saying what state stands in the way."""
