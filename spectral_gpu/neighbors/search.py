"""Choosing a search, running it, and repairing the lists that it leaves short or wrong."""

from dataclasses import dataclass, replace

import numpy as np

from spectral_gpu.backends.arrays import NO_NEIGHBOR, Array, get_key_distances, get_key_rows
from spectral_gpu.backends.base import Backend
from spectral_gpu.exceptions import TooLargeError
from spectral_gpu.neighbors.calibration import calibrate_probes, measure_recalls
from spectral_gpu.neighbors.indexes import ExactIndex, FaissIndex, IvfIndex
from spectral_gpu.neighbors.metrics import Points, SparsePoints
from spectral_gpu.neighbors.outliers import search_outliers
from spectral_gpu.neighbors.pairs import search_pairs
from spectral_gpu.neighbors.point_set import PointSet
from spectral_gpu.parallel.collectives import allgather_to_host, allreduce_sum, get_global_indices, sample_rows

KNN_METHODS = ("auto", "exact", "faiss", "ivf")
MAX_SPARSE_ROWS = 2_000_000

_AUDIT_ROWS = (384, 1024)


@dataclass(frozen=True)
class Neighbors:
    """Each query's neighbors, nearest first: int32 ``rows`` and float32 ``squared`` distances."""

    rows: Array
    squared: Array
    method: str
    recall: float | None
    lengths: Array | None = None
    """If some lists are short, each one's length. Its other entries are placeholders, which must get no edge."""

    def take_nearest(self, k: int) -> "Neighbors":
        """Return at most the ``k`` nearest."""
        if k >= self.rows.shape[1]:
            return self
        return replace(self, rows=self.rows[:, :k].copy(), squared=self.squared[:, :k].copy())


def needs_partition(backend: Backend, points: Points, method: str) -> bool:
    """Return whether ``points`` should be put into inverted lists before a search by ``method``."""
    if not isinstance(points, SparsePoints):
        return method in ("faiss", "ivf") or allreduce_sum(backend, len(points)) ** 2 > backend.exact_pairs
    if method in ("faiss", "ivf"):
        raise ValueError(f"knn_method={method!r} needs dense rows. Sparse rows take knn_method='exact' or 'auto'.")
    if len(points) > MAX_SPARSE_ROWS:
        raise TooLargeError(
            f"Sparse rows are compared pair by pair, which is limited to {MAX_SPARSE_ROWS:,} rows; X has "
            f"{len(points):,}. Cluster them with metric='cosine', or reduce them first with TruncatedSVD."
        )
    return False


def find_neighbors(
    backend: Backend, point_set: PointSet, k: int, method: str, rng: np.random.Generator, queries: Points | None = None
) -> Neighbors:
    """Return the ``k`` nearest points of each query or, without ``queries``, the ``k`` nearest others of each point."""
    n_self = int(queries is None)
    queries = point_set.points if queries is None else queries
    n_queries = allreduce_sum(backend, len(queries))
    width = k + n_self
    backend.check_memory(
        16 * len(queries) * width, f"Finding {width:,} neighbors", "Use fewer neighbors or fewer rows."
    )
    is_large = (
        n_queries * allreduce_sum(backend, len(point_set.points)) > backend.exact_pairs
        and n_queries > 2 * _AUDIT_ROWS[1]
    )
    if method == "auto" and point_set.partition is not None and is_large:
        method = "faiss" if backend.device_id in point_set.faiss_cache else "ivf"

    # A method that cannot reach the target recall falls back to the next: faiss, ivf, exact.
    keys = None
    recall = 1.0
    if method == "faiss":
        keys, recall = _search_lists(FaissIndex(backend, point_set), queries, width, n_self, rng)
    if keys is None and method in ("faiss", "ivf"):
        method = "ivf"
        keys, recall = _search_lists(IvfIndex(backend, point_set), queries, width, n_self, rng)
    if keys is None:
        method = "exact"
        keys = ExactIndex(backend, point_set).search_neighbors(queries, width)
    if n_self:
        return Neighbors(*_drop_self_neighbors(backend, keys), method, recall)
    return Neighbors(get_key_rows(keys).copy(), get_key_distances(keys).copy(), method, recall)


def _search_lists(
    index: IvfIndex, queries: Points, k: int, n_self: int, rng: np.random.Generator
) -> tuple[Array | None, float]:
    """Return the queries' keys and the recall of a sample, or no keys if the index cannot reach the target."""
    assert not isinstance(queries, SparsePoints)
    backend = index.backend
    exact = ExactIndex(index.backend, index.point_set)
    size = int(np.clip(allreduce_sum(backend, len(queries)) // 2000, *_AUDIT_ROWS))
    chosen = sample_rows(backend, len(queries), size, rng)
    sample = backend.take_rows(queries, chosen)
    truth = exact.search_neighbors(sample, k)
    if n_self and type(index) is IvfIndex and (keys := search_pairs(index, chosen, truth)) is not None:
        recall = float(
            measure_recalls(
                allgather_to_host(backend, backend.take_rows(keys, chosen)), allgather_to_host(backend, truth), n_self
            ).mean()
        )
    elif setting := calibrate_probes(index, sample, truth, n_self):
        n_probes, recall = setting
        keys = index.search_neighbors(queries, k, n_probes)
    else:
        return None, 1.0
    search_outliers(backend, index.point_set, queries, keys)
    if allreduce_sum(backend, len(short := backend.xp.flatnonzero(keys[:, -1] == NO_NEIGHBOR))):
        keys[short] = exact.search_neighbors(backend.take_rows(queries, short), k)
    return keys, recall


def rank_in_float64(backend: Backend, rows: Array, candidates: Array, k: int) -> tuple[Array, Array]:
    """Return the ``k`` nearest of each row's ``candidates``, and their Euclidean distances."""
    xp = backend.xp
    nearest = xp.empty((len(rows), k), "int32")
    distances = xp.empty((len(rows), k))

    def rank_batch(batch: slice) -> None:
        steps = rows[candidates[batch]].astype("float64") - rows[batch, None]
        squared = (steps * steps).sum(axis=2)
        order = xp.argsort(squared, axis=1)[:, :k]
        nearest[batch] = xp.take_along_axis(candidates[batch], order, axis=1)
        distances[batch] = xp.sqrt(xp.take_along_axis(squared, order, axis=1))

    backend.map_row_batches(rank_batch, len(rows), 16 * candidates.shape[1] * rows.shape[1])
    return nearest, distances


def _drop_self_neighbors(backend: Backend, keys: Array) -> tuple[Array, Array]:
    """Drop from each list the point itself, found by number, or the last entry if it is absent."""
    xp = backend.xp
    shape = (len(keys), keys.shape[1] - 1)
    rows = xp.empty(shape, "int32")
    squared = xp.empty(shape, "float32")
    self_indices = get_global_indices(backend, len(keys))
    misplaced = xp.flatnonzero(get_key_rows(keys)[:, 0] != self_indices)
    if len(misplaced):
        passed = xp.cumsum(get_key_rows(keys[misplaced]) == self_indices[misplaced, None], axis=1)[:, :-1] > 0
        keys[misplaced, 1:] = xp.where(passed, keys[misplaced, 1:], keys[misplaced, :-1])

    def unpack_batch(batch: slice) -> None:
        rows[batch] = get_key_rows(keys[batch])[:, 1:]
        squared[batch] = get_key_distances(keys[batch])[:, 1:]

    backend.map_row_batches(unpack_batch, len(keys), 16 * keys.shape[1])
    return rows, squared
