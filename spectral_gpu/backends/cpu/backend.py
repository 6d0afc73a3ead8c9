"""Launching the CPU kernels over chunks of rows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Literal, cast

import numpy as np
import scipy.sparse
from numba.core import event
from numpy.typing import DTypeLike
from threadpoolctl import threadpool_limits

from spectral_gpu.backends.arrays import NO_NEIGHBOR, Array, ArrayLike, Csr, Forces, NeighborLists
from spectral_gpu.backends.cpu import blocks, graphs, hashing, memory, scanning, screening, search
from spectral_gpu.backends.cpu.arguments import allocate_aligned, as_readonly, get_csr_arrays
from spectral_gpu.backends.cpu.counts import CountPrimitives
from spectral_gpu.backends.cpu.forces import apply_forces
from spectral_gpu.backends.cpu.jit import CompileNotice, Kernel
from spectral_gpu.backends.cpu.threads import Workers
from spectral_gpu.backends.residency import to_host

_CACHED_BYTES = 2**20  # NumPy's temporaries of this size stay in the cache
_ROWS_PER_PRODUCT = 2**12  # of a tall block, in a dense product


class CpuBackend(CountPrimitives):
    """The host's cores; ``n_jobs`` counts threads as in scikit-learn, and None follows the BLAS and OpenMP limits."""

    name = "cpu"
    xp = np
    sparse = scipy.sparse
    batch_bytes = 2**26
    exact_pairs = 5e7
    long_list = 450

    def __init__(self, n_jobs: int | None = None) -> None:
        self.workers = Workers(n_jobs)

    @contextmanager
    def open_context(self) -> Iterator[None]:
        with self.workers.open_pool(), event.install_listener("numba:compile", CompileNotice()):
            yield

    def limit_library_threads(self) -> AbstractContextManager[object]:
        return cast(AbstractContextManager[object], threadpool_limits(self.workers.count, user_api="openmp"))

    def as_array(self, array: ArrayLike) -> Array:
        array = to_host(array)
        if hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray):
            return np.from_dlpack(array.detach() if hasattr(array, "detach") else array)
        return np.asarray(array)

    def synchronize_device(self) -> None:
        pass

    def free_bytes(self) -> int:
        return memory.free_bytes()

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return allocate_aligned(shape, dtype)

    def take_rows(self, array: Array, rows: Array) -> Array:
        out = self.allocate_array(rows.shape + array.shape[1:], array.dtype)

        def process_chunk(start: int, stop: int) -> None:
            array.take(rows[start:stop], axis=0, out=out[start:stop], mode="clip")

        self.workers.map_by_cost(process_chunk, len(rows), 8 * out.size)
        return out

    def map_row_batches[T](self, work: Callable[[slice], T], n_rows: int, row_bytes: int) -> list[T]:
        step = max(1, _CACHED_BYTES // max(row_bytes, 1))
        return self.workers.map_chunks(lambda start, stop: work(slice(start, stop)), n_rows, step)

    def map_tasks[I, T](self, work: Callable[[I], T], items: Sequence[I], max_threads: int) -> list[T]:
        return self.workers.map_chunks(lambda index, _: work(items[index]), len(items), 1, max_threads)

    def _run_over_rows(self, kernel: Kernel, *args: object, n_rows: int, cost: float) -> list[int]:
        return self.workers.map_by_cost(lambda start, stop: kernel(*args, start, stop), n_rows, cost)

    def _run_over_nodes(self, kernel: Kernel, graph: Csr, *args: object) -> list[int]:
        return self._run_over_rows(kernel, *args, n_rows=graph.n_rows, cost=8 * len(graph.data))

    def allocate_keys(self, n_queries: int, k: int) -> Array:
        keys = np.empty((n_queries, k), np.int64)
        # The first write to fresh memory is slow, so the threads share it.
        self.workers.map_by_cost(lambda start, stop: keys[start:stop].fill(NO_NEIGHBOR), n_queries, keys.size)
        return keys

    def scan_points(
        self, queries: Array, points: Array, keys: Array, starts: Array | None = None, probes: Array | None = None
    ) -> None:
        if starts is None or probes is None:
            scanning.scan_all_points(self.workers, queries, points, keys)
        else:
            scanning.scan_points(self.workers, queries, points, keys, starts, probes)

    def can_scan_pairs(self, dim: int, points_per_list: float) -> bool:
        return screening.should_screen(dim, points_per_list)

    def scan_pairs(self, queries: NeighborLists, points: NeighborLists, starts: Array, probes: Array) -> None:
        scanning.scan_pairs(self.workers, queries, points, starts, probes)

    def scan_sparse(self, queries: Csr, postings: Csr, query_terms: Array, point_terms: Array, keys: Array) -> None:
        scanning.scan_sparse(self.workers, queries, postings, query_terms, point_terms, keys)

    def hash_rows(self, points: Array) -> Array:
        out = np.empty(len(points), np.int64)
        self._run_over_rows(
            hashing.hash_rows, as_readonly(points.view(np.uint32)), out, n_rows=len(out), cost=8 * points.size
        )
        return out

    def count_shared_neighbors(self, lists: Array, neighbors: Array) -> Array:
        out = np.empty(neighbors.shape, np.float32)
        n_values = lists.max(initial=0) + 1

        def process_chunk(start: int, stop: int) -> None:
            search.count_shared(lists, neighbors, np.zeros(n_values, np.uint8), out, start, stop)

        self.workers.map_by_cost(process_chunk, len(out), 4 * out.size * lists.shape[1])
        return out

    def compute_row_sums(self, graph: Csr) -> Array:
        out = np.empty(graph.n_rows)
        (indptr, _, data) = get_csr_arrays(graph)
        self._run_over_nodes(graphs.sum_rows, graph, indptr, data, out)
        return out

    def is_symmetric(self, graph: Csr) -> bool:
        indptr, indices, data = get_csr_arrays(graph)
        sums = self._run_over_nodes(hashing.hash_asymmetry, graph, indptr, indices, data.view(f"i{data.itemsize}"))
        return sum(sums) % 2**64 == 0

    def symmetrize_graph(self, graph: Csr, rule: Literal["max", "min", "mean"]) -> Csr:
        matrix = scipy.sparse.csr_matrix((graph.data, graph.indices, graph.indptr), (graph.n_rows, graph.n_rows))
        flipped = matrix.tocsc()
        other = Csr(flipped.indptr.astype(np.int64), flipped.indices.astype(np.int32, copy=False), flipped.data, 0)
        arguments = get_csr_arrays(graph), get_csr_arrays(other), ("max", "min", "mean").index(rule)

        def write_rows(*out: Array) -> None:
            def process_chunk(start: int, stop: int) -> None:
                graphs.combine_rows(*arguments, np.zeros(graph.n_rows, np.int32), out, start, stop)

            self.workers.map_by_cost(process_chunk, graph.n_rows, min(16 * len(graph.data), 2**25))

        indptr = np.zeros(graph.n_rows + 1, np.int64)
        write_rows(indptr, np.empty(0, np.int32), np.empty(0, graph.data.dtype))
        indptr = indptr.cumsum()
        both = Csr(indptr, np.empty(indptr[-1], np.int32), np.empty(indptr[-1], graph.data.dtype), graph.n_rows)
        write_rows(indptr, both.indices, both.data)
        return both

    def find_components(self, graph: Csr) -> Array:
        parents = np.arange(graph.n_columns, dtype=np.int32)
        graphs.join_components(*get_csr_arrays(graph)[:2], parents)
        return parents

    def find_strongest_neighbors(self, graph: Csr, scale: Array) -> Array:
        out = np.empty(graph.n_rows, np.int32)
        self._run_over_nodes(graphs.select_strongest, graph, *get_csr_arrays(graph), scale, out)
        return out

    def contract_graph(self, graph: Csr, labels: Array, n_groups: int) -> Csr:
        member_starts, members = scanning.group_rows(labels[: graph.n_rows, None], n_groups)
        entries_before = np.concatenate([[0], np.diff(graph.indptr)[members].cumsum()])[member_starts]
        lengths = np.zeros(n_groups, np.int64)

        def process_chunk(start: int, stop: int) -> tuple[Array, Array]:
            capacity = min(entries_before[stop] - entries_before[start], (stop - start) * n_groups)
            out = lengths, np.empty(capacity, np.int32), np.empty(capacity, graph.data.dtype)
            arguments = (
                get_csr_arrays(graph),
                labels,
                member_starts,
                members,
                _allocate_label_scratch(n_groups),
                out,
                start,
                stop,
            )
            written = graphs.contract_groups(*arguments)
            return out[1][:written], out[2][:written]

        parts = self.workers.map_by_cost(process_chunk, n_groups, min(8 * len(graph.data), 2**25))
        indices = np.concatenate([graph.indices[:0], *(part[0] for part in parts)])
        data = np.concatenate([graph.data[:0], *(part[1] for part in parts)])
        return Csr(np.concatenate([[0], lengths.cumsum()]), indices, data, n_groups)

    def move_nodes(
        self, graph: Csr, labels: Array, degrees: Array, penalties: Array, turn: int, first: int = 0
    ) -> Array:
        out = np.empty(graph.n_rows, np.int32)

        def process_chunk(start: int, stop: int) -> None:
            scratch = _allocate_label_scratch(len(penalties))
            graphs.move_nodes(get_csr_arrays(graph), labels, degrees, penalties, turn, first, scratch, out, start, stop)

        self.workers.map_by_cost(process_chunk, graph.n_rows, 8 * len(graph.data))
        return out

    def sum_internal_weights(self, graph: Csr, labels: Array) -> Array:
        out = np.empty(graph.n_rows)
        self._run_over_nodes(graphs.sum_inside, graph, *get_csr_arrays(graph), labels, out)
        return out

    def apply_layout_forces(
        self, graph: Csr, scale: Array, coordinates: Array, others: Array, step: float, forces: Forces
    ) -> Array:
        out = np.empty_like(coordinates)
        constants = tuple(map(np.float32, (step, *forces)))
        self._run_over_nodes(apply_forces, graph, get_csr_arrays(graph), scale, coordinates, others, constants, out)
        return out

    def generate_random_block(self, n_rows: int, n_columns: int, dtype: DTypeLike, seed: int) -> Array:
        out = self.allocate_array((n_rows * n_columns,), dtype)
        self._run_over_rows(hashing.fill_random, out, seed, n_rows=out.size, cost=8 * out.size)
        return out.reshape(n_rows, n_columns)

    def apply_laplacian(
        self,
        graph: Csr,
        scale: Array,
        tau: Array,
        x: Array,
        z: Array,
        out: Array,
        alpha: float,
        beta: float,
        gamma: float,
    ) -> None:
        parts = get_csr_arrays(graph)
        factors = (float(alpha), float(beta), float(gamma))
        width = x.shape[1]
        widest = blocks.MAX_PRODUCT_BYTES // x.itemsize
        strips = [
            (at, blocks.build_product_kernel(min(widest, width - at), x.itemsize)) for at in range(0, width, widest)
        ]
        for column, multiply in strips:
            cost = (len(graph.data) + 4 * graph.n_rows) * min(widest, width - column)
            self._run_over_rows(multiply, parts, scale, tau, x, z, out, factors, column, n_rows=graph.n_rows, cost=cost)

    def compute_gram(self, left: Sequence[Array], right: Sequence[Array], weights: Array) -> np.ndarray:
        shape = sum(block.shape[1] for block in left), sum(block.shape[1] for block in right)

        def process_chunk(start: int, stop: int) -> np.ndarray:
            total = np.zeros(shape)
            for rows in _iter_row_slices(start, stop):
                total += (_stack_columns(left, rows) * weights[rows, None]).T @ _stack_columns(right, rows)
            return total

        cost = min(len(weights) * shape[0] * shape[1] / 4, 2**26)
        return sum(self.workers.map_by_cost(process_chunk, len(weights), cost), np.zeros(shape))

    def compute_column_dots(self, left: Array, right: Array, weights: Array) -> Array:
        return self._sum_over_chunks(
            blocks.accumulate_column_dots, left, right, weights, shape=left.shape[1:], cost=4 * left.size
        )

    def sum_by_group(self, block: Array, labels: Array, n_groups: int, weights: Array) -> Array:
        # Each chunk has sums of its own, so many groups allow few chunks.
        cost = min(4 * block.size + 12 * len(block), 2**21 * max(1, len(block) // max(8 * n_groups, 1)))
        arguments = as_readonly(block), labels, weights
        return self._sum_over_chunks(blocks.sum_groups, *arguments, shape=(n_groups, block.shape[1]), cost=cost)

    def _sum_over_chunks(self, kernel: Kernel, *args: Array, shape: tuple[int, ...], cost: float) -> Array:
        def process_chunk(start: int, stop: int) -> Array:
            out = np.zeros(shape)
            kernel(*args, out, start, stop)
            return out

        first, *rest = self.workers.map_by_cost(process_chunk, len(args[0]), cost) or [np.zeros(shape)]
        return sum(rest, first)

    def combine_blocks(self, blocks: Sequence[Array], coefficients: np.ndarray, outs: Sequence[Array]) -> None:
        factors = coefficients.astype(blocks[0].dtype)
        edges = np.cumsum([out.shape[1] for out in outs])[:-1]

        def process_chunk(start: int, stop: int) -> None:
            for rows in _iter_row_slices(start, stop):
                for out, part in zip(outs, np.hsplit(_stack_columns(blocks, rows) @ factors, edges), strict=True):
                    out[rows] = part

        self.workers.map_by_cost(process_chunk, len(blocks[0]), len(blocks[0]) * factors.size / 4)


def _allocate_label_scratch(n_labels: int) -> tuple[Array, Array]:
    return np.zeros(n_labels), np.empty(n_labels + 1, np.uint32)


def _iter_row_slices(start: int, stop: int) -> Iterator[slice]:
    return (slice(at, min(at + _ROWS_PER_PRODUCT, stop)) for at in range(start, stop, _ROWS_PER_PRODUCT))


def _stack_columns(blocks: Sequence[Array], rows: slice) -> Array:
    return blocks[0][rows] if len(blocks) == 1 else np.hstack([block[rows] for block in blocks])
