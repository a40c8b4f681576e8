"""Observers that come with Granules."""
