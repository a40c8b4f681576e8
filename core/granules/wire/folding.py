"""The inner loop of map-reduce, which is compiled."""

from typing import Any, Final

_NONE: Final = object()


def fold(table: dict[Any, Any], records: Any, mapper: Any, reducer: Any) -> None:
    """Folds the pairs that `mapper` gives for each record into the table."""
    for record in records:
        for pair in mapper(record):
            if type(pair) is tuple and len(pair) == 2:  # compiled, unpacking would make an iterator
                key, value = pair[0], pair[1]
            else:
                key, value = pair
            old = table.get(key, _NONE)
            table[key] = value if old is _NONE else reducer(old, value)
