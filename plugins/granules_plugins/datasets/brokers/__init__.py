"""Datasets that live on a message broker."""
