"""Nodes on other machines: the server behind `granules node`, and the launcher that calls it."""
