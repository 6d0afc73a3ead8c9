"""The graph between groups of nodes, on the host, with the statistics from which merge features are computed."""

from dataclasses import dataclass, replace

import numpy as np

from spectral_gpu.backends.arrays import Array
from spectral_gpu.backends.cpu.jit import compile_kernel
from spectral_gpu.backends.cpu.search import group_by_label
from spectral_gpu.backends.cpu.simd import load_scalar

# The columns of GroupGraph.table. Those before COORDINATES, except the two maxima, are sums over a group.
MAX_INTERNAL_CUT, MAX_LOG_DENSITY = range(2)
MASS, NODES, VOLUME, EDGES = range(2, 6)
LOG_DENSITY, LOG_RADIUS, SQUARED_LOG_RADIUS, SCATTER = range(6, 10)  # each weighted by mass
MEMBERS, MEMBER_CUT, MEMBER_LOG_NEIGHBORS, COORDINATES = range(10, 14)

# The columns of GroupGraph.borders: two maxima and four sums over the edges between the microclusters of two groups.
SADDLE_LOG_DENSITY, MAX_PROXIMITY = range(2)
CUT, CUT_LOG_DENSITY, CUT_LOG_RADIUS, SQUARED_CUTS = range(2, 6)

MAXIMUM_COUNT = 2
CENTER_LANES = 8  # The kernels read this many coordinates at a time.

LINK_WEIGHT = 1e-30  # of the links: edges that are added to make two groups candidates for a merge
MIN_EDGE_WEIGHT = 1e-24  # of all other edges


@dataclass(frozen=True)
class GroupGraph:
    """A connected graph. Weights are in units of the mean degree, and lengths in units of the typical radius.

    A node's *radius* is the distance to its last neighbor. A group's *members* are its microclusters.
    """

    table: np.ndarray
    """A row for each group. From column COORDINATES on, it holds the mass-weighted sums of ``member_centers``."""
    indptr: np.ndarray
    indices: np.ndarray
    borders: np.ndarray
    """A row for each entry of ``indices``."""
    groups: np.ndarray
    """The group of each microcluster."""
    member_masses: np.ndarray
    member_centers: np.ndarray
    """The float32 center of each microcluster: ``vector_count`` spectral coordinates, then those of the points.

    Zeros pad each kind to a multiple of CENTER_LANES.
    """
    vector_count: int
    context: np.ndarray
    """The features of the whole graph, which all pairs share."""
    is_high_dimensional: bool
    """Whether the points have more than about three intrinsic dimensions or, without points, the graph has hubs."""

    @property
    def count(self) -> int:
        return len(self.table)

    def contract_groups(self, labels: np.ndarray) -> "GroupGraph":
        """Return the graph in which the groups with equal ``labels`` are one."""
        starts, order = sort_by_label(labels)
        count = len(starts) - 1
        table, indptr = np.empty((count, self.table.shape[1])), np.zeros(count + 1, np.int64)
        indices, borders = np.empty_like(self.indices), np.empty_like(self.borders)
        source = self.table, self.indptr, self.indices, self.borders
        _contract_groups(*source, labels, starts, order, np.full(count, -1), table, indptr, indices, borders)
        end = indptr[-1]
        return replace(
            self, table=table, indptr=indptr, indices=indices[:end], borders=borders[:end], groups=labels[self.groups]
        )


def sort_by_label(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return ``starts`` and ``order``, such that ``order[starts[c]:starts[c + 1]]`` are the items with label c.

    Every label must be below ``len(labels)``.
    """
    starts, order = np.zeros(len(labels) + 2, np.int64), np.empty(len(labels), np.int32)
    group_by_label(labels.reshape(-1, 1), starts, order)
    return starts[: starts.searchsorted(len(labels)) + 1], order


@compile_kernel
def _contract_groups(
    table: Array,
    indptr: Array,
    indices: Array,
    borders: Array,
    labels: Array,
    starts: Array,
    order: Array,
    entry_of: Array,
    new_table: Array,
    new_indptr: Array,
    new_indices: Array,
    new_borders: Array,
) -> None:
    """``entry_of`` starts as -1, and holds the last entry that was written for each new column."""
    end = 0
    for group in range(len(new_table)):
        for index in range(starts[group], starts[group + 1]):
            part = order[index]
            for column in range(table.shape[1]):
                value = table[part, column]
                if index > starts[group]:
                    total = new_table[group, column]
                    value = max(value, total) if column < MAXIMUM_COUNT else value + total
                new_table[group, column] = value
            for entry in range(indptr[part], indptr[part + 1]):
                other = load_scalar(labels, load_scalar(indices, entry))
                target = load_scalar(entry_of, other)
                if other == group:
                    new_table[group, MAX_INTERNAL_CUT] = max(new_table[group, MAX_INTERNAL_CUT], borders[entry, CUT])
                elif target < new_indptr[group]:
                    entry_of[other] = end
                    new_indices[end] = other
                    for column in range(SQUARED_CUTS + 1):
                        new_borders[end, column] = borders[entry, column]
                    end += 1
                else:
                    for column in range(MAXIMUM_COUNT):
                        new_borders[target, column] = max(new_borders[target, column], borders[entry, column])
                    for column in range(MAXIMUM_COUNT, SQUARED_CUTS + 1):
                        new_borders[target, column] += borders[entry, column]
        new_indptr[group + 1] = end
