from datetime import date, datetime

import pytest

from granules_plugins.datasets.tables.values import Misfit, Spelling, convert


@pytest.mark.parametrize(
    "cell",
    ["2024-03-14", "2024/3/14", "20240314", "14.03.2024", "14/03/2024", "3/14/2024", "14-Mar-2024",
     "March 14th, 2024", "Thu, 14 Mar 2024", " 2024-03-14 00:00:00"],
)  # fmt: skip
def test_a_date_is_read_however_it_is_spelled(cell):
    assert convert("on", date, cell, Spelling()) == date(2024, 3, 14)


@pytest.mark.parametrize(
    "cell",
    ["2024-03-14T15:04", "3/14/2024 3:04 PM", "14.03.2024 15:04:00", "2024-03-14 16:04:00+01:00",
     "Thu, 14 Mar 2024 15:04:00 GMT"],
)  # fmt: skip
def test_a_time_is_read_however_it_is_spelled(cell):
    assert convert("at", datetime, cell, Spelling()) == datetime(2024, 3, 14, 15, 4)


@pytest.mark.parametrize(
    ("kind", "cell", "cure"),
    [(date, "01/02/2024", "'%d/%m/%Y' or '%m/%d/%Y'"), (date, "1/2/24", "date_format="),
     (float, "1,234", "decimal=")],
)  # fmt: skip
def test_a_cell_with_two_meanings_names_the_option(kind, cell, cure):
    with pytest.raises(Misfit, match=cure) as raised:
        convert("x", kind, cell, Spelling())
    assert not raised.value.malformed


@pytest.mark.parametrize(
    ("kind", "cell"),
    [(int, "1.5"), (int, str(1 << 63)), (int, "1_0"), (int, True), (float, "$5"), (bool, "2"),
     (date, "2024-02-30"), (date, "2024-03-14 10:00"), (date, 45000), (str, b"x")],
)  # fmt: skip
def test_a_value_that_would_lose_something_is_refused(kind, cell):
    with pytest.raises(Misfit, match="in column 'x' is not a"):
        convert("x", kind, cell, Spelling())
