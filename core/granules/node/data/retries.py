"""Under `on_error="continue"`, finding what a failed round had taken and not yet come to."""

from collections.abc import Callable, Iterator
from operator import length_hint
from typing import Any


class Tracked(list[Any]):
    """A batch that knows how far a loop over it has got. It travels as a plain list."""

    __slots__ = ("_give_back", "_loop", "_size")

    def __init__(self, records: list[Any], give_back: Callable[[int], None]) -> None:
        """`give_back` returns that many, from the end, to where they came from."""
        super().__init__(records)
        self._give_back, self._size = give_back, len(records)
        self._loop: Iterator[Any] | None = None

    def __iter__(self) -> Iterator[Any]:
        self._loop = super().__iter__()
        return self._loop

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (self[:],)

    def abandon(self) -> int:
        """Gives back those after the one that failed. Returns how many the round keeps."""
        left = length_hint(self._loop) if self._loop and len(self) == self._size else 0
        if left := min(left, self._size - 1):  # one must go, or the same round might come for ever
            self._give_back(left)
        return self._size - left
