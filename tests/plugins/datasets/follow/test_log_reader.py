import os
import random
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

from granules import DatasetError, Runtime, dataset
from granules_plugins.datasets import packing
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.follow import log_file, rotation
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.packing import PACKINGS
from granules_plugins.datasets.text.jsonl import JsonlDataset
from granules_plugins.datasets.text.plain import TextDataset


def append(path, data):
    with open(path, "ab") as file:
        file.write(data.encode() if isinstance(data, str) else data)


def pack(path, ending=".gz"):
    packed = path.with_name(path.name + ending)
    packed.write_bytes(packing.pack(packed.name, path.read_bytes()))


def age(path):
    os.utime(path, (1e9, 1e9))


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A slow machine must not make a half line look finished."""
    monkeypatch.setattr(log_file, "SETTLE", 1000)


@pytest.fixture
def log(saved):
    return saved("one\n", "app.log")


@pytest.fixture(params=["", "app.log", "*.log", "app.log*"])
def followed(request, log):
    return TextDataset(log.parent / request.param, follow=True)


@pytest.mark.parametrize(
    ("kind", "text", "records"),
    [
        (TextDataset, "\ufeffé€\r\n\r\nb\rc\n\nhalf", ["é€", "", "b", "c", ""]),
        (JsonlDataset, '12\n{"é": [1]}\r\n34', [12, {"é": [1]}]),
        (
            CsvDataset,
            'Title\n\nk;v\r\n"a\r\nb";"é""\n"\r\nc;d\n"open\n',
            [{"k": "a\r\nb", "v": 'é"\n'}, {"k": "c", "v": "d"}],
        ),
    ],
)
def test_a_file_written_byte_by_byte_gives_whole_records(kind, text, records, saved, tail):
    path = saved("")
    reader, found = tail(kind(path, follow=True)), []
    for byte in text.encode():
        append(path, bytes([byte]))
        found += reader.take()
    assert found == records


def test_records_longer_than_a_block_are_whole(saved, tail):
    cell = "line\n" * 60_000
    reader = tail(CsvDataset(saved(f'k,v\n"{cell}",a\nb,c\n"{cell}",d\n'), follow=True))
    assert [row["k"] for row in reader.take(1)] == [cell, "b", cell]


def test_the_tail_of_a_renamed_log_comes_before_the_new_log(log, followed, tail):
    reader = tail(followed)
    assert reader.take() == ["one"]
    append(log, "two\n")
    old = log.rename(f"{log}.1")
    append(log, "three\n")
    assert reader.take(1) == ["two", "three"]
    append(old, "late\n")
    assert reader.take() == ["late"]


def test_two_rotations_between_reads_lose_nothing(log, followed, tail):
    reader = tail(followed)
    assert reader.take() == ["one"]
    append(log, "two\n")
    log.rename(f"{log}.2")
    append(f"{log}.1", "three\n")
    append(log, "four\n")
    assert reader.take() == ["two", "three", "four"]


@pytest.mark.parametrize("regrown", ["", "x\n", "longer than what was read\n"])
def test_a_copied_and_truncated_log_gives_each_line_once(regrown, log, followed, tail):
    reader = tail(followed)
    assert reader.take() == ["one"]
    append(log, "two\n")
    shutil.copy(log, f"{log}.1")
    log.write_text(regrown)
    assert reader.take() == ["two", *regrown.splitlines()]
    append(log, "three\n")
    assert reader.take() == ["three"]


def test_a_copy_seen_before_the_truncation_is_not_read(log, followed, tail):
    reader = tail(followed)
    assert reader.take() == ["one"]
    shutil.copy(log, f"{log}.1")
    append(log, "not in the copy\n")
    assert reader.take() == ["not in the copy"]
    log.write_text("new\n")
    assert reader.take() == ["new"]


def test_a_log_rewritten_with_the_same_top_is_read_again(saved, tail):
    path = saved("same\n" * 2000 + "old\n")
    reader = tail(TextDataset(path, follow=True))
    assert len(reader.take()) == 2001
    path.write_text("same\n" * 2000 + "new\nnewer\n")
    assert len(reader.take()) == 2002


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_rotated_log_that_is_packed_is_not_read_twice(ending, log, followed, tail):
    reader = tail(followed)
    assert reader.take() == ["one"]
    old = log.rename(f"{log}.1")
    assert reader.take() == []
    append(old, "two\n")
    pack(old, ending)
    found = reader.take()
    old.unlink()
    assert found + reader.take() == ["two"]


@pytest.mark.parametrize("copy", [pack, lambda path: shutil.copy(path, f"{path}.1")])
def test_a_file_first_seen_beside_its_copy_is_read_once(copy, log, followed, tail):
    log.write_text("")
    reader = tail(followed)
    assert reader.take() == []
    append(log, "two\n")
    copy(log)
    assert reader.take() == ["two"]


def test_a_last_line_that_never_ends_is_mentioned(saved, tails, caplog):
    (reader,) = tails(TextDataset(saved("whole\nhalf"), follow=True))
    assert reader.take() == ["whole"]
    reader.close()
    assert "data.txt: the last record has no end" in caplog.text


@pytest.mark.parametrize("ending", PACKINGS)
def test_a_packed_file_is_read_as_it_is_written(ending, saved, tail):
    reader, found = tail(TextDataset(path := saved("", f"a{ending}"), follow=True)), []
    for byte in packing.pack(path.name, b"one\ntwo"):
        append(path, bytes([byte]))
        found += reader.take()
    assert found == ["one", "two"]


@pytest.mark.parametrize(
    ("kind", "text", "records"),
    [
        (TextDataset, "only", ["only"]),
        (JsonlDataset, "1\n2", [1, 2]),
        (CsvDataset, "k,v\na,b", [{"k": "a", "v": "b"}]),
    ],
)
def test_a_last_line_with_no_end_comes_once_its_writer_has_gone(
    kind, text, records, local, saved, tails, monkeypatch
):
    monkeypatch.setattr(log_file, "SETTLE", 0.05)
    (reader,) = tails(kind(path := saved(""), follow=True))
    with path.open("a") as writer:
        print(text, end="", file=writer, flush=True)
        age(path)
        assert reader.take() == records[:-1]
    assert reader.wait_for(1) == records[-1:]
    append(path, "\r\n" + text.splitlines()[-1] + "\n")
    assert reader.take() == records[-1:]


def test_a_line_that_grows_after_it_was_read_is_malformed(local, saved, tail):
    age(path := saved("ha"))
    strict = tail(TextDataset(path, follow=True))
    lenient = tail(TextDataset(path, follow=True, on_malformed="skip"))
    assert strict.take() == lenient.take() == ["ha"]
    append(path, "lf\nnext\n")
    assert lenient.take() == ["next"]
    with pytest.raises(DatasetError, match=r"line 1: the line grew.*after byte 2"):
        strict.take()
    strict.close()
    path.write_text("ha\nlf\nnext\n")
    assert strict.take() == ["lf", "next"]


@pytest.mark.parametrize("rows", [1, 3000])
@pytest.mark.parametrize("kind", [TextDataset, CsvDataset])
def test_the_hole_that_a_truncation_leaves_is_passed_over(kind, rows, tmp_path, tail):
    reader, found = tail(kind(log := tmp_path / "app.log", follow=True)), []
    lines = [f"a{n},b" for n in range(4 * rows)]
    with log.open("w") as writer:
        writer.write("k,v\n")
        for turn in range(4):
            print(*lines[turn * rows :][:rows], sep="\n", file=writer, flush=True)
            found += reader.take()
            shutil.copy(log, old := log.with_name(f"app.log.{9 - turn}"))
            os.truncate(log, 0)
            if turn % 2:
                pack(old)
                old.unlink()
    if kind is CsvDataset:
        found = ["k,v", *(f"{row['k']},{row['v']}" for row in found)]
    assert found + reader.take() == ["k,v", *lines]


@pytest.mark.posix("to replace a file that is open")
def test_a_log_that_is_replaced_by_a_longer_copy_goes_on(log, followed, tail, saved):
    reader = tail(followed)
    assert reader.take() == ["one"]
    os.replace(saved("one\ntwo\n", ".copy"), log)
    assert reader.take() == ["two"]
    os.replace(saved("other\n", ".copy"), log)
    assert reader.take() == ["other"]


def test_logs_rotated_before_the_start_are_left_alone(log, tail):
    append(f"{log}.1", "history\n")
    reader = tail(TextDataset(log, follow=True))
    assert reader.take() == ["one"]
    log.with_name("app.log.1").rename(f"{log}.2")
    log.rename(f"{log}.1")
    assert reader.take() == []


@pytest.mark.posix("to remove a file that its writer has open")
def test_a_log_removed_while_its_writer_goes_on_is_still_read(log, tails):
    (reader,) = tails(TextDataset(log, follow=True))
    assert reader.take() == ["one"]
    with log.open("ab", buffering=0) as file:
        log.unlink()
        assert reader.take() == []
        file.write(b"two\n")
        assert reader.wait_for(1) == ["two"]


def test_files_with_the_same_text_are_each_read(saved, tails, monkeypatch):
    monkeypatch.setattr(rotation, "GRACE", 0.1)
    first = saved("same\n", "a.txt")
    (reader,) = tails(TextDataset(first.parent, follow=True))
    assert reader.take() == ["same"]
    saved("same\n", "a-2.txt")
    assert reader.wait_for(1) == ["same"]
    first.unlink()
    saved("same\n", "b.txt")
    assert reader.wait_for(1) == ["same"]


def test_each_rotation_of_a_csv_has_its_own_header(saved, tail):
    path = saved("k,v\na,b\n", "rows.csv")
    reader = tail(CsvDataset(path, follow=True))
    assert reader.take() == [{"k": "a", "v": "b"}]
    path.write_text("v;k\nlonger;row\n")
    assert reader.take() == [{"k": "row", "v": "longer"}]


@pytest.mark.parametrize("seed", range(2))
def test_random_rotations_give_each_line_once_over_instances(seed, log, followed, tails):
    rng, written, found = random.Random(seed), ["one"], []
    readers = tails(followed, 3, reopen=seed % 2)
    for step in range(60):
        if step % 3 == 0:
            found += [line for reader in readers for line in reader.take(rng.choice([None, 50]))]
        lines = [f"{step} {n}" for n in range(rng.choice([1, 3, 900]))]
        append(log, "".join(f"{line}\n" for line in lines))
        written += lines
        old, action = log.with_name(f"app.log.{100 - step}"), rng.randrange(6)
        if action < 2:
            (shutil.copy if action else shutil.move)(log, old)
            log.write_text("")
            if rng.random() < 0.5:
                pack(old)
                old.unlink()
    found += [line for reader in readers for line in reader.take()]
    assert sorted(found) == sorted(written)


def test_a_file_that_is_yet_to_come_is_waited_for(tmp_path, tails, caplog):
    (reader,) = tails(TextDataset(tmp_path / "later.log", follow=True))
    assert reader.take() == []
    assert "later.log does not exist yet" in caplog.text
    append(tmp_path / "later.log", "here\n")
    assert reader.wait_for(1) == ["here"]


def test_a_missing_folder_and_utf16_are_refused(tmp_path):
    with pytest.raises(DatasetError, match="lgos: no such folder"):
        TextDataset(tmp_path / "lgos" / "*.log", follow=True).partitions(1)
    with pytest.raises(DatasetError, match="utf-16 cannot be followed"):
        TextDataset("a.log", encoding="utf-16", follow=True)


def test_a_malformed_followed_line_is_named(saved, tail):
    path = saved("1\n2\n")
    reader = tail(JsonlDataset(path, follow=True))
    assert reader.take() == [1, 2]
    append(path, "oops\n")
    with pytest.raises(DatasetError, match=f"{re.escape(str(path))}, line 3"):
        reader.take()


def test_all_readers_share_one_thread_which_ends_with_them(log, tails, eventually):
    def watchers():
        return [thread for thread in threading.enumerate() if thread.name == "granules-watcher"]

    readers = tails(TextDataset(log.parent, follow=True), 20)
    assert sum(len(reader.take()) for reader in readers) == 1
    assert len(watchers()) == 1
    for reader in readers:
        reader.close()
    eventually(lambda: not watchers())


def test_a_followed_array_gives_rows_as_they_are_written(tmp_path, tail):
    path = tmp_path / "rows.npy"
    reader, sink = tail(NpyDataset(path, follow=True)), NpyDataset(path).sink(0, 1)
    for rows in np.arange(24).reshape(2, 4, 3):
        assert reader.take() == []
        sink.write(rows)
        sink.flush()
        assert np.array_equal(reader.take(3), rows)
    np.save(path, np.zeros((9, 3), int))
    with pytest.raises(DatasetError, match="replaced"):
        reader.take()


LOGGER = """
import logging.handlers, sys, time
handler = logging.handlers.RotatingFileHandler(sys.argv[1], maxBytes=700, backupCount=50)
for n in range(3000):
    handler.emit(logging.makeLogRecord({"msg": str(n)}))
    time.sleep(0.02 * (n % 100 == 0))
"""


def test_a_job_sees_every_line_of_a_rotating_logger_once(log):
    def echo(ctx):
        for line in ctx.read("log"):
            ctx.report(line)

    with Runtime(nodes=2) as rt:
        job = rt.submit(echo, instances=2, datasets={"log": dataset("text", log, follow=True)})
        lines = iter(job)
        assert next(lines) == "one"
        subprocess.run([sys.executable, "-c", LOGGER, log], check=True)
        found = [int(next(lines)) for _ in range(3000)]
        job.stop()
        assert list(lines) == []
    assert sorted(found) == list(range(3000))
