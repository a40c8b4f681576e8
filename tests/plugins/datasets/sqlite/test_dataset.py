import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from itertools import count
from math import inf
from types import SimpleNamespace

import pytest

from granules import DatasetError, Runtime, dataset
from granules_plugins.datasets.sqlite import follow, partitions
from granules_plugins.datasets.sqlite.dataset import SqliteDataset


@pytest.fixture
def path(tmp_path):
    return tmp_path / "odd ?#%name.db".replace("?", "" if os.name == "nt" else "?")


@pytest.fixture
def db(path):
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as db:
        db.execute("PRAGMA synchronous = OFF")
        yield db


@pytest.fixture
def rows(db):
    db.executescript(
        "CREATE TABLE t (n, s); CREATE VIEW v AS SELECT * FROM t;"
        "CREATE TABLE w (n PRIMARY KEY, s) WITHOUT ROWID"
    )
    rows = [{"n": n, "s": [None, "a", b"b", 1.5][n % 4]} for n in range(50)]
    for table in "tw":
        db.executemany(f"INSERT INTO {table} VALUES (:n, :s)", rows)
    return rows


def ns(rows):
    return [row["n"] for row in rows]


SOURCES = [
    {"table": "T"},
    {"table": "v"},
    {"table": "w"},
    {"table": "t", "cursor": "s"},
    {"query": "SELECT s, n FROM t -- with ties and NULLs"},
    {"query": "SELECT * FROM t WHERE n >= ?;", "parameters": [0]},
    {"query": "WITH x AS (SELECT * FROM t WHERE n >= :a) SELECT * FROM x", "parameters": {"a": 0}},
]


@pytest.mark.parametrize("instances", [1, 3, 70])
@pytest.mark.parametrize("source", SOURCES, ids=str)
def test_every_row_is_read_once(source, instances, path, rows, load_all):
    found = load_all(SqliteDataset(path, **source), instances, limit=7, reopen=True)
    assert sorted(found, key=lambda row: row["n"]) == rows
    assert len(SqliteDataset(path, **source).partitions(instances)) >= min(instances, 3)


def test_a_query_keeps_its_order(path, rows, load_all):
    assert load_all(SqliteDataset(path, query="SELECT * FROM t ORDER BY n DESC")) == rows[::-1]


@pytest.mark.parametrize("table", "tvw")
def test_rows_come_once_while_others_write(table, path, db, rows):
    source, found = SqliteDataset(path, table=table), []
    for number, partition in enumerate(source.partitions(3)):
        with closing(source.open(partition, None, None)) as reader:
            more = True
            while more:
                records, _, more = reader.read(4)
                found += ns(records)
                for target in "tw":  # which would fail if the reader held a lock
                    db.execute(f"DELETE FROM {target} WHERE n = ?", [found[-1] - 1])
                    db.execute(f"INSERT INTO {target} VALUES (?, ?)", [-len(found), number])
    assert found == list(range(50))


def test_a_vacuum_that_renumbers_rows_stops_the_read(path, db, rows):
    source = SqliteDataset(path, table="t")
    with closing(source.open(source.partitions(1)[0], None, None)) as reader:
        db.execute("CREATE TABLE harmless (x)")
        assert ns(reader.read(5).records) == [0, 1, 2, 3, 4]
        db.executescript("DELETE FROM t WHERE n < 3; VACUUM")
        with pytest.raises(DatasetError, match="vacuumed"):
            reader.read(5)


def test_a_changed_query_is_not_resumed(path, db, rows, monkeypatch):
    monkeypatch.setattr(partitions, "MOST_CARRIED", 0)
    source = SqliteDataset(path, table="v")
    (partition,) = source.partitions(1)
    with closing(source.open(partition, None, None)) as reader:
        cursor = reader.read(5).cursor
    db.execute("DELETE FROM t WHERE n = 0")
    reader = source.open(partition, cursor, None)
    with closing(reader), pytest.raises(DatasetError, match="have changed"):
        reader.read(5)


@pytest.mark.parametrize("table", "tv")
def test_the_version_ignores_other_tables(table, path, db, rows):
    def version():
        return SqliteDataset(path, table=table).partitions(1)[0].version

    before = version()
    db.executescript("CREATE TABLE out (x); INSERT INTO out VALUES (1)")
    assert version() == before
    db.execute("INSERT INTO t VALUES (50, 0)")
    assert version() != before


