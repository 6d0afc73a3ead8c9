"""The default labels: overcluster the graph, merge the microclusters by the fitted model, and refine node by node."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spectral_gpu.assign.agglomerate import Agglomeration
from spectral_gpu.assign.consensus import LabelEnsemble
from spectral_gpu.assign.group_graph import CUT, MIN_EDGE_WEIGHT
from spectral_gpu.assign.merge_model import load_merge_model
from spectral_gpu.assign.microclusters import (
    Microclusters,
    count_base_microclusters,
    drop_unused_labels,
    find_microclusters,
)
from spectral_gpu.assign.summary import MicroclusterSummarizer
from spectral_gpu.assign.sweeps import reassign_microclusters, refine_labels
from spectral_gpu.assign.tree import Tree, build_linkage
from spectral_gpu.backends.arrays import Array
from spectral_gpu.eigen.result import Eigenpairs
from spectral_gpu.graph.clean import CleanGraph
from spectral_gpu.graph.graph import Graph
from spectral_gpu.parallel.collectives import (
    allgather_to_host,
    allreduce_label_counts,
    allreduce_label_sums,
    map_collective_tasks,
)

MAX_RUNS = 11
MAX_NODES_FOR_THREE_RUNS = 1000
MAX_NODES_IN_ALL_RUNS = 800_000
_NODES_PER_THREAD = 3000  # The kernels of a run on so many take about as long as its Python code, which holds the GIL.


@dataclass(frozen=True)
class MergeResult:
    """A tree whose top branches are the clusters. What is given for each node is on the device."""

    tree: Tree
    clusters: np.ndarray
    """The cluster of each leaf."""
    node_counts: np.ndarray
    """Of each leaf."""
    is_outlier: Array
    """Whether each node was in a small, detached group that merged into a cluster."""
    evidence: np.ndarray
    nearest: np.ndarray
    """For each cluster, the log-odds that it is distinct from its most similar neighbor, and which that is."""


class _Run(NamedTuple):
    microclusters: Microclusters
    agglomeration: Agglomeration
    labels: Array
    """Each node's cluster, which need not be that of its microcluster."""


def merge_microclusters(
    clean: CleanGraph, pairs: Eigenpairs, k: int | None, run_count: int | None, rng: np.random.Generator
) -> MergeResult:
    """Find ``k`` clusters or, for None, as many as the model supports."""
    graph, backend = clean.graph, clean.graph.backend
    make_run = functools.partial(_make_run, clean, pairs, MicroclusterSummarizer(clean, pairs), k)
    runs, medoid = _find_consensus(graph, make_run, k, run_count, rng)
    microclusters, agglomeration, labels = medoid
    clusters = agglomeration.graph.groups
    leaves = reassign_microclusters(graph, microclusters.labels, clusters, labels)
    node_counts = backend.copy_to_host(allreduce_label_counts(backend, leaves, microclusters.count))
    is_used = node_counts > 0
    outlier_votes = sum(
        backend.take_rows(
            backend.as_array(run.agglomeration.find_outliers().astype(np.int32)), run.microclusters.labels
        )
        for run in runs
    )
    log_odds, nearest = agglomeration.find_most_similar()
    agglomeration.form_clusters(1)
    leaves = backend.take_rows(backend.as_array(np.cumsum(is_used, dtype=np.int32) - 1), leaves)
    linkage, merge_log_odds = build_linkage(agglomeration.merges, is_used)
    model = load_merge_model()
    tree = Tree(leaves, linkage, model.compute_evidence(merge_log_odds))
    evidence = np.where(nearest < 0, 0, model.compute_evidence(log_odds))
    is_outlier = outlier_votes >= (len(runs) + 1) // 2
    return MergeResult(tree, clusters[is_used], node_counts[is_used], is_outlier, evidence, nearest)


