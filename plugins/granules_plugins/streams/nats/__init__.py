"""Streams on NATS JetStream. Only `link` and `subscription` need nats-py."""
