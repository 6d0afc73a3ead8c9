"""Launching the kernels that fill lists of neighbors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from spectral_gpu.backends.arrays import NO_NEIGHBOR, Array, Csr, NeighborLists, get_key_rows
from spectral_gpu.backends.cpu import screening, search
from spectral_gpu.backends.cpu.arguments import allocate_aligned, as_readonly, get_csr_arrays
from spectral_gpu.backends.cpu.quantization import Scratch
from spectral_gpu.backends.cpu.threads import Workers
from spectral_gpu.backends.cpu.tiles import QUERIES, TILE

_QUERIES_PER_CHUNK = 2**15
_MIN_QUERIES_PER_THREAD = 2**10
_PAIRED_QUERIES_PER_BATCH = 2**20
_LISTS_PER_CHUNK = 16
_SPARSE_QUERIES_PER_CHUNK = 256
_LOCKS = 2**20
_THIS_THREAD = Workers(1)
_MIN_POINTS_TO_SPLIT = 2**13  # more points than this come sorted by inverted list, which keeps the screen's bound tight
_MAX_SPLIT_PROBES = 2**24
_SAMPLE_STRIDE = 64


def scan_all_points(workers: Workers, queries: Array, points: Array, keys: Array) -> None:
    """Compare every query with every point.

    The threads divide the queries or, if these are few, the points, which each thread would otherwise quantize anew.
    """
    starts, probes = _split_into_lists(workers, queries, points)
    if probes.shape[1] == 1 or len(queries) > workers.count * _MIN_QUERIES_PER_THREAD:
        scan_points(workers, queries, points, keys, starts, probes)
        return
    scan_points(workers, queries, points, keys, starts, probes[:, :1])

    def scan_range(first: int, end: int) -> Array:
        part, lists = keys.copy(), np.arange(-1, end - first, dtype=np.int32)  # The first probe, -1, has been scanned.
        others = np.where(lists + first == probes[:, :1], -1, lists)
        scan_points(_THIS_THREAD, queries, points, part, starts[first : end + 1], others)
        return part

    parts = workers.map_chunks(scan_range, probes.shape[1], -(-probes.shape[1] // workers.count))
    merged = np.sort(np.hstack(parts), axis=1)
    merged[:, 1:][merged[:, 1:] == merged[:, :-1]] = NO_NEIGHBOR
    keys[...] = np.sort(merged, axis=1)[:, : keys.shape[1]]


def _split_into_lists(workers: Workers, queries: Array, points: Array) -> tuple[Array, Array]:
    """Return the ``starts`` and ``probes`` with which every query scans every point.

    Many points are split into lists: the first that a query probes fills its keys, so that the others can be screened.
    That is the list of its nearest sampled point, whose tight limit leaves few survivors in the others.
    """
    if len(points) <= _MIN_POINTS_TO_SPLIT:
        return np.array([0, len(points)]), np.zeros((len(queries), 1), np.int32)
    length = search.PANEL_POINTS * -(-len(points) * max(len(queries), 1) // (search.PANEL_POINTS * _MAX_SPLIT_PROBES))
    starts = np.append(np.arange(0, len(points), length), len(points))
    sample, keys = points[::_SAMPLE_STRIDE].copy(), np.full((len(queries), 1), NO_NEIGHBOR)
    scan_points(workers, queries, sample, keys, np.array([0, len(sample)]), np.zeros((len(queries), 1), np.int32))
    nearest = get_key_rows(keys) // np.int32(length // _SAMPLE_STRIDE)
    return starts, (nearest + np.arange(len(starts) - 1, dtype=np.int32)) % np.int32(len(starts) - 1)


def scan_points(workers: Workers, queries: Array, points: Array, keys: Array, starts: Array, probes: Array) -> None:
    n_lists = len(starts) - 1
    dim, length = queries.shape[1], len(points) / max(n_lists, 1)

    def scan_chunk(start: int, stop: int) -> None:
        given = as_readonly(queries[start:stop]), as_readonly(points), starts
        with _pad_keys(keys[start:stop]) as padded:
            # The nearest list goes first: it fills the keys, and few later points get in.
            for index, columns in enumerate([probes[:, :1], probes[:, 1:]][: probes.shape[1]]):
                visits = group_rows(columns[start:stop], n_lists)
                if screening.should_screen(dim, length, columns.size / max(n_lists, 1), is_first=not index):
                    scratch = screening.ReverseLists.create_empty(), Scratch.allocate_buffers(dim)
                    screening.screen_lists(*given, *visits, padded, keys.shape[1], *scratch)
                else:
                    search.scan_lists(*given, *visits, padded, keys.shape[1], *_allocate_scan_scratch(dim))

    n_chunks = max(-(-len(queries) // _QUERIES_PER_CHUNK), 1)
    if probes.size * length * (dim + 8) > 2**22:
        n_chunks += -n_chunks % workers.count
    workers.map_chunks(scan_chunk, len(queries), -(-len(queries) // n_chunks))


def _allocate_scan_scratch(dim: int) -> tuple[Array, Array, Array]:
    n_panel = search.count_panel_points(dim)
    panel, sums = (allocate_aligned((size,), np.float32) for size in (n_panel * dim, n_panel * QUERIES + 3 * TILE))
    return panel, sums, np.empty(QUERIES, np.int64)


def scan_pairs(workers: Workers, queries: NeighborLists, points: NeighborLists, starts: Array, probes: Array) -> None:
    if not probes.size or not len(points.rows):
        return
    locks = np.zeros(_LOCKS, np.uint8)
    with ExitStack() as stack:
        far_keys = stack.enter_context(_pad_keys(points.keys, workers))
        keys = far_keys if queries is points else stack.enter_context(_pad_keys(queries.keys, workers))
        for first in range(0, len(probes), _PAIRED_QUERIES_PER_BATCH):
            batch = slice(first, first + _PAIRED_QUERIES_PER_BATCH)
            far = screening.ReverseLists(far_keys, queries.rows[batch], int(points.rows[0]), locks)
            _screen_by_list(workers, queries.points[batch], points, starts, probes[batch], keys[batch], far)


def _screen_by_list(
    workers: Workers,
    queries: Array,
    points: NeighborLists,
    starts: Array,
    probes: Array,
    keys: Array,
    far: screening.ReverseLists,
) -> None:
    """Divide the inverted lists among the threads, so that each list is quantized once."""
    visitor_starts, visitors = group_rows(probes, len(starts) - 1)

    def scan_chunk(first: int, end: int) -> None:
        lists = starts[first : end + 1], visitor_starts[first : end + 1], visitors
        scratch = Scratch.allocate_buffers(queries.shape[1])
        screening.screen_lists(
            as_readonly(queries), as_readonly(points.points), *lists, keys, points.keys.shape[1], far, scratch
        )

    workers.map_chunks(scan_chunk, len(starts) - 1, _LISTS_PER_CHUNK)


def scan_sparse(
    workers: Workers, queries: Csr, postings: Csr, query_terms: Array, point_terms: Array, keys: Array
) -> None:
    lanes = search.SPARSE_LANES

    def scan_chunk(start: int, stop: int) -> None:
        entries = slice(queries.indptr[start], queries.indptr[stop])
        n_batches = -(-(stop - start) // lanes)
        rows = np.arange(stop - start).repeat(np.diff(queries.indptr[start : stop + 1]))
        pairs, indices = np.unique(rows // lanes << 32 | queries.indices[entries], return_inverse=True)
        values = np.zeros((len(pairs), lanes))
        own = np.zeros((2, n_batches * lanes))
        values[indices, rows % lanes] = queries.data[entries]
        own[:, : stop - start] = query_terms[start:stop].T
        terms = np.searchsorted(pairs >> 32, np.arange(n_batches + 1)), pairs & 0xFFFFFFFF, values
        dots = allocate_aligned((max(len(point_terms), 1) * lanes,), np.float64)
        dots[:] = 0
        with _pad_keys(keys[start:stop]) as lists:
            search.scan_postings(terms, get_csr_arrays(postings), own, point_terms, lists, dots)

    workers.map_chunks(scan_chunk, len(keys), _SPARSE_QUERIES_PER_CHUNK)


def group_rows(labels: Array, n_labels: int) -> tuple[Array, Array]:
    """Return where each label's rows start, and the rows of ``labels`` (n, m) listed by label."""
    starts = np.zeros(n_labels + 2, np.int64)
    members = np.empty(labels.size, np.int32)
    search.group_by_label(np.ascontiguousarray(labels), starts, members)
    return starts[:-1], members


@contextmanager
def _pad_keys(keys: Array, workers: Workers = _THIS_THREAD) -> Iterator[Array]:
    """Yield the lists in the form that the kernels take, and copy them back."""
    k = keys.shape[1]
    lists = allocate_aligned((len(keys), k + -k % search.KEY_LANES), np.int64)

    def pad_chunk(start: int, stop: int) -> None:
        lists[start:stop, k:] = NO_NEIGHBOR + search.KEY_BIAS
        np.add(keys[start:stop], search.KEY_BIAS, out=lists[start:stop, :k])

    def restore_chunk(start: int, stop: int) -> None:
        np.subtract(lists[start:stop, :k], search.KEY_BIAS, out=keys[start:stop])

    workers.map_chunks(pad_chunk, len(keys), _QUERIES_PER_CHUNK)
    yield lists
    workers.map_chunks(restore_chunk, len(keys), _QUERIES_PER_CHUNK)
