"""A text file as blocks of whole lines.

A place in the file is a byte offset at the start of a line. In a plain file it is the offset on
disk. A compressed file is unpacked first (see `datasets/packing.py`), and one whose line ends
cannot be found among its bytes (UTF-16) is recoded to UTF-8 first; offsets then count the result,
and are reached by reading.

Lines are not counted while reading, since a partition cannot know how many lie before it. An error
goes back and counts them.
"""

import codecs
import os
import re
from collections.abc import Generator, Iterator
from contextlib import closing
from functools import cached_property, partial
from itertools import accumulate
from typing import TypeAlias

from granules import DatasetError
from granules_plugins.datasets.paths import compressed, opened

BLOCK = 64 << 10  # its lines stay in the cache: 16 KiB and 1 MiB were both a third slower
LONGEST_LINE = 512 << 20
MOST_DELIMITERS = 16 << 20  # in one row of a table

# Encodings that keep no state, and in which the bytes of CR and LF mean nothing else.
_BYTEWISE = re.compile(r"utf-8|ascii|iso8859-\d+|cp125\d|cp(437|850|866|932|949|950)|koi8-.|mac-.*")
_OTHER_BREAKS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"  # where str.splitlines would also split
UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_TEXT = {
    b"\x1f\x8b\x08": "packed by gzip; give it a name that ends in .gz",
    b"\xfd7zXZ\0": "packed by xz; give it a name that ends in .xz",
    b"\x28\xb5\x2f\xfd": "packed by zstd; give it a name that ends in .zst",
    **{b"BZh%d1AY&SY" % n: "packed by bzip2; give it a name that ends in .bz2" for n in range(10)},
    b"\x04\x22\x4d\x18": "packed by lz4; unpack it first",
    b"PAR1\x15": "a Parquet file; read it with dataset('parquet', ...)",
    b"7z\xbc\xaf": "a 7z archive; unpack it first",
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "a spreadsheet or another Office file; save it as CSV or text",
}
_WIDE_TEXT = {  # how text starts in the encodings that are full of NULs
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe.\0|\xfe\xff\0",
    "utf-32-le": rb"([^\0]\0\0\0){4}",
    "utf-32-be": rb"(\0\0\0[^\0]){4}",
    "utf-16-le": rb"([^\0]\0){4}",
    "utf-16-be": rb"(\0[^\0]){4}",
}
LINE_END = re.compile(rb"\r\n?|\n")

RawBlocks: TypeAlias = Generator[tuple[int, bytes, bool], None, None]


class Block:
    """Whole lines, with their ends. The `last` block of a file may lack the final one."""

    def __init__(self, start: int, data: bytes, text: str, last: bool) -> None:
        self.start = start
        self.end = start + len(data)
        self.text = text
        self.last = last
        self.data = data

    def lines(self) -> list[str]:
        """The lines without their ends."""
        text = self.text
        if "\r" in text:
            if not any(other in text for other in _OTHER_BREAKS):
                return text.splitlines()  # twice as fast as the replacing below
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        lines = text.split("\n")
        if not lines[-1]:
            lines.pop()
        return lines

    def offset_after(self, lines: int) -> int:
        return self._offsets[lines]

    @cached_property
    def _offsets(self) -> list[int]:
        # Unlike str.splitlines, bytes.splitlines knows CR, LF and CRLF only.
        return list(accumulate(map(len, self.data.splitlines(True)), initial=self.start))


