"""The CPU's scan in bytes may only pass over points that could not have entered a list."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from spectral_gpu.backends.arrays import NeighborLists, get_key_distances, get_key_rows
from spectral_gpu.backends.cpu import CpuBackend, scanning, screening, tiles

SHAPES = {
    "round": lambda X: X,
    "one long axis": lambda X: X * np.r_[300, np.ones(X.shape[1] - 1)],
    "heavy tails": lambda X: X / np.abs(X[::-1, :1]),
    "offset": lambda X: X + 1e4,
    "huge": lambda X: X * 1e14,
    "tiny": lambda X: X * 1e-9,
    "signs": np.sign,
    "distant groups": lambda X: X + 9 * (np.arange(len(X)) // 150)[:, None],
    "on a line": lambda X: X[:, :1] * np.ones(X.shape[1]),
    "mostly zero": lambda X: X * (X > 2.3) * 1e12,
}

WIDE = [129, 143, 300, 400]


@pytest.mark.skipif(not screening.should_screen(50, 1000, 1000), reason="this processor scans in float32 alone")
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=10)
@given(dim=st.sampled_from([16, 17, 50, 127, 128, *WIDE]), k=st.integers(1, 40), seed=st.integers(0, 999))
def test_no_neighbor_is_lost(shape, dim, k, seed):
    rng = np.random.default_rng(seed)
    points = SHAPES[shape](rng.normal(size=(1500, dim))).astype(np.float32)
    queries, starts = points[::15].copy(), np.array([0, 1, 150, 150, 333, 1500])
    probes = rng.permuted(np.tile(np.arange(5, dtype=np.int32), (100, 1)), axis=1)
    assert screening.should_screen(dim, len(points) / 5, probes[:, 1:].size / 5)
    keys = CpuBackend().find_nearest(queries, points, k, starts, probes)
    squared = cdist(queries, points, "sqeuclidean")
    np.testing.assert_allclose(get_key_distances(keys), np.sort(squared, axis=1)[:, :k], rtol=1e-5)
    np.testing.assert_allclose(
        get_key_distances(keys), np.take_along_axis(squared, get_key_rows(keys), axis=1), rtol=1e-5
    )


@pytest.mark.skipif(not screening.should_screen(50, 1000), reason="this processor scans in float32 alone")
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=6)
@given(dim=st.sampled_from([16, 50, *WIDE]), k=st.integers(1, 40), seed=st.integers(0, 999))
def test_scan_pairs_updates_both_lists_once(shape, dim, k, seed):
    rng = np.random.default_rng(seed)
    points = SHAPES[shape](rng.normal(size=(1500, dim))).astype(np.float32)
    starts = np.array([0, 1, 150, 150, 333, 1500])
    list_indices = np.arange(5, dtype=np.int32).repeat(np.diff(starts))
    probes = rng.permuted(np.tile(np.arange(5, dtype=np.int32), (1500, 1)), axis=1)[:, :2].copy()
    probes[probes == list_indices[:, None]] = -1
    backend = CpuBackend()
    with backend.open_context():
        keys = backend.find_nearest(points, points, k, starts, list_indices[:, None])
        own = NeighborLists(points, np.arange(1500, dtype=np.int32), keys)
        backend.scan_pairs(own, own, starts, probes)

    visits = (np.c_[list_indices, probes][:, :, None] == list_indices).any(axis=1)
    squared = np.where(visits | visits.T, cdist(points, points, "sqeuclidean"), np.inf)
    np.testing.assert_allclose(get_key_distances(keys), np.sort(squared, axis=1)[:, :k], rtol=1e-5)
    np.testing.assert_allclose(
        get_key_distances(keys), np.take_along_axis(squared, get_key_rows(keys), axis=1), rtol=1e-5
    )
    assert (np.diff(np.sort(get_key_rows(keys), axis=1), axis=1) > 0).all()


@pytest.mark.parametrize("dim", [16, 17, 31, 32, 33, 300])
def test_lists_of_one_or_two_points_give_exact_distances(dim):
    points = np.random.default_rng(0).normal(size=(6, dim)).astype(np.float32)
    probes = np.tile(np.arange(4, dtype=np.int32), (6, 1))
    keys = CpuBackend().find_nearest(points, points, 6, np.array([0, 1, 3, 4, 6]), probes)
    np.testing.assert_allclose(get_key_distances(keys), np.sort(cdist(points, points, "sqeuclidean")), rtol=1e-5)


@pytest.mark.parametrize("max_probes", [60, 2**24])
def test_many_points_without_lists_are_screened_too(max_probes, monkeypatch):
    monkeypatch.setattr(scanning, "_MAX_SPLIT_PROBES", max_probes)
    rng = np.random.default_rng(0)
    points = rng.normal(size=(9000, 20)).astype(np.float32)
    keys = CpuBackend().find_nearest(points[:50], points, 40)
    np.testing.assert_array_equal(get_key_rows(keys), cdist(points[:50], points).argsort(axis=1)[:, :40])


@pytest.mark.skipif(tiles.QUERIES == 4, reason="this processor runs the narrower kernels anyway")
def test_kernels_for_avx2(tmp_path):
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | target, capture_output=True, text=True)
    assert f"{2 * len(SHAPES) + 8} passed, 1 skipped" in done.stdout, done.stdout


@pytest.mark.skipif(not screening.should_screen(50, 1000), reason="this processor scans in float32 alone")
@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=6)
@given(dim=st.sampled_from([16, 50, *WIDE]), k=st.integers(1, 40), seed=st.integers(0, 999))
def test_screen_fills_empty_keys_exactly(shape, dim, k, seed):
    points = SHAPES[shape](np.random.default_rng(seed).normal(size=(1100, dim))).astype(np.float32)
    assert screening.should_screen(dim, len(points), 74, is_first=True)
    keys = CpuBackend().find_nearest(points[::15].copy(), points, k)
    expected = np.sort(cdist(points[::15], points, "sqeuclidean"), axis=1)[:, :k]
    np.testing.assert_allclose(get_key_distances(keys), expected, rtol=1e-5)
    assert (np.diff(np.sort(get_key_rows(keys), axis=1), axis=1) > 0).all()


@pytest.mark.parametrize("shape", ["signs", "offset"])
@pytest.mark.parametrize("thread_count", [1, 2, 5, 40])
@settings(max_examples=3)
@given(dim=st.sampled_from([2, 16, 50]), k=st.integers(1, 40), seed=st.integers(0, 999))
def test_few_queries_find_the_exact_neighbors_in_ranges_of_points(shape, thread_count, dim, k, seed):
    points = SHAPES[shape](np.random.default_rng(seed).normal(size=(9250, dim))).astype(np.float32)
    backend = CpuBackend()
    backend.workers.count = thread_count
    keys = backend.find_nearest(points[::300].copy(), points, k)
    np.testing.assert_array_equal(keys, CpuBackend().find_nearest(points[::300].copy(), points, k))
    squared = cdist(points[::300], points, "sqeuclidean")
    np.testing.assert_allclose(get_key_distances(keys), np.sort(squared, axis=1)[:, :k], rtol=1e-5)
    if shape == "signs":  # The distances are integers, so ties go to the lowest rows.
        np.testing.assert_array_equal(get_key_rows(keys), squared.argsort(axis=1, kind="stable")[:, :k])
