import operator
from collections import Counter

import pytest

from granules import GraphError, TaskError, dataset, map_reduce_graph


def words(line):
    for word in line.split():
        yield word, 1


@pytest.mark.parametrize(("maps", "reducers"), [(None, None), (1, 1), (5, 3)])
def test_map_reduce_folds_an_iterable_by_key(rt, maps, reducers):
    found = rt.map_reduce(
        lambda n: [(n % 7, n)], operator.add, iter(range(5000)), maps=maps, reducers=reducers
    )
    assert found == {key: sum(range(key, 5000, 7)) for key in range(7)}


def test_map_reduce_reads_a_dataset(rt, tmp_path):
    text = "".join(f"w{n % 13} x{n % 101}\n" for n in range(20_000))
    (tmp_path / "a.txt").write_text(text)
    found = rt.map_reduce(words, operator.add, dataset("text", tmp_path / "a.txt"), maps=3)
    assert found == Counter(text.split())


def test_no_data_gives_an_empty_dict(rt):
    assert rt.map_reduce(words, operator.add, []) == {}


def test_equal_keys_of_different_types_fold_together(rt):
    found = rt.map_reduce(lambda k: [(k, 1)], operator.add, [1, 1.0, True, None], 4, 3)
    assert found == {1: 3, None: 1}


def test_values_are_folded_on_the_map_side_first(rt):
    job = rt.submit(map_reduce_graph(words, operator.add, ["a a"] * 5000, maps=2, reducers=1))
    assert job.result() == [{"a": 10_000}]
    assert job.stats().edges[0].sent == 2


def test_a_mapper_that_raises_fails_the_call(rt):
    with pytest.raises(TaskError, match="AttributeError"):
        rt.map_reduce(words, operator.add, [1])


def test_a_path_is_not_taken_for_an_iterable_of_letters():
    with pytest.raises(GraphError, match="dataset"):
        map_reduce_graph(words, operator.add, "book.txt")
