"""A second search for outliers, whose recall in the inverted lists is low.

A small group far from all else gets no center. Its members are about equally far from many centers, so they are
scattered over lists that the others do not probe, and the average recall does not show it. All of them lie far from
their centers, though. Such outliers are few, so each is compared with all the others.
"""

import math
from types import ModuleType

import numpy as np

from spectral_gpu.backends.arrays import Array, get_key_rows
from spectral_gpu.backends.base import Backend
from spectral_gpu.neighbors.partition import measure_center_distances
from spectral_gpu.neighbors.point_set import PointSet
from spectral_gpu.parallel.collectives import (
    allgather_rows,
    allgather_to_host,
    allreduce_label_counts,
    allreduce_label_sums,
    allreduce_sum,
    get_global_indices,
    sample_rows,
)
from spectral_gpu.parallel.routing import merge_keys

_MIN_OUTLIER_RATIO = 2.0  # times the mean squared distance from a list's points to its center
_MAX_PER_ROOT = 16  # at most this many times √n, so that the pairs among them grow as n
_SAMPLE = 2**14


def search_outliers(backend: Backend, point_set: PointSet, queries: Array, keys: Array) -> None:
    """Improve the ``keys`` of the outlying ``queries`` with the outliers among the point set's points."""
    xp, points, partition = backend.xp, point_set.dense, point_set.partition
    assert partition is not None
    lists = point_set.get_list_indices(backend)
    squared = measure_center_distances(backend, points, partition.centers, lists)
    n_points = allreduce_sum(backend, len(points))
    n_lists = partition.n_lists
    totals = allreduce_label_sums(backend, squared, lists, n_lists)
    spreads = backend.apply_elementwise(
        _compute_list_variance,
        totals,
        allreduce_label_counts(backend, lists, n_lists),
        totals.sum(keepdims=True),
        n_points,
    )
    ratios = squared / backend.take_rows(spreads, lists)

    sample = allgather_to_host(
        backend, backend.take_rows(ratios, sample_rows(backend, len(points), _SAMPLE, np.random.default_rng(0)))
    )
    limit = max(_MIN_OUTLIER_RATIO, float(np.quantile(sample, max(0, 1 - _MAX_PER_ROOT / math.sqrt(n_points)))))
    outliers = outlying_queries = xp.flatnonzero(ratios > limit)
    if queries is not points:
        lists = partition.assign_lists(backend, queries)
        outlying_queries = xp.flatnonzero(
            measure_center_distances(backend, queries, partition.centers, lists) > limit * spreads[lists]
        )

    numbers = allgather_rows(backend, backend.take_rows(get_global_indices(backend, len(points)), outliers))
    others = allgather_rows(backend, backend.take_rows(points, outliers))
    if len(outlying_queries) and len(others):
        candidate_keys = backend.find_nearest(
            backend.take_rows(queries, outlying_queries), others, min(keys.shape[1], len(others))
        )
        get_key_rows(candidate_keys)[...] = backend.take_rows(numbers, get_key_rows(candidate_keys).copy())
        keys[outlying_queries] = merge_keys(backend, backend.take_rows(keys, outlying_queries), candidate_keys)


def _compute_list_variance(xp: ModuleType, totals: Array, counts: Array, grand_total: Array, n_points: int) -> Array:
    """Each list also counts one point at the mean of all lists, which decides for those that are nearly empty."""
    return xp.maximum((totals + grand_total / n_points) / (counts + 1), 1e-37).astype("float32")
