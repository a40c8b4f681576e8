"""The four states of an instance.

An instance is in `initialize` until its `setup` has run. From then on it is `dormant`, holding its
memory but no thread, or `activated`: in its node's queue, or running a round. Only a dormant
instance can become due, which is why none ever runs twice at once, and only a dormant one can end,
which is why `teardown` never overlaps a round. `terminate` has no way out.

An event that the table does not list raises `KeyError` and changes nothing.
"""

from typing import Final

INITIALIZE: Final = "initialize"
ACTIVATED: Final = "activated"
DORMANT: Final = "dormant"
TERMINATE: Final = "terminate"

SET_UP: Final = "set up"
DUE: Final = "due"
RAN: Final = "ran"
END: Final = "end"

NEXT: Final[dict[str, dict[str, str]]] = {
    INITIALIZE: {SET_UP: DORMANT, END: TERMINATE},
    DORMANT: {DUE: ACTIVATED, END: TERMINATE},
    ACTIVATED: {RAN: DORMANT},
    TERMINATE: {},
}
