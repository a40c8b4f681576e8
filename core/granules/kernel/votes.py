"""What an instance wants next, and the verdict on it.

An instance states its position as votes, a set of bits, and `VERDICT` turns votes into what happens
next. A gang is judged by the union of its members' votes, and that is its whole rule: one member
that is due makes all run, and one that lacks a message or has input left holds all back.
"""

from typing import Final

from granules.kernel.schedule import Trigger

TIMER: Final = 1  # a tick is due
DATA: Final = 2  # data waits, and the schedule runs on it
READY: Final = 4  # due without either: at the start, back to back, or woken
LACKS: Final = 8  # it wants a message from each sender, and one has sent none
OPEN: Final = 16  # its inputs have not ended
STAYS: Final = 32  # it does not end with its inputs
HELD: Final = 64  # an output is full, it is paused, or its delay has not passed
DONE: Final = 128  # it has finished, or used up its count
SPENT: Final = 256  # its round loaded its input and gave a result, so it needs no last one
ASKED: Final = 512  # its round looked for the end of its input

WAIT: Final = 0
RUN: Final = 1
STOP: Final = 2
SERVE: Final = 3  # the host's calls


def _judge(votes: int) -> int:
    if votes & DONE or votes & (SPENT | ASKED | OPEN) == SPENT:
        return STOP
    if votes & HELD:
        return WAIT
    last = not votes & (OPEN | STAYS)
    on_data = votes & DATA and not votes & LACKS
    return RUN if last or on_data or votes & (TIMER | READY) else WAIT


VERDICT: Final = tuple(_judge(votes) for votes in range(1024))
TRIGGER: Final = tuple(
    Trigger(timer=bool(votes & TIMER), data=votes & (DATA | LACKS) == DATA) for votes in range(1024)
)
