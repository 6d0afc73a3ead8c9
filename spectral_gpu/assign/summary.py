"""Summarizing the microclusters on the device, and building their ``GroupGraph`` on the host."""

import math
from types import ModuleType

import numpy as np
import scipy.sparse

from spectral_gpu.assign import group_graph as columns
from spectral_gpu.assign.features import project_offset
from spectral_gpu.assign.group_graph import CENTER_LANES, LINK_WEIGHT, MIN_EDGE_WEIGHT, GroupGraph
from spectral_gpu.assign.microclusters import Microclusters, compute_eigenvector_weights
from spectral_gpu.backends.arrays import Array, get_key_rows
from spectral_gpu.backends.base import Backend
from spectral_gpu.backends.cpu.arguments import as_readonly
from spectral_gpu.backends.cpu.graphs import join_components
from spectral_gpu.backends.cpu.jit import compile_kernel
from spectral_gpu.backends.sparse import take_rows
from spectral_gpu.eigen.result import Eigenpairs
from spectral_gpu.graph.clean import CleanGraph
from spectral_gpu.neighbors.partition import measure_center_distances
from spectral_gpu.parallel.collectives import allgather_rows, allreduce_label_sums

LINK_NEIGHBORS = 6
LINKED_SAMPLE_SIZE = 64
CONTEXT_SAMPLE_SIZE = 50_000
MAX_FLAT_HETEROGENEITY = 1.25  # mean(d²) / mean(d)² of the edge counts d in a graph without hubs


