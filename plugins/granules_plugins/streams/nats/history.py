"""Notices that the stream has lost its end, or was made anew, since a position was taken.

JetStream acknowledges a message before it is on disk. After a power cut or a restore, new messages
get the sequences of the lost ones, so a sequence alone does not name a message. With its time, it
does.
"""

from datetime import datetime
from typing import Any, NamedTuple, Self

from granules_plugins.streams.nats.log import Log, time_of


class History(NamedTuple):
    """When the stream was made, and the sequence and time of the last message seen in it.

    A position in a checkpoint of format 1 has no time.
    """

    created: str
    sequence: int = 0
    time: float | None = None

    @classmethod
    def of(cls, info: dict[str, Any]) -> Self:
        time = _seconds(info["state"]["last_ts"])  # with no messages, it may be in the year 1
        return cls(info["created"], info["state"]["last_seq"], time if time > 0 else None)

    async def broken(self, log: Log, info: dict[str, Any]) -> str | None:
        """What has become of the stream, unless it has only grown."""
        now = self.of(info)
        if self._is_made_anew(info):
            return "has been made anew"
        if now.sequence < self.sequence:
            return f"has gone back from sequence {self.sequence} to {now.sequence}"
        if self.sequence and self.time is not None and now[1:] != self[1:]:
            message = await log.get(seq=self.sequence)
            if message is not None and time_of(message) != self.time:
                return f"has lost its end, and given sequence {self.sequence} to another message"
        return None

    async def shared_until(self, log: Log, info: dict[str, Any]) -> int:
        """The last sequence before the messages that are newer than this history."""
        low, high = 0, info["state"]["last_seq"]
        if self.time is None:
            return 0 if self._is_made_anew(info) else int(high)
        while low < high:
            middle = (low + high + 1) // 2
            message = await log.get(seq=middle, next_by_subj=f"{log.options.prefix}.>")
            if message is not None and time_of(message) <= self.time:
                low = middle
            else:
                high = middle - 1
        return low

    def _is_made_anew(self, info: dict[str, Any]) -> bool:
        """A restart can change the time that a server gives, but then older messages remain."""
        created, state = info["created"], info["state"]
        no_older = _seconds(state["first_ts"]) >= _seconds(created) or not state["last_seq"]
        return bool(created != self.created and no_older)


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()
