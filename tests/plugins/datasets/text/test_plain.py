import gzip
import io
import tracemalloc
from contextlib import closing
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules import DatasetError
from granules_plugins.datasets.lines import blocks as textfile
from granules_plugins.datasets.text.plain import TextDataset


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    texts=st.lists(st.text("a é\n\r\r\f\x85\u2028\u0a0d😀", max_size=30), min_size=1, max_size=3),
    encoding=st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "utf-32-be", "gb18030"]),
    packed=st.sampled_from([False, False, True]),
    instances=st.integers(1, 4),
    block=st.integers(1, 40),
    limit=st.none() | st.integers(1, 5),
    reopen=st.booleans(),
)
def test_every_line_comes_once_however_it_is_split_and_resumed(
    tmp_path_factory, load_all, texts, encoding, packed, instances, block, limit, reopen
):
    folder = tmp_path_factory.mktemp("lines")
    for number, text in enumerate(texts):
        data = text.encode(encoding)
        path = folder / f"{number}.{'gz' if packed else 'txt'}"
        path.write_bytes(gzip.compress(data) if packed else data)
    lines = [line.removesuffix("\n") for text in texts for line in io.StringIO(text, newline=None)]
    with mock.patch.object(textfile, "BLOCK", block):
        assert load_all(TextDataset(folder, encoding=encoding), instances, limit, reopen) == lines


@pytest.mark.parametrize(("name", "words"), [("alice29.txt", 26458), ("gutenberg-11-0.txt", 29465)])
def test_real_books_have_their_known_word_counts(name, words, real_data, load_all):
    lines = load_all(TextDataset(real_data / "text" / name), 3, None)
    assert sum(len(line.split()) for line in lines) == words
    assert not lines[0].startswith("\ufeff")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le"])
def test_only_the_first_byte_order_mark_is_dropped(encoding, saved, load_all):
    path = saved("\ufeffa\n\ufeffb\n".encode(encoding))
    assert load_all(TextDataset(path, encoding=encoding), 2) == ["a", "\ufeffb"]


@pytest.mark.parametrize("encoding", ["cp1252", "latin-1", "cp037", "utf-7"])
def test_a_named_encoding_is_used(encoding, saved, load_all):
    path = saved("café\nnaïve\n".encode(encoding))
    assert load_all(TextDataset(path, encoding=encoding), 2) == ["café", "naïve"]


@pytest.mark.parametrize("encoding", ["utf-9", "hex", None])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(DatasetError, match="unknown encoding"):
        TextDataset("file", encoding=encoding)


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9 "), ("utf-16", b"\x00\xdc")])
def test_undecodable_text_names_file_line_and_cure(instances, end, encoding, bad, saved, load_all):
    path = saved((f"fine{end}" * 30_000).encode(encoding) + bad + b"more")
    with pytest.raises(DatasetError, match=rf"data\.txt, line 30001: not {encoding} .*encoding="):
        load_all(TextDataset(path, encoding=encoding), instances)


def test_utf_16_without_a_byte_order_mark_is_a_named_error(saved, load_all):
    with pytest.raises(DatasetError, match=r"line 1: not utf-16 text .*BOM"):
        load_all(TextDataset(saved("a\nb".encode("utf-16-le")), encoding="utf-16"))


def test_a_reader_that_failed_does_not_later_report_a_clean_end(saved):
    dataset = TextDataset(saved(b"\xff\n"))
    with closing(dataset.open(dataset.partitions(1)[0], None, lambda: None)) as reader:
        for _ in range(2):
            with pytest.raises(DatasetError, match="line 1"):
                reader.read(None)


def test_runs_of_partitions_can_be_equal_for_files_of_any_sizes(saved, tmp_path):
    for name, lines in [("a", 50_000), ("b", 700), ("c", 9_300)]:
        saved("some words\n" * lines, name)
    weights = [partition.weight for partition in TextDataset(tmp_path).partitions(3)]
    assert sum(weights) == 660_000
    assert max(weights) < 220_000 / 15


@pytest.mark.parametrize("instances", [1, 4])
def test_a_line_may_reach_the_limit_but_not_pass_it(instances, saved, monkeypatch, load_all):
    monkeypatch.setattr(textfile, "LONGEST_LINE", 1 << 20)
    longest = "x" * (1 << 20)
    assert load_all(TextDataset(saved(f"a\n{longest}\nb")), instances) == ["a", longest, "b"]
    with pytest.raises(DatasetError, match="line 2: the line is longer than the limit of 1 MiB"):
        load_all(TextDataset(saved(f"a\n{longest}x\nb")), instances)


def test_reading_in_batches_holds_little_of_the_file(saved):
    dataset = TextDataset(saved(("x" * 99 + "\n") * 100_000))
    lines, more = 0, True
    tracemalloc.start()
    try:
        with closing(dataset.open(dataset.partitions(1)[0], None, lambda: None)) as reader:
            while more:
                records, _, more = reader.read(None)
                lines += len(records)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert lines == 100_000
    assert peak < 2 << 20


def test_a_file_cut_short_after_it_was_split_is_an_error(saved):
    dataset = TextDataset(saved("line\n" * 1000))
    last = dataset.partitions(2)[-1]
    saved("line\n")
    with (
        closing(dataset.open(last, None, lambda: None)) as reader,
        pytest.raises(DatasetError, match="became shorter"),
    ):
        reader.read(None)


@pytest.mark.parametrize("instances", [1, 3])
def test_blocks_are_whole_lines_that_add_up_to_the_text(tmp_path, load_all, instances):
    text = "".join(f"line {n} é\r\n" for n in range(30_000))
    (tmp_path / "a.txt").write_bytes(text.encode("utf-8-sig"))
    blocks = load_all(TextDataset(tmp_path / "a.txt", blocks=True), instances)
    assert "".join(blocks) == text
    assert 1 < len(blocks) < 100
    assert all(block.endswith("\r\n") for block in blocks)
