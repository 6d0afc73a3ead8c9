"""Scanning inverted lists in bytes, which is faster than in float32 if few points can get into the keys.

A point whose lower bound is above a query's limit is skipped, and the others are measured in float32, so none is lost.
Where a pair serves both its ends, the limit is the larger of the query's and the point's. Otherwise queries skip all
the points of a list that the triangle inequality excludes.
"""

import math
from typing import NamedTuple

import numpy as np

from spectral_gpu.backends.arrays import Array
from spectral_gpu.backends.cpu.jit import compile_kernel, inline
from spectral_gpu.backends.cpu.quantization import (
    MAX_DIM,
    Scratch,
    compute_bounds,
    measure_queries,
    quantize_panel,
    quantize_queries,
)
from spectral_gpu.backends.cpu.search import (
    KEY_BIAS,
    PANEL_POINTS,
    compute_squared_distance,
    estimate_kth_sum,
    get_key_limit,
    insert_key,
    insert_shared,
    prefetch_queries,
)
from spectral_gpu.backends.cpu.simd import (
    disable_unrolling,
    find_lowest_bit,
    has_feature,
    load_scalar,
    load_vector,
    prefetch_element,
    select_maximum,
    subtract_vectors,
)
from spectral_gpu.backends.cpu.tiles import (
    LANES,
    QUERIES,
    TILE,
    broadcast_to_tile,
    gather_per_query,
    store_less_equal_masks,
)

_MIN_FIRST_LIST_FLOATS = 2**14  # measured in 27 to 768 dimensions


