import gzip
import io
import os
import sys
from contextlib import closing

import numpy as np
import pytest

from granules import DatasetError
from granules_plugins.datasets.npy.dataset import NpyDataset

POINTS = np.arange(60.0).reshape(20, 3)


def dumped(array, save=np.save):
    stream = io.BytesIO()
    save(stream, array)
    return stream.getvalue()


@pytest.mark.parametrize(("instances", "limit"), [(1, None), (3, 2), (50, sys.maxsize)])
@pytest.mark.parametrize(
    "array",
    [
        POINTS,
        np.asfortranarray(POINTS),
        POINTS.astype(">i4").reshape(5, 4, 3),
        np.array(["a", "bc", "def"]),
        np.array([(1, 2.5), (3, 4.5)], dtype=[("n", "i2"), ("x", "f8")]),
        np.zeros((0, 3), "f4"),
        np.zeros((4, 0)),
    ],
)
def test_rows_come_back_as_saved(array, instances, limit, saved, load_all):
    rows = load_all(NpyDataset(saved(dumped(array), "a.npy")), instances, limit, reopen=True)
    assert type(rows) is np.ndarray
    assert rows.flags.writeable
    np.testing.assert_array_equal(rows, array, strict=True)


def test_several_files_read_as_one_array(saved, tmp_path, load_all):
    saved(dumped(POINTS[:7]), "a.npy")
    saved(dumped(POINTS[:0]), "b.npy")
    saved(gzip.compress(dumped(POINTS[7:])), "c.npy.gz")
    np.testing.assert_array_equal(load_all(NpyDataset(tmp_path), 4), POINTS)


def test_rows_are_split_evenly(saved):
    partitions = NpyDataset(saved(dumped(POINTS))).partitions(3)
    assert [partition.weight for partition in partitions] == [6, 7, 7]


def test_writing_to_a_batch_changes_neither_the_file_nor_another_reader(saved, load_all):
    path = saved(dumped(POINTS))
    dataset = NpyDataset(path)
    mine, theirs = load_all(dataset), load_all(dataset)
    mine[:] = -1
    np.testing.assert_array_equal(theirs, POINTS)
    assert path.read_bytes() == dumped(POINTS)


def test_a_whole_share_is_joined_without_a_copy_and_outlives_its_reader(saved):
    dataset = NpyDataset(saved(dumped(POINTS)))
    with closing(dataset.open(dataset.partitions(2)[1], None, lambda: None)) as reader:
        batch = reader.read(sys.maxsize).records
    assert dataset.join([batch]) is batch
    np.testing.assert_array_equal(batch, POINTS[10:])


def test_joining_nothing_keeps_the_dtype_and_row_shape(saved):
    empty = NpyDataset(saved(dumped(POINTS.astype("f4")))).join([])
    assert (empty.shape, empty.dtype) == ((0, 3), "f4")


@pytest.mark.parametrize("other", [POINTS[:, :2], POINTS.astype("f4")])
def test_files_whose_rows_differ_are_both_named(other, saved):
    dataset = NpyDataset(saved(dumped(POINTS), "a.npy"), saved(dumped(other), "b.npy"))
    with pytest.raises(DatasetError, match=r"b\.npy: its rows are .*a\.npy are float64"):
        dataset.partitions(1)


@pytest.mark.parametrize("name", ["a.npy", "a.npy.gz"])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (dumped(np.array([{}, None])), "pickled objects"),
        (dumped(np.float64(1)), "0-d array"),
        (dumped(POINTS)[:-1], "truncated"),
        (dumped(POINTS)[:20], "truncated"),
        (dumped(POINTS).replace(b"'shape': (", b"'shape': [["), "header is damaged"),
        (dumped(POINTS, np.savez), "npz archive"),
        (b"1,2,3\n", "not a .npy file"),
        (b"", "not a .npy file"),
    ],
    ids=["objects", "0-d", "cut", "cut header", "bad header", "npz", "text", "empty"],
)
def test_a_file_without_readable_rows_is_named(name, content, cause, saved):
    path = saved(gzip.compress(content) if name.endswith("gz") else content, name)
    with pytest.raises(DatasetError, match=f"{name}: .*{cause}"):
        NpyDataset(path).partitions(1)


def test_a_file_replaced_after_it_was_split_is_an_error(saved):
    dataset = NpyDataset(saved(dumped(POINTS)))
    (partition,) = dataset.partitions(1)
    saved(dumped(POINTS[:5]))
    with pytest.raises(DatasetError, match="the file changed"):
        dataset.open(partition, None, lambda: None)


@pytest.mark.parametrize("order", "CF")
def test_saving_the_file_again_changes_no_batch_and_fails_the_next(order, tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((400_000, 2), order=order))
    os.utime(path, (1, 1))
    dataset = NpyDataset(path)
    (partition,) = dataset.partitions(1)
    with closing(dataset.open(partition, None, lambda: None)) as reader:
        batch = reader.read(300_000).records
        np.save(path, np.zeros((400_000, 2), order=order))
        assert batch.all()
        with pytest.raises(DatasetError, match="the file changed"):
            reader.read(None)
    with pytest.raises(DatasetError, match="the file changed"):
        dataset.open(partition, None, lambda: None)


def test_a_file_may_grow_while_it_is_read(saved):
    dataset = NpyDataset(saved(dumped(POINTS), "a.npy"))
    with closing(dataset.open(dataset.partitions(1)[0], None, lambda: None)) as reader:
        with closing(dataset.sink(0, 1)) as sink:
            sink.write(POINTS)
        np.testing.assert_array_equal(reader.read(None).records, POINTS)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize(
    "names", [["温度" * 40], ["é" * 90], [f"feature_{n}" for n in range(4000)]], ids=len
)
def test_any_header_is_read_followed_and_appended_to(names, tmp_path, load_all, tails):
    rows = np.ones(2, [(name, "f4") for name in names])
    np.save(tmp_path / "old.npy", rows)
    for path, count in (tmp_path / "old.npy", 4), (tmp_path / "new.npy", 2):
        with closing(NpyDataset(path).sink(0, 1)) as sink:
            sink.write(rows)
        (follower,) = tails(NpyDataset(path, follow=True))
        theirs = np.load(path, max_header_size=1 << 20)
        for found in theirs, load_all(NpyDataset(path)), follower.take():
            assert (len(found), found[-1].dtype) == (count, rows.dtype)


def test_a_followed_file_waits_for_the_rest_of_its_header(saved, tails):
    (reader,) = tails(NpyDataset(saved(b"", "a.npy"), follow=True))
    for size in 3, 9, 50:
        saved(dumped(POINTS)[:size], "a.npy")
        assert reader.take() == []
    saved(dumped(POINTS), "a.npy")
    np.testing.assert_array_equal(reader.take(), POINTS)
