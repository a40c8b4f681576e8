"""Datasets on a node: reading inputs and writing outputs."""
