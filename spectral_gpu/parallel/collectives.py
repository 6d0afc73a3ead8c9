"""Reductions, gathers and samples over the rows of all ranks. Each rank holds a contiguous range of the rows.

All ranks must call these in the same order, so a value that decides a branch must come from one of them.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from spectral_gpu.backends.arrays import Array
from spectral_gpu.backends.base import Backend
from spectral_gpu.parallel.communicator import get_communicator

_SPLITMIX_STEP = 0x9E3779B97F4A7C15


def allreduce_sum[T](backend: Backend, item: T) -> T:
    """Return the sum of a number or an array over the ranks, with the same bits on each."""
    return functools.reduce(operator.add, get_communicator(backend).allgather_objects(item))


def allgather_rows(backend: Backend, rows: Array) -> Array:
    """Return the concatenated ``rows`` of all ranks, on the device or the host as ``rows`` is."""
    parts = get_communicator(backend).allgather_objects(rows)
    return rows if len(parts) == 1 else (np if isinstance(rows, np.ndarray) else backend.xp).concatenate(parts)


def allgather_to_host(backend: Backend, rows: Array) -> np.ndarray:
    """Return the concatenated ``rows`` of all ranks, on the host."""
    return allgather_rows(backend, backend.copy_to_host(rows))


def allreduce_max(backend: Backend, values: Array) -> float:
    """Return the maximum of 0 and the ``values`` of all ranks, or NaN if one of them is NaN."""
    local = values.max().reshape(1) if values.size else values.ravel()
    return float(allgather_to_host(backend, local).max(initial=0))


def allreduce_label_counts(backend: Backend, labels: Array, n_labels: int, times: Array | None = None) -> Array:
    """Return how often each label occurs on all ranks, each row counting once or int32 ``times``."""
    return allreduce_sum(backend, backend.count_local_labels(labels, n_labels, times))


def allreduce_label_sums(
    backend: Backend, values: Array, labels: Array, n_labels: int, weights: Array | None = None
) -> Array:
    """Return the float64 weighted sums, by label, of the rows of a real vector or block on all ranks."""
    block = values[:, None] if values.ndim == 1 else values
    weights = backend.xp.ones(len(block), block.dtype) if weights is None else weights
    sums = allreduce_sum(backend, backend.sum_by_group(block, labels, n_labels, weights))
    return sums.reshape(n_labels, *values.shape[1:])


def split_into_batches(backend: Backend, n_rows: int, row_bytes: int) -> list[slice]:
    """Return slices of the local rows that each need ``batch_bytes`` of scratch. Every rank gets as many."""
    step = max(1, backend.batch_bytes // row_bytes)
    max_rows = max(get_communicator(backend).allgather_objects(n_rows))
    return [slice(start, start + step) for start in range(0, max_rows, step)]


def map_collective_tasks[I, T](
    backend: Backend, work: Callable[[I], T], items: Sequence[I], max_threads: int
) -> list[T]:
    """Do ``Backend.map_tasks`` for ``work`` that calls collectives, which several ranks must call in one order."""
    return backend.map_tasks(work, items, max_threads if get_communicator(backend).size == 1 else 1)


def get_row_offset(backend: Backend, n_rows: int) -> int:
    """Return the global index of the first of the ``n_rows`` local rows."""
    communicator = get_communicator(backend)
    return int(communicator.compute_row_bounds(n_rows)[communicator.rank])


def get_global_indices(backend: Backend, n_rows: int) -> Array:
    """Return the int32 global indices of the ``n_rows`` local rows."""
    first = get_row_offset(backend, n_rows)
    return backend.xp.arange(first, first + n_rows, dtype="int32")


def renumber_rows(backend: Backend, marked: Array) -> tuple[Array, int]:
    """Number the ``marked`` rows of all ranks from 0. Return the last number up to each row, and the count."""
    communicator = get_communicator(backend)
    numbers = backend.xp.cumsum(marked, dtype="int32")
    bounds = communicator.compute_row_bounds(int(numbers[-1]) if len(numbers) else 0)
    return numbers + int(bounds[communicator.rank] - 1), int(bounds[-1])


def sample_rows(backend: Backend, n_rows: int, size: int, rng: np.random.Generator) -> Array:
    """Return the local indices in a global sample of at most ``size`` rows.

    One row is drawn from each of ``size`` equal strata, so the time does not depend on ``n_rows``.
    """
    communicator = get_communicator(backend)
    bounds = communicator.compute_row_bounds(n_rows)
    size = min(size, int(bounds[-1]))
    edges = np.arange(size + 1) * bounds[-1] // max(size, 1)
    chosen = rng.integers(edges[:-1], edges[1:]) - bounds[communicator.rank]
    return backend.as_array(chosen[(chosen >= 0) & (chosen < n_rows)])


def draw_random_rows(backend: Backend, n_rows: int, width: int, dtype: DTypeLike, rng: np.random.Generator) -> Array:
    """Return the local rows of a block that is uniform in [-1, 1) and does not depend on the number of ranks."""
    seed = int(rng.integers(2**62)) + get_row_offset(backend, n_rows) * width * _SPLITMIX_STEP
    return backend.generate_random_block(n_rows, width, dtype, (seed + 2**63) % 2**64 - 2**63)
