"""The transport between machines, on TCP with TLS."""
