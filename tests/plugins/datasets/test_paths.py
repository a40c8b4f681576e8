import gzip
import os

import pytest

from granules import DatasetError
from granules_plugins.datasets.csv.dataset import CsvDataset
from granules_plugins.datasets.follow.listing import Listing
from granules_plugins.datasets.npy.dataset import NpyDataset
from granules_plugins.datasets.paths import Paths
from granules_plugins.datasets.text.plain import TextDataset

every_kind = pytest.mark.parametrize("kind", [TextDataset, CsvDataset, NpyDataset])


def test_a_folder_gives_its_visible_files_recursively_in_order(saved, tmp_path, load_all):
    for name in ["c", "b/2", "b/1", "a", ".hidden", ".git/x"]:
        saved(name, name)
    assert load_all(TextDataset(tmp_path)) == ["a", "b/1", "b/2", "c"]


@pytest.mark.posix("named pipes")
def test_pipes_and_loops_in_a_folder_are_passed_over(saved, tmp_path, load_all):
    (saved("a", "b/a").parent / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert load_all(TextDataset(tmp_path)) == ["a"]


def test_paths_keep_their_order_and_a_file_is_read_once(saved, tmp_path, load_all):
    a, b, c = (saved(name, f"in/{name}.txt") for name in "abc")
    dataset = TextDataset(c, [str(b), a], tmp_path / "**" / "*.txt")
    assert load_all(dataset) == ["c", "b", "a"]


def test_a_file_that_is_spelt_in_two_ways_is_read_once(saved, tmp_path, load_all):
    path, upper = saved("a", "in/a.txt"), tmp_path / "in/A.txt"
    expected = ["a"] if upper.exists() else ["a", "A"]  # where letter case counts, they are two
    if len(expected) == 2:
        saved("A", "in/A.txt")
    spellings = path, tmp_path / "in/../in/a.txt", upper
    assert load_all(TextDataset(*spellings)) == expected
    assert len(Listing(Paths("text", spellings).patterns(), logs=False).files) == len(expected)


def test_an_existing_name_with_glob_characters_is_that_file(saved, load_all):
    saved("other", "a1.txt")
    assert load_all(TextDataset(saved("meant", "a[1].txt"))) == ["meant"]


def test_relative_paths_belong_to_the_directory_at_construction(saved, monkeypatch, load_all):
    monkeypatch.chdir(saved("found", "run[1]/a.txt").parent)
    dataset = TextDataset("*.txt", "a.txt")
    monkeypatch.chdir("/")
    assert load_all(dataset) == ["found"]


@every_kind
@pytest.mark.parametrize(
    ("name", "cause"),
    [("gone", "no such file"), ("*.gone", "no file matches"), ("empty", "the folder has no files")],
)
def test_nothing_to_read_is_named_when_partitions_are_listed(kind, name, cause, tmp_path):
    (tmp_path / "empty").mkdir()
    dataset = kind(tmp_path / name)
    with pytest.raises(DatasetError) as raised:
        dataset.partitions(2)
    assert str(raised.value).startswith(f"{tmp_path / name}: {cause}")


@every_kind
@pytest.mark.parametrize("name", ["pipe", "/dev/stdin", "/dev/fd/63", "/dev/zero"])
@pytest.mark.posix("named pipes")
def test_pipes_and_devices_are_refused(kind, name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(DatasetError, match="pipe or a device; save the data to a file"):
        kind(tmp_path / name).partitions(1)


@every_kind
@pytest.mark.parametrize("paths", [(), ([],), ("",), (7,), (None,)])
def test_what_is_no_path_is_refused(kind, paths):
    with pytest.raises(DatasetError, match=r"path|needs a file"):
        kind(*paths)


@pytest.mark.parametrize(
    ("kind", "option", "advice"),
    [
        (TextDataset, "encodng", "did you mean 'encoding'"),
        (CsvDataset, "sep", "did you mean 'delimiter'"),
        (CsvDataset, "skiprows", "did you mean 'skip'"),
        (NpyDataset, "allow_pickle", "it takes 'follow'"),
    ],
)
def test_an_unknown_option_suggests_the_right_one(kind, option, advice):
    with pytest.raises(DatasetError, match=f"no option '{option}': {advice}"):
        kind("file", **{option: 1})


PACKED = gzip.compress(b"".join(b"line %d\n" % n for n in range(5000)))


def test_a_compressed_file_is_one_partition(saved, load_all):
    dataset = TextDataset(saved(PACKED, "a.gz"))
    assert len(dataset.partitions(8)) == 1
    assert load_all(dataset, 8) == [f"line {n}" for n in range(5000)]


@pytest.mark.parametrize("kind", [TextDataset, CsvDataset])
@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (PACKED[:-100], "truncated"),
        (b"", "truncated"),
        (b"plain text", "not a valid gzip"),
        (PACKED[:-8] + bytes(8), "not a valid gzip"),
        (PACKED[:10] + b"\xff" * 50, "not a valid gzip"),
    ],
    ids=["cut", "empty", "plain", "checksum", "garbage"],
)
def test_a_damaged_gzip_file_is_named(kind, content, cause, saved, load_all):
    with pytest.raises(DatasetError, match=rf"a\.gz: .*{cause}"):
        load_all(kind(saved(content, "a.gz")))
