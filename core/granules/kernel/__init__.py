"""The rules of the engine, with no I/O, clock or thread.

Everything that decides when a task runs, waits or ends is here. Other code feeds these objects
events through their methods, and may read their fields, but never assigns one.
"""
