"""The kinds of frame.

A frame is a tuple that starts with its kind. It holds only built-in types and encoded values, so
`marshal` can carry it, in half of pickle's time. Host and nodes run the same Python.
"""

import marshal
from typing import Any, Final, TypeAlias

Frame: TypeAlias = tuple[Any, ...]

pack: Final = marshal.dumps
unpack: Final = marshal.loads

HOST: Final = 0
"""The host's rank."""

# Between the two ends of a channel, which is one sender and one receiver. Reports go to the host
# on channels too.
DATA: Final = 0  # channel, values, size; with buffers there is one value, and they are its own
CREDIT: Final = 1  # channel, bytes returned in all
ENDED: Final = 2  # channel: the sender has no more
REFUSED: Final = 3  # channel: the receiver has finished

# Between the nodes of a gang.
STEP: Final = 4  # gang, a note of the barrier
BULK: Final = 5  # gang, key; its buffers belong to a value that a later note refers to

# From the host.
PEERS: Final = 6  # pickled addresses, by rank
ASK: Final = 7  # ticket, verb, encoded arguments
START: Final = 8  # job
STOP: Final = 9  # job
CANCEL: Final = 10  # job
FORGET: Final = 11  # job
PROBE: Final = 12  # job, cycle: send COUNTS when its members have nothing to do
CLOSE: Final = 13  # job, cycle: end its feedback edges
PING: Final = 14
SHARE: Final = 15  # ticket, token, pickled dtype and shape; one buffer
UNSHARE: Final = 16  # token
QUIT: Final = 17

# To the host.
HELLO: Final = 18  # pickled address
ANSWER: Final = 19  # ticket, whether it succeeded, encoded result or failure
COUNTS: Final = 20  # job, cycle, (sent, received)
PONG: Final = 21  # by job: None if it can move here, else (sent, received) and what waits
FAILED: Final = 22  # job, failure
DISAGREED: Final = 23  # job, stage, a description by call
DONE: Final = 24  # job, its counters, the rounds that were abandoned
SUSPECT: Final = 25  # rank: the link to it broke
