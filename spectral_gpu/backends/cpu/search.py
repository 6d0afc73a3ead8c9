"""Kernels that compare points and keep the nearest."""

import numpy as np

from spectral_gpu.backends.arrays import NO_NEIGHBOR, Array
from spectral_gpu.backends.cpu.jit import compile_kernel, inline
from spectral_gpu.backends.cpu.simd import (
    broadcast_scalar,
    compare_less_equal,
    contains_row,
    disable_unrolling,
    find_lowest_bit,
    has_feature,
    insert_sorted,
    lane_minimum,
    lane_sum,
    load_scalar,
    load_vector,
    multiply_add,
    multiply_vectors,
    prefetch_element,
    release_lock,
    select_minimum,
    store_vector,
    subtract_vectors,
    try_lock,
)
from spectral_gpu.backends.cpu.tiles import (
    LANES,
    QUERIES,
    TILE,
    add_squared_differences,
    broadcast_to_tile,
    gather_per_query,
    select_kth_smallest,
)

KEY_LANES = 8 if has_feature("avx512f") else 4
"""Lists of keys are padded to a multiple of this."""

SPARSE_LANES = 8

KEY_BIAS = 1 << 52
"""Added to keys inside the kernels, which compare them as float64: some processes flush subnormal numbers to 0."""

PANEL_POINTS = 1024
"""The most points of a list that are laid out for the scan at a time."""
_PANEL_FLOATS = 2**16  # the transposed points stay in the second-level cache
_MAX_UNTILED_POINTS = 2  # A tile for so few points would be mostly padding.
_TAIL_WEIGHTS = np.repeat(np.array([0, 1], np.float32), LANES)


@inline
def _load_difference(queries: Array, query_offset: int, points: Array, point_offset: int) -> Array:
    return subtract_vectors(load_vector(queries, query_offset, LANES), load_vector(points, point_offset, LANES))


@inline
def compute_squared_distance(queries: Array, query: int, points: Array, point: int) -> np.float32:
    """Needs at least LANES dimensions. The last read overlaps the one before, and weights of 0 cancel the overlap."""
    dim = queries.shape[1]
    left, right = query * dim, point * dim
    step = _load_difference(queries, left + dim - LANES, points, right + dim - LANES)
    odd = multiply_vectors(multiply_vectors(step, load_vector(_TAIL_WEIGHTS, (dim - 1 & LANES - 1) + 1, LANES)), step)
    even = broadcast_scalar(0, odd)
    for c in range(0, dim - LANES, LANES):
        disable_unrolling()
        step = _load_difference(queries, left + c, points, right + c)
        even, odd = odd, multiply_add(step, step, even)  # Two sums hide the latency of the additions.
    return lane_sum(multiply_add(even, broadcast_scalar(1, odd), odd))  # type: ignore[no-any-return]


@inline
def insert_key(keys: Array, offset: int, width: int, key: int) -> None:
    """Insert ``key`` into a sorted list, without a branch, and drop the largest."""
    before = broadcast_scalar(0, load_vector(keys, offset, KEY_LANES))
    value = broadcast_scalar(key + KEY_BIAS, before)
    for at in range(offset, offset + width, KEY_LANES):
        disable_unrolling()
        current = load_vector(keys, at, KEY_LANES)
        store_vector(keys, at, insert_sorted(value, before, current))
        before = current


@inline
def insert_shared(keys: Array, owner: int, key: int, locks: Array, row: int) -> None:
    """Do ``insert_key`` on the list of an ``owner``, which other threads change too, unless it has the key's row.

    The owner's number among all rows picks one of the ``locks``, whose count is a power of two. Keys only fall, so a
    thread that reads one without the lock at worst gets a limit that is too wide.
    """
    width = keys.shape[1]
    offset = owner * width
    lock = row & len(locks) - 1
    while not try_lock(locks, lock):
        pass
    is_known = False
    for at in range(offset, offset + width, KEY_LANES):
        disable_unrolling()
        is_known |= contains_row(load_vector(keys, at, KEY_LANES), key)
    insert_key(keys, offset, width, NO_NEIGHBOR if is_known else key)
    release_lock(locks, lock)


@inline
def get_key_limit(keys: Array, at: int, row: int) -> np.float32:
    """Return the largest squared distance at which a point from ``row`` on beats a key; NaN if none does."""
    return np.int32((load_scalar(keys, at) - KEY_BIAS - row - 1) >> 32).view(np.float32)


@inline
def prefetch_queries(queries: Array, keys: Array, k: int, visitors: Array, first: int, end: int) -> None:
    for at in range(first, end):
        prefetch_element(keys, load_scalar(visitors, at) * keys.shape[1] + k - 1)
        for c in range(0, queries.shape[1], 16):
            prefetch_element(queries, load_scalar(visitors, at) * queries.shape[1] + c)