class MicroclusterSummarizer:
    """Holds the node statistics and the features of the whole graph, which all runs share."""

    def __init__(self, clean: CleanGraph, pairs: Eigenpairs) -> None:
        graph, backend, xp = clean.graph, clean.graph.backend, clean.graph.backend.xp
        self._clean = clean
        self._pairs = pairs
        self._unit = graph.volume / graph.n_total or 1.0
        self._point_weights = None if graph.masses is None else graph.masses.astype("float32")
        ones = xp.ones(graph.n_local)
        masses = ones if graph.masses is None else graph.masses
        edge_counts = xp.diff(graph.matrix.indptr).astype("float64")
        values = [masses, ones, graph.volumes, edge_counts]  # the columns from MASS on
        if clean.reach is not None:
            values += backend.apply_elementwise(_compute_radius_terms, clean.reach, masses, float(clean.dimension or 0))
        self._node_values = xp.stack(values, axis=1)
        heterogeneities = self._compute_heterogeneities(edge_counts)
        self._context = self._compute_context(heterogeneities)
        has_hubs = bool(heterogeneities[0] > MAX_FLAT_HETEROGENEITY)
        self._is_high_dimensional = has_hubs if clean.dimension is None else not clean.is_flat

    def _compute_heterogeneities(self, edge_counts: Array) -> list[float]:
        """Return mean(x²) / mean(x)² of the nodes' edge counts, of their volumes, and of the edge weights."""
        graph = self._clean.graph
        # The samples are every n-th node of the whole graph, so they do not depend on how the ranks divide it.
        steps = (int(size) // CONTEXT_SAMPLE_SIZE + 1 for size in (graph.n_total, graph.n_total * graph.mean_edges))
        nodes, rows = (graph.backend.xp.arange(-graph.span.start % step, graph.n_local, step) for step in steps)
        weights = take_rows(graph.backend.xp, graph.matrix, rows).data
        samples = graph.backend.copy_all_to_host(edge_counts[nodes], graph.volumes[nodes], weights)
        samples = [allgather_rows(graph.backend, sample).astype(np.float64) for sample in samples]
        return [min(np.mean((sample / sample.mean()) ** 2), 100) if sample.any() else 1 for sample in samples]

    def _compute_context(self, heterogeneities: list[float]) -> np.ndarray:
        """Return the features of the whole graph: its size, its kind, its heterogeneity and its spectrum."""
        clean, graph, values = self._clean, self._clean.graph, self._pairs.values
        spectrum = (values - values[0]).take([1, 3, 7, len(values) - 1], mode="clip") + 1e-6
        sizes = graph.n_total, graph.total_mass / graph.n_total, graph.mean_edges + 1e-3, len(values)
        points = clean.dense_points
        dimensions = clean.dimension or 1, 1 if points is None else min(points.shape[1], 100)
        flags = points is not None, clean.dimension is not None, clean.by_volume, clean.regularization > 0
        return np.array([*np.log([*sizes, *dimensions, *heterogeneities, *spectrum]), *flags], np.float32)

    def summarize_microclusters(self, microclusters: Microclusters) -> GroupGraph:
        graph, backend, count = self._clean.graph, self._clean.graph.backend, microclusters.count
        data, indices, indptr, sums, vectors, *moments = backend.copy_all_to_host(*self._sum_on_device(microclusters))
        means, scatter = moments or (np.zeros((count, 0)), np.zeros(count))

        table = np.zeros((count, columns.COORDINATES))
        table[:, columns.MASS :][:, : sums.shape[1]] = sums
        masses = table[:, columns.MASS].copy()
        table[:, columns.VOLUME] /= self._unit
        radius = math.exp(_center_log_radii(table))
        table[:, columns.SCATTER] = scatter / radius**2
        means = np.clip((means - np.median(means, axis=0)) / radius, -1e15, 1e15).astype(np.float32)
        vectors *= compute_eigenvector_weights(self._pairs.values)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300
        vector_count, dimension = (width + -width % CENTER_LANES for width in (vectors.shape[1], means.shape[1]))
        centers = np.zeros((count, vector_count + dimension), np.float32)
        centers[:, : vectors.shape[1]], centers[:, vector_count:][:, : means.shape[1]] = vectors, means

        data = np.maximum(data / np.float64(self._unit), MIN_EDGE_WEIGHT)
        links = _connect_components(backend, indptr, indices, means, masses) if len(graph.components) > 1 else []
        if self._clean.is_flat and means.shape[1]:  # No edge joins the stripes of a rounded column, however near.
            sample = np.arange(0, count, -(-count // LINKED_SAMPLE_SIZE))
            links.append(_pair_nearest(backend, means, sample, sample))
        weights = scipy.sparse.csr_array((data, indices, indptr), (count, count))
        if links:
            weights += scipy.sparse.csr_array(_build_links(np.hstack(links), count), (count, count))
        weights.sort_indices()  # Each device contracts in an order of its own.
        indptr, indices = weights.indptr.astype(np.int64), weights.indices.astype(np.int32)
        borders = np.empty((len(indices), columns.SQUARED_CUTS + 1))
        _describe_borders(indptr, indices, weights.data, centers, vector_count, table, borders)
        table = np.hstack([table, centers * masses[:, None]])
        members = np.arange(count), masses, centers
        return GroupGraph(
            table, indptr, indices, borders, *members, vector_count, self._context, self._is_high_dimensional
        )

    def _sum_on_device(self, microclusters: Microclusters) -> list[Array]:
        """Return the contracted graph, the sums of the node statistics and eigenvectors, and any points' moments."""
        graph, backend, points = self._clean.graph, self._clean.graph.backend, self._clean.dense_points
        labels, count = microclusters.labels, microclusters.count
        between = graph.contract_groups(labels, count).matrix
        sums = [
            allreduce_label_sums(backend, block, labels, count) for block in (self._node_values, self._pairs.vectors)
        ]
        if points is not None:
            means = allreduce_label_sums(backend, points, labels, count, self._point_weights) / sums[0][:, :1]
            squared = measure_center_distances(backend, points, means.astype("float32"), labels)
            sums += [means, allreduce_label_sums(backend, squared, labels, count, self._point_weights)]
        return [between.data, between.indices, between.indptr, *sums]


def _compute_radius_terms(xp: ModuleType, squared_radii: Array, masses: Array, dimension: float) -> tuple[Array, ...]:
    """Return each node's terms of LOG_DENSITY, LOG_RADIUS and SQUARED_LOG_RADIUS."""
    log_radii = xp.log(squared_radii.astype("float64") + 1e-37) / 2
    return masses * (xp.log(masses) - log_radii * dimension), masses * log_radii, masses * log_radii * log_radii


def _center_log_radii(table: np.ndarray) -> float:
    """Subtract the medians from the microclusters' log radii and log densities. Return that of the log radii."""
    masses = table[:, columns.MASS]
    log_radii = table[:, columns.LOG_RADIUS] / masses
    median = float(np.median(log_radii))
    table[:, columns.SQUARED_LOG_RADIUS] += masses * median * (median - 2 * log_radii)
    table[:, columns.LOG_RADIUS] -= masses * median
    log_densities = table[:, columns.LOG_DENSITY] / masses
    table[:, columns.MAX_LOG_DENSITY] = log_densities - np.median(log_densities)
    table[:, columns.LOG_DENSITY] = table[:, columns.MAX_LOG_DENSITY] * masses
    return median


def _connect_components(
    backend: Backend, indptr: np.ndarray, indices: np.ndarray, means: np.ndarray, masses: np.ndarray
) -> list[np.ndarray]:
    """Return rounds of (2, pairs) links between near microclusters of different components, which connect the graph.

    After the first round, one microcluster represents each component. Without ``means``, every component is linked to
    the largest.
    """
    links: list[np.ndarray] = []
    nodes, roots = np.arange(len(masses)), np.arange(len(masses), dtype=np.int32)
    while True:
        join_components(as_readonly(indptr.astype(np.int64)), as_readonly(indices.astype(np.int32)), roots)
        representatives = np.flatnonzero(roots == nodes)
        if len(representatives) == 1:
            return links
        representatives = representatives[np.bincount(roots, masses)[representatives].argsort(kind="stable")]
        pairs = np.array([representatives[:-1], representatives[-1:].repeat(len(representatives) - 1)])
        if means.shape[1]:
            candidates = representatives if links else nodes
            pairs = _pair_nearest(backend, means, candidates[roots[candidates] != representatives[-1]], candidates)
        links.append(pairs[:, roots[pairs[0]] != roots[pairs[1]]])
        _, indices, indptr = _build_links(links[-1], len(masses))


def _pair_nearest(backend: Backend, means: np.ndarray, queries: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    """Return the (2, pairs) indices of each of the ``queries`` and its nearest other ``candidates``."""
    width = min(LINK_NEIGHBORS + 1, len(candidates))
    keys = backend.find_nearest(backend.as_array(means[queries]), backend.as_array(means[candidates]), width)
    pairs = np.array([queries.repeat(width), candidates[get_key_rows(backend.copy_to_host(keys)).ravel()]])
    return np.asarray(pairs[:, pairs[0] != pairs[1]])


def _build_links(pairs: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the data, indices and indptr of the symmetric matrix to which each of the ``pairs`` adds LINK_WEIGHT."""
    keys, repeats = np.unique(pairs * count + pairs[::-1], return_counts=True)
    return LINK_WEIGHT * repeats, keys % count, keys.searchsorted(np.arange(count + 1) * count)


@compile_kernel
def _describe_borders(
    indptr: Array, indices: Array, weights: Array, centers: Array, first_column: int, table: Array, borders: Array
) -> None:
    """Fill in ``borders``, and the columns of ``table`` that describe the edges of a microcluster."""
    for a in range(len(table)):
        total, squares = 1e-60, 1e-120
        for entry in range(indptr[a], indptr[a + 1]):
            b, weight = np.int64(indices[entry]), weights[entry]
            mass_a, mass_b = table[a, columns.MASS], table[b, columns.MASS]
            log_radius = (table[a, columns.LOG_RADIUS] / mass_a + table[b, columns.LOG_RADIUS] / mass_b) / 2
            extent = table[a, columns.SCATTER] / mass_a + table[b, columns.SCATTER] / mass_b + math.exp(2 * log_radius)
            distance = project_offset(centers, a, centers, b, centers, first_column, centers.shape[1])[1]
            density_a, density_b = table[a, columns.MAX_LOG_DENSITY], table[b, columns.MAX_LOG_DENSITY]
            borders[entry, columns.SADDLE_LOG_DENSITY] = min(density_a, density_b)
            borders[entry, columns.MAX_PROXIMITY] = extent / (extent + distance)
            borders[entry, columns.CUT] = weight
            borders[entry, columns.CUT_LOG_DENSITY] = weight * (density_a + density_b) / 2
            borders[entry, columns.CUT_LOG_RADIUS] = weight * log_radius
            borders[entry, columns.SQUARED_CUTS] = weight * weight
            total += weight
            squares += weight * weight
        table[a, columns.MEMBERS] = 1
        table[a, columns.MEMBER_CUT] = total
        table[a, columns.MEMBER_LOG_NEIGHBORS] = math.log(total * total / squares)
