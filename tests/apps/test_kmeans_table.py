import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from granules import DatasetError
from granules_apps.kmeans.table import TableFormat, read_table
from granules_plugins.datasets.packing import PACKINGS, pack

POINTS = [[1.5, -2.0], [3.25, 4.0], [1234.5, 6.0]]


@pytest.fixture(params=["row by row", "by pyarrow"])
def read(request, tmp_path, monkeypatch):
    if request.param == "by pyarrow":
        monkeypatch.setattr("granules_apps.kmeans.columns.FEWEST_BYTES", 0)

    def read(content, **form):
        path = tmp_path / "points.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        read.notes = []
        return read_table(str(path), TableFormat(**form), read.notes.append).rows.tolist()

    return read


def test_a_large_regular_table_is_not_read_row_by_row(tmp_path, monkeypatch):
    rows = np.random.default_rng(0).normal(size=(40_000, 2))
    lines = (f'{n};"a;b";{x};{y}\r\n'.replace(".", ",") for n, (x, y) in enumerate(rows.tolist()))
    (tmp_path / "large.csv").write_text("Survey\n\n;site;x;y\n" + "".join(lines))
    monkeypatch.delattr("granules_apps.kmeans.columns.Column.add")
    table = read_table(str(tmp_path / "large.csv"))
    assert table.names == ("x", "y")
    assert np.array_equal(table.rows, rows)


SPELLINGS = {
    "no header": "1.5,-2\n3.25,4\n1234.5,6",
    "header": "x,y\n1.5,-2\n3.25,4\n1234.5,6\n",
    "byte-order mark and CRLF": "\ufeff1.5,-2\r\n3.25,4\r\n1234.5,6\r\n",
    "CR": "x,y\r1.5,-2\r3.25,4\r1234.5,6\r",
    "spaces after commas": "x, y\n1.5, -2\n3.25, 4\n1234.5, 6\n",
    "aligned": "     x   y\n   1.5  -2\n  3.25 \t 4\n1234.5   6  \n",
    "tabs, with spaces in text": "at\tx\ty\n10 Elm St\t1.5\t-2\n2 Oak St\t3.25\t4\nb\t1234.5\t6\n",
    "commas, with spaces in text": "12345 Elm St,1.5,-2\n23456 Oak St,3.25,4\n34567 A St,1234.5,6",
    "pipes": "x|y\n1.5|-2\n3.25|4\n1234.5|6\n",
    "semicolons and decimal commas": "x;y\n1,5;-2\n3,25;4\n1.234,5;6\n",
    "spaces and decimal commas": "1,5 -2,0\n3,25 4,0\n1234,5 6,0\n",
    "quoted decimal commas": 'x,y\n"1,5",-2\n"3,25",4\n"1234,5",6\n',
    "quoted thousands": '"x","y"\n"1.5","-2"\n"3.25","4"\n"1,234.5","6"\n',
    "exponents and a minus sign": "15e-1,\u22122\n+3.25,4.\n1.2345E3,6\n",
    "empty rows": "\n\nx,y\n\n1.5,-2\n,\n3.25,4\n  \n1234.5,6\n\n",
    "title": "Survey of 2024\n\nx,y\n1.5,-2\n3.25,4\n1234.5,6\n",
    "title with a number": "Survey 2024\nx y\n1.5 -2\n3.25 4\n1234.5 6\n",
    "padded title": "Survey,\nx,y\n1.5,-2\n3.25,4\n1234.5,6\n",
    "the separator that Excel declares": "sep=;\n1.5;-2\n3.25;4\n1234.5;6\n",
    "ARFF": "% 1,2\n@relation r\n@attribute c {1,2,3}\n@data\n1.5,-2\n3.25,4\n1234.5,6\n",
    "logger": '"TOA5","a","7","b"\nt,x,y\nTS,V,RN\n"","",Min\na,1.5,-2\nb,3.25,4\nc,1234.5,6\n',
    "units": "x,y\n(m),(s)\n1.5,-2\n3.25,4\n1234.5,6\n",
    "metadata": "site,height\nOslo,12\nx,y\n1.5,-2\n3.25,4\n1234.5,6\n",
    "ids": "CustomerID,x,y\n17,1.5,-2\n4,3.25,4\n90,1234.5,6\n",
    "ids named in a comment": "# id x y\n17 1.5 -2\n4 3.25 4\n90 1234.5 6\n",
    "title and no header": "Survey\n1.5,-2\n3.25,4\n1234.5,6\n",
    "comments": "# x y\n1.5 -2\n# 9 9\n3.25 4\n1234.5 6\n",
    "trailing separators": "x,y,\n1.5,-2,\n3.25,4,\n1234.5,6,\n",
    "trailing separators on some rows": "x,y\n1.5,-2,\n3.25,4\n1234.5,6,\n",
    "total row": "n,x,y\na,1.5,-2\nb,3.25,4\nc,1234.5,6\nTotal,1239.25,8\n",
    "last row that is only called total": "n,x,y\na,1.5,-2\nb,3.25,4\nTotal,1234.5,6\n",
    "pandas index": ",x,y\n0,1.5,-2\n1,3.25,4\n7,1234.5,6\n",
    "pandas index and default names": ",0,1\n0,1.5,-2\n1,3.25,4\n2,1234.5,6\n",
    "R row names": '"x" "y"\n"1" 1.5 -2\n"2" 3.25 4\n"3" 1234.5 6\n',
    "colours": "#ff0000,1.5,-2\n#00ff00,3.25,4\n#0000ff,1234.5,6\n",
    "text with a number in it": "film,x,y\nAlien,1.5,-2\n1917,3.25,4\nUp,1234.5,6\n",
    "text over two lines": 'n,x,y\n"a,\nb",1.5,-2\nc,3.25,4\n,1234.5,6\n',
    "dates": "t,x,y\n2024-01-01 10:00,1.5,-2\n2024-01-02 10:00,3.25,4\n2024-01-03 10:00,1234.5,6\n",
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_table_reads_the_same_however_it_was_saved(read, spelling):
    assert read(SPELLINGS[spelling]) == POINTS


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("1\n2\n", [[1], [2]]),
        ("x\n1.5\n2\n", [[1.5], [2]]),
        ("body mass\n1.5\n2\n", [[1.5], [2]]),
        ("1,2\n", [[1, 2]]),
        ("Survey\n1, 2\n3, 4\n", [[1, 2], [3, 4]]),
        ("0,1\n2,3\n", [[0, 1], [2, 3]]),
        ("1,2\n1.5,1.8\n", [[1, 2], [1.5, 1.8]]),
        ("x,y\n100,200\n300,400\n", [[100, 200], [300, 400]]),
    ],
)
def test_the_smallest_tables_are_read_as_they_stand(read, content, rows):
    assert read(content) == rows


