"""Choosing how many lists to probe, from the exact neighbors of a sample."""

import math
from functools import partial
from typing import cast

import numpy as np

from spectral_gpu.backends.arrays import Array, get_key_distances, get_key_rows
from spectral_gpu.neighbors.indexes import IvfIndex
from spectral_gpu.parallel.collectives import allgather_rows, allgather_to_host
from spectral_gpu.parallel.halo import lookup_rows

TARGET_RECALL = 0.95

# Fewer probes save little, and in the plane they would lose just the edges that cross the borders of lists.
_MIN_PROBES = 6
_FIRST_RANKED = 64
_MAX_ROUNDING = 0.01  # of the squared distance to the last neighbor


def calibrate_probes(index: IvfIndex, sample: Array, truth: Array, n_self: int) -> tuple[int, float] | None:
    """Return few probes with which ``sample`` reaches the target, and its recall; None if no number will do.

    ``truth`` holds the sample's exact keys, the first ``n_self`` of which are the point itself.
    """
    backend = index.backend
    k = truth.shape[1]
    lists = lookup_rows(backend, index.point_set.get_list_indices(backend), get_key_rows(truth).copy())
    probes = index.select_probes(sample, min(_FIRST_RANKED, index.max_probes))
    truth, lists, probes = map(partial(allgather_rows, backend), backend.copy_all_to_host(truth, lists, probes))
    if index.rounding > _MAX_ROUNDING * np.median(get_key_distances(truth)[:, -1]):
        return None
    while (n_probes := _predict_probes(lists, probes, n_self)) is None and probes.shape[1] < index.max_probes:
        probes = allgather_to_host(backend, index.select_probes(sample, min(4 * probes.shape[1], index.max_probes)))
    n_probes = n_probes or index.max_probes
    step = n_probes // 16 + 1
    while True:
        recalls = measure_recalls(
            allgather_to_host(backend, index.search_neighbors(sample, k, n_probes)), truth, n_self
        )
        if is_recall_sufficient(recalls):
            return n_probes, float(recalls.mean())
        if n_probes == index.max_probes:
            return None
        n_probes = min(n_probes + step, index.max_probes)
        step *= 2


def measure_recalls(keys: np.ndarray, truth: np.ndarray, n_self: int) -> np.ndarray:
    """Return each query's recall. A neighbor as near as the k-th true one counts, so ties do not matter."""
    hits = (get_key_distances(keys) <= get_key_distances(truth)[:, -1:] * (1 + 1e-5)).sum(axis=1)
    return compute_recalls(hits, truth.shape[1], n_self)


def _predict_probes(lists: np.ndarray, probes: np.ndarray, n_self: int) -> int | None:
    """Return the fewest leading ``probes`` that hold enough of the ``lists`` of the true neighbors, if any do."""
    queries = np.arange(len(lists))[:, None]
    n_ranked = probes.shape[1]
    # The last column takes the probe -1.
    ranks = np.full((len(lists), max(lists.max(), probes.max()) + 2), n_ranked, np.min_scalar_type(n_ranked))
    ranks[queries, probes] = np.arange(n_ranked)
    needed = ranks[queries, lists]
    counts = range(min(_MIN_PROBES, n_ranked), n_ranked + 1)
    return next(
        (n for n in counts if is_recall_sufficient(compute_recalls((needed < n).sum(axis=1), lists.shape[1], n_self))),
        None,
    )


def compute_recalls(hits: np.ndarray, k: int, n_self: int) -> np.ndarray:
    return cast(np.ndarray, 1 - (k - hits) / max(k - n_self, 1))


def is_recall_sufficient(recalls: np.ndarray, margin: float = 2) -> bool:
    """Return whether the target lies ``margin`` standard errors below the sample's recall."""
    return bool(recalls.mean() - margin * recalls.std() / math.sqrt(len(recalls)) >= TARGET_RECALL)
