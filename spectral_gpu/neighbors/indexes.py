"""The exact search, our own search by inverted lists, and FAISS's."""

from abc import ABC, abstractmethod

from spectral_gpu.backends.arrays import NO_NEIGHBOR, Array, pack_keys
from spectral_gpu.backends.base import Backend
from spectral_gpu.backends.faiss import MAX_GPU_CANDIDATES, InvertedFile
from spectral_gpu.backends.sparse import transpose_matrix
from spectral_gpu.neighbors.metrics import Points, SparsePoints
from spectral_gpu.neighbors.point_set import PointSet
from spectral_gpu.parallel.collectives import split_into_batches
from spectral_gpu.parallel.routing import search_all_ranks


class Index(ABC):
    """Finds neighbors in a point set. More probes, up to ``max_probes``, find more of the true ones."""

    max_probes = 1

    def __init__(self, backend: Backend, point_set: PointSet) -> None:
        self.backend = backend
        self.point_set = point_set

    @abstractmethod
    def search_local(self, queries: Array, k: int, n_probes: int, probes: Array | None) -> Array:
        """Return the neighbor keys among ``point_set.points``. The ``probes`` are given if they are already known."""

    def select_probes(self, queries: Array, n_probes: int) -> Array | None:
        """Return the inverted lists that each query scans, or None for all points."""
        return None

    def search_neighbors(self, queries: Points, k: int, n_probes: int = 1) -> Array:
        """Return the sorted neighbor keys of the queries."""
        backend, xp, points = self.backend, self.backend.xp, self.point_set.points
        if isinstance(queries, SparsePoints):
            assert isinstance(points, SparsePoints)
            keys = backend.allocate_keys(len(queries), k)
            backend.scan_sparse(queries.matrix, transpose_matrix(xp, points.matrix), queries.terms, points.terms, keys)
            return keys

        def search_batch(batch: slice) -> Array:
            return search_all_ranks(
                backend,
                queries[batch],
                len(points),
                self.point_set.starts,
                lambda rows: self.select_probes(rows, n_probes),
                lambda rows, probes: self.search_local(rows, k, n_probes, probes),
            )

        batches = split_into_batches(backend, len(queries), 12 * n_probes + 8 * k)
        if len(batches) == 1:
            return search_batch(batches[0])
        keys = backend.allocate_keys(len(queries), k)
        for batch in batches:
            keys[batch] = search_batch(batch)
        return keys


class ExactIndex(Index):
    """Compares every query with every point, tile by tile."""

    def search_local(self, queries: Array, k: int, n_probes: int, probes: Array | None) -> Array:
        return self.backend.find_nearest(queries, self.point_set.dense, k)


class IvfIndex(Index):
    """Compares each query with the points in the inverted lists of its nearest centers."""

    rounding = 0.0
    """The error in the squared distances by which it chooses."""

    def __init__(self, backend: Backend, point_set: PointSet) -> None:
        super().__init__(backend, point_set)
        assert point_set.partition is not None
        self.partition = point_set.partition
        # Past a third of the lists, choosing them costs more than it saves.
        self.max_probes = max(min(self.partition.n_lists, 8), self.partition.n_lists // 3)

    def select_probes(self, queries: Array, n_probes: int) -> Array:
        return self.partition.find_nearest_lists(self.backend, queries, n_probes)

    def search_local(self, queries: Array, k: int, n_probes: int, probes: Array | None) -> Array:
        probes = self.select_probes(queries, n_probes) if probes is None else probes
        return self.backend.find_nearest(queries, self.point_set.dense, k, self.point_set.starts, probes)


class FaissIndex(IvfIndex):
    """FAISS proposes neighbors from the lists of our own centers; their distances are then computed again."""

    def __init__(self, backend: Backend, point_set: PointSet) -> None:
        super().__init__(backend, point_set)
        self.max_probes = min(self.partition.n_lists, MAX_GPU_CANDIDATES)
        if backend.device_id not in point_set.faiss_cache:
            point_set.faiss_cache[backend.device_id] = InvertedFile(backend, self.partition.centers, point_set.dense)
        self._file = point_set.faiss_cache[backend.device_id]
        self.rounding = self._file.rounding

    def search_local(self, queries: Array, k: int, n_probes: int, probes: Array | None) -> Array:
        xp, points = self.backend.xp, self.point_set.dense
        keys = self.backend.allocate_keys(len(queries), k)
        if not len(points):
            return keys
        rows = self._file.search(self.backend, queries, k, n_probes)

        def recompute_distances(batch: slice) -> None:
            steps = points[xp.maximum(rows[batch], 0)] - queries[batch, None]
            candidate_keys = pack_keys(xp, (steps * steps).sum(axis=2), rows[batch])
            keys[batch] = xp.sort(xp.where(rows[batch] < 0, NO_NEIGHBOR, candidate_keys), axis=1)

        self.backend.map_row_batches(recompute_distances, len(queries), 8 * k * points.shape[1])
        return keys
