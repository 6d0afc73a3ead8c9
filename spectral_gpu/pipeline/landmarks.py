"""The first two stages with ``n_landmarks``: two passes over the rows give a graph between their k-means centroids."""

import math
from dataclasses import replace

import numpy as np

from spectral_gpu.backends.arrays import Array, Csr, get_key_rows
from spectral_gpu.backends.base import Backend
from spectral_gpu.exceptions import InvalidRowError
from spectral_gpu.graph.graph import Graph
from spectral_gpu.graph.links import LinkCounter
from spectral_gpu.neighbors.landmarks import Landmarks
from spectral_gpu.neighbors.metrics import MetricTransform, check_finite
from spectral_gpu.neighbors.search import find_neighbors
from spectral_gpu.parallel.collectives import allreduce_label_sums
from spectral_gpu.pipeline.fit import build_graph
from spectral_gpu.pipeline.graph_construction import Nodes, build_weighted_graph, count_neighbors, fit_space
from spectral_gpu.pipeline.options import Options
from spectral_gpu.pipeline.streaming import RowStream
from spectral_gpu.progress import Stopwatch, report_progress

# These were chosen on generated cells, taxonomies and embeddings, and on seven labeled sets.
_MIN_AUTO_COUNT = 4000
_AUTO_COUNT_PER_ROOT = 2  # times the square root of the row count
_AUTO_COUNT_PER_CLUSTER = 32
_MIN_AUTO_ROWS_PER_LANDMARK = 4  # With fewer, the graph of all rows takes no longer.
_SAMPLE_PER_LANDMARK = 12
_MAX_AUTO_NEIGHBORS = 9
_MEAN_MASS = 2
_MIN_MEAN_CLUSTER_MASS = 100
_MIN_RELATIVE_WEIGHT = 0.25  # of the mean weight: light rows keep some landmarks and mass beside very heavy ones
_RANDOM_STAGE = 10


def build_landmark_graph(
    stream: RowStream, options: Options, watch: Stopwatch, sample_weight: Array | None
) -> tuple[Graph, Nodes]:
    """Return the graph of landmarks or, if ``n_landmarks`` would save nothing, that of all rows."""
    backend = stream.backend
    if (count := count_landmarks(options, stream.row_count)) is None:
        with watch.time_stage("input"):
            rows = stream.read_rows(np.arange(stream.row_count))
        return build_graph(backend, rows, options, watch, None, sample_weight)
    rng = options.create_rng(_RANDOM_STAGE)
    with watch.time_stage("landmarks"):
        space, sample = _sample_points(stream, _SAMPLE_PER_LANDMARK * count, sample_weight, options, rng)
        landmarks = Landmarks.train_centroids(backend, sample, count, rng, exact=options.knn_method == "exact")
        del sample
    point_set = landmarks.point_set
    count = len(point_set.dense)
    if options.n_clusters != "auto" and count < options.n_clusters:
        raise ValueError(
            f"A sample of X gave {count:,} distinct landmarks, fewer than n_clusters={options.n_clusters}. Pass more "
            f"than n_landmarks={options.n_landmarks!r}, or check that X has so many distinct rows of weight above 0."
        )
    with watch.time_stage("neighbors"):
        k = count_neighbors(options, count)
        k = min(k, _MAX_AUTO_NEIGHBORS) if options.n_neighbors == "auto" else k
        neighbors = find_neighbors(backend, point_set, k, options.knn_method, rng)
        space.check_rounding_error(backend, point_set.points, neighbors.squared)
    with watch.time_stage("graph"):
        nodes = Nodes(stream.row_count, None, space, point_set, k, neighbors.method, neighbors.recall)
        graph, nodes = build_weighted_graph(backend, neighbors, nodes, options)
        links = LinkCounter(graph)
    with watch.time_stage("assignment"):
        positions, row_counts, masses = _assign_rows(stream, space, landmarks, links, sample_weight, options)
    with watch.time_stage("graph"):
        nodes = replace(
            nodes,
            positions=positions,
            point_set=replace(point_set, multiplicities=row_counts),
            sample_weight=sample_weight,
            masses=_rescale_masses(backend, masses, row_counts, options),
            landmark_probes=landmarks.probe_count,
        )
        return nodes.annotate_graph(links.scale_weights(masses), options), nodes


