"""Choosing the pairs of adjacent groups that may merge, and describing each pair to the merge model.

In a pair (a, b), a is the group of smaller mass. The kernels write positive quantities, whose logarithms are the
features, so that the model's first layer can form any ratio of them. The small terms that are added to the quantities
only keep the logarithms finite; the model is fitted with them.
"""

import math
from typing import NamedTuple

import numpy as np

from spectral_gpu.assign import group_graph as columns
from spectral_gpu.assign.group_graph import CENTER_LANES, GroupGraph, sort_by_label
from spectral_gpu.backends.arrays import Array
from spectral_gpu.backends.cpu.jit import compile_kernel, inline, inline_fastmath
from spectral_gpu.backends.cpu.simd import (
    broadcast_scalar,
    disable_unrolling,
    lane_sum,
    load_scalar,
    load_vector,
    multiply_add,
    store_vector,
    subtract_vectors,
)

GROUP_FEATURES = 14
BORDER_FEATURES = 14
AXIS_FEATURES = 11
PAIR_FEATURES = 2 * (GROUP_FEATURES + AXIS_FEATURES) + BORDER_FEATURES
MAX_PROJECTED_MEMBERS = 64
EPSILON = 0.003


class Pairs(NamedTuple):
    smaller: np.ndarray
    larger: np.ndarray
    cuts: np.ndarray
    overlaps: np.ndarray
    """From 0 to about 1: the variance of the two groups' points, relative to the squared distance of their centers."""
    features: np.ndarray
    external_weights: np.ndarray
    """For each group, the weight of its edges to all others."""


def describe_pairs(graph: GroupGraph, candidate_count: int, *, any_size: bool = False) -> Pairs:
    """Pair each group with up to ``candidate_count`` of its larger neighbors: those of the strongest edges.

    With ``any_size``, a group that is in no such pair is also paired with its strongest neighbor.
    """
    count, table = graph.count, graph.table
    adjacency = graph.indptr, graph.indices, graph.borders
    selected, strongest = np.empty((2, count * candidate_count), np.int64), np.empty((count, 2), np.int64)
    of_groups, external_weights = np.empty((count, GROUP_FEATURES), np.float32), np.empty(count)
    pair_count = _select_candidates(table, *adjacency, selected, np.empty(candidate_count))
    smaller, entries = selected[0, :pair_count], selected[1, :pair_count]
    _describe_groups(table, *adjacency, strongest, external_weights, of_groups)
    if any_size:
        smaller, entries = _pair_remaining_groups(graph, smaller, entries, strongest[:, 0])
    larger, thirds = graph.indices.take(entries).astype(np.int64), np.empty(len(entries), np.int64)

    features = np.empty((len(entries), PAIR_FEATURES), np.float32)
    centers = np.empty((count, graph.member_centers.shape[1]), np.float32)
    _gather_groups(table, of_groups, smaller, larger, centers, features)
    first = 2 * GROUP_FEATURES
    _describe_borders(table, *adjacency, smaller, entries, strongest, np.zeros(count), thirds, features, first)
    members = *sort_by_label(graph.groups), graph.member_masses, graph.member_centers
    scratch = np.empty(centers.shape[1], np.float32), np.empty((2, 2 * MAX_PROJECTED_MEMBERS))
    first += BORDER_FEATURES
    for start, stop in (0, graph.vector_count), (graph.vector_count, centers.shape[1]):
        _describe_axes(smaller, larger, thirds, centers, *members, start, stop, *scratch, features, first)
        first += AXIS_FEATURES
    cuts, overlaps = np.empty(len(entries)), np.empty(len(entries))
    _measure_overlaps(graph.borders, entries, features, cuts, overlaps)
    return Pairs(smaller, larger, cuts, overlaps, np.log(features, out=features), external_weights)


