"""Searching the neighbors of a point set's own points, such that each comparison serves both of its points.

Two points are compared if they share an inverted list or if either probes the list of the other. A point near the
border of its list probes more lists than one near the center does: those whose *score* is within a common limit.
"""

import bisect
from dataclasses import replace
from types import ModuleType

import numpy as np

from spectral_gpu.backends.arrays import Array, get_key_distances, get_key_rows
from spectral_gpu.backends.base import Backend
from spectral_gpu.neighbors.calibration import compute_recalls, is_recall_sufficient
from spectral_gpu.neighbors.indexes import IvfIndex
from spectral_gpu.neighbors.partition import Partition, measure_center_distances, move_centers
from spectral_gpu.parallel.collectives import allgather_to_host, allreduce_sum, split_into_batches
from spectral_gpu.parallel.halo import lookup_rows
from spectral_gpu.parallel.routing import scan_pairs_on_all_ranks

# Measured on generated cells and embeddings, and on real protein markers.
_MIN_PROBES = 4  # With fewer, points on a curve or a surface would lose just the edges that cross the borders of lists.
_MAX_PROBED_FRACTION = 0.75  # of the ranked lists; above it, more are ranked
_RECALL_MARGIN = 3  # standard errors: the limit is fitted to the sample, with no slack from a whole number of probes


def search_pairs(index: IvfIndex, chosen: Array, truth: Array) -> Array | None:
    """Return the keys of all points, with a recall that is sufficient on the ``truth`` of the ``chosen`` points.

    Return None if a worker's device cannot scan pairs, or if the recall would take too many probes.
    """
    backend, xp, points, starts = index.backend, index.backend.xp, index.point_set.dense, index.point_set.starts
    assert starts is not None
    list_length = allreduce_sum(backend, len(points)) / index.partition.n_lists
    if allreduce_sum(backend, not backend.can_scan_pairs(points.shape[1], list_length)):
        return None
    own_lists = index.point_set.get_list_indices(backend)
    # One step toward each list's geometric median, which is a better center than that of the sample it was trained on.
    weights = 1 / xp.sqrt(measure_center_distances(backend, points, index.partition.centers, own_lists) + 1e-37)
    partition = replace(
        index.partition, centers=move_centers(backend, points, own_lists, index.partition.centers, weights)
    )
    if not (setting := _calibrate_scores(index, partition, own_lists, chosen, truth)):
        return None
    width, limit = setting
    probes = backend.allocate_array((len(points), width), "int32")
    for batch in split_into_batches(backend, len(points), 12 * width):
        _write_probes(
            backend, partition.search_centers(backend, points[batch], width), own_lists[batch], limit, probes[batch]
        )
    keys = backend.find_nearest(points, points, truth.shape[1], starts, own_lists[:, None])
    return scan_pairs_on_all_ranks(backend, points, keys, starts, probes)


def _write_probes(backend: Backend, keys: Array, own_lists: Array, limit: float, out: Array) -> None:
    """Write the lists of the center ``keys`` whose score is within ``limit``; -1 for the others and ``own_lists``."""

    def write_batch(batch: slice) -> None:
        lists = get_key_rows(keys[batch])
        is_probed = (_compute_scores(backend.xp, keys[batch]) <= limit) & (lists != own_lists[batch, None])
        out[batch] = (lists + 1) * is_probed - 1

    backend.map_row_batches(write_batch, len(keys), 16 * keys.shape[1])


def _compute_scores(xp: ModuleType, keys: Array) -> Array:
    """Return scores that grow with the rank of each center and its distance, relative to that of the nearest."""
    ranks = xp.arange(keys.shape[1], dtype="float32")
    squared = get_key_distances(keys) + 1e-37
    return (1 - squared[:, :1] / squared) * (xp.sqrt(ranks) * (ranks >= _MIN_PROBES))


def _calibrate_scores(
    index: IvfIndex, partition: Partition, own_lists: Array, chosen: Array, truth: Array
) -> tuple[int, float] | None:
    """Return how many lists to rank, and the lowest limit on their scores that gives the ``chosen`` points recall."""
    backend, xp, points = index.backend, index.backend.xp, index.point_set.dense
    rows = get_key_rows(truth).copy()
    sample, sample_lists = backend.take_rows(points, chosen), backend.take_rows(own_lists, chosen)
    neighbor_lists = lookup_rows(backend, own_lists, rows)
    owners, ranks = xp.nonzero(neighbor_lists != sample_lists[:, None])
    neighbors, neighbor_lists = lookup_rows(backend, points, rows[owners, ranks]), neighbor_lists[owners, ranks]

    def find_scores(keys: Array, lists: Array) -> Array:
        return xp.where(get_key_rows(keys) == lists[:, None], _compute_scores(xp, keys), np.inf).min(axis=1)

    max_width = -(-index.max_probes // 2)  # Each probe serves two points.
    width = min(_MIN_PROBES, max_width)
    while True:
        forward, backward = (partition.search_centers(backend, part, width) for part in (sample, neighbors))
        needed = xp.zeros(rows.shape, "float32")
        needed[owners, ranks] = xp.minimum(
            find_scores(forward[owners], neighbor_lists), find_scores(backward, sample_lists[owners])
        )
        limit = _find_limit(allgather_to_host(backend, needed))
        probed_fraction = (allgather_to_host(backend, _compute_scores(xp, forward)) <= limit).mean()
        if limit == 0 or probed_fraction <= _MAX_PROBED_FRACTION or width == max_width:
            return None if limit == np.inf else (width, limit)
        width = min(width + 4 * (width // 24 + 1), max_width)


def _find_limit(needed: np.ndarray) -> float:
    """Return the lowest sufficient limit, given the one that each true neighbor of each sampled point needs."""

    def is_sufficient(limit: float) -> bool:
        return is_recall_sufficient(compute_recalls((needed <= limit).sum(axis=1), needed.shape[1], 1), _RECALL_MARGIN)

    limits = np.unique(needed)
    return float(limits[bisect.bisect_left(limits, True, key=is_sufficient)])
