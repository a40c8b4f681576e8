"""Moving the offsets in a Parquet footer, so that row groups can be copied without decoding them.

pyarrow can join the footers of files, but cannot change them. A footer is a Thrift struct in the
compact protocol. It is copied here field by field, and a field is known by the numbers that
parquet.thrift gives to it and to the structs that it lies in.
"""

from io import BytesIO

_OFFSETS = {
    (4, 5),  # RowGroup.file_offset
    (4, 1, 2),  # ColumnChunk.file_offset
    (4, 1, 3, 9),  # ColumnMetaData.data_page_offset
    (4, 1, 3, 11),  # ColumnMetaData.dictionary_page_offset
}
_ORDINAL = (4, 7)  # optional, the last field of a RowGroup, and wrong once that has moved
_TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _STRUCT = *range(1, 10), 12


def shifted(footer: bytes, shift: int) -> bytes:
    """The footer of a file with no page index or Bloom filter, whose data has moved by `shift`."""
    copier = _Copier(footer, shift)
    copier.struct(())
    return bytes(copier.copy)


class _Copier:
    def __init__(self, footer: bytes, shift: int) -> None:
        self._read, self._shift, self.copy = BytesIO(footer).read, shift, bytearray()

    def struct(self, path: tuple[int, ...]) -> None:
        field = 0
        while head := self._byte():
            before = len(self.copy) - 1
            field = field + (head >> 4) if head >> 4 else self._number() >> 1
            if head & 15 not in (_TRUE, _FALSE):  # whose value is their type
                self._value(head & 15, (*path, field))
            if (*path, field) == _ORDINAL:
                del self.copy[before:]

    def _value(self, kind: int, path: tuple[int, ...]) -> None:
        if kind in (_I16, _I32, _I64):
            self._number(2 * self._shift if path in _OFFSETS else 0)  # its lowest bit is its sign
        elif kind == _STRUCT:
            self.struct(path)
        elif kind == _LIST:
            head = self._byte()
            for _ in range(self._number() if head >> 4 == 15 else head >> 4):
                self._value(head & 15, path)
        else:
            size = self._number() if kind == _BINARY else {_DOUBLE: 8}.get(kind, 1)
            self.copy += self._read(size)

    def _byte(self) -> int:
        self.copy += self._read(1)
        return self.copy[-1]

    def _number(self, increase: int = 0) -> int:
        """Copies a varint. An offset of zero stands for none, and stays."""
        number = bits = 0
        while (byte := self._read(1)[0]) & 128:
            number, bits = number | (byte & 127) << bits, bits + 7
        number |= byte << bits
        left = number and number + increase
        while left > 127:
            self.copy.append(left & 127 | 128)
            left >>= 7
        self.copy.append(left)
        return number