def should_screen(dim: int, points_per_list: float, visits_per_list: float = np.inf, *, is_first: bool = False) -> bool:
    """Return whether screening in bytes is faster than scanning in float32.

    In a query's first list, its keys are empty and many points survive, so only a longer list repays the screen.
    """
    min_length = 96 if dim <= 128 else 48  # Insertions cost as much in any dimension, so wide points gain sooner.
    min_length = max(min_length, is_first * _MIN_FIRST_LIST_FLOATS // dim)
    return LANES <= dim <= MAX_DIM and points_per_list >= min_length and visits_per_list >= 16 and has_feature("avx2")


class ReverseLists(NamedTuple):
    """What ``screen_lists`` needs to update the points' lists too. Empty ``keys`` disable that."""

    keys: Array
    """The points' lists, of which the queries' may be a part."""
    query_rows: Array
    first_row: int
    """The global index of the first point."""
    locks: Array

    @classmethod
    def create_empty(cls) -> "ReverseLists":
        return cls(np.empty((0, 0), np.int64), np.empty(0, np.int32), 0, np.empty(0, np.uint8))


@inline
def _can_skip_panel(visitors: Array, v: int, end: int, keys: Array, k: int, radius: float, scratch: Scratch) -> bool:
    """Return whether the triangle inequality excludes every point within ``radius`` for all the measured queries."""
    for slot in range(min(QUERIES, end - v)):
        limit = get_key_limit(keys, load_scalar(visitors, v + slot) * keys.shape[1] + k - 1, -1)
        if not 0.99 * scratch.query_terms[slot] > (radius + math.sqrt(limit)) ** 2:
            return False
    return True


@inline
def _load_limits(visitors: Array, v: int, end: int, keys: Array, k: int, count: int, scratch: Scratch) -> bool:
    """Write the limits of the tile's queries to ``query_terms``. Return whether the pairs need a second pass.

    A query whose keys are not full has no limit. It gets one that admits a few more than ``k`` points, which fill them.
    """
    terms, is_provisional = scratch.query_terms, False
    for slot in range(QUERIES):
        terms[slot] = np.nan
        if v + slot < end:
            terms[slot] = get_key_limit(keys, load_scalar(visitors, v + slot) * keys.shape[1] + k - 1, -1)
            if terms[slot] == np.inf:
                terms[slot] = estimate_kth_sum(scratch.bounds, slot * LANES, -(-count // LANES), k)
                is_provisional |= terms[slot] < np.inf
            else:
                terms[slot] -= terms[QUERIES + slot]
    return is_provisional


@inline
def _find_survivors(count: int, scratch: Scratch) -> int:
    """Write the pairs of the tile's queries and ``count`` points whose bound is within a limit; return their number."""
    query_terms, offsets, _, _, bounds, point_limits, masks, mask_words, survivors = scratch[7:16]
    slots, like = load_vector(offsets, 0, QUERIES), load_vector(bounds, 0, TILE)
    query_limits, terms = (
        gather_per_query(query_terms, 0, slots, like),
        gather_per_query(query_terms, QUERIES, slots, like),
    )
    for p in range(0, count, LANES):
        disable_unrolling()
        limits = subtract_vectors(broadcast_to_tile(load_vector(point_limits, p, LANES)), terms)
        limits = select_maximum(limits, query_limits)
        store_less_equal_masks(masks, p // LANES * QUERIES, load_vector(bounds, p * QUERIES, TILE), limits)

    # Few words have more than two survivors, so two are written without a branch.
    n_survivors = 0
    for word in range(-(-count // LANES) * TILE // 64):
        bits = load_scalar(mask_words, word)
        while True:
            for _ in range(2):
                survivors[np.uint64(n_survivors)] = 64 * word + find_lowest_bit(bits | -(2**63))
                n_survivors += bits != 0
                bits &= bits - 1
            if not bits:
                break
    return n_survivors


@inline
def _append_candidate(candidates: Array, count: int, keys: Array, k: int, owner: int, key: int) -> int:
    """Append the pair (``owner``, ``key``) if the key beats the owner's k-th, without a branch. Return the count."""
    prefetch_element(keys, owner * keys.shape[1])
    candidates[np.uint64(2 * count)] = owner
    candidates[np.uint64(2 * count + 1)] = key
    return count + (key + KEY_BIAS < load_scalar(keys, owner * keys.shape[1] + k - 1))  # type: ignore[no-any-return]


@inline
def _insert_survivors(
    queries: Array,
    points: Array,
    visitors: Array,
    v: int,
    first: int,
    n_survivors: int,
    keys: Array,
    k: int,
    far: ReverseLists,
    scratch: Scratch,
) -> None:
    """Measure the survivors among the ``visitors`` from ``v`` on and the points from ``first`` on, and insert them."""
    bounds, point_limits, _, _, survivors, near_candidates, far_candidates = scratch[11:]
    far_keys, query_rows, first_row, locks = far
    width = keys.shape[1]
    n_near = n_far = 0
    for survivor in range(n_survivors):
        at = np.int64(load_scalar(survivors, survivor))
        bounds[np.uint64(at)] = np.nan
        query = np.int64(load_scalar(visitors, v + (at & TILE - 1) // LANES))
        point = first + at // TILE * LANES + (at & LANES - 1)
        squared = np.float32(compute_squared_distance(queries, query, points, point))
        high = np.int64(squared.view(np.int32)) << 32
        if len(far_keys):
            n_near = _append_candidate(near_candidates, n_near, keys, k, query, high | first_row + point)
            n_far = _append_candidate(far_candidates, n_far, far_keys, k, point, high | load_scalar(query_rows, query))
        else:
            insert_key(keys, query * width, width, high | point)
    for candidate in range(0, 2 * n_near, 2):
        query = load_scalar(near_candidates, candidate)
        insert_shared(keys, query, load_scalar(near_candidates, candidate + 1), locks, load_scalar(query_rows, query))
    for candidate in range(0, 2 * n_far, 2):
        point = load_scalar(far_candidates, candidate)
        insert_shared(far_keys, point, load_scalar(far_candidates, candidate + 1), locks, first_row + point)
        point_limits[np.uint64(point - first)] = get_key_limit(far_keys, point * width + k - 1, -1)


@compile_kernel
def screen_lists(
    queries: Array,
    points: Array,
    starts: Array,
    visitor_starts: Array,
    visitors: Array,
    keys: Array,
    k: int,
    far: ReverseLists,
    scratch: Scratch,
) -> None:
    """Update ``keys`` as ``scan_lists`` does, skipping the points that the quantized bound excludes."""
    for number in range(len(starts) - 1):
        first_visitor = visitor_starts[number]
        end = visitor_starts[number + 1]
        if first_visitor == end:
            continue
        for first in range(starts[number], starts[number + 1], PANEL_POINTS):
            count = min(PANEL_POINTS, starts[number + 1] - first)
            radius = quantize_panel(points, first, count, scratch)
            scratch.bounds[-(-count // LANES) * TILE :][:TILE] = np.nan
            for p in range(count if len(far.keys) else 0):
                scratch.point_limits[p] = get_key_limit(far.keys, (first + p) * keys.shape[1] + k - 1, -1)
            for v in range(first_visitor, end, QUERIES):
                prefetch_queries(queries, keys, k, visitors, v + QUERIES, min(v + 2 * QUERIES, end))
                measure_queries(queries, visitors, v, end, scratch)
                if not len(far.keys) and _can_skip_panel(visitors, v, end, keys, k, radius, scratch):
                    continue
                quantize_queries(queries, visitors, v, end, scratch)
                compute_bounds(count, scratch)
                is_provisional = True
                while is_provisional:
                    is_provisional = _load_limits(visitors, v, end, keys, k, count, scratch)
                    n_survivors = _find_survivors(count, scratch)
                    _insert_survivors(queries, points, visitors, v, first, n_survivors, keys, k, far, scratch)