def test_odd_names_are_quoted(path, db, load_all, tail):
    table = 'a"; DROP TABLE x; --'
    db.execute('CREATE TABLE "a""; DROP TABLE x; --" (rowid, "b ""?")')
    db.execute('INSERT INTO "a""; DROP TABLE x; --" VALUES (7, 1), (7, 2)')
    rows = [{"rowid": 7, 'b "?': 1}, {"rowid": 7, 'b "?': 2}]
    for cursor in None, 'b "?':
        assert load_all(SqliteDataset(path, table=table, cursor=cursor), 2, limit=1) == rows
        assert tail(SqliteDataset(path, table=table, cursor=cursor, follow=True)).take(1) == rows


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"table": "tt"}, "no table 'tt'; there are 't', 'v', 'w'"),
        ({"table": "t", "cursor": "id"}, "no column 'id'; it has 'n', 's'"),
        ({"query": "SELECT * FROM tt"}, "no such table: tt; there are 't', 'v', 'w'"),
        ({"query": "SELECT id FROM w"}, "no such column: id.*'w' has 'n', 's'"),
        ({"query": "SELECT * FROM t, w"}, "two columns named 'n'"),
        ({"query": "DELETE FROM t"}, "takes one SELECT"),
        ({"query": "SELECT ?"}, "bindings"),
        ({"table": "v", "follow": True}, "no rowids to follow; pass cursor="),
        ({"table": "w", "follow": True}, "no rowids to follow"),
        ({"query": "SELECT * FROM t", "follow": True}, "no rowids to follow"),
        ({}, "needs table= or query="),
    ],
)
def test_a_mistake_is_explained(source, message, path, rows):
    with pytest.raises(DatasetError, match=message):
        SqliteDataset(path, **source).partitions(1)


@pytest.mark.parametrize("follow", [False, True])
def test_a_mistyped_path_creates_nothing(follow, path):
    with pytest.raises(DatasetError, match="no such file"):
        SqliteDataset(path, table="t", follow=follow).partitions(1)
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize("table", "tw")
def test_a_read_of_a_locked_database_returns_and_goes_on_later(table, path, db, rows, monkeypatch):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    source = SqliteDataset(path, table=table)
    with closing(source.open(source.partitions(1)[0], None, None)) as reader:
        db.execute("BEGIN EXCLUSIVE")
        assert reader.read(None) == ([], None, True)
        db.execute("COMMIT")
        assert reader.read(None).records == rows


def test_a_lock_is_waited_for_up_to_the_timeout(path, db, rows, load_all):
    db.execute("BEGIN EXCLUSIVE")
    with pytest.raises(DatasetError, match=r"stayed locked for 0\.05 s"):
        SqliteDataset(path, table="t", timeout=0.05).partitions(1)
    timer = threading.Timer(0.1, db.execute, ["COMMIT"])
    timer.start()
    assert load_all(SqliteDataset(path, table="t")) == rows
    timer.join()


@pytest.mark.parametrize("mode", ["delete", "wal"])
def test_a_follower_hears_of_commits_and_of_the_end_of_a_lock(mode, path, db, rows, tails):
    db.execute(f"PRAGMA journal_mode = {mode}")
    (reader,) = tails(SqliteDataset(path, table="t", follow=True))
    assert reader.take() == rows
    db.execute("BEGIN EXCLUSIVE")
    db.execute("INSERT INTO t VALUES (50, 0)")
    assert reader.take() == []
    db.execute("COMMIT")
    assert ns(reader.wait_for(1)) == [50]
    assert db.execute("PRAGMA journal_mode").fetchall() == [(mode,)]


def test_a_commit_to_another_table_is_no_news(path, db, rows, tails):
    (reader,) = tails(SqliteDataset(path, table="t", follow=True))
    assert reader.take() == rows
    time.sleep(0.1)
    while reader.news.wait(0.3):
        reader.take()
    db.execute("INSERT INTO w VALUES (99, 0)")
    assert not reader.news.wait(0.15)


@pytest.mark.parametrize("table", "tv")
def test_ties_in_a_cursor_come_once_each(table, path, db, rows, tail):
    reader = tail(SqliteDataset(path, table=table, cursor="n", follow=True))
    assert reader.take(7) == rows
    for _ in range(2):
        db.execute("INSERT INTO t VALUES (49, 'twin'), (49, 'twin'), (49, 'a')")
        assert ns(reader.take(2)) == [49] * 3


