"""The kinds of frame that ranks send each other.

A frame is a tuple that starts with its kind. It holds only built-in types and encoded values, so
`marshal` can carry it, in half of pickle's time, unless a value holds a date. Host and nodes run
the same Python.
"""

import marshal
import pickle
from typing import Any, Final, TypeAlias

Frame: TypeAlias = tuple[Any, ...]

_dumps: Final[Any] = marshal.dumps
_loads: Final[Any] = marshal.loads
FORMAT: Final = 2
"""Later ones look for repeated objects, which doubles the time for a small frame."""


def dumps(value: Any, version: int = FORMAT) -> bytes:
    try:
        data: bytes = _dumps(value, version)
    except ValueError:
        return pickle.dumps(value, 5)
    return data


def unpack(data: Any) -> Any:
    try:
        return _loads(data)
    except ValueError:  # a pickle's first byte is no code of marshal's
        return pickle.loads(data)


def pack(frame: Frame) -> bytes:
    if frame[0] == DATA and len(frame[2]) > 16 and type(frame[2][-1]) in (tuple, dict):
        return dumps(frame, 4)  # records repeat their keys and field names
    return dumps(frame, FORMAT)


HOST: Final = 0
"""The host's rank."""

CONSOLE: Final = -1
"""The channel of a node's prints, log records and events. Its values start with one of these."""
PRINTED, RECORD, EVENT = range(3)

# Between the two ends of a channel, which is one sender and one receiver. Reports go to the host
# on channels too.
DATA: Final = 0  # channel, values, size; with buffers there is one value, and they are its own
CREDIT: Final = 1  # channel, bytes returned in all
ENDED: Final = 2  # channel: the sender has no more
REFUSED: Final = 3  # channel: the receiver has finished
MARK: Final = 54  # channel, a watermark and whether the sender is idle

# Between a job's readers of finite input with event time.
PACE: Final = 55  # job, a stage and index, its watermark

# For a gang.
GANG: Final = 4  # gang, one of the kinds below, a body
BALLOT: Final = 0  # a note of the barrier
LETTER: Final = 1  # its lane, which ends with the receiver; an encoded value, with any buffers
BELL: Final = 2  # a member here that sleeps on a board should look again
WANT: Final = 3  # a segment's key, size and ranks: make it, unless that has been done
SEGMENT: Final = 4  # its key, and why it could not be made or else the segment as a buffer
REQUEST: Final = 5  # from the host: the epoch, tickets by member, a method, encoded arguments
ABORT: Final = 6  # from the host: a resident gang's call has failed
LOOK: Final = 7  # from the host: send STANDING

# From the host.
PEERS: Final = 6  # pickled addresses, by rank
ASK: Final = 7  # ticket, an encoded record of `orders`
DEPLOY: Final = 53  # ticket, job, whether it is alone, pickles of the surroundings and of the plan
START: Final = 8  # job
STOP: Final = 9  # job
CANCEL: Final = 10  # job
FORGET: Final = 11  # job
PROBE: Final = 12  # job, cycle: send COUNTS when its members have nothing to do
CLOSE: Final = 13  # job, cycle: end its feedback edges
PING: Final = 14
SHARE: Final = 15  # ticket, token, pickled dtype and shape, tickets by rank to pass on; one buffer
UNSHARE: Final = 16  # token
QUIT: Final = 17

# To the host.
HELLO: Final = 18  # pickled address
ANSWER: Final = 19  # ticket, whether it succeeded, encoded result or failure
COUNTS: Final = 20  # job, cycle, (sent, received)
PONG: Final = 21  # by job: its `standstill` on this node, and its `blocked` instances
FAILED: Final = 22  # job, failure
STALLED: Final = 23  # job, gang: a member has waited long
STANDING: Final = 5  # job, gang, its counts or None, where its members stand
DONE: Final = 24  # job, its counters, the rounds that were abandoned
SUSPECT: Final = 25  # rank: the link to it broke

# Calls from the host, each met by an ANSWER.
CALL: Final = 26  # ticket, job, stage, index, method, encoded arguments
WAKE: Final = 27  # job, stage, index or None; it has no answer
RUN: Final = 28  # ticket, a pickle of packed calls, their number or None for a lone one
RECALL: Final = 29  # tickets, receipt: give back those that have not started, then the receipt
RETURNED: Final = 30  # ticket, in place of its answer
KEEP: Final = 50  # a block's number and size; one buffer. It has no answer
DROP: Final = 51  # a block's number, and any ticket by which to say whether nothing maps it
# To the host: ticket, values, calls given back, and at the end (seconds, ideal seconds, failure).
RESULTS: Final = 52

# For a broker, whose values and credit travel as DATA and CREDIT, on (sender, name).
NOTE: Final = 31  # sender, note

# For nodes on other machines.
GREET: Final = 34  # from the host, which has called: send HELLO
FETCH: Final = 35  # to the host: a module's name
SOURCE: Final = 36  # the name, its source or None

# For checkpoints.
RESUME: Final = 32  # job: its checkpoint has been taken, or put off
PUBLISHES: Final = 33  # to the host: job, stage, a topic or "*" that it has begun to publish to
HURRY: Final = 58  # to the host: job, one of whose sources waits for a checkpoint

# For a stopped job that has subscriptions.
DRAIN: Final = 40  # job, stage: end its subscriptions
DRAINING: Final = 41  # to the host: job, then what `Drain.hear` takes
SETTLE: Final = 63  # job, the stages of a wave
SETTLING: Final = 64  # the same, from each node to each, after all that it has sent

# For `breakpoint()` in a task.
PROMPT: Final = 60  # to the host: ticket, thread, who asks, text or None; a ticket alone withdraws
TYPED: Final = 61  # ticket, a line, or None if the host has no terminal
DEBUGGING: Final = 62  # whether any task is at a prompt, so that no round times out
