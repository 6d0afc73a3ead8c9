"""The search in which each comparison serves both points, against brute force on rows outside its own sample."""

import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors

import spectral_gpu as sg
from spectral_gpu.backends import select_backend
from spectral_gpu.backends.cpu import scanning

pytestmark = pytest.mark.skipif(not select_backend("cpu", None, 1).can_scan_pairs(130, 50), reason="needs AVX2")


@pytest.mark.parametrize(("intrinsic_dimension", "outlier_distance"), [(2, 0), (10, 0), (10, 1e6)])
def test_recall_holds_with_fewer_probes_for_inner_points(monkeypatch, intrinsic_dimension, outlier_distance):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(22_000, intrinsic_dimension)) @ rng.normal(size=(intrinsic_dimension, 130))
    X[:20] += outlier_distance * rng.normal(size=(20, 130))
    calls, scan_pairs = [], scanning.scan_pairs
    monkeypatch.setattr(scanning, "scan_pairs", lambda *args: calls.append(args[-1]) or scan_pairs(*args))
    indices = sg.knn(X, 15, device="cpu")[0][20::10]
    expected = NearestNeighbors(n_neighbors=15).fit(X).kneighbors(X[20::10], return_distance=False)
    assert (indices[:, 1:, None] == expected[:, None]).any(axis=2).mean() > 0.95
    (probes,) = calls
    assert intrinsic_dimension == 2 or np.ptp((probes[20:] >= 0).sum(axis=1)) > 2