@compile_kernel
def group_by_label(labels: Array, starts: Array, members: Array) -> None:
    """List the rows of ``labels`` (n, m) by label, skipping -1. ``starts`` has two more zeros than there are labels."""
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            starts[labels[row, column] + 2] += labels[row, column] >= 0
    for label in range(2, len(starts)):
        starts[label] += starts[label - 1]
    for row in range(labels.shape[0]):
        for column in range(labels.shape[1]):
            slot = labels[row, column] + 1
            if slot:
                members[starts[slot]] = row
                starts[slot] += 1


def count_panel_points(dim: int) -> int:
    return min(max(1, _PANEL_FLOATS // (dim * LANES)) * LANES, PANEL_POINTS)


@compile_kernel
def scan_lists(
    queries: Array,
    points: Array,
    starts: Array,
    visitor_starts: Array,
    visitors: Array,
    keys: Array,
    k: int,
    panel: Array,
    sums: Array,
    offsets: Array,
) -> None:
    """Compare each inverted list's points with the queries that visit it.

    The scratch is ``panel`` for some points, transposed; ``sums`` for their tiles and three more; and int64
    ``offsets`` for a tile's queries.
    """
    dim = queries.shape[1]
    width = keys.shape[1]
    for number in range(len(starts) - 1):
        first_visitor = visitor_starts[number]
        end = visitor_starts[number + 1]
        if first_visitor == end:
            continue
        if dim >= LANES and starts[number + 1] - starts[number] <= _MAX_UNTILED_POINTS:
            _scan_untiled(queries, visitors[first_visitor:end], points, starts[number], starts[number + 1], keys)
            continue
        for first in range(starts[number], starts[number + 1], len(panel) // dim):
            count = min(len(panel) // dim, starts[number + 1] - first)
            n_tiles = -(-count // LANES)
            for p in range(n_tiles * LANES):
                base = p // LANES * LANES * dim + p % LANES
                for c in range(dim):  # NaN pads the last tile, and fails every comparison
                    panel[np.uint64(base + c * LANES)] = (
                        load_scalar(points, (first + p) * dim + c) if p < count else np.nan
                    )
            for tile in range(n_tiles, n_tiles + 3):
                store_vector(sums, tile * TILE, broadcast_scalar(np.nan, load_vector(sums, 0, TILE)))

            for v in range(first_visitor, end, QUERIES):
                prefetch_queries(queries, keys, k, visitors, v + QUERIES, min(v + 2 * QUERIES, end))
                for slot in range(QUERIES):
                    offsets[slot] = np.int64(load_scalar(visitors, min(v + slot, end - 1))) * dim
                rows = load_vector(offsets, 0, QUERIES)
                for tile in range(n_tiles):
                    total = broadcast_scalar(0, load_vector(sums, 0, TILE))
                    for c in range(dim):
                        disable_unrolling()
                        column = broadcast_to_tile(load_vector(panel, (tile * dim + c) * LANES, LANES))
                        total = add_squared_differences(total, column, gather_per_query(queries, c, rows, total))
                    store_vector(sums, tile * TILE, total)
                for slot in range(min(QUERIES, end - v)):
                    _insert_nearest(
                        sums, slot * LANES, n_tiles, first, keys, np.int64(load_scalar(visitors, v + slot)) * width, k
                    )


@inline
def _scan_untiled(queries: Array, visitors: Array, points: Array, start: int, stop: int, keys: Array) -> None:
    """Compare the ``visitors`` with the points from ``start`` to ``stop``, pair by pair."""
    for v in range(len(visitors)):
        query = np.int64(load_scalar(visitors, v))
        for point in range(start, stop):
            bits = np.float32(compute_squared_distance(queries, query, points, point)).view(np.int32)
            insert_key(keys, query * keys.shape[1], keys.shape[1], np.int64(bits) << 32 | point)


@inline
def estimate_kth_sum(sums: Array, lane: int, n_tiles: int, k: int) -> np.float32:
    """Return a value that at least ``k`` of one query's sums, and few more, do not exceed; infinity for a large ``k``.

    It is the k-th of the minima of 32 lanes. The sums begin at ``lane`` of each tile, and a tile of NaN follows them.
    """
    even = odd = broadcast_scalar(np.inf, load_vector(sums, 0, LANES))
    for tile in range(0, n_tiles, 2):
        disable_unrolling()
        even = select_minimum(load_vector(sums, tile * TILE + lane, LANES), even)
        odd = select_minimum(load_vector(sums, (tile + 1) * TILE + lane, LANES), odd)
    return lane_minimum(select_minimum(even, odd)) if k == 1 else select_kth_smallest(even, odd, k)  # type: ignore[no-any-return]


@inline
def _insert_nearest(sums: Array, lane: int, n_tiles: int, first: int, keys: Array, offset: int, k: int) -> None:
    """Insert one query's sums, which begin at ``lane`` of each tile, into its list of keys at ``offset``."""
    bound = np.float32(np.inf)
    if get_key_limit(keys, offset + k - 1, first) == bound:
        bound = estimate_kth_sum(sums, lane, n_tiles, k)
    for tile in range(0, n_tiles, 4):
        limit = get_key_limit(keys, offset + k - 1, first + tile * LANES)
        limits = broadcast_scalar(bound if bound < limit else limit, load_vector(sums, 0, LANES))
        hits = 0
        for step in range(4):
            hits |= compare_less_equal(load_vector(sums, (tile + step) * TILE + lane, LANES), limits) << step * LANES
        while hits:
            at = find_lowest_bit(hits)
            hits &= hits - 1
            bits = np.float32(load_scalar(sums, (tile + at // LANES) * TILE + lane + (at & LANES - 1))).view(np.int32)
            insert_key(keys, offset, keys.shape[1], np.int64(bits) << 32 | (first + tile * LANES + at))


@compile_kernel
def scan_postings(
    terms: tuple[Array, Array, Array],
    postings: tuple[Array, Array, Array],
    query_terms: Array,
    point_terms: Array,
    keys: Array,
    dots: Array,
) -> None:
    """Fill the lists of ``SPARSE_LANES`` queries at a time, which share the walk along a common column's postings.

    ``terms`` holds where each batch starts, its columns, and its queries' values there. ``query_terms`` is transposed
    and padded to whole batches. ``dots`` is zero before and after.
    """
    batch_starts, columns, values = terms
    posting_starts, posting_rows, posting_values = postings
    width = keys.shape[1]
    zero = broadcast_scalar(0, load_vector(dots, 0, SPARSE_LANES))
    for batch in range(len(batch_starts) - 1):
        for term in range(batch_starts[batch], batch_starts[batch + 1]):
            factors = load_vector(values, term * SPARSE_LANES, SPARSE_LANES)
            for at in range(posting_starts[columns[term]], posting_starts[columns[term] + 1]):
                offset = load_scalar(posting_rows, at) * SPARSE_LANES
                store_vector(
                    dots,
                    offset,
                    multiply_add(
                        broadcast_scalar(load_scalar(posting_values, at), zero),
                        factors,
                        load_vector(dots, offset, SPARSE_LANES),
                    ),
                )
        first = batch * SPARSE_LANES
        squares = load_vector(query_terms[0], first, SPARSE_LANES)
        shifts = load_vector(query_terms[1], first, SPARSE_LANES)
        limits = np.full(SPARSE_LANES, np.inf)
        for point in range(len(point_terms)):
            products = multiply_add(
                shifts,
                broadcast_scalar(-point_terms[point, 1], zero),
                load_vector(dots, point * SPARSE_LANES, SPARSE_LANES),
            )
            squared = multiply_add(
                broadcast_scalar(-2, zero),
                products,
                subtract_vectors(squares, broadcast_scalar(-point_terms[point, 0], zero)),
            )
            store_vector(dots, point * SPARSE_LANES, squared)
            hits = (
                compare_less_equal(squared, load_vector(limits, 0, SPARSE_LANES))
                & (1 << min(SPARSE_LANES, len(keys) - first)) - 1
            )
            while hits:
                lane = find_lowest_bit(hits)
                hits &= hits - 1
                value = dots[point * SPARSE_LANES + lane]
                key = np.int64(np.float32(value if value > 0 else 0.0).view(np.int32)) << 32 | point
                insert_key(keys, (first + lane) * width, width, key)
                limits[lane] = np.float64(get_key_limit(keys, (first + lane + 1) * width - 1, point)) * (1 + 2e-7)
            store_vector(dots, point * SPARSE_LANES, zero)


@compile_kernel
def count_shared(lists: Array, neighbors: Array, marks: Array, out: Array, start: int, stop: int) -> None:
    """``marks`` has a zero for every value in ``lists``, before and after."""
    k = lists.shape[1]
    m = neighbors.shape[1]
    for i in range(start, stop):
        for j in range(m):
            prefetch_element(lists, load_scalar(neighbors, min(i + 1, stop - 1) * m + j) * k)
        for at in range(k):
            marks[lists[i, at]] = 1
        for j in range(m):
            first = load_scalar(neighbors, i * m + j) * k
            shared = 0
            for at in range(first, first + k):
                shared += load_scalar(marks, load_scalar(lists, at))
            out[i, j] = shared
        for at in range(k):
            marks[lists[i, at]] = 0
