"""Appending to files, whole records at a time."""
