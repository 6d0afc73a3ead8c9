"""The centers of the inverted lists, in two levels: about √m groups of about √m centers."""

import functools
import math
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from spectral_gpu.backends.arrays import Array, compute_offsets, get_key_distances, get_key_rows
from spectral_gpu.backends.base import Backend
from spectral_gpu.backends.residency import to_host
from spectral_gpu.neighbors.principal_axes import MIN_DIMENSION, PrincipalAxes
from spectral_gpu.parallel.collectives import (
    allgather_rows,
    allreduce_label_counts,
    allreduce_label_sums,
    allreduce_sum,
    sample_rows,
)
from spectral_gpu.parallel.communicator import make_local_backend

# Times √n. Measured on 100,000 to 10 million cells in 50 dimensions; the times in between differ by about 15%.
_LISTS_PER_ROOT = 3
_MAX_LISTS_PER_ROOT = 8
_SAMPLE_PER_LIST = 24
_ROUNDS = 4
_GROUP_ROUNDS = 2
_MIN_GROUPS = 3
_MIN_PROJECTED_GROUPS = 9  # Wide groups overlap more, and are cheap to visit in their principal axes.


@dataclass(frozen=True)
class Partition:
    """The lists of group g have the ``centers`` from ``group_starts[g]`` on. Near groups have near numbers."""

    centers: Array
    group_centers: Array
    group_starts: Array

    @property
    def n_lists(self) -> int:
        return len(self.centers)

    @classmethod
    def train_centers(
        cls, backend: Backend, points: Array, keep: Array | None, rng: np.random.Generator
    ) -> "Partition":
        """Place the centers by a few rounds of k-means on a sample of the points, or of those that ``keep`` marks."""
        rows = None if keep is None else backend.xp.flatnonzero(keep)
        n_local = len(points if rows is None else rows)
        n_points = allreduce_sum(backend, n_local)
        root = math.sqrt(n_points)
        per_root = min(max(_LISTS_PER_ROOT, root / backend.long_list), _MAX_LISTS_PER_ROOT)
        n_lists = max(1, min(round(per_root * root), n_points // 32))
        chosen = sample_rows(backend, n_local, max(1, min(_SAMPLE_PER_LIST * n_lists, n_points // 4)), rng)
        sample = allgather_rows(backend, backend.take_rows(points, chosen if rows is None else rows[chosen]))
        backend = make_local_backend(backend)
        centers = backend.take_rows(sample, sample_rows(backend, len(sample), n_lists, rng))
        group_centers = backend.take_rows(centers, sample_rows(backend, n_lists, math.isqrt(n_lists), rng))

        rough = cls._group_centers(backend, centers, group_centers)
        centers = rough.centers
        projected = rough._project_points(backend, sample)
        groups = rough._find_nearest_groups(backend, projected, 1)
        for _ in range(_ROUNDS):
            keys = backend.find_nearest(
                projected, rough._project_points(backend, centers), 1, rough.group_starts, groups
            )
            centers = move_centers(backend, sample, get_key_rows(keys).copy().ravel(), centers)
        return cls._group_centers(backend, centers, rough.group_centers)

    @classmethod
    def _group_centers(cls, backend: Backend, centers: Array, group_centers: Array) -> "Partition":
        """Improve the ``group_centers``, drop those that get no center, and put the ``centers`` in their order."""
        for _ in range(_GROUP_ROUNDS):
            groups = find_nearest_center(backend, centers, group_centers)
            group_centers = move_centers(backend, centers, groups, group_centers)
        groups, means = backend.copy_all_to_host(groups, group_centers)
        used, groups = np.unique(groups, return_inverse=True)
        means = means[used]
        tour = _order_greedily(means)
        indices = tour.argsort()[groups]
        order = indices.argsort(kind="stable")
        starts = compute_offsets(np, np.bincount(indices))
        return cls(
            backend.take_rows(centers, backend.as_array(order)), backend.as_array(means[tour]), backend.as_array(starts)
        )

    @functools.cached_property
    def _axes(self) -> PrincipalAxes | None:
        """The axes in which wide points are compared with the centers, or None for narrow points."""
        return PrincipalAxes.from_centers(to_host(self.centers)) if self.centers.shape[1] >= MIN_DIMENSION else None

    def _project_points(self, backend: Backend, points: Array) -> Array:
        return points if self._axes is None else self._axes.project_points(backend, points)

    def _find_nearest_groups(self, backend: Backend, projected: Array, count: int) -> Array:
        """Return the groups in which to look for the ``count`` nearest lists of the ``projected`` queries."""
        n_groups = len(self.group_centers)
        min_count = _MIN_GROUPS if self._axes is None else _MIN_PROJECTED_GROUPS
        n_visited = min(n_groups, min_count + 6 * count * n_groups // self.n_lists)
        group_centers = self._project_points(backend, self.group_centers)
        return get_key_rows(backend.find_nearest(projected, group_centers, n_visited)).copy()

    def search_centers(self, backend: Backend, queries: Array, count: int) -> Array:
        """Return the neighbor keys of about the ``count`` nearest centers of each query."""
        queries, centers = (self._project_points(backend, points) for points in (queries, self.centers))
        groups = self._find_nearest_groups(backend, queries, count)
        return backend.find_nearest(queries, centers, count, self.group_starts, groups)

    def find_nearest_lists(self, backend: Backend, queries: Array, count: int) -> Array:
        """Return about the ``count`` nearest lists of each query, nearest first, padded with -1."""
        return get_key_rows(self.search_centers(backend, queries, count)).copy()

    def assign_lists(self, backend: Backend, points: Array) -> Array:
        return self.find_nearest_lists(backend, points, 1).ravel()


def find_nearest_center(backend: Backend, points: Array, centers: Array) -> Array:
    return get_key_rows(backend.find_nearest(points, centers, 1)).copy().ravel()


def measure_center_distances(backend: Backend, points: Array, centers: Array, labels: Array) -> Array:
    """Return the float32 squared distance from each point to the center that its int32 label names."""
    keys = backend.find_nearest(points, centers, 1, backend.xp.arange(len(centers) + 1), labels[:, None])
    return get_key_distances(keys)[:, 0].copy()


def move_centers(backend: Backend, points: Array, labels: Array, centers: Array, weights: Array | None = None) -> Array:
    """Take Lloyd's step: return the weighted mean of each label's points, or its old center if it has none."""
    if weights is None:
        masses = allreduce_label_counts(backend, labels, len(centers))[:, None]
    else:
        masses = allreduce_label_sums(backend, weights[:, None], labels, len(centers))
    sums = allreduce_label_sums(backend, points, labels, len(centers), weights)
    return backend.apply_elementwise(_compute_mean_or_default, sums, masses, centers)


def _compute_mean_or_default(xp: ModuleType, sums: Array, masses: Array, otherwise: Array) -> Array:
    return xp.where(masses > 0, sums / (masses + (masses == 0)), otherwise).astype("float32")


def _order_greedily(centers: np.ndarray) -> np.ndarray:
    """Return an order in which each center is followed by the nearest one not yet visited."""
    centers = centers.astype(np.float64) - np.median(centers, axis=0)
    squares = (centers * centers).sum(axis=1)
    distances = squares - 2 * centers @ centers.T
    order = [int(squares.argmax())]
    for _ in range(len(centers) - 1):
        distances[:, order[-1]] = np.inf
        order.append(int(distances[order[-1]].argmin()))
    return np.array(order)
