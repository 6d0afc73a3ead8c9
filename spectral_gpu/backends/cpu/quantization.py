"""Rounding rows to bytes, and the lower bounds on distances that follow from the bytes.

A point or a query, taken from a center in the list, is rounded to x = s x̂ + e with x̂ in bytes. For any a > 0,

    ‖q - p‖² ≥ Σ over x in (q, p) of [(1 - a) ‖x‖² - (1 + 1 / a) ‖e‖²]  -  2 s_q s_p q̂·p̂.

A wide row is rounded in segments, each with its own s, and the bound is the sum of theirs.

Rows are read 16 coordinates at a time. The last read overlaps the one before, and weights of 0 cancel the overlap.
"""

import math
from typing import NamedTuple

import numpy as np

from spectral_gpu.backends.arrays import Array
from spectral_gpu.backends.cpu.arguments import allocate_aligned
from spectral_gpu.backends.cpu.jit import inline
from spectral_gpu.backends.cpu.search import (
    PANEL_POINTS,
)
from spectral_gpu.backends.cpu.simd import (
    broadcast_scalar,
    disable_unrolling,
    lane_maximum,
    lane_sum,
    load_scalar,
    load_vector,
    multiply_add,
    multiply_vectors,
    select_maximum,
    store_vector,
    subtract_vectors,
)
from spectral_gpu.backends.cpu.tiles import (
    HAS_VNNI,
    LANES,
    QUERIES,
    TILE,
    add_byte_products,
    broadcast_to_tile,
    convert_byte_sums,
    gather_per_query,
    store_low_bytes,
)

# VNNI sums bytes in int32. AVX2 sums them in int16, which must hold two products with an unsigned byte, and the inner
# product of two rounded segments; past 128 coordinates, segments that short are too coarse.
MAX_DIM = 2**14
_LARGEST_BYTE, _LENGTH, _SUM_BITS, _SEGMENT = (127.0, np.inf, -1, MAX_DIM) if HAS_VNNI else (63.0, 174.0, 0xFFFF, 128)
_SLACK = 1 / _LARGEST_BYTE  # the a of the bound: about the fraction of a vector that rounding changes
_ROUNDER = 1.5 * 2**23  # in a float32 sum with this, the low bits are the nearest integer


