"""Overclustering the graph into microclusters, each small enough to lie inside one cluster.

Two rounds of spherical k-means do it. The first runs on the eigenvectors, which show the sparsest cuts. The second
splits each of its clusters by a block of random vectors after a few steps of diffusion. Such a block is nearly
constant within any group that a random walk is slow to leave, so it separates thousands of groups without an
eigenvector for each.
"""

import math
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from spectral_gpu.assign.rotation import compute_squared_norms, normalize_rows
from spectral_gpu.backends.arrays import Array, get_key_rows
from spectral_gpu.backends.base import Backend
from spectral_gpu.eigen.laplacian import Laplacian
from spectral_gpu.eigen.result import Eigenpairs
from spectral_gpu.graph.clean import CleanGraph
from spectral_gpu.parallel.collectives import (
    allgather_rows,
    allreduce_label_counts,
    allreduce_label_sums,
    allreduce_sum,
    draw_random_rows,
    get_global_indices,
    renumber_rows,
    split_into_batches,
)
from spectral_gpu.parallel.communicator import make_local_backend

SEEDS_PER_GROUP = 5
MIN_COUNT = 400  # Up to half as many nodes, each is a microcluster.
MAX_COUNT_PER_ROOT = 24  # times the square root of the node count
MIN_MEAN_SIZE = 6  # nodes; takes precedence over MIN_COUNT
MIN_LARGE_NODE_COUNT = 20_000
DIFFUSION_WIDTH = 16
DIFFUSION_STEPS = 12
DAMPING = 0.85  # Without a probability of staying, a walk would separate the two sides of a bipartite graph.
LLOYD_STEPS = 3
SAMPLE_PER_SEED = 24


@dataclass(frozen=True)
class Microclusters:
    """Each node's microcluster. None is empty, and none spans two connected components."""

    labels: Array
    count: int
    is_noisy: bool = False
    """Whether they come from diffusion on a graph without distances, which misplaces nodes of low degree."""


def find_microclusters(clean: CleanGraph, pairs: Eigenpairs, min_count: int, rng: np.random.Generator) -> Microclusters:
    """Return at least ``min_count`` microclusters."""
    graph, backend = clean.graph, clean.graph.backend
    node_count = graph.n_total
    base_count = count_base_microclusters(node_count, min_count)
    if node_count <= base_count:
        return Microclusters(get_global_indices(backend, graph.n_local), node_count)

    # A group with an eigenvector of its own has a sum of 1 in the squared rows, whatever its size.
    probabilities = _compute_seed_probabilities(backend, pairs.vectors, SEEDS_PER_GROUP * len(pairs.values), 0.0)
    weights = backend.as_array(compute_eigenvector_weights(pairs.values).astype(pairs.vectors.dtype))
    components = graph.components.labels, len(graph.components)
    parents = _split_by_kmeans(backend, pairs.vectors, weights, *components, probabilities, rng)

    # In a large graph that is flat or has hubs, a short walk finds no group that lacks an eigenvector.
    has_all_vectors = node_count > MIN_LARGE_NODE_COUNT and 1 < min_count < len(pairs.values)
    skips_diffusion = has_all_vectors and (clean.is_flat or clean.regularization > 0)
    if skips_diffusion:
        block, seed_count = pairs.vectors, 0.0
    else:
        (block, seed_count), weights = _diffuse_random_vectors(clean, rng), 1.0
    seed_count = min(seed_count, MAX_COUNT_PER_ROOT * math.sqrt(node_count))
    probabilities = _compute_seed_probabilities(backend, block, seed_count, base_count / node_count)
    labels, count = _split_by_kmeans(backend, block, weights, *parents, probabilities, rng)
    if graph.masses is not None:  # A node that outweighs a microcluster is one by itself.
        is_heavy = graph.masses > max(graph.total_mass / base_count, MIN_MEAN_SIZE * graph.total_mass / node_count)
        heavy_indices, heavy_count = renumber_rows(backend, is_heavy)
        labels, count = backend.xp.where(is_heavy, heavy_indices + count, labels), count + heavy_count

    labels, count = drop_unused_labels(backend, labels, count)
    if count < min_count:
        return Microclusters(get_global_indices(backend, graph.n_local), node_count)
    return Microclusters(labels, count, clean.dimension is None and not skips_diffusion)


def count_base_microclusters(node_count: int, min_count: int) -> float:
    """Return about the fewest microclusters for ``min_count`` clusters. Up to so many nodes, each is a microcluster."""
    return max(min(MIN_COUNT, node_count / MIN_MEAN_SIZE), MIN_COUNT / 2, 3 * min_count)


def drop_unused_labels(backend: Backend, labels: Array, count: int) -> tuple[Array, int]:
    """Return the ``labels`` renumbered in order without those that no node has, and how many remain."""
    is_used = backend.copy_to_host(allreduce_label_counts(backend, labels, count)) > 0
    return backend.take_rows(backend.as_array(np.cumsum(is_used, dtype=np.int32) - 1), labels), int(is_used.sum())