@compile_kernel
def _gather_groups(table: Array, of_groups: Array, smaller: Array, larger: Array, centers: Array, out: Array) -> None:
    """Write the ``centers`` of the groups, and copy the features of each pair's two groups to ``out``."""
    for a in range(len(table)):
        inverse = 1 / table[a, columns.MASS]
        for column in range(centers.shape[1]):
            centers[a, column] = load_scalar(table, a * table.shape[1] + columns.COORDINATES + column) * inverse
    for pair in range(len(smaller)):
        a, b = smaller[pair], larger[pair]
        for column in range(GROUP_FEATURES):
            out[pair, column], out[pair, GROUP_FEATURES + column] = of_groups[a, column], of_groups[b, column]


@compile_kernel
def _measure_overlaps(borders: Array, entries: Array, features: Array, cuts: Array, overlaps: Array) -> None:
    first = PAIR_FEATURES - AXIS_FEATURES + 4  # the total variances of the points of a and of b
    for pair in range(len(entries)):
        variance = np.float64(features[pair, first]) + features[pair, first + 1]
        # The proximity of the nearest members ranks groups of one member, whose variance is 0, and distant groups.
        proximity = math.sqrt(math.sqrt(borders[entries[pair], columns.MAX_PROXIMITY]))
        overlaps[pair] = variance / (1 + variance) + 0.1 * proximity
        cuts[pair] = borders[entries[pair], columns.CUT]


