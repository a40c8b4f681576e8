"""How host and nodes start a thread that will run the user's code."""

from contextvars import Context
from threading import Thread


def start_afresh(thread: Thread) -> None:
    """Starts it with no context variables set.

    On free-threaded Python it would inherit those of whichever task, request or notebook cell
    happened to start it, and with them a `decimal` precision or the place where prints go.
    """
    Context().run(thread.start)
