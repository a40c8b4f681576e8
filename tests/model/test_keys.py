import enum
import os
import pickle
import subprocess
import sys
from collections import Counter, namedtuple
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from http import HTTPStatus
from pathlib import PurePosixPath
from uuid import UUID, SafeUUID

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from granules import GraphError
from granules.model.keys import index_of, indices_of

MANY = 1 << 40  # instances, so that keys do not meet by chance
NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


def places(keys):
    return {index_of(key, MANY) for key in keys}


@given(st.integers(-(2**24), 2**24))
def test_a_whole_number_goes_to_one_place_whatever_its_type(n):
    kinds = [int, float, complex, Decimal, Fraction, np.int32, np.int64, np.float32, np.complex128]
    assert len(places(kind(n) for kind in kinds)) == 1
    assert len(places(("in", (kind(n),)) for kind in kinds)) == 1


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_fraction_goes_to_one_place_whatever_its_type(x):
    assert len(places([x, Fraction(x), Decimal(x), np.float64(x), complex(x)])) == 1


@pytest.mark.parametrize(
    "keys",
    [
        [1, True, np.True_, np.uint8(1), enum.IntEnum("Level", "LOW").LOW],
        [0, -0.0, False],
        [2**70, 2.0**70],
        ["red", np.str_("red"), enum.StrEnum("Colour", "RED").RED],
        [b"x", np.bytes_(b"x")],
        [(1, 2), namedtuple("Point", "x y")(1.0, 2)],
        [frozenset([0, 8, "a"]), frozenset(["a", 8.0, 0])],
        [NOON, NOON.astimezone(timezone(timedelta(hours=13, minutes=30)))],
        [timedelta(days=1), timedelta(hours=24)],
        [PurePosixPath("a/b"), PurePosixPath("a//b/")],
    ],
)
def test_equal_keys_go_to_one_place(keys):
    assert all(key == keys[0] for key in keys)
    assert len(places(keys)) == 1


def test_processes_with_different_hash_seeds_agree():
    keys = ["word", "\udc80", b"x", None, -1, 2.5, float("inf"), Decimal("1.1"), ("a", None, (1,))]
    keys += [frozenset("abcdef"), NOON, NOON.replace(tzinfo=None), date(2024, 5, 1), timedelta(3)]
    keys += [UUID(int=7), PurePosixPath("a/b"), HTTPStatus.OK, SafeUUID.safe]
    script = (
        "import pickle, sys; from granules.model.keys import index_of;"
        f"print([index_of(key, {MANY}) for key in pickle.load(sys.stdin.buffer)])"
    )
    for seed in ("1", "2"):
        output = subprocess.check_output(
            [sys.executable, "-c", script],
            input=pickle.dumps(keys),
            env={**os.environ, "PYTHONHASHSEED": seed},
        )
        assert output.decode().strip() == str([index_of(key, MANY) for key in keys])


@pytest.mark.parametrize(
    "key",
    [object(), [1], {1}, {}, bytearray(1), len, np.ones(1), np.datetime64(1, "D"), ("in", [1])],
    ids=lambda key: type(key).__name__,
)
def test_a_type_whose_equal_keys_might_part_is_refused(key):
    with pytest.raises(GraphError, match="cannot be a key, since"):
        index_of(key, 4)


@pytest.mark.parametrize("key", [np.nan, np.float32("nan"), Decimal("nan"), (1, np.nan)], ids=repr)
def test_nan_is_refused(key):
    with pytest.raises(GraphError, match="NaN"):
        index_of(key, 4)


@given(st.integers() | st.text() | st.tuples(st.integers(), st.binary()), st.integers(1, 1000))
def test_the_index_is_in_range(key, size):
    assert index_of(key, size) in range(size)


FAMILIES = {
    "counting": lambda n: n,
    "negative": lambda n: -n,
    "by 16": lambda n: 16 * n,
    "by 1000": lambda n: 1000 * n,
    "by 2**32": lambda n: n << 32,
    "quarters": lambda n: n / 4,
    "names": lambda n: f"sensor-{n}",
    "cells": lambda n: divmod(n, 64),
    "days": lambda n: date.fromordinal(700_000 + n),
    "minutes": lambda n: NOON + timedelta(minutes=n),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_regular_keys_spread_evenly(family):
    keys = [FAMILIES[family](n) for n in range(4096)]
    for size in (2, 3, 7, 16):
        counts = Counter(index_of(key, size) for key in keys)
        assert all(0.75 < counts[index] * size / len(keys) < 1.25 for index in range(size))


@given(
    st.lists(st.text(st.characters())) | st.lists(st.integers() | st.floats(allow_nan=False)),
    st.lists(st.integers(-(2**63), 2**63 - 1)) | st.lists(st.integers(0, 2**61)),
    st.integers(1, 1_000_000),
)
def test_keys_go_to_the_same_instances_together_as_singly(keys, integers, size):
    assert indices_of(keys, size).tolist() == [index_of(key, size) for key in keys]
    found = indices_of(np.array(integers, "i8"), size)
    assert found.tolist() == [index_of(key, size) for key in integers]
