import os
import pkgutil
import sqlite3
from contextlib import closing
from itertools import count

import numpy as np
import pytest

from granules import DatasetError
from granules_plugins.datasets.files import FilesDataset
from granules_plugins.datasets.sqlite.dataset import SqliteDataset
from granules_plugins.hooks import granules_datasets

ENDINGS = ["text", "text.gz", "csv", "csv.gz", "jsonl", "npy", "sqlite"]


def make(path):
    kind = str(path).removesuffix(".gz").rpartition(".")[2]
    options = {"table": "t"} if kind == "sqlite" else {}
    return pkgutil.resolve_name(granules_datasets()[kind])(path, **options)


def rows(path, *numbers):
    form = {"text": str, "npy": lambda n: [n, n]}.get(path.name.split(".")[1])
    return [form(n) if form else {"n": str(n)} for n in numbers]


def write(sink, records):
    with closing(sink):
        sink.write(records)


def drafted(path, *shares, name="job", writer=None):
    replacement = make(path).replacement(name, len(shares))
    replacement.start()
    for index, share in enumerate(shares):
        if share:
            write(replacement.sink(index, writer and f"{writer}{index}"), share)
    return replacement


@pytest.fixture(params=ENDINGS)
def path(request, tmp_path):
    return tmp_path / f"a.{request.param}"


@pytest.fixture
def read(load_all):
    return lambda path: [getattr(r, "tolist", lambda r=r: r)() for r in load_all(make(path))]


def test_what_cannot_be_written_counts_as_there(tmp_path):
    assert make(tmp_path / "*.text").exists(1)
    assert FilesDataset(tmp_path / "absent").exists(1)
    assert SqliteDataset(tmp_path / "absent", query="SELECT 1").exists(1)
    assert not make(tmp_path / "new" / "a[1].text").exists(1)
    assert os.listdir(tmp_path) == []
    (tmp_path / "empty.text").touch()
    assert make(tmp_path / "empty.text").exists(1)
    assert make(tmp_path / "empt?.text").exists(1)
    with pytest.raises(DatasetError, match="a folder or a glob"):
        make(tmp_path / "*.text").replacement("job", 1).start()


def test_a_job_that_writes_nothing_leaves_an_empty_output(path, read):
    write(make(path).sink(0, 1), rows(path, 1))
    drafted(path, []).commit()
    assert read(path) == []
    assert make(path).exists(1)
    assert os.listdir(path.parent) == [path.name]


def test_a_discarded_new_output_leaves_nothing(path):
    drafted(path, rows(path, 1), writer="w").discard()
    assert os.listdir(path.parent) == []


@pytest.mark.posix("links and modes")
def test_a_link_and_permissions_stay(path, read):
    write(make(path).sink(0, 1), rows(path, 1))
    path.chmod(0o640)
    (link := path.with_name(f"link{path.name[1:]}")).symlink_to(path)
    drafted(link, rows(path, 2)).commit()
    assert (link.is_symlink(), path.stat().st_mode & 0o777) == (True, 0o640)
    assert read(path) == rows(path, 2)


def test_stages_of_one_job_share_a_draft_and_other_jobs_do_not(path, read):
    first, second = drafted(path, rows(path, 1)), drafted(path, [], rows(path, 2))
    other = drafted(path, rows(path, 3), name="other")
    first.commit()
    second.commit()
    assert read(path) == rows(path, 1, 2)
    other.commit()
    assert read(path) == rows(path, 3)


def test_counts_go_with_their_records(path):
    write(make(path).sink(0, 1, "old"), rows(path, 1))
    replacement = drafted(path, rows(path, 2, 3), writer="w")
    replacement.commit()
    with closing(make(path).sink(0, 1, "old")) as old, closing(replacement.sink(0, "w0")) as new:
        assert (old.done, new.done) == (0, 2)
        with pytest.raises(DatasetError, match="is gone"):
            new.write(rows(path, 4))


