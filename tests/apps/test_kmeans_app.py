import numpy as np
import pytest

import granules
from granules import DatasetError
from granules_apps.kmeans import RandomPoints, TableFormat, kmeans


@pytest.fixture
def rt():
    with granules.Runtime(nodes=2) as runtime:
        yield runtime


def blobs(count=300, spread=1.0):
    centres = np.array([[20.0, 20], [50, 90], [90, 40]])
    return centres[np.arange(count) % 3] + np.random.default_rng(0).normal(0, spread, (count, 2))


def assert_consistent(result, rows):
    distances = ((rows.reshape(len(rows), 1, -1) - result.centroids) ** 2).sum(axis=2)
    assert np.array_equal(result.labels, distances.argmin(axis=1))
    assert result.inertia == pytest.approx(distances.min(axis=1).sum(), rel=1e-9)
    assert np.array_equal(result.sizes, np.bincount(result.labels, minlength=len(result.sizes)))


def test_npy_files_of_any_real_type_and_layout_are_clustered(rt, tmp_path):
    rows = blobs()
    forms = rows, rows.astype("f4"), rows.astype("u1"), np.asfortranarray(rows), rows[:, 0]
    for number, array in enumerate(forms):
        np.save(tmp_path / f"{number}.npy", array)
        result = kmeans(tmp_path / f"{number}.npy", 3, rt)
        assert np.array_equal(result.labels, np.arange(len(rows)) % 3)
        assert_consistent(result, array)


def test_from_a_given_start_it_follows_lloyds_algorithm(rt):
    rows = np.random.default_rng(1).random((500, 3))
    centroids, old, iterations = rows[:5], None, 0
    while not np.array_equal(old, centroids):
        labels = ((rows[:, None] - centroids) ** 2).sum(axis=2).argmin(axis=1)
        old, centroids = centroids, np.array([rows[labels == c].mean(axis=0) for c in range(5)])
        iterations += 1
    seen = []
    result = kmeans(rows, 5, rt, init=rows[:5], progress=seen.append)
    assert np.allclose(result.centroids, centroids)
    assert (result.iterations, result.converged) == (iterations, True)
    assert seen == list(range(1, iterations + 1))


def test_a_seed_gives_one_answer_on_any_number_of_nodes():
    results = []
    for nodes in 1, 3:
        with granules.Runtime(nodes=nodes) as runtime:
            results.append(kmeans(RandomPoints(70_000, blobs=6), 4, runtime, seed=5))
    assert np.allclose(results[0].centroids, results[1].centroids)
    assert np.array_equal(results[0].labels, results[1].labels)


def test_a_large_offset_costs_no_accuracy(rt):
    rows = blobs() / 1000 + 1e9
    result = kmeans(rows, 3, rt)
    assert np.array_equal(result.labels, np.arange(len(rows)) % 3)
    assert_consistent(result, rows)


def test_empty_clusters_are_moved_to_where_points_are(rt):
    result = kmeans(blobs(), 3, rt, init=[[0, 0], [0, 0], [1e6, 1e6]])
    assert result.converged
    assert result.sizes.tolist() == [100, 100, 100]


def test_with_too_few_distinct_points_the_spare_clusters_stay_empty(rt):
    rows = np.tile([[0.1, 0.7], [0.3, 1e3], [-5.1, 0.2]], (700, 1))
    result = kmeans(rows, 5, rt)
    assert result.converged
    assert sorted(result.sizes) == [0, 0, 700, 700, 700]
    assert result.inertia == pytest.approx(0)


def test_one_point_is_enough_and_a_runtime_is_optional():
    result = kmeans([[3, 4]], 1)
    assert (result.centroids.tolist(), result.inertia) == ([[3, 4]], 0)


def test_a_run_that_is_cut_short_still_describes_its_own_centroids(rt):
    rows = np.random.default_rng(1).random((500, 3))
    result = kmeans(rows, 5, rt, max_iter=2)
    assert (result.iterations, result.converged) == (2, False)
    assert_consistent(result, rows)


def test_a_start_with_a_header_is_matched_by_column_name(rt, tmp_path):
    (tmp_path / "points.csv").write_text("id,x,y\n1,0,10\n2,10,0\n")
    (tmp_path / "init.csv").write_text("y,x\n1,9\n9,1\n")
    form = TableFormat(columns=["x", "y"])
    result = kmeans(tmp_path / "points.csv", 2, rt, init=tmp_path / "init.csv", form=form)
    assert result.centroids.tolist() == [[10, 0], [0, 10]]


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.array([[1, 2], [3, np.nan]], "f4"), "row 2, column 2: nan"),
        (np.array([1, -np.inf]), "row 2, column 1: -inf"),
        (np.array([1, 1e200]), "too large"),
        (np.zeros((2, 2, 2)), "has shape"),
        (np.zeros((0, 2)), "no points"),
        (np.array(["a", "b"]), "integers or floats"),
        (np.array([{}, {}]), "file of numbers"),
        (np.zeros((1, 2)), "k is 2, above the number of points, 1"),
    ],
)
def test_an_unusable_array_is_refused_with_the_file_and_the_cause(tmp_path, array, message):
    np.save(tmp_path / "bad.npy", array)
    with pytest.raises(DatasetError, match=f"bad.npy: .*{message}"):
        kmeans(tmp_path / "bad.npy", 2)


def test_the_format_settles_a_start_that_is_ambiguous(rt, tmp_path):
    (tmp_path / "init.csv").write_text("0,1\n50.5,90.5\n")
    result = kmeans(blobs(), 2, rt, init=tmp_path / "init.csv", form=TableFormat(header=False))
    assert result.sizes.tolist() == [100, 200]


def test_a_start_of_the_wrong_shape_is_refused():
    with pytest.raises(DatasetError, match="needs 3 rows of 2"):
        kmeans(blobs(), 3, init=[[0, 0], [1, 1]])