def _pair_remaining_groups(
    graph: GroupGraph, smaller: np.ndarray, entries: np.ndarray, strongest: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Append a pair for each group that has none. It is larger than all its neighbors, or it would have chosen one."""
    remaining = np.setdiff1d(np.arange(graph.count), np.concatenate([smaller, graph.indices[entries]]))
    neighbors = graph.indices[strongest[remaining]]
    rows = (graph.indices[graph.indptr[a] : graph.indptr[a + 1]] for a in neighbors)
    offsets = np.array([(row == b).argmax() for row, b in zip(rows, remaining, strict=True)], np.int64)
    return np.concatenate([smaller, neighbors]), np.concatenate([entries, graph.indptr[neighbors] + offsets])


@compile_kernel
def _select_candidates(
    table: Array, indptr: Array, indices: Array, borders: Array, selected: Array, scores: Array
) -> int:
    """Select each group's larger neighbors of the highest cut / √volume, in descending order, and return the total.

    The first row of ``selected`` gets the groups, and the second the entries of their neighbors.
    """
    width, end = len(scores), 0
    for a in range(len(table)):
        filled = 0
        for entry in range(indptr[a], indptr[a + 1]):
            b = indices[entry]
            if table[b, columns.MASS] < table[a, columns.MASS] or (
                table[b, columns.MASS] == table[a, columns.MASS] and b < a
            ):
                continue
            cut = borders[entry, columns.CUT] + 1e-20 * borders[entry, columns.MAX_PROXIMITY]
            score = cut * cut / (table[b, columns.VOLUME] + EPSILON)
            if filled == width and score <= scores[width - 1]:
                continue
            rank = min(filled, width - 1)
            filled = rank + 1
            while rank > 0 and scores[rank - 1] < score:
                scores[rank], selected[1, end + rank] = scores[rank - 1], selected[1, end + rank - 1]
                rank -= 1
            scores[rank], selected[1, end + rank] = score, entry
        for rank in range(filled):
            selected[0, end + rank] = a
        end += filled
    return end


@inline
def _compress(value: float) -> float:
    """Return exp(arcsinh(value)), for a signed quantity."""
    value = min(max(value, -50.0), 50.0)
    return value + math.sqrt(value * value + 1)


@compile_kernel
def _describe_groups(
    table: Array, indptr: Array, indices: Array, borders: Array, strongest: Array, external_weights: Array, out: Array
) -> None:
    """Also write the entries of each group's two heaviest edges to ``strongest``."""
    for a in range(len(table)):
        external = squares = heaviest = second = 0.0
        strongest[a, 0] = strongest[a, 1] = -1
        for entry in range(indptr[a], indptr[a + 1]):
            cut = borders[entry, columns.CUT]
            external += cut
            squares += cut * cut
            if cut > heaviest:
                strongest[a, 0], strongest[a, 1], heaviest, second = entry, strongest[a, 0], cut, heaviest
            elif cut > second:
                strongest[a, 1], second = entry, cut
        external_weights[a] = external
        mass, nodes, volume = table[a, columns.MASS], table[a, columns.NODES], table[a, columns.VOLUME] + EPSILON
        log_radius, members = table[a, columns.LOG_RADIUS] / mass, table[a, columns.MEMBERS]
        out[a, 0] = nodes
        out[a, 1] = mass / nodes
        out[a, 2] = volume / nodes
        out[a, 3] = table[a, columns.EDGES] / nodes + 1
        out[a, 4] = members
        out[a, 5] = external + EPSILON
        out[a, 6] = max(1 - external / volume, 0.0) + 0.03
        out[a, 7] = (external * external + EPSILON**2) / (squares + EPSILON**2)
        out[a, 8] = table[a, columns.MAX_INTERNAL_CUT] + 0.1
        out[a, 9] = table[a, columns.MEMBER_CUT] / volume + EPSILON
        out[a, 10] = math.exp(table[a, columns.MEMBER_LOG_NEIGHBORS] / members)
        out[a, 11] = math.exp(min(max(log_radius, -5.0), 5.0))
        out[a, 12] = max(table[a, columns.SQUARED_LOG_RADIUS] / mass - log_radius * log_radius, 0.0) + EPSILON**2 * 100
        out[a, 13] = min(table[a, columns.SCATTER] / mass * math.exp(-2 * log_radius), 1e4) + 0.1


@compile_kernel
def _describe_borders(
    table: Array,
    indptr: Array,
    indices: Array,
    borders: Array,
    smaller: Array,
    entries: Array,
    strongest: Array,
    cuts_of_a: Array,
    thirds: Array,
    out: Array,
    first: int,
) -> None:
    """Also write to ``thirds`` the strongest neighbor of a other than b, or b itself. ``cuts_of_a`` starts as zeros."""
    for pair in range(len(entries)):
        a, entry = smaller[pair], entries[pair]
        b, cut = indices[entry], borders[entry, columns.CUT]
        for other in range(indptr[a], indptr[a + 1]):
            cuts_of_a[indices[other]] = borders[other, columns.CUT]
        shared = 0.0
        for other in range(indptr[b], indptr[b + 1]):
            c = indices[other]
            shared += cuts_of_a[c] * borders[other, columns.CUT] / (table[c, columns.VOLUME] + 1e-30)
        for other in range(indptr[a], indptr[a + 1]):
            cuts_of_a[indices[other]] = 0
        rival_a = strongest[a, int(strongest[a, 0] == entry)]
        rival_b = strongest[b, int(indices[strongest[b, 0]] == a)]
        thirds[pair] = b if rival_a < 0 else indices[rival_a]
        out[pair, first] = cut + EPSILON
        out[pair, first + 1] = (cut * cut + 1e-12) / (borders[entry, columns.SQUARED_CUTS] + 1e-12)
        out[pair, first + 2] = shared + EPSILON
        out[pair, first + 3] = borders[entry, columns.MAX_PROXIMITY] + 1e-4
        out[pair, first + 4] = (0.0 if rival_a < 0 else borders[rival_a, columns.CUT]) + EPSILON
        out[pair, first + 5] = (0.0 if rival_b < 0 else borders[rival_b, columns.CUT]) + EPSILON
        out[pair, first + 6] = table[thirds[pair], columns.NODES]
        out[pair, first + 7] = _compress(
            4 * borders[entry, columns.CUT_LOG_RADIUS] / cut - 4 * table[a, columns.LOG_RADIUS] / table[a, columns.MASS]
        )
        border, saddle = borders[entry, columns.CUT_LOG_DENSITY] / cut, borders[entry, columns.SADDLE_LOG_DENSITY]
        for side in range(2):
            group = b if side else a
            mean = table[group, columns.LOG_DENSITY] / table[group, columns.MASS]
            out[pair, first + 8 + side] = _compress(3 * (mean - border))
            out[pair, first + 10 + side] = _compress(3 * (mean - saddle))
            out[pair, first + 12 + side] = _compress(3 * (table[group, columns.MAX_LOG_DENSITY] - saddle))


@inline
def project_offset(
    points: Array, row: int, centers: Array, group: int, axis: Array, start: int, stop: int
) -> tuple[float, float]:
    """Return d · axis and |d|² in columns [start, stop), where d is ``points[row] - centers[group]``."""
    along = squared = broadcast_scalar(0, load_vector(axis, 0, CENTER_LANES))
    for column in range(start, stop, CENTER_LANES):
        disable_unrolling()
        offset = subtract_vectors(
            load_vector(points, row * points.shape[1] + column, CENTER_LANES),
            load_vector(centers, group * points.shape[1] + column, CENTER_LANES),
        )
        along = multiply_add(offset, load_vector(axis, column, CENTER_LANES), along)
        squared = multiply_add(offset, offset, squared)
    return np.float64(lane_sum(along)), np.float64(lane_sum(squared))


@compile_kernel
def _describe_axes(
    smaller: Array,
    larger: Array,
    thirds: Array,
    centers: Array,
    member_starts: Array,
    members: Array,
    member_masses: Array,
    member_centers: Array,
    start: int,
    stop: int,
    axis: Array,
    projected: Array,
    out: Array,
    first: int,
) -> None:
    """Describe the members of a and b along the axis from a's center (at 0) to b's (at 1), in columns [start, stop)."""
    for pair in range(len(smaller)):
        a, b = smaller[pair], larger[pair]
        for column in range(start, stop, CENTER_LANES):
            disable_unrolling()
            end = load_vector(centers, b * len(axis) + column, CENTER_LANES)
            store_vector(
                axis, column, subtract_vectors(end, load_vector(centers, a * len(axis) + column, CENTER_LANES))
            )
        distance = project_offset(centers, b, centers, a, axis, start, stop)[1] + 1e-6
        along, squared = project_offset(centers, thirds[pair], centers, a, axis, start, stop)
        out[pair, first] = min(distance, 1e6) + 1e-4
        out[pair, first + 1] = math.exp(along / math.sqrt((squared + 1e-6) * distance))
        count, inverse = 0, 1 / distance
        for side in range(2):
            group = b if side else a
            step = (member_starts[group + 1] - member_starts[group] - 1) // MAX_PROJECTED_MEMBERS + 1
            mass = variance = third_moment = total_variance = 0.0
            for index in range(member_starts[group], member_starts[group + 1], step):
                weight = member_masses[members[index]]
                along, squared = project_offset(member_centers, members[index], centers, group, axis, start, stop)
                along *= inverse
                projected[0, count], projected[1, count] = along + side, weight * step
                count += 1
                mass += weight
                variance += weight * along * along
                third_moment += weight * along * along * along
                total_variance += weight * squared * inverse
            variance = variance / mass + 1e-3
            out[pair, first + 2 + side] = min(variance, 100.0)
            out[pair, first + 4 + side] = min(total_variance / mass, 1e3) + 1e-3
            out[pair, first + 6 + side] = _compress(third_moment / mass / (variance * math.sqrt(variance)))
        at_a, near_a, between, near_b, at_b = _estimate_densities(projected, count)
        lowest = min(near_a, between, near_b)
        out[pair, first + 8] = lowest / at_a
        out[pair, first + 9] = lowest / at_b
        out[pair, first + 10] = lowest / between


@inline_fastmath
def _estimate_densities(projected: Array, count: int) -> tuple[float, float, float, float, float]:
    """Return the smoothed mass of ``count`` projected members at five even steps from a's center to b's."""
    at_a = at_b = near_a = between = near_b = 1e-30
    for index in range(count):
        position, weight = projected[0, index], projected[1, index]
        at_a += _weigh_offset(weight, position)
        near_a += _weigh_offset(weight, position - 0.25)
        between += _weigh_offset(weight, position - 0.5)
        near_b += _weigh_offset(weight, position - 0.75)
        at_b += _weigh_offset(weight, position - 1)
    return at_a, near_a, between, near_b, at_b


@inline
def _weigh_offset(weight: float, offset: float) -> float:
    """Return ``weight`` times a smoothing kernel whose standard deviation is about a tenth of the axis."""
    root = 1 + 16 * offset * offset
    return weight / (root * root * root * root)
