import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from granules_apps.kmeans.kernel import Points, means
from granules_apps.kmeans.pruning import FEWEST, PrunedPoints, resident


def cloud(seed, kind):
    rng = np.random.default_rng(seed)
    rows = rng.standard_normal((FEWEST + 100, 3)) + rng.integers(-3, 3, (FEWEST + 100, 1))
    return {
        "plain": rows,
        "ties": np.round(rows).astype(np.int16),
        "offset": rows + 1e9,
        "single": rows.astype(np.float32),
        "tiny": rows * 1e-30,
        "close": np.round(rows) + rows * 1e-7,  # ties, but for what single precision drops
        "columns": np.asfortranarray(rows * 1e100),
    }[kind]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(
    st.integers(0, 1000),
    st.sampled_from(["plain", "ties", "offset", "single", "tiny", "close", "columns"]),
    st.sampled_from([1, 2, 7, 255, 256]),
)
def test_pruning_gives_the_labels_and_totals_of_measuring_every_point(seed, kind, k):
    rows = cloud(seed, kind)
    origin, centroids = np.median(rows, axis=0).astype(float), rows[:k].astype(float)
    pruned, plain = resident(rows, origin), Points(rows, origin)
    assert type(pruned) is PrunedPoints
    for _ in range(6):
        totals, expected = pruned.totals(centroids), plain.totals(centroids)
        assert np.array_equal(totals[:, -1], expected[:, -1])
        assert np.allclose(totals[:, :-1], expected[:, :-1], 0, 1e-10 * np.abs(rows - origin).max())
        assert np.array_equal(pruned.nearest(centroids)[0], plain.nearest(centroids)[0])
        centroids = means(totals, origin, centroids)


def test_totals_do_not_depend_on_the_iterations_before():
    rows, origin = cloud(0, "plain"), np.zeros(3)
    centroids, travelled = rows[:9].copy(), resident(rows, origin)
    for _ in range(30):
        centroids = means(travelled.totals(centroids), origin, centroids)
    assert np.array_equal(travelled.totals(centroids), resident(rows, origin).totals(centroids))


def test_late_iterations_measure_few_points(monkeypatch):
    rows, origin = cloud(0, "plain"), np.zeros(3)
    centroids, points = rows[:4].copy(), resident(rows, origin)
    for _ in range(40):
        centroids = means(points.totals(centroids), origin, centroids)
    measured, measure = [], points._measure
    monkeypatch.setattr(points, "_measure", lambda w, *a: measured.extend(w) or measure(w, *a))
    points.totals(centroids + 1e-4)
    assert 0 < len(measured) < len(rows) / 10


def test_centroids_may_jump_from_beyond_the_range_of_single_precision():
    rows, origin = cloud(0, "plain"), np.zeros(3)
    weights = np.arange(len(rows)) % 7 + 1.0
    pruned, plain = resident(rows, origin, weights), Points(rows, origin, weights)
    for far in 1e100, 1e25, 1, 1e25, 0.5:
        centroids = rows[:4] * [[1], [1], [far], [-far]]
        assert np.allclose(pruned.totals(centroids), plain.totals(centroids), rtol=1e-9)


def test_a_far_outlier_leaves_the_points_unpruned():
    rows = cloud(0, "plain")
    rows[7] = 1e30
    assert type(resident(rows, np.zeros(3))) is Points