def test_files_of_instances_that_are_no_more_are_removed(path, read):
    def numbered(index):
        return path.with_name(f"a-{index}{path.name[1:]}")

    each = numbered("{index}")
    assert not make(each).exists(2)
    for index in 0, 1, 4, 2024:
        write(make(each).sink(index, 3000), rows(path, index))
    assert make(each).exists(1)
    drafted(each, [], rows(path, 7)).commit()
    assert [read(numbered(n)) for n in (0, 1, 2024)] == [[], rows(path, 7), rows(path, 2024)]
    assert not make(numbered(4)).exists(1)
    assert path.suffix == ".sqlite" or read(each) == rows(path, 7)


@pytest.mark.parametrize("ending", ["csv.gz", "npy", "sqlite"])
def test_a_commit_that_is_cut_short_anywhere_can_be_repeated(ending, tmp_path, read, monkeypatch):
    for fatal in count():
        each = tmp_path / str(fatal) / f"{{index}}.{ending}"
        for index in range(3):
            write(make(each).sink(index, 3, "old"), rows(each, 0))
        replacement, calls = drafted(each, rows(each, 1), rows(each, 2), writer="w"), count()

        def dying(call, calls=calls, fatal=fatal):
            def wrapped(*args, **options):
                if next(calls) == fatal:
                    raise KeyboardInterrupt
                return call(*args, **options)

            return wrapped

        with monkeypatch.context() as patch:
            for name in "replace", "unlink", "rmdir":
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                replacement.commit()
                break
            except KeyboardInterrupt:
                pass
        for index in range(2):
            with closing(replacement.sink(index, f"w{index}")) as sink:
                assert sink.done == 1
        replacement.commit()
        for index in range(2):
            assert read(each.with_name(f"{index}.{ending}")) == rows(each, index + 1)
        assert not list(each.parent.glob(".granules-draft*"))
    assert fatal >= 4


def test_the_old_layout_does_not_bind_the_new(tmp_path, read):
    for name, old, new in [
        ("a.csv", {"a": "1"}, {"b": "2"}),
        ("a.sqlite", {"a": 1}, {"b": 2}),
        ("b.sqlite", {"a": 1, "b": 1}, {"b": 2}),
        ("a.npy", [1], [0.5, 2]),
    ]:
        write(make(tmp_path / name).sink(0, 1), [old])
        drafted(tmp_path / name, [new]).commit()
        assert read(tmp_path / name) == [new]
    drafted(tmp_path / "a.npy", []).commit()
    assert np.load(tmp_path / "a.npy").shape == (0, 2)


def test_a_table_keeps_its_definition_and_its_neighbours(tmp_path, read):
    with closing(sqlite3.connect(path := tmp_path / "a.sqlite")) as db:
        db.executescript("""
            CREATE TABLE T (id INTEGER PRIMARY KEY, n, s DEFAULT 'x');
            CREATE UNIQUE INDEX once ON t (n);
            CREATE TABLE child (id REFERENCES t ON DELETE CASCADE);
            INSERT INTO t VALUES (1, 1, 'old'); INSERT INTO child VALUES (1)""")
        assert not SqliteDataset(path, table="absent").exists(1)
        with pytest.raises(DatasetError, match="UNIQUE"):
            drafted(path, [{"n": 5}, {"n": 5}], name="twins")
        with pytest.raises(DatasetError, match="FOREIGN KEY of 'child'"):
            drafted(path, [{"id": 2}], name="orphans").commit()
        assert read(path) == [{"id": 1, "n": 1, "s": "old"}]
        drafted(path, [{"n": 5}]).commit()
        assert read(path) == [{"id": 1, "n": 5, "s": "x"}]
        assert db.execute("SELECT * FROM child").fetchall() == [(1,)]
        assert db.execute("SELECT count(*) FROM sqlite_master").fetchall() == [(3,)]


def test_autoincrement_gives_no_key_twice(tmp_path, read):
    with closing(sqlite3.connect(path := tmp_path / "a.sqlite")) as db:
        db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, n)")
    for key in 1, 2:
        drafted(path, [{"n": 0}]).commit()
        assert read(path) == [{"id": key, "n": 0}]
