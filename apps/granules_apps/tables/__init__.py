"""Tables of numbers in text files, as people and spreadsheets save them. `reader` reads them."""

from collections.abc import Iterable, Sequence

import attrs

from granules import DatasetError

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": " "}


def _separator(given: str | None) -> str | None:
    if given is None:
        return None
    separator = _SEPARATOR_NAMES.get(given, given)
    if len(separator) != 1 or separator in '"\r\n':
        raise ValueError(f"a separator is one character, 'tab' or 'space', not {given!r}")
    return separator


def _columns(given: Iterable[str | int]) -> tuple[str | int, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


@attrs.frozen
class TableFormat:
    """How to read a table. What is left open is worked out from the file's first lines."""

    columns: tuple[str | int, ...] = attrs.field(default=(), converter=_columns)
    """Names, or numbers from 1. With none, every column of numbers is used."""
    header: bool | None = None
    separator: str | None = attrs.field(default=None, converter=_separator)
    """A space stands for any run of spaces and tabs."""
    decimal: str | None = attrs.field(
        default=None, validator=attrs.validators.in_((None, ".", ","))
    )
    encoding: str = "utf-8"

    def chosen(self, path: str, names: Sequence[str]) -> list[int]:
        """Where `columns` are among `names`. A column with no name has an empty one."""
        places = []
        for column in self.columns:
            if isinstance(column, str) and column and column in names:
                places.append(names.index(column))
            elif str(column).isdecimal() and 1 <= int(column) <= len(names):
                places.append(int(column) - 1)
            else:
                known = "".join(f"{name!r}, " for name in names[:20] if name)
                raise DatasetError(
                    f"{path}: has no column {column!r}: choose from {known}1 to {len(names)}"
                )
        return places