@pytest.mark.parametrize("cell", ["", "NaN", "inf", "1e999", "n/a", "#N/A", "4x", "4_0", "$4"])
@pytest.mark.parametrize("line", [2, 3, 1500])
@pytest.mark.parametrize("column", [0, 1])
def test_one_bad_cell_is_an_error_with_its_place(read, cell, line, column):
    rows = [["x", "y"]] + [["1.5", "2"] for _ in range(1600)]
    rows[line - 1][column] = cell
    with pytest.raises(DatasetError, match=rf"points.csv, line {line}: column {column + 1} \("):
        read("\n".join(map(",".join, rows)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no points"),
        ("x,y\n", "no rows of numbers"),
        ("x,y\n1,2\n3\n4,5\n", "line 3: a ragged row"),
        ("x,y\n1,2\n3,4,5\n4,5\n", "line 3: a ragged row"),
        ("1,2\n3\n", "line 2: a ragged row"),
        ("1,2\n3,4,5\n", "line 2: a ragged row"),
        ("1\n2,3\n4,5\n", "line 1: a ragged row"),
        ("1 2\n3\n4 5\n", "line 2: a ragged row"),
        ("x,y,z\n1,2\n3,4\n", "line 2: a ragged row"),
        ("x,y\n5,2,3\n3,4,5\n", "line 2: has 3 cells, but the header"),
        ("x,y\na,b\n1,2\n3,4\n", "line 2: column 1"),
        ("x,y\n1,\n2,\n3,\n4,5\n", "line 2: column 2 .y.: the cell is empty"),
        ('x\n1\n""\n2\n', "line 3: column 1 .x.: the cell is empty"),
        ("1,oops\n2,3\n4,5\n", "line 1: column 2: 'oops'"),
        ("x,y\n5%,1\n6%,2\n", "line 2: column 1 .x.: '5%'"),
        ("x;y\n1,5;2\n2,5;3\n3.5;4\n", "line 4: column 1 .x.: '3.5'"),
        ('x,n\n1,a\n2,"b\n3,c\n', "line 3: a quote"),
        (b"x,caf\xe9\n1,2\n", "line 1: not utf-8 text.*encoding"),
    ],
)
def test_a_broken_table_is_refused_with_the_file_and_the_cause(read, content, message):
    with pytest.raises(DatasetError, match=f"points.csv[:,] .*{message}"):
        read(content)


