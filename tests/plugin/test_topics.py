from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum, IntEnum, StrEnum
from fractions import Fraction
from pathlib import PurePosixPath
from uuid import UUID

import numpy as np
import pytest

from granules.model.keys import index_of
from granules.plugin.topics import key_number, owner, portable

KEYS = [
    *("a", "", "two words", "é", "\n", "x" * 201, "\ud800", b"a", b"", np.str_("a")),
    *(0, -1, -2, 2**61 - 1, 2**64, -(2**70), True, 1.0, -2.5, float("inf"), 1j),
    *(Decimal("1.5"), Fraction(1, 3), np.int8(-3), np.uint64(2**63), np.float32(0.5)),
    *((), ("a", -1), (None, (1, "b")), frozenset({1, "a"}), PurePosixPath("a/b"), UUID(int=7)),
    *(date(2024, 1, 1), datetime(2024, 1, 1), datetime(2024, 1, 1, tzinfo=UTC), timedelta(-1)),
    *(Enum("Plain", "a").a, IntEnum("Whole", "a").a, StrEnum("Text", "a").a),
]


@pytest.mark.parametrize("size", [2, 3, 7, 1000])
def test_a_stream_gives_any_key_to_the_instance_that_an_edge_would(size):
    wanted = [index_of(key, size) for key in KEYS]
    assert [owner(portable(key), size) for key in KEYS] == wanted
    assert [owner(key_number(portable(key)), size) for key in KEYS] == wanted