class Scratch(NamedTuple):
    """The scratch memory that ``screen_lists`` needs. Each array of words is a view of the one before it."""

    center: Array
    weights: Array
    """1 for each coordinate that a read of 16 is the first to cover, else 0."""
    segments: Array
    """The first coordinate of each segment, and then the dimension."""
    steps: Array
    """For each segment, the s of each query of a tile."""
    totals: Array
    """For each segment, Σ x̂ of the last point that was rounded."""
    codes: Array
    """The bytes of a tile's queries."""
    code_words: Array
    query_terms: Array
    """Each query's limit less its term of the bound, and then that term."""
    offsets: Array
    """Where each query of a tile is in ``query_terms``, and then in ``code_words``."""
    panel: Array
    """For each 16 points and each segment: sums that cancel the offset of the queries' bytes, and then each word."""
    point_terms: Array
    """Each point's term of the bound, and then its -2 s in each segment."""
    bounds: Array
    """A tile for each 16 points, without the queries' terms; NaN for a pair that has been measured."""
    point_limits: Array
    masks: Array
    mask_words: Array
    survivors: Array
    near_candidates: Array
    far_candidates: Array
    """The survivors that go to their queries, and those that go to their points."""

    @classmethod
    def allocate_buffers(cls, dim: int) -> "Scratch":
        n_words = -(-dim // 4)
        n_reads, n_segments = -(-dim // LANES), -(-dim // _SEGMENT)
        weights = np.ones(dim + -dim % LANES, np.float32)
        weights[len(weights) - LANES :][: -dim % LANES] = 0
        codes = np.zeros(QUERIES * 4 * n_words, np.uint8)
        masks = np.zeros(PANEL_POINTS // LANES * QUERIES, np.uint16)
        return cls(
            center=np.zeros(dim, np.float32),
            weights=weights,
            # Even lengths keep the overlap of the last read inside the last segment.
            segments=np.minimum(np.arange(n_segments + 1) * n_reads // n_segments * LANES, dim),
            steps=np.zeros(n_segments * QUERIES, np.float32),
            totals=np.zeros(n_segments, np.float32),
            codes=codes,
            code_words=codes.view(np.int32),
            query_terms=np.zeros(2 * QUERIES, np.float32),
            offsets=np.outer([1, n_words], np.arange(QUERIES)),
            panel=allocate_aligned((PANEL_POINTS * (n_words + n_segments),), np.int32),
            point_terms=allocate_aligned(((1 + n_segments) * PANEL_POINTS,), np.float32),
            bounds=allocate_aligned((PANEL_POINTS * QUERIES + TILE,), np.float32),
            point_limits=np.full(PANEL_POINTS, -np.inf, np.float32),
            masks=masks,
            mask_words=masks.view(np.int64),
            survivors=np.empty(PANEL_POINTS * QUERIES + 2, np.int32),
            near_candidates=np.empty(2 * PANEL_POINTS * QUERIES, np.int64),
            far_candidates=np.empty(2 * PANEL_POINTS * QUERIES, np.int64),
        )


@inline
def _choose_steps(rows: Array, row: int, slot: int, scratch: Scratch) -> np.float32:
    """Write the s of each segment of a row to its ``slot`` of ``scratch.steps``, and return ‖x‖²."""
    center, weights, segments, steps = scratch[:4]
    dim = len(center)
    total = np.float32(0)
    for segment in range(len(segments) - 1):
        square = largest = broadcast_scalar(0, load_vector(center, 0, LANES))
        for read in range(load_scalar(segments, segment), load_scalar(segments, segment + 1), LANES):
            disable_unrolling()
            c = min(read, dim - LANES)
            x = subtract_vectors(load_vector(rows, row * dim + c, LANES), load_vector(center, c, LANES))
            squares = multiply_vectors(x, x)
            square = multiply_add(squares, load_vector(weights, read, LANES), square)
            largest = select_maximum(squares, largest)
        length = lane_sum(square)
        squared_step = max(length * _LENGTH**-2, lane_maximum(largest) * _LARGEST_BYTE**-2, 1e-40)
        steps[np.uint64(segment * QUERIES + slot)] = np.sqrt(squared_step)
        total += length
    return total


@inline
def _quantize_row(rows: Array, row: int, slot: int, offset: float, length: float, scratch: Scratch) -> np.float32:
    """Write ``offset`` + x̂ to a ``slot`` of ``scratch.codes``, and return the row's term of the bound.

    ``length`` is the result of ``_choose_steps``. With an ``offset`` of 0, also write ``scratch.totals``.
    """
    center, weights, segments, steps, totals, codes = scratch[:6]
    dim = len(center)
    first = len(codes) // QUERIES * slot
    zero = broadcast_scalar(0, load_vector(center, 0, LANES))
    rounder = broadcast_scalar(_ROUNDER + offset, zero)
    squared_error = 0.0
    for segment in range(len(segments) - 1):
        step = load_scalar(steps, segment * QUERIES + slot)
        factor = broadcast_scalar(np.float32(1) / step, zero)
        error = total = zero
        for read in range(load_scalar(segments, segment), load_scalar(segments, segment + 1), LANES):
            disable_unrolling()
            c = min(read, dim - LANES)
            weight = load_vector(weights, read, LANES)
            exact = multiply_vectors(
                subtract_vectors(load_vector(rows, row * dim + c, LANES), load_vector(center, c, LANES)), factor
            )
            shifted = multiply_add(exact, broadcast_scalar(1, zero), rounder)
            store_low_bytes(codes, first + c, shifted)
            rounded = subtract_vectors(shifted, rounder)
            miss = subtract_vectors(exact, rounded)
            error = multiply_add(multiply_vectors(miss, weight), miss, error)
            total = multiply_add(rounded, weight, total)
        squared_error += np.float64(lane_sum(error)) * step * step
        if offset == 0:
            totals[np.uint64(segment)] = lane_sum(total)
    return np.float32((1 - _SLACK - 1e-4) * length - (1 + 1 / _SLACK) * squared_error)


@inline
def quantize_panel(points: Array, first: int, count: int, scratch: Scratch) -> float:
    """Choose a center for ``count`` points from ``first`` on, and fill ``panel`` and ``point_terms`` with them.

    Return the largest distance from the center to a point.
    """
    center, _, segments, steps, totals, _, code_words, _, _, panel, point_terms = scratch[:11]
    dim = len(center)
    n_columns = len(panel) // PANEL_POINTS
    for c in range(dim):
        center[c] = 0
    n_sampled = min(count, 16)
    for sampled in range(n_sampled):
        row = first + sampled * count // n_sampled
        for c in range(dim):
            center[c] += load_scalar(points, row * dim + c) * np.float32(1 / n_sampled)
    largest = 0.0
    for p in range(count + -count % LANES):
        row = first + min(p, count - 1)
        length = _choose_steps(points, row, 0, scratch)
        term, largest = _quantize_row(points, row, 0, 0.0, length, scratch), max(largest, np.float64(length))
        point_terms[p] = term if p < count else np.nan
        for segment in range(len(totals)):
            point_terms[(segment + 1) * PANEL_POINTS + p] = -2 * steps[segment * QUERIES]
            base = (p // LANES * n_columns + segment) * LANES + p % LANES
            panel[base + segments[segment] // 4 * LANES] = np.int64(-128 * totals[segment]) & _SUM_BITS
            for word in range(segments[segment] // 4, (segments[segment + 1] + 3) // 4):
                panel[np.uint64(base + (word + 1) * LANES)] = load_scalar(code_words, word)
    return math.sqrt(largest)


@inline
def measure_queries(queries: Array, visitors: Array, v: int, end: int, scratch: Scratch) -> None:
    """Fill ``steps``, and ``query_terms`` with ‖x‖², for the tile of ``visitors`` from ``v`` on, up to ``end``."""
    for slot in range(QUERIES):
        query = np.int64(load_scalar(visitors, min(v + slot, end - 1)))
        scratch.query_terms[slot] = _choose_steps(queries, query, slot, scratch)


@inline
def quantize_queries(queries: Array, visitors: Array, v: int, end: int, scratch: Scratch) -> None:
    """Fill ``codes`` and the terms in ``query_terms`` with the measured queries."""
    terms = scratch.query_terms
    for slot in range(QUERIES):
        query = np.int64(load_scalar(visitors, min(v + slot, end - 1)))
        terms[QUERIES + slot] = _quantize_row(queries, query, slot, 128.0, terms[slot], scratch)


@inline
def compute_bounds(count: int, scratch: Scratch) -> None:
    """Fill ``bounds`` for the tile's queries and the first ``count`` points of the panel."""
    _, _, segments, steps, _, _, code_words, _, offsets, panel, point_terms, bounds = scratch[:12]
    slots, code_starts = load_vector(offsets, 0, QUERIES), load_vector(offsets, QUERIES, QUERIES)
    n_columns = len(panel) // PANEL_POINTS
    for segment in range(len(segments) - 1):
        first_word, end_word = load_scalar(segments, segment) >> 2, load_scalar(segments, segment + 1) + 3 >> 2
        for p in range(0, count, LANES):
            base = p * n_columns + segment * LANES
            sums = broadcast_to_tile(load_vector(panel, base + first_word * LANES, LANES))
            for word in range(first_word, end_word):
                disable_unrolling()
                column = broadcast_to_tile(load_vector(panel, base + (word + 1) * LANES, LANES))
                sums = add_byte_products(sums, gather_per_query(code_words, word, code_starts, sums), column)
            point_steps = broadcast_to_tile(load_vector(point_terms, (segment + 1) * PANEL_POINTS + p, LANES))
            products = multiply_vectors(convert_byte_sums(sums), point_steps)
            query_steps = gather_per_query(steps, segment * QUERIES, slots, products)
            if segment:
                total = multiply_add(products, query_steps, load_vector(bounds, p * QUERIES, TILE))
            else:
                total = multiply_add(products, query_steps, broadcast_to_tile(load_vector(point_terms, p, LANES)))
            store_vector(bounds, p * QUERIES, total)
