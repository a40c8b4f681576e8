import time

import pytest

from granules.plugin.system import replace
from granules_plugins.datasets.files import FilesDataset


@pytest.mark.parametrize("instances", [1, 4])
def test_a_record_is_a_path(instances, saved, tmp_path, load_all):
    paths = [saved("x" * n, f"sub/{n:03}.gz") for n in range(150)]
    saved("", ".hidden")
    assert load_all(FilesDataset(tmp_path), instances, limit=None) == paths
    assert load_all(FilesDataset(tmp_path), instances, limit=1, reopen=True) == paths


def test_files_old_and_new_come_once_each(saved, tmp_path, tail):
    old = saved("x", "old")
    reader = tail(FilesDataset(tmp_path, follow=True, settle=0))
    assert reader.take() == [old]
    new = [saved("", "new"), saved("x", "sub/deep")]
    saved("x", "download.part")
    old.write_text("changed")
    assert reader.take(1) == new
    assert reader.take() == []


def test_a_file_is_not_given_until_it_has_settled(saved, tmp_path, tails):
    path = saved("half")
    (patient,) = tails(FilesDataset(tmp_path, follow=True, settle=1000))
    (hasty,) = tails(FilesDataset(tmp_path, follow=True, settle=0.2))
    assert (hasty.take() or hasty.wait_for(1)) == [path]
    assert patient.take() == []


def test_a_file_that_is_open_for_writing_is_not_given(local, tmp_path, tails):
    (reader,) = tails(FilesDataset(tmp_path, follow=True, settle=0))
    with (tmp_path / "slow").open("wb", buffering=0) as file:
        file.write(b"half")
        assert reader.take() == []
    assert reader.wait_for(1) == [tmp_path / "slow"]


def test_a_file_renamed_into_place_need_not_settle(local, saved, tmp_path, tails):
    (reader,) = tails(FilesDataset(tmp_path, follow=True, settle=1000))
    draft = saved("whole", "a.tmp")
    assert reader.take() == []
    time.sleep(0.03)
    path = draft.rename(tmp_path / "a")
    assert reader.wait_for(1) == [path]


def test_a_new_file_under_an_old_name_is_given(saved, tmp_path, tail):
    path = saved("first")
    reader = tail(FilesDataset(tmp_path, follow=True, settle=0))
    assert reader.take() == [path]
    replace(saved("second", ".new"), path)  # Windows refuses while the watcher first looks at it
    assert reader.take() == [path]


def test_instances_share_files_the_same_way_every_time(saved, tmp_path, tails):
    paths = [saved("x", f"{n:02}") for n in range(60)]
    dataset = FilesDataset(tmp_path, follow=True, settle=0)
    shares = [reader.take() for reader in tails(dataset, 3)]
    assert all(shares)
    assert sorted(path for share in shares for path in share) == paths
    assert [reader.take() for reader in tails(dataset, 3)] == shares


def test_the_cursor_forgets_files_that_are_gone(saved, tmp_path, tail):
    paths = [saved("x", str(n)) for n in range(9)]
    reader = tail(FilesDataset(tmp_path, follow=True, settle=0))
    assert reader.take() == paths
    for path in paths:
        path.unlink()
    assert reader.take() + reader.take() == []
    assert not any([*reader.cursor["layers"], reader.cursor["missing"]])
