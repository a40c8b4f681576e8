"""The rules of the engine, with no I/O, clock or thread."""
