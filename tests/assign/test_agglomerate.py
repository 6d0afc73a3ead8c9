"""The graph between groups, the merges and the tree, against dense NumPy and SciPy."""

import io
import itertools

import gallery
import numpy as np
import pytest
import scipy.sparse
import textbook
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from scipy.sparse.csgraph import connected_components

from spectral_gpu.assign import group_graph as columns
from spectral_gpu.assign.agglomerate import Agglomeration, compute_costs
from spectral_gpu.assign.features import describe_pairs
from spectral_gpu.assign.merge_model import MergeModel, load_merge_model
from spectral_gpu.assign.microclusters import Microclusters
from spectral_gpu.assign.perceptrons import PackedLayers
from spectral_gpu.assign.summary import MicroclusterSummarizer
from spectral_gpu.assign.tree import build_linkage
from spectral_gpu.backends import open_backend
from spectral_gpu.pipeline.clean import prepare_graph
from spectral_gpu.pipeline.embed import embed_graph
from spectral_gpu.pipeline.fit import build_graph
from spectral_gpu.pipeline.inputs import to_device
from spectral_gpu.pipeline.options import Options
from spectral_gpu.progress import Stopwatch


def summarize_partitions(X, partition_nodes):
    """Return the dense weights in units of the mean degree, and a GroupGraph for each labeling of the nodes."""
    options = Options.from_parameters(n_clusters="auto", affinity="nearest_neighbors")
    with open_backend("cpu", X, None) as backend:
        whole, nodes = build_graph(backend, to_device(backend, X), options, Stopwatch(backend.synchronize_device))
        _, clean, request = prepare_graph(whole, nodes, options)
        summarizer = MicroclusterSummarizer(clean, embed_graph(clean, options, request).pairs)
        labelings = [labels.astype(np.int32) for labels in partition_nodes(clean.graph.n_total)]
        graphs = [summarizer.summarize_microclusters(Microclusters(part, int(part.max()) + 1)) for part in labelings]
        return clean.graph.to_dense() / clean.graph.mean_degree, graphs


def get_cuts(graph):
    return scipy.sparse.csr_array((graph.borders[:, columns.CUT], graph.indices, graph.indptr)).toarray()


@pytest.fixture(scope="module")
def singletons():
    return summarize_partitions(gallery.make_slab(80), lambda n: [np.arange(n)])


@given(st.integers(0, 2**32), st.integers(2, 40))
def test_contraction_sums_the_cuts_and_volumes(singletons, seed, count):
    weights, (graph,) = singletons
    labels = np.random.default_rng(seed).permutation(80) % count
    indicators = np.eye(count)[labels]
    expected = indicators.T @ weights @ indicators
    contracted = graph.contract_groups(labels)
    assert_allclose(contracted.table[:, columns.VOLUME], expected.sum(axis=1), rtol=1e-5)
    assert_allclose(get_cuts(contracted), expected - np.diag(expected.diagonal()), rtol=1e-5, atol=1e-20)
    assert_array_equal(contracted.table[:, columns.NODES], np.bincount(labels))
    heaviest = [weights[np.ix_(labels == label, labels == label)].max() for label in range(count)]
    assert_allclose(contracted.table[:, columns.MAX_INTERNAL_CUT], heaviest, rtol=1e-5, atol=1e-20)


def test_components_are_linked_to_their_nearest():
    X = np.concatenate([gallery.make_slab(40, seed) + offset for seed, offset in enumerate([0, 50, 2000, 2100])])
    _, (graph,) = summarize_partitions(X, lambda n: [np.arange(n)])
    cuts = get_cuts(graph)
    assert connected_components(cuts >= columns.MIN_EDGE_WEIGHT)[0] == 4
    assert connected_components(cuts > 0)[0] == 1
    agglomeration = Agglomeration(graph, load_merge_model().predict_log_odds)
    agglomeration.form_clusters(2)
    textbook.assert_same_partition(agglomeration.graph.groups, graph.member_centers[:, graph.vector_count] > 0)


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_features_do_not_depend_on_units_or_rotation(factor):
    X = gallery.make_slab(120)
    features = []
    for points in (X, factor * (X @ [[0.6, 0.8], [-0.8, 0.6]] + 5)):
        _, (graph,) = summarize_partitions(points, lambda n: [np.arange(n)])
        features.append(describe_pairs(graph.contract_groups(X[:, 0].argsort().argsort() // 30), 3).features)
    assert_allclose(*features, atol=0.01)


@given(st.integers(0, 2**32), st.integers(1, 80))
def test_linkage_holds_the_groups_as_branches(singletons, seed, k):
    rng = np.random.default_rng(seed)
    agglomeration = Agglomeration(singletons[1][0], lambda graph, pairs: rng.normal(0, 4, len(pairs.cuts)))
    agglomeration.form_clusters(k)
    groups = agglomeration.graph.groups
    is_used = rng.random(80) < 0.7
    is_used[np.unique(groups, return_index=True)[1]] = True
    agglomeration.form_clusters(1)
    linkage, log_odds = build_linkage(agglomeration.merges, is_used)
    assert hierarchy.is_valid_linkage(linkage, throw=True)
    assert len(log_odds) == len(linkage)
    assert (np.diff(linkage[:, 2]) > 0).all()
    textbook.assert_same_partition(hierarchy.fcluster(linkage, k, "maxclust"), groups[is_used])


def test_cost_falls_as_the_probability_or_the_cut_rises(singletons):
    graph = singletons[1][0]
    pairs = describe_pairs(graph, 2)
    costs = [compute_costs(graph, pairs, np.full(len(pairs.cuts), log_odds)) for log_odds in np.linspace(-10, 10, 41)]
    assert (np.diff(costs, axis=0) <= 0).all()
    assert (compute_costs(graph, pairs._replace(cuts=pairs.cuts + 0.1), 0 * pairs.cuts) < costs[20]).all()


def test_model_file_is_a_mean_of_perceptrons(singletons):
    graph = singletons[1][0]
    load_merge_model().write_file(file := io.BytesIO())
    model = MergeModel.read_file(io.BytesIO(file.getvalue()))
    pairs = describe_pairs(graph, 8)
    values = np.hstack([pairs.features, np.tile(graph.context, (len(pairs.cuts), 1))]).clip(model.lower, model.upper)
    values = values.astype(float) @ model.weights[0] + model.biases[0]
    for weights, biases in zip(model.weights[1:], model.biases[1:], strict=True):
        values = values.clip(min=0) @ weights + biases
    assert_allclose(model.predict_log_odds(graph, pairs), values.mean(axis=0).ravel().clip(-10, 10), atol=1e-3)


@given(st.integers(0, 2**32), st.lists(st.integers(1, 40), min_size=2, max_size=5), st.integers(0, 20))
def test_packed_perceptrons_of_any_shape_match_matrix_products(seed, widths, row_count):
    rng = np.random.default_rng(seed)
    weights = [rng.normal(size=(3, *shape)) / shape[0] ** 0.5 for shape in itertools.pairwise(widths)]
    biases = [rng.normal(size=(3, 1, width)) for width in widths[1:]]
    inputs, upper = rng.standard_normal((row_count, widths[0]), np.float32), np.ones(widths[0], np.float32)
    expected = inputs.clip(-1, 1) @ weights[0] + biases[0]
    for layer_weights, layer_biases in zip(weights[1:], biases[1:], strict=True):
        expected = expected.clip(min=0) @ layer_weights + layer_biases
    actual = PackedLayers.from_layers(weights, biases).compute_mean_output(inputs, -upper, upper)
    assert_allclose(actual, expected[:, :, 0].mean(axis=0), atol=1e-4)