@pytest.mark.parametrize("cursor", [None, "n"])
def test_instances_share_a_followed_table(cursor, path, rows, tails):
    readers = tails(SqliteDataset(path, table="t", cursor=cursor, follow=True), 3)
    shares = [ns(reader.take(4)) for reader in readers]
    assert all(shares)
    assert sorted(n for share in shares for n in share) == ns(rows)


@pytest.mark.parametrize(
    ("cursor", "change", "message"),
    [
        (None, "DELETE FROM t WHERE n = 49; INSERT INTO t VALUES (50, 0)", "another row at rowid"),
        (None, "DELETE FROM t; INSERT INTO t VALUES (50, 0)", "lost rowid 50"),
        (None, "DELETE FROM t WHERE n = 3; VACUUM", "lost rowid 50"),
        (None, "DELETE FROM t WHERE n = 3; INSERT INTO t VALUES (50, 0); VACUUM", "another row"),
        (None, "INSERT INTO t (rowid, n) VALUES (-5, 0)", "below 50"),
        ("n", "INSERT INTO t VALUES (20, 0)", "'n' is below 49"),
        ("n", "INSERT INTO t VALUES (NULL, 0)", "'n' is NULL"),
    ],
)
def test_a_row_that_could_be_missed_is_an_error(
    cursor, change, message, path, db, rows, tail, monkeypatch
):
    monkeypatch.setattr(follow, "CHEAP", inf)  # one tick of a coarse clock would put off an audit
    reader = tail(SqliteDataset(path, table="t", cursor=cursor, follow=True))
    assert reader.take() == rows
    db.executescript(change)
    with pytest.raises(DatasetError, match=message):
        reader.take()


def test_an_audit_that_is_put_off_needs_no_further_commit(path, db, rows, tails, monkeypatch):
    costly = SimpleNamespace(monotonic=time.monotonic, thread_time=count(0, 0.003).__next__)
    monkeypatch.setattr(follow, "time", costly)
    (reader,) = tails(SqliteDataset(path, table="t", cursor="n", follow=True))
    assert reader.take() == rows
    db.execute("INSERT INTO t VALUES (NULL, 0)")
    with pytest.raises(DatasetError, match="'n' is NULL"):
        reader.wait_for(1)


def test_pruning_old_rows_and_adding_a_column_are_harmless(path, db, rows, tail):
    reader = tail(SqliteDataset(path, table="t", follow=True))
    assert reader.take() == rows
    db.executescript(
        "DELETE FROM t WHERE n < 40; ALTER TABLE t ADD x; INSERT INTO t VALUES (50, 0, 1)"
    )
    assert reader.take() == [{"n": 50, "s": 0, "x": 1}]


def test_autoincrement_allows_any_delete_update_or_vacuum(path, db, tail):
    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, n)")
    reader = tail(SqliteDataset(path, table="t", follow=True))
    for n, change in enumerate(["UPDATE t SET n = 9", "DELETE FROM t", "VACUUM", ""]):
        db.execute("INSERT INTO t (n) VALUES (?)", [n])
        assert ns(reader.take()) == [n]
        db.execute(change)
        assert reader.take() == []


@pytest.fixture(params=["carried", "too many to carry"])
def either_size(request, monkeypatch):
    if request.param != "carried":
        monkeypatch.setattr(partitions, "MOST_CARRIED", 0)


def read_all(source, parts, between=lambda: None):
    found = []
    for partition in parts:
        with closing(source.open(partition, None, None)) as reader:
            found += reader.read(None).records
        between()
    return found


@pytest.mark.parametrize(
    "query",
    [
        "SELECT DISTINCT word FROM words",
        "SELECT word, count(*) AS n FROM words GROUP BY word",
        "SELECT word FROM words UNION SELECT 'b'",
        "SELECT n FROM t ORDER BY s, n LIMIT 9",
    ],
)
def test_a_split_query_gives_what_sqlite_does(query, path, db, rows, either_size):
    db.execute("CREATE TABLE words (word COLLATE NOCASE)")
    db.executemany("INSERT INTO words VALUES (?)", "aBcAbC")
    source = SqliteDataset(path, query=query)
    found = [tuple(row.values()) for row in read_all(source, source.partitions(3))]
    assert found == db.execute(query).fetchall()


