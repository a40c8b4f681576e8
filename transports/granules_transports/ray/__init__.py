"""Nodes on a Ray cluster. Importing this does not load Ray."""

from granules_transports.ray.launcher import RayLauncher

__all__ = ["RayLauncher"]