@pytest.mark.parametrize(
    ("content", "form", "rows"),
    [
        ("0,1\n1.5,2.5\n", {"header": True}, [[1.5, 2.5]]),
        ("0,1\n1.5,2.5\n", {"header": False}, [[0, 1], [1.5, 2.5]]),
        ("land,2019,2020\nPeru,1,2\n", {"header": True}, [[1, 2]]),
        ("x;y\n1,234;2\n", {"decimal": ","}, [[1.234, 2]]),
        ("x;y\n1,234;2\n", {"decimal": "."}, [[1234, 2]]),
        ("x;y\n1.234;2\n", {"decimal": ","}, [[1234, 2]]),
        ("x\n1,5\n2,5\n", {"separator": ";"}, [[1.5], [2.5]]),
        ("x,y\nwide,tall\n1,2\n", {"skip": 2}, [[1, 2]]),
        ('n\tx\n"\t1\n"\t2\n', {"quoting": False}, [[1], [2]]),
        ('n\tx\n"Blue" River\t1\n', {"quoting": False}, [[1]]),
        ("x,y\n1,2\n".encode("utf-16"), {"encoding": "utf-16"}, [[1, 2]]),
    ],
)
def test_an_ambiguous_table_names_the_option_that_settles_it(read, content, form, rows):
    with pytest.raises(DatasetError, match=f"pass .*{next(iter(form))}"):
        read(content)
    assert read(content, **form) == rows


def test_all_that_is_left_out_is_noted(read):
    read("Survey\n,x,kind,remark\n0,1,a,\n# 1,5,c,\n1,2,b,\n")
    titles, index, columns = read.notes
    assert "line 1, line 4" in titles
    assert "column 1" in index
    assert "column 3 (kind), column 4 (remark)" in columns


def test_a_clean_table_has_no_notes(read):
    read("x,y,\n1,2,\n")
    assert read.notes == []


def test_columns_are_chosen_by_name_or_number_and_the_rest_may_be_bad(read):
    content = "x,y,z\n1,,3\n4,5,6\n"
    assert read(content, columns=["z", "1"]) == [[3, 1], [6, 4]]
    with pytest.raises(DatasetError, match="no column 'w': choose from 'x', 'y', 'z'"):
        read(content, columns=["w"])


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    points=arrays(
        float, st.tuples(st.integers(1, 6), st.integers(1, 4)), elements=st.floats(-9, 9)
    ),
    separator=st.sampled_from(",;\t |"),
    header=st.booleans(),
)
def test_what_numpy_saves_reads_back_exactly(tmp_path_factory, points, separator, header):
    path = tmp_path_factory.getbasetemp() / "saved.txt"
    names = separator.join("abcd"[: points.shape[1]]) if header else ""
    np.savetxt(path, points, delimiter=separator, header=names, comments="")
    assert np.array_equal(read_table(str(path)).rows, points)


def test_a_column_that_counts_the_rows_is_left_out_unless_it_is_chosen(read):
    content = "n,x\n" + "".join(f"{n},{n % 2}\n" for n in range(1, 21))
    assert read(content)[:2] == [[1], [0]]
    assert "left out as an id: column 1 (n)" in read.notes[0]
    assert read(content, columns=["n", "x"])[:2] == [[1, 1], [2, 0]]


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_packed_table_is_read(tmp_path, ending):
    (path := tmp_path / f"points.csv{ending}").write_bytes(pack(str(path), b"x,y\n1,2\n"))
    assert read_table(str(path)).rows.tolist() == [[1, 2]]
