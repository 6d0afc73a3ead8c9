"""The primitives that a device supplies. Everything above them is written once."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Literal, cast

import numpy as np
from numpy.typing import DTypeLike

from spectral_gpu.backends.arrays import NO_NEIGHBOR, Array, ArrayLike, Csr, Forces, NeighborLists, count_labels
from spectral_gpu.exceptions import TooLargeError

BLOCK_STEP = 8
"""Blocks of vectors have a multiple of this many columns."""


class Backend(ABC):
    """One device.

    Arrays are C-contiguous and on the device unless said otherwise, and any of them may have no rows.
    Every primitive gives the same bits each time, however its work is scheduled. "Real" is float32 or float64,
    the same throughout one call.
    """

    name: str
    device_id: int | None = None
    """The GPU's number, or None on the host."""
    xp: ModuleType
    """The array namespace: ``numpy`` or ``cupy``."""
    sparse: ModuleType
    """``scipy.sparse`` or ``cupyx.scipy.sparse``."""
    reason = "asked for"
    """Why this device was chosen."""
    batch_bytes: int
    """How much scratch a stage should use at a time when it works through rows in batches."""
    exact_pairs: float
    """The number of point pairs below which an exact search beats building an index."""
    long_list = math.inf
    """The number of points in an inverted list beyond which more and shorter lists are faster."""

    # Moving data

    @abstractmethod
    def open_context(self) -> AbstractContextManager[object]:
        """Return the context inside which primitives are called."""

    def limit_library_threads(self) -> AbstractContextManager[object]:
        """Return the context inside which a library with OpenMP threads of its own is called."""
        return nullcontext()

    @abstractmethod
    def as_array(self, array: ArrayLike) -> Array:
        """Return a NumPy, CuPy or DLPack array as an array of this device, without a copy if it is there."""

    @abstractmethod
    def synchronize_device(self) -> None:
        """Wait for the work that was queued."""

    @abstractmethod
    def free_bytes(self) -> int:
        """Return how much more memory can be allocated."""

    def check_memory(self, n_bytes: float, job: str, hint: str) -> None:
        """Raise ``TooLargeError``, naming ``job`` and the ``hint``, if ``n_bytes`` exceeds the free memory."""
        if n_bytes > 2**24 and n_bytes > (free := self.free_bytes()):
            raise TooLargeError(
                f"{job} needs about {n_bytes / 2**30:,.2f} GiB, but {free / 2**30:,.2f} GiB of {self.name} memory "
                f"is free. {hint}"
            )

    @abstractmethod
    def take_rows(self, array: Array, rows: Array) -> Array:
        """Return ``array[rows]`` for valid, non-negative int32 or int64 ``rows`` of any shape."""

    def copy_to_host(self, array: Array) -> np.ndarray:
        """Return an array of this device as a NumPy array."""
        return cast(np.ndarray, array if isinstance(array, np.ndarray | np.generic) else array.get())

    def copy_all_to_host(self, *arrays: Array) -> list[np.ndarray]:
        """Return several small arrays on the host. A GPU sends them in one transfer."""
        return list(arrays)

    def allocate_array(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Return an array that starts on a cache line."""
        return self.xp.empty(shape, dtype)

    def allocate_like(self, block: Array) -> Array:
        return self.allocate_array(block.shape, block.dtype)

    def map_row_batches[T](self, work: Callable[[slice], T], n_rows: int, row_bytes: int) -> list[T]:
        """Return ``work(rows)`` for batches of rows, in order. The calls may run at the same time."""
        step = max(1, self.batch_bytes // max(row_bytes, 1))
        return [work(slice(start, min(start + step, n_rows))) for start in range(0, n_rows, step)]

    def map_tasks[I, T](self, work: Callable[[I], T], items: Sequence[I], max_threads: int) -> list[T]:
        """Return ``work(item)`` for each item. Up to ``max_threads`` calls may run at once and use this backend."""
        return list(map(work, items))

    def apply_elementwise(self, formula: Callable[..., object], *operands: Array | float) -> ArrayLike:
        """Return ``formula(xp, *operands)``, which a GPU runs as one kernel.

        The formula may use operators, ufuncs, ``where`` and ``astype``, and may update an operand in place. It gets all
        its variables as ``operands``: arrays, which broadcast, and numbers. Each operation needs an array: CuPy would
        compute with numbers alone in float16.
        """
        return formula(self.xp, *operands)

    def update_block(self, formula: Callable[..., None], block: Array, *operands: ArrayLike) -> None:
        """Run an ``apply_elementwise`` formula that changes a tall ``block``.

        Matrices among the operands are as tall.
        """

        def update_batch(rows: slice) -> None:
            self.apply_elementwise(
                formula, block[rows], *(part[rows] if getattr(part, "ndim", 0) == 2 else part for part in operands)
            )

        self.map_row_batches(update_batch, len(block), 2 * block.shape[1] * block.dtype.itemsize)

    def count_local_labels(self, labels: Array, n_labels: int, times: Array | None = None) -> Array:
        """Return how often each label occurs, each row counting once or int32 ``times``."""
        return count_labels(self.xp, labels, n_labels, times)

    # Neighbors

    def allocate_keys(self, n_queries: int, k: int) -> Array:
        """Return lists of ``k`` neighbor keys that hold no neighbor yet."""
        return self.xp.full((n_queries, k), NO_NEIGHBOR, "int64")

    def find_nearest(
        self, queries: Array, points: Array, k: int, starts: Array | None = None, probes: Array | None = None
    ) -> Array:
        """Return the keys of the ``k`` nearest points that ``scan_points`` finds."""
        keys = self.allocate_keys(len(queries), k)
        self.scan_points(queries, points, keys, starts, probes)
        return keys

    @abstractmethod
    def scan_points(
        self, queries: Array, points: Array, keys: Array, starts: Array | None = None, probes: Array | None = None
    ) -> None:
        """Improve each query's sorted list of neighbor keys, in place.

        ``queries`` (q, d) and ``points`` (n, d) are float32 and ``keys`` is (q, k), for any k. A list ends as the k
        smallest of what it held and of the keys of the points scanned. Distances are sums of squared differences.
        Inverted list c is ``points[starts[c]:starts[c + 1]]`` (int64). Query i scans the distinct lists ``probes[i]``
        (int32, nearest first, -1 for none); without ``probes`` it scans every point.
        """

    def can_scan_pairs(self, dim: int, points_per_list: float) -> bool:
        """Return whether this device has ``scan_pairs`` for such inverted lists."""
        return False

    def scan_pairs(self, queries: NeighborLists, points: NeighborLists, starts: Array, probes: Array) -> None:
        """Like ``scan_points``, but each pair of a query and a point improves the keys of both.

        The ``points`` have consecutive row numbers. The ``queries`` are other rows, or the very same object, and none
        probes its own list. A row that is proposed to a list again is not entered twice.
        """
        raise NotImplementedError

    @abstractmethod
    def scan_sparse(self, queries: Csr, postings: Csr, query_terms: Array, point_terms: Array, keys: Array) -> None:
        """Like ``scan_points`` over every point, for sparse rows. ``postings`` is the transpose of the points.

        The data are float64. The terms are float64 of shape (rows, 2), holding (a, b); the squared distance is
        max(0, a + a' - 2 (x·x' - b b')), rounded to float32.
        """

    @abstractmethod
    def hash_rows(self, points: Array) -> Array:
        """Return an int64 hash of each float32 row, equal for equal rows (0.0 equals -0.0)."""

    @abstractmethod
    def count_shared_neighbors(self, lists: Array, neighbors: Array) -> Array:
        """Return, as float32 (n, m), how many entries ``lists[i]`` shares with ``lists[neighbors[i, j]]``.

        ``lists`` is int32 (n or more, k), with distinct non-negative entries in each row; ``neighbors`` is int32.
        """

    # Graphs

    @abstractmethod
    def compute_row_sums(self, graph: Csr) -> Array:
        """Return the float64 sum of each row."""

    @abstractmethod
    def is_symmetric(self, graph: Csr) -> bool:
        """Return whether a square matrix with no stored zeros equals its transpose; a 64-bit hash may decide."""

    @abstractmethod
    def symmetrize_graph(self, graph: Csr, rule: Literal["max", "min", "mean"]) -> Csr:
        """Combine a square matrix of positive entries with its transpose. The result's rows need not be sorted."""

    @abstractmethod
    def find_components(self, graph: Csr) -> Array:
        """Return, as int32 (n_columns,), the smallest node that each node is connected to.

        Entry (i, j) joins nodes i and j. The leading square part is symmetric; further columns may follow it.
        """

    @abstractmethod
    def find_strongest_neighbors(self, graph: Csr, scale: Array) -> Array:
        """Return, as int32, the column j < n_rows with the largest positive score in each row i, or i if none.

        The score is the entry times ``scale[i] * scale[j]`` (float32) times a hash of {i, j} in [1, 2), and has the
        same bits for (i, j) and (j, i). Ties go to the smaller column.
        """

    @abstractmethod
    def contract_graph(self, graph: Csr, labels: Array, n_groups: int) -> Csr:
        """Return the (n_groups, n_groups) sums of the entries between different groups, in the graph's dtype.

        ``labels`` is int32 (n_columns,), and row i has ``labels[i]``. Sums are taken in float64. The result has no
        diagonal, and its rows need not be sorted.
        """

    @abstractmethod
    def move_nodes(
        self, graph: Csr, labels: Array, degrees: Array, penalties: Array, turn: int, first: int = 0
    ) -> Array:
        """Return, as int32 (n_rows,), the labels after one round of simultaneous single-node moves.

        Node i may move if ``turn`` is negative or a hash of (first + i, turn // 2) has the parity of ``turn``. It
        takes, among its own label and its neighbors', the c with the largest (weight to c) - ``degrees[i] *
        penalties[c]``, both float64. Ties go to its own label and then to the smaller.
        """

    @abstractmethod
    def sum_internal_weights(self, graph: Csr, labels: Array) -> Array:
        """Return the float64 sum of each row over the columns that have its own label."""

    @abstractmethod
    def apply_layout_forces(
        self, graph: Csr, scale: Array, coordinates: Array, others: Array, step: float, forces: Forces
    ) -> Array:
        """Return the (n, 2) ``coordinates`` x, each moved by ``step`` times the force on it. Everything is float32.

        With d for the distance of two points, and each coordinate clipped to ±limit, the force is
            scaleᵢ Σⱼ wᵢⱼ (xⱼ - xᵢ) / (1 + d²) + repulsion Σₒ (xᵢ - o) / ((softening + d²)(1 + d²)) - gravity xᵢ.
        ``others`` is (sets, count, 2), and node i is repelled by the points o in ``others[i % sets]``.
        """

    # Tall blocks of vectors

    @abstractmethod
    def generate_random_block(self, n_rows: int, n_columns: int, dtype: DTypeLike, seed: int) -> Array:
        """Return a real block, uniform in [-1, 1): splitmix64's stream from the int64 ``seed``, row by row."""

    @abstractmethod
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
        """Set outᵢ = alpha scaleᵢ (Σⱼ wᵢⱼ (xᵢ - xⱼ) + tauᵢ xᵢ) + beta xᵢ + gamma zᵢ. Everything is real.

        Differences are taken first, so that tiny eigenvalues survive float32. ``x`` has ``n_columns`` rows and a
        multiple of ``BLOCK_STEP`` columns. ``out`` may be ``z`` but not ``x``; ``z`` is not read if gamma is 0.
        """

    @abstractmethod
    def compute_gram(self, left: Sequence[Array], right: Sequence[Array], weights: Array) -> np.ndarray:
        """Return [left]ᵀ diag(weights) [right] as float64 on the host; [ ] sets real blocks side by side.

        Products may be summed in the blocks' dtype over a few thousand rows, and are summed in float64 beyond.
        """

    @abstractmethod
    def compute_column_dots(self, left: Array, right: Array, weights: Array) -> Array:
        """Return the diagonal of leftᵀ diag(weights) right, as float64 on the device."""

    @abstractmethod
    def combine_blocks(self, blocks: Sequence[Array], coefficients: np.ndarray, outs: Sequence[Array]) -> None:
        """Set [outs] = [blocks] @ coefficients (on the host). Any of ``outs`` may be one of ``blocks``."""

    @abstractmethod
    def sum_by_group(self, block: Array, labels: Array, n_groups: int, weights: Array) -> Array:
        """Return the float64 (n_groups, columns) sums of weightsᵢ blockᵢ by int32 label. The inputs are real."""

    # Blocks of a count matrix, whose data and row scales are float32

    def map_blocks[I, B, T](self, read: Callable[[I], B], work: Callable[[B], T], items: Iterable[I]) -> Iterator[T]:
        """Yield ``work(read(item))`` in order. Threads may call ``read`` ahead, and on the CPU also ``work``."""
        return map(work, map(read, items))

    @abstractmethod
    def measure_rows(self, block: Csr, flags: Array) -> Array:
        """Return, as float64 (rows, 4), each row's sum, its sum over the columns with positive float32 ``flags``, its
        number of positive entries, and its number of negative or NaN entries."""

    @abstractmethod
    def sum_columns(self, block: Csr, row_scales: Array) -> Array:
        """Return, as float64 (columns, 3), the number of positive values, the sum, and the sum of squares.

        A value is an entry times its row's scale, and lies between 0 and 1.
        """

    @abstractmethod
    def select_entries(self, block: Csr, row_scales: Array, targets: Array, n_columns: int) -> Csr:
        """Return the nonzero entries times their rows' scales, with column j moved to the int32 ``targets[j]``.

        A row of scale 0 becomes empty, and a column with a negative target is dropped.
        """

    @abstractmethod
    def accumulate_scatter(self, block: Csr, out: Array) -> None:
        """Add to the float64 square ``out`` a matrix H for which H + Hᵀ = blockᵀ block."""

    @abstractmethod
    def accumulate_histograms(
        self, block: Csr, row_scales: Array, labels: Array, ranges: Array, counts: Array, sums: Array
    ) -> None:
        """Add each nonzero value v, an entry times its row's scale, to the tables of its row's label and its column.

        A negative int32 label skips the row. Row j of the float32 ``ranges`` holds column j's lower end and inverse
        width w. With r = (v - lower) w, the int32 ``counts`` (labels, columns, bins) gain 1 in bin
        ⌈(bins - 1) √(r / (r + 1))⌉, and the int64 ``sums`` (labels, columns) gain v w ``HISTOGRAM_SUM_UNIT``.
        Several threads may call this on the same tables.
        """
