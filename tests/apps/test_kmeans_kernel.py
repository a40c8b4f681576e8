from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granules_apps.kmeans import RandomPoints
from granules_apps.kmeans.kernel import Points, means
from granules_apps.kmeans.starts import choose_start, middle

IRIS = Path(__file__).parents[2] / "../shared/data/csv/iris.csv"


def squared_distances(rows, centroids):
    return ((rows[:, None] - centroids) ** 2).sum(axis=2)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    count=st.sampled_from([0, 1, 7, 12_000]),
    width=st.integers(1, 5),
    k=st.integers(1, 9),
    dtype=st.sampled_from(["u1", "i8", "f4", ">f8"]),
    order=st.sampled_from("CF"),
)
def test_the_kernel_agrees_with_plain_arithmetic_ties_included(count, width, k, dtype, order):
    rng = np.random.default_rng([count, width, k])
    rows = rng.integers(5, size=(count, width)).astype(dtype, order=order)
    centroids = rng.integers(5, size=(k, width)).astype(float)
    origin = rng.random(width)
    plain = squared_distances(rows, centroids)
    points = Points(rows, origin)

    labels, distances = points.nearest(centroids)
    assert np.array_equal(labels, plain.argmin(axis=1))
    assert np.array_equal(distances, plain.min(axis=1))
    for cluster, mean in enumerate(means(points.totals(centroids), origin, centroids)):
        members = rows[labels == cluster].astype(float)
        assert np.allclose(mean, members.mean(axis=0) if len(members) else centroids[cluster])


def test_fine_structure_is_resolved_in_groups_that_lie_far_apart():
    centroids = np.array([[0.0], [1], [1e9], [1e9 + 1]])
    truth = np.arange(1000) % 4
    rows = centroids[truth] + np.random.default_rng(0).normal(0, 0.01, (1000, 1))
    start = choose_start(rows, 4, middle(rows), np.random.default_rng(0))
    labels, _ = Points(rows, middle(rows)).nearest(np.sort(start, axis=0))
    assert np.array_equal(labels, truth)


@pytest.mark.skipif(not IRIS.exists(), reason="needs the shared data")
def test_every_seed_leads_to_the_best_clustering_of_iris():
    rows = np.loadtxt(IRIS, delimiter=",", skiprows=1, usecols=range(4))
    points = Points(rows, middle(rows))
    for seed in range(30):
        centroids = choose_start(rows, 3, points.origin, np.random.default_rng(seed))
        for _ in range(50):
            centroids = means(points.totals(centroids), points.origin, centroids)
        assert points.nearest(centroids)[1].sum() == pytest.approx(78.85144142614601, rel=1e-12)


def test_the_sample_does_not_miss_a_small_cluster_far_from_the_rest():
    rows = np.random.default_rng(0).normal(size=(200_000, 2))
    rows[1234:1237] += 5000
    start = choose_start(rows, 2, middle(rows), np.random.default_rng(0), starts=3)
    assert np.allclose(np.sort(start[:, 0]), [0, 5000], atol=3)


def test_random_points_are_the_same_however_they_are_cut():
    points = RandomPoints(140_000, dimensions=2)
    pieces = [points.rows(0, 5), points.rows(5, 5), points.rows(5, 70_000)]
    pieces.append(points.rows(70_000, 140_000))
    assert np.array_equal(np.concatenate(pieces), points.rows(0, 140_000))
