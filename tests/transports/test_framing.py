import struct
from contextlib import suppress
from itertools import cycle
from random import Random

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules_transports.framing import HEAD, MAPPED, Parser, Spares, heading

SIZES = st.integers(0, 40) | st.sampled_from([65535, 65536, 65537, MAPPED])
NOISE = Random(0).randbytes(2 * MAPPED)
PARTS = SIZES.map(lambda size: NOISE[size : 2 * size])
FRAMES = st.lists(st.tuples(PARTS, st.lists(PARTS, max_size=3)), max_size=5)
CUTS = st.lists(st.integers(1, 30) | st.just(16384), min_size=1, max_size=8)
NUMBERS = st.integers(0, 3) | st.integers(0, 2**32 - 1)
JUNK = st.lists(st.binary(max_size=20) | NUMBERS.map(struct.Struct("<I").pack)).map(b"".join)


def written(frames):
    return b"".join(heading(frame, parts) + frame + b"".join(parts) for frame, parts in frames)


def parse(stream, cuts, directly=False):
    parser, at, cuts = Parser(Spares()), 0, cycle(cuts)
    while at < len(stream):
        count = next(cuts)
        if parser.target is not None and len(parser.target) > 1000:
            count += len(parser.target) // 2
        piece = stream[at : at + count]
        if directly and parser.target is not None:
            piece = piece[: len(parser.target)]
            parser.target[: len(piece)] = piece
            parser.filled(len(piece))
        else:
            parser.feed(piece)
        at += len(piece)
    return [(frame, [bytes(part) for part in parts]) for frame, parts in parser.frames]


@given(FRAMES, CUTS, st.booleans())
def test_frames_come_out_whole_however_the_stream_is_split(frames, cuts, directly):
    assert parse(written(frames), [*cuts, 3000], directly) == frames


@settings(max_examples=30)
@given(FRAMES.filter(bool), st.integers(1, 30))
def test_a_frame_that_is_cut_short_never_comes_out(frames, missing):
    stream = written(frames)[: -min(missing, len(written(frames[-1:])))]
    assert parse(stream, [5000]) == frames[:-1]


@given(JUNK, CUTS)
def test_any_bytes_are_refused_or_give_only_the_frames_that_they_spell(stream, cuts):
    with suppress(OSError):  # which ends the link
        frames = parse(stream, cuts)
        assert stream.startswith(written(frames))
        assert frames == parse(stream, [len(stream)])


@pytest.mark.parametrize("claim", [HEAD.pack(0, 2**32 - 1), struct.pack("<IIQ", 0, 1, 2**63)])
def test_an_impossible_length_is_refused(claim):
    with pytest.raises(ConnectionError, match="a frame claims"):
        Parser(Spares()).feed(claim)


def test_a_length_alone_costs_no_memory():
    parser, process = Parser(Spares()), psutil.Process()
    before = process.memory_info().rss
    parser.feed(HEAD.pack(1 << 30, 0) + b"little")
    assert process.memory_info().rss - before < 100 << 20