class TextFile:
    """A file and its encoding. It holds nothing open.

    If `lenient`, bytes that do not decode become characters that `UNDECODED` finds.
    """

    growing = False
    """Whether more may be written after its last line."""
    delimiters = ""
    """If it is a table, what may part its cells. A line of too many is refused as it is read."""
    other_advice = ""
    """What else its reader can do about bytes that do not decode."""

    def __init__(self, path: str, encoding: str, lenient: bool = False) -> None:
        self.path, self.encoding, self.lenient = path, encoding, lenient
        self.name = path
        """What errors call it."""
        self.damaged = False
        """Whether such bytes have been met."""
        self.length = 0.0
        """The place of its end, once reading has begun. Unless it is `splittable`, an estimate."""

    @property
    def splittable(self) -> bool:
        return not self._recoded and not compressed(self.path)

    @property
    def codec(self) -> str:
        """The encoding of the bytes that `chunks` gives."""
        return "utf-8" if self._recoded else self.encoding

    @property
    def _recoded(self) -> bool:
        return not bytewise(self.encoding)

    def blocks(self, start: int = 0, end: int | None = None) -> Generator[Block, None, None]:
        """The text between two places, or with no `end` up to the end of the file."""
        with closing(self.raw_blocks(start, end)) as raw:
            for at, data, last in raw:
                try:
                    text = self._decode(data, at)
                except UnicodeDecodeError as error:
                    # The lines above go out first: one of them may be the file's first fault.
                    bad = len(data) - len(error.object) + error.start
                    if good := whole_lines(data[:bad]):
                        yield Block(at, good, self._decode(good, at), last=False)
                    raise self._undecodable(self.line_number(at + bad), error) from None
                yield Block(at, data, text, last)

    def raw_blocks(self, start: int, end: int | None, size: int = 0) -> RawBlocks:
        """Whole lines of about `size` bytes, with their place and whether they are the last."""
        with closing(self.chunks(start, end, size)) as chunks:
            pieces: list[bytes] = []
            held = cells = 0
            ahead = next(chunks, b"")
            while chunk := ahead:
                ahead = next(chunks, b"")
                cut = _after_last_line_end(chunk, ahead) if ahead else len(chunk)
                if held + len(chunk) > LONGEST_LINE:
                    found = LINE_END.search(chunk)
                    if held + (found.start() if found else len(chunk)) > LONGEST_LINE:
                        raise self._too_long(start)
                if not cut:
                    pieces.append(chunk)
                    held += len(chunk)
                    cells += sum(map(chunk.count, self.delimiters.encode()))
                    if cells > MOST_DELIMITERS:
                        raise self.too_wide(self.line_number(start))
                    continue
                data = b"".join([*pieces, memoryview(chunk)[:cut]]) if held else chunk[:cut]
                pieces, held, cells = [chunk[cut:]], len(chunk) - cut, 0
                yield start, data, not ahead
                start += len(data)

    def next_line(self, offset: int) -> int | None:
        """The first place at or after any offset above 0, or None if no line end is left."""
        at = offset - 1
        with closing(self.chunks(at)) as chunks:
            for chunk in chunks:
                # `in` is many times faster than the pattern over a long line.
                if (b"\n" in chunk or b"\r" in chunk) and (found := LINE_END.search(chunk)):
                    torn = found.end() == len(chunk) and found[0] == b"\r"
                    return at + found.end() + (torn and next(chunks, b"").startswith(b"\n"))
                at += len(chunk)
                if at - offset > LONGEST_LINE:
                    raise self._too_long(offset)
        return None

    def chunks(
        self, start: int = 0, end: int | None = None, most: int = 0
    ) -> Generator[bytes, None, None]:
        """The bytes between two offsets, in pieces of about `most` that are never empty."""
        most = most or BLOCK
        with opened(self.path) as stream:
            source: Iterator[bytes]
            if self._recoded:
                source, at = self._recode(iter(partial(stream.read, most), b"")), 0
            else:
                at = stream.seek(max(start - 1, 0))  # a byte early, to notice a file cut short
                at += len(stream.read(min(start, 1)))
                source = iter(
                    lambda: stream.read(most if end is None else min(most, end - at)), b""
                )
            self.length = size = os.fstat(stream.fileno()).st_size
            converted = not self.splittable
            for chunk in source:
                if converted:  # the rest is taken to unpack as what has been read did
                    used = os.lseek(stream.fileno(), 0, os.SEEK_CUR)
                    self.length = (at + len(chunk)) * size / max(used, 1)
                if wanted := chunk[max(start - at, 0) : None if end is None else end - at]:
                    yield wanted
                at += len(chunk)
                if end is not None and at >= end:
                    return
            if at < (start if end is None else end):
                raise DatasetError(f"{self.path}: the file became shorter while it was being read")

    def line_number(self, offset: int) -> int:
        """The line, counted from 1, that holds the byte at `offset`."""
        number, after_cr = 1, False
        for chunk in self.chunks(0, offset) if offset else ():
            number += line_ends_in(chunk, after_cr)
            after_cr = chunk.endswith(b"\r")
        return number

    def error(self, line: int, cause: str) -> DatasetError:
        return DatasetError(f"{self.name}, line {line}: {cause}")

    def too_wide(self, line: int) -> DatasetError:
        return self.error(
            line, f"the row has more than the limit of {MOST_DELIMITERS:,} delimiters"
        )

    def _check_start(self, data: bytes) -> None:
        """Refuses a file that is plainly no text in this encoding, though it may decode."""
        for magic, cause in _NOT_TEXT.items():
            if data.startswith(magic):
                raise DatasetError(f"{self.name}: the file is {cause}")
        for encoding, pattern in _WIDE_TEXT.items() if self.encoding != "iso8859-1" else ():
            if re.match(pattern, data, re.DOTALL):
                raise self.error(1, f"the text is full of NULs; pass encoding={encoding!r}")

    def _decode(self, data: bytes, start: int) -> str:
        if not start:
            self._check_start(data)
            if data.startswith(b"\0\0\0\0"):  # the hole left in a log that was cut while open
                start, data = len(data) - len(rest := data.lstrip(b"\0")), rest
        try:
            text = data.decode(self.codec)
        except UnicodeDecodeError:
            if not self.lenient or self._recoded:
                raise
            text, self.damaged = data.decode(self.encoding, "surrogateescape"), True
        return text if start else text.removeprefix("\ufeff")

    def _recode(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        decoder = codecs.getincrementaldecoder(self.encoding)()
        done, final = 0, False
        while not final:
            chunk = next(chunks, b"")
            final = not chunk
            state = decoder.getstate()
            try:
                data = decoder.decode(chunk, final).encode()
            except UnicodeError as error:
                # What precedes the fault goes out first, so that its lines can be counted.
                if isinstance(error, UnicodeDecodeError):
                    decoder.setstate(state)
                    good = max(len(chunk) - len(error.object) + error.start, 0)
                    decoder.errors = "ignore"
                    try:
                        data = decoder.decode(chunk[:good]).encode()
                    except UnicodeError:
                        data = b""
                    yield data
                    done += len(data)
                raise self._undecodable(self.line_number(done), error) from None
            done += len(data)
            yield data

    def _undecodable(self, line: int, error: UnicodeError) -> DatasetError:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = f"byte 0x{error.object[error.start]:02x}: {error.reason}"
        return self.error(
            line,
            f"not {self.encoding} text ({cause}); pass encoding= with the file's encoding, "
            f"such as 'cp1252' or 'utf-16'{self.other_advice}",
        )

    def _too_long(self, offset: int) -> DatasetError:
        return self.error(
            self.line_number(offset),
            f"the line is longer than the limit of {LONGEST_LINE >> 20} MiB; is this a text file?",
        )


class Excerpt(TextFile):
    """Whole lines of a growing file, held in memory, where no truncation can reach them."""

    growing = True

    def __init__(self, file: TextFile, start: int, data: bytes) -> None:
        super().__init__(file.path, file.encoding, file.lenient)
        self.start, self.end, self.data = start, start + len(data), data

    def raw_blocks(self, start: int, end: int | None, size: int = 0) -> RawBlocks:
        if data := self.data[start - self.start :]:
            yield start, data, True

    def line_number(self, offset: int) -> int:
        try:
            return super().line_number(offset)
        except DatasetError:  # the file is gone: count from the excerpt's start
            return len((self.data[: offset - self.start] + b".").splitlines())


def bytewise(encoding: str) -> bool:
    return bool(_BYTEWISE.fullmatch(encoding))


def need_bytewise(encoding: str, done: str) -> None:
    if not bytewise(encoding):
        raise DatasetError(
            f"a file in {encoding} cannot be {done}; use UTF-8, ISO 8859 or a Windows code page"
        )


def line_ends_in(chunk: bytes, after_cr: bool) -> int:
    count = chunk.count(b"\n") - (after_cr and chunk.startswith(b"\n"))
    return count + chunk.count(b"\r") - chunk.count(b"\r\n") if b"\r" in chunk else count


def whole_lines(data: bytes) -> bytes:
    return data[: _after_last_line_end(data, b"")]


def _after_last_line_end(chunk: bytes, ahead: bytes) -> int:
    """How much of `chunk` is whole lines. A CRLF that it shares with the next stays together."""
    stop = len(chunk) - (chunk.endswith(b"\r") and ahead.startswith(b"\n"))
    cut = chunk.rfind(b"\n") + 1
    return max(cut, chunk.rfind(b"\r", cut, stop) + 1)
