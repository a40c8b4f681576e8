"""Pieces that several contenders share."""