def compute_eigenvector_weights(values: np.ndarray) -> np.ndarray:
    """Return a weight for each eigenvector: up to three times as much for the first as for the last."""
    values = values - values[0]
    return 1 / (values / values[-1] + 0.5) if values[-1] else np.ones(len(values))


def _diffuse_random_vectors(clean: CleanGraph, rng: np.random.Generator) -> tuple[Array, float]:
    """Return random vectors after a lazy random walk, and the number of seeds for the groups that retain the walk.

    After t steps, the expected energy of a vector is the sum of μ^2t over the eigenvalues μ of the walk. A group that
    no edge leaves adds 1. In a graph without distances, edges leave every group at very different rates. There the walk
    is half as long, a group gets twice the seeds, and the energy is extrapolated to t = 0.
    """
    operator = Laplacian.from_graph(clean.graph, "random_walk", clean.tau)
    backend = operator.backend
    block = draw_random_rows(backend, operator.graph.n_local, DIFFUSION_WIDTH, operator.dtype, rng)
    previous = backend.allocate_like(block)
    is_network = clean.dimension is None
    step_count = DIFFUSION_STEPS // 2 if is_network else DIFFUSION_STEPS
    for _ in range(step_count):
        block, previous = operator.multiply_block(block, previous, -DAMPING, 1), block
    ones = backend.xp.ones(len(block), block.dtype)
    sums = backend.copy_all_to_host(
        *(allreduce_sum(backend, backend.compute_column_dots(part, part, ones)) for part in (block, previous))
    )
    energy, previous_energy = (3 * float(part.mean()) + 1e-300 for part in sums)  # the random entries have variance 1/3
    return block, SEEDS_PER_GROUP * energy * (2 * (previous_energy / energy) ** step_count if is_network else 1)


def _compute_seed_probabilities(backend: Backend, block: Array, total: float, minimum: float) -> Array:
    """Return the squared lengths of the rows, scaled to sum to ``total``, and then raised to at least ``minimum``."""
    lengths = compute_squared_norms(backend, block)
    return backend.apply_elementwise(
        _scale_lengths, lengths, allreduce_sum(backend, lengths.sum(keepdims=True)), float(total), minimum
    )


def _scale_lengths(xp: ModuleType, lengths: Array, sums: Array, total: float, minimum: float) -> Array:
    return xp.maximum(lengths / (sums + (sums == 0)) * total, minimum)


def _split_by_kmeans(
    backend: Backend,
    rows: Array,
    column_weights: Array | float,
    parents: Array,
    parent_count: int,
    probabilities: Array,
    rng: np.random.Generator,
) -> tuple[Array, int]:
    """Split each parent by spherical k-means on its ``rows``. Return the labels, some unused, and their number.

    The centers start at each parent's mean, and at rows drawn with these ``probabilities``. Lloyd's steps run on a
    larger sample. Each row is drawn independently, so a small change of the graph changes few centers.
    """
    xp = backend.xp
    variates = draw_random_rows(backend, len(rows), 1, "float32", rng)[:, 0]
    ratios = backend.apply_elementwise(
        lambda xp, variates, p: (variates + 1) / (2 * p + 1e-30), variates, probabilities
    )
    sampled = xp.flatnonzero(ratios < SAMPLE_PER_SEED)
    sample = allgather_rows(backend, normalize_rows(backend, backend.take_rows(rows, sampled), column_weights))
    sample_parents = allgather_rows(backend, backend.take_rows(parents, sampled))
    sample_ratios, host_parents = backend.copy_all_to_host(
        allgather_rows(backend, backend.take_rows(ratios, sampled)), sample_parents
    )
    seeds = np.flatnonzero(sample_ratios < 1)
    center_parents = np.concatenate([np.arange(parent_count), host_parents[seeds]])
    starts = backend.as_array(np.concatenate([[0], np.cumsum(np.bincount(center_parents))]))

    def find_nearest(queries: Array, centers: Array, probes: Array) -> Array:
        return get_key_rows(backend.find_nearest(queries, centers, 1, starts, probes[:, None])).copy().ravel()

    def compute_centers(labels: Array, count: int) -> Array:
        return normalize_rows(backend, allreduce_label_sums(local, sample, labels, count).astype("float32"))

    local = make_local_backend(backend)
    centers = xp.concatenate(
        [compute_centers(sample_parents, parent_count), backend.take_rows(sample, backend.as_array(seeds))]
    )
    centers = backend.take_rows(centers, backend.as_array(np.argsort(center_parents, kind="stable")))
    for _ in range(LLOYD_STEPS):
        centers = compute_centers(find_nearest(sample, centers, sample_parents), len(centers))
    labels = xp.empty(len(rows), "int32")
    for batch in split_into_batches(local, len(rows), 8 * rows.shape[1]):
        labels[batch] = find_nearest(normalize_rows(backend, rows[batch], column_weights), centers, parents[batch])
    return labels, len(centers)
