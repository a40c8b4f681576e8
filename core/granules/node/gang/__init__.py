"""Gangs on a node: their supersteps and collectives."""