def count_landmarks(options: Options, row_count: int) -> int | None:
    """Return the number of landmarks to train, or None if every row should be a node."""
    if options.n_landmarks != "auto":
        return options.n_landmarks if options.n_landmarks and options.n_landmarks < row_count else None
    cluster_count = 0 if options.n_clusters == "auto" else options.n_clusters
    count = max(_MIN_AUTO_COUNT, _AUTO_COUNT_PER_ROOT * math.isqrt(row_count), _AUTO_COUNT_PER_CLUSTER * cluster_count)
    return count if count * _MIN_AUTO_ROWS_PER_LANDMARK <= row_count else None


def search_landmarks(backend: Backend, space: MetricTransform, landmarks: Landmarks, rows: Array | Csr) -> Array:
    """Return the neighbor keys of the nearest landmarks of input ``rows``."""
    if isinstance(rows, Csr) or rows.dtype != "float32" or not space.is_identity:  # Else the points are the rows.
        check_finite(backend, rows)
    return landmarks.find_nearest(backend, space.transform_like(backend, rows, None))


def _sample_points(
    stream: RowStream, size: int, sample_weight: Array | None, options: Options, rng: np.random.Generator
) -> tuple[MetricTransform, Array]:
    """Return the space, and as dense points one row from each of ``size`` strata of equal weight."""
    backend = stream.backend
    size = min(size, stream.row_count)
    quantiles = (np.arange(size) + rng.random(size, np.float32)) / size
    if sample_weight is None:
        indices = (quantiles * stream.row_count).astype(np.int64)
    else:
        weights = backend.copy_to_host(sample_weight)
        cumulative = np.cumsum(np.maximum(weights, _MIN_RELATIVE_WEIGHT * weights.mean()) * (weights > 0))
        indices = np.searchsorted(cumulative, quantiles * cumulative[-1], side="right")
    rows = stream.read_rows(indices)
    try:
        space = fit_space(backend, rows, options, project=True)
        if isinstance(rows, Csr) and space.projection is None:
            hint = "Use metric='cosine', which projects wide sparse rows, or reduce them with TruncatedSVD."
            backend.check_memory(12 * size * rows.n_columns, "A dense sample for n_landmarks", hint)
        return space, space.transform_like(backend, rows, None)
    except InvalidRowError as error:
        raise error.with_row(int(indices[error.row])) from None


def _assign_rows(
    stream: RowStream,
    space: MetricTransform,
    landmarks: Landmarks,
    links: LinkCounter,
    sample_weight: Array | None,
    options: Options,
) -> tuple[Array, Array, Array]:
    """Count the rows' ``links``. Return each row's nearest landmark, and each landmark's row count and mass."""
    backend, xp = stream.backend, stream.backend.xp
    count, dimension = landmarks.point_set.dense.shape
    backend.check_memory(16 * stream.row_count, "Labeling every row", "Fit on a part of X, and predict the rest.")
    positions = xp.empty(stream.row_count, "int32")
    totals = xp.zeros((count, 2))

    def assign_block(span: slice, rows: Array | Csr) -> None:
        nearest = get_key_rows(search_landmarks(backend, space, landmarks, rows))
        positions[span] = nearest[:, 0]
        ones = xp.ones(len(nearest))
        weights = ones if sample_weight is None else sample_weight[span]
        totals[...] += allreduce_label_sums(backend, xp.stack([ones, weights], axis=1), positions[span], count)
        links.add_rows(nearest, weights)
        tenths = 10 * span.stop // stream.row_count
        if 10 * span.start // stream.row_count < tenths < 10:
            report_progress(f"assignment, {10 * tenths}% of the rows", verbose=options.verbose)

    stream.map_blocks(assign_block, dimension)
    if not bool((totals > 0).all()):  # Each landmark is the nearest one of a sampled row.
        raise ValueError("X changed between the two passes that n_landmarks makes over its rows. Store it first.")
    return positions, totals[:, 0].astype("int32"), totals[:, 1].copy()


def _rescale_masses(backend: Backend, masses: Array, row_counts: Array, options: Options) -> Array:
    """Return the landmarks' ``masses``, scaled down to the range in which the merge model treats them as points.

    The model takes a large mass for many equal rows, as on a lattice, and then merges across gaps. It also merges any
    group of a very small mass, so an average cluster keeps ``_MIN_MEAN_CLUSTER_MASS``.
    """
    cluster_count = 0 if options.n_clusters == "auto" else options.n_clusters
    total = max(_MEAN_MASS * len(masses), _MIN_MEAN_CLUSTER_MASS * cluster_count)
    floors = row_counts * (_MIN_RELATIVE_WEIGHT * total / float(row_counts.sum()))
    return backend.xp.minimum(masses, backend.xp.maximum(masses * (total / float(masses.sum())), floors))