def test_a_view_that_draws_random_values_gives_each_row_once(path, db, rows, either_size):
    db.execute("CREATE VIEW drawn AS SELECT random() AS r, n FROM t")
    source = SqliteDataset(path, table="drawn")
    assert sorted(ns(read_all(source, source.partitions(4)))) == ns(rows)


@pytest.mark.parametrize(
    "source", [{"query": "SELECT s, n FROM t"}, {"table": "t", "cursor": "s"}, {"table": "swapped"}]
)
def test_rows_come_once_while_the_column_that_orders_them_changes(
    source, path, db, rows, either_size
):
    db.executescript("UPDATE t SET s = n; CREATE TABLE swapped (s, n PRIMARY KEY) WITHOUT ROWID")
    db.execute("INSERT INTO swapped SELECT s, n FROM t")
    source = SqliteDataset(path, **source)
    flip = "UPDATE t SET s = 49 - s; UPDATE swapped SET s = 49 - s"
    found = read_all(source, source.partitions(2), lambda: db.executescript(flip))
    assert sorted(ns(found)) == ns(rows)


@pytest.mark.parametrize("table", "tvw")
def test_the_digest_changes_with_any_row(table, path, db, rows):
    def version():
        data = SqliteDataset(path, table=table)
        return data.digest(data.partitions(2))

    for name in "tw":
        db.executemany(f"INSERT INTO {name} VALUES (?, 0)", [(n,) for n in range(50, 3000)])
    before = version()
    assert version() == before
    db.executescript("UPDATE t SET s = 1 WHERE n = 2000; UPDATE w SET s = 1 WHERE n = 2000")
    assert version() != before


@pytest.mark.parametrize(
    ("table", "late"), [("t", 0.5), ("t", 998.5), ("v", 998.5), ("w", 998.5), ("w", 900.5)]
)
def test_deleting_rows_does_not_hide_one_that_came_late(table, late, path, db, rows, tail):
    target = "w" if table == "w" else "t"
    db.executemany(f"INSERT INTO {target} VALUES (?, 0)", [(n,) for n in range(50, 1000)])
    reader = tail(SqliteDataset(path, table=table, cursor="n", follow=True))
    assert len(reader.take(300)) == 1000
    db.execute(f"DELETE FROM {target} WHERE n % 10 = 3")
    assert reader.take() == []
    db.executescript(f"INSERT INTO {target} VALUES ({late}, 0); DELETE FROM {target} WHERE n = 950")
    with pytest.raises(DatasetError, match="'n' is below 999"):
        reader.take()


KILLED = """
import os, sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("PRAGMA cache_size = 1")
db.executemany("INSERT INTO t VALUES (0, ?)", [("x" * 1000,)] * 300)
os._exit(1)
"""


def test_what_a_dead_writer_left_half_done_is_rolled_back(path, db, rows, tails, load_all):
    def kill_a_writer():
        subprocess.run([sys.executable, "-c", KILLED, path], check=False)

    kill_a_writer()
    assert path.with_name(f"{path.name}-journal").exists()
    assert load_all(SqliteDataset(path, table="t")) == rows
    (reader,) = tails(SqliteDataset(path, table="t", follow=True))
    assert reader.take() == rows
    kill_a_writer()
    assert reader.take() == []
    db.execute("INSERT INTO t VALUES (50, 0)")
    assert ns(reader.wait_for(1)) == [50]


WRITER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None, timeout=60)
db.execute("PRAGMA synchronous = OFF")
for n in range(50, 400):
    db.execute("INSERT INTO t VALUES (?, 0)", [n])
"""


def test_a_job_follows_another_process_and_writes_to_the_same_database(path, db, rows):
    def copy(ctx):
        ctx.write("out", rows := ctx.read("in"))
        for row in rows:
            ctx.report(row["n"])

    datasets = {
        "in": dataset("sqlite", path, table="t", follow=True),
        "out": dataset("sqlite", path, table="out"),
    }
    with Runtime(nodes=2) as rt:
        job = rt.submit(copy, instances=2, datasets=datasets)
        subprocess.run([sys.executable, "-c", WRITER, path], check=True)
        values = iter(job)
        found = [next(values) for _ in range(400)]
        job.stop()
        assert list(values) == []
    assert sorted(found) == sorted(n for (n,) in db.execute("SELECT n FROM out")) == [*range(400)]
