"""Streams: the `"stream"` dataset, and the brokers that carry its values."""