def _make_run(
    clean: CleanGraph, pairs: Eigenpairs, summarizer: MicroclusterSummarizer, k: int | None, rng: np.random.Generator
) -> _Run:
    """Find new microclusters, and merge them into clusters."""

    def start_agglomeration(microclusters: Microclusters) -> Agglomeration:
        return Agglomeration(summarizer.summarize_microclusters(microclusters), load_merge_model().predict_log_odds)

    microclusters = find_microclusters(clean, pairs, k or 1, rng)
    if microclusters.is_noisy:
        microclusters = _correct_microclusters(clean.graph, microclusters, start_agglomeration(microclusters), k or 1)
    agglomeration = start_agglomeration(microclusters)
    # Among points, sampling can break a cluster into components, and their distances tell the model whether it has.
    agglomeration.form_clusters(k, clean.graph.components.sizes if clean.dense_points is None else None)
    return _Run(microclusters, agglomeration, refine_labels(clean.graph, microclusters.labels, agglomeration.graph))


def _correct_microclusters(
    graph: Graph, noisy: Microclusters, agglomeration: Agglomeration, min_count: int
) -> Microclusters:
    """Merge the confident pairs, and correct the microclusters by the resulting groups.

    Nodes move to the group of their neighbors. Where a group is disconnected, each smaller part becomes a microcluster.
    """
    agglomeration.merge_confident_pairs(min_count)
    labels = refine_labels(graph, noisy.labels, agglomeration.graph)
    corrected = reassign_microclusters(graph, noisy.labels, agglomeration.graph.groups, labels)
    backend, parts = graph.backend, graph.remove_cut_edges(labels).components
    sums = backend.copy_to_host(allreduce_label_sums(backend, labels.astype("float64"), parts.labels, len(parts)))
    new_labels = np.arange(noisy.count, noisy.count + len(parts), dtype=np.int32)
    new_labels[np.unique(sums / parts.n_nodes, return_index=True)[1]] = -1  # The first part of a group is its largest.
    corrected = backend.xp.maximum(corrected, backend.take_rows(backend.as_array(new_labels), parts.labels))
    return Microclusters(*drop_unused_labels(backend, corrected, noisy.count + len(parts)))


def _find_consensus(
    graph: Graph,
    make_run: Callable[[np.random.Generator], _Run],
    k: int | None,
    run_count: int | None,
    rng: np.random.Generator,
) -> tuple[list[_Run], _Run]:
    """Return some runs, and their medoid with the labels that all vote for.

    Where the clusters are unclear, greedy merges depend on the microclusters. By default there are no more runs if the
    first two agree, or if the first finds the ``k`` connected components.
    """
    backend, node_count = graph.backend, graph.n_total
    if node_count <= count_base_microclusters(node_count, k or 1):
        run_count = 1  # Every run on single nodes is the same.
    generators = [rng, *rng.spawn((run_count or _count_runs(node_count, k)) - 1)]
    finished: list[_Run] = []

    def run_until(count: int) -> None:
        max_threads = 2 + node_count // _NODES_PER_THREAD
        finished.extend(map_collective_tasks(backend, make_run, generators[len(finished) : count], max_threads))

    def build_ensemble() -> LabelEnsemble:
        return LabelEnsemble([allgather_to_host(backend, run.labels) for run in finished])

    if len(generators) == 1 or (len(graph.components) == k and not run_count):
        run_until(1)
        if len(generators) == 1 or finished[0].agglomeration.graph.borders[:, CUT].max(initial=0) < MIN_EDGE_WEIGHT:
            return finished, finished[0]
    run_until(run_count or 2)
    ensemble = build_ensemble()
    if not (run_count or ensemble.has_agreement()):
        run_until(len(generators))
        ensemble = build_ensemble()
    medoid = ensemble.find_medoid_run()
    return finished, finished[medoid]._replace(labels=graph.backend.as_array(ensemble.vote_labels(medoid)[graph.span]))


def _count_runs(node_count: int, k: int | None) -> int:
    """Return the most runs that vote by default: one if a majority of three would take too long.

    In a small graph the microclusters are nearly single nodes, and at a given ``k`` more than three runs add little.
    """
    count = 3 if k and node_count <= MAX_NODES_FOR_THREE_RUNS else min(MAX_RUNS, MAX_NODES_IN_ALL_RUNS // node_count)
    return count if count >= 3 else 1
