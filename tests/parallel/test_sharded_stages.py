"""The stages on a communicator of threads, against the same stages on one rank."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import gallery
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from sklearn.metrics import adjusted_rand_score

from spectral_gpu import datasets
from spectral_gpu.backends import select_backend
from spectral_gpu.backends.faiss import InvertedFile
from spectral_gpu.eigen.singular import fit_projection
from spectral_gpu.parallel.collectives import draw_random_rows
from spectral_gpu.parallel.communicator import Communicator, set_communicator
from spectral_gpu.pipeline.fit import build_graph, fit_clusters
from spectral_gpu.pipeline.inputs import to_device
from spectral_gpu.pipeline.options import Options
from spectral_gpu.progress import Stopwatch

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class ThreadCommunicator(Communicator):
    """Ranks take turns, because the CuPy emulator runs one kernel at a time."""

    def __init__(self, rank, table, barrier, turn):
        self.rank, self.size, self.table, self.barrier, self.turn = rank, len(table), table, barrier, turn

    def exchange_messages(self, messages):
        self.table[self.rank] = [copy.deepcopy(message) for message in messages]
        self.turn.release()
        try:
            self.barrier.wait()
            received = [row[self.rank] for row in self.table]
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return received


def run_on_ranks(work, X, borders, device="cpu", **options):
    """Return each rank's ``work(backend, rows, options, watch)``, with ``X`` split at ``borders``."""
    parts = np.split(X, borders)
    shared = [None] * len(parts), threading.Barrier(len(parts), timeout=120), threading.Lock()

    def run_rank(rank):
        backend = select_backend(device, None, 1)
        communicator = ThreadCommunicator(rank, *shared)
        set_communicator(backend, communicator)
        with communicator.turn, backend.open_context():
            try:
                rows = backend.as_array(parts[rank])
                return work(backend, rows, Options.from_parameters(**options), Stopwatch(backend.synchronize_device))
            except Exception:
                communicator.barrier.abort()
                raise

    with ThreadPoolExecutor(len(parts)) as pool:
        futures = [pool.submit(run_rank, rank) for rank in range(len(parts))]
    for future in sorted(futures, key=lambda done: isinstance(done.exception(), threading.BrokenBarrierError)):
        future.result()
    return [future.result() for future in futures]


def fit_on_ranks(X, borders, **options):
    """Return the labels, the eigenvectors and the diagnostics, on which all ranks must agree."""

    def run_stage(backend, rows, *given):
        fit = fit_clusters(*build_graph(backend, rows, *given), *given)
        columns = fit.clustering.labels, fit.embedding.pairs.vectors
        return *(backend.copy_to_host(fit.nodes.to_rows(backend, column)) for column in columns), fit.diagnostics

    labels, vectors, reports = zip(*run_on_ranks(run_stage, X, borders, **options), strict=True)
    facts = [report.to_dict() | {"stage_seconds": None} for report in reports]
    assert all(fact == facts[0] for fact in facts)
    return np.concatenate(labels), np.concatenate(vectors), reports[0]


def build_sharded_graph(X, borders, **options):
    """Return the graph over the input's rows, which must be distinct."""

    def run_stage(backend, *given):
        graph, nodes = build_graph(backend, *given)
        entries = graph.matrix.data, graph.halo.get_global_rows()[graph.matrix.indices], graph.matrix.indptr
        return scipy.sparse.csr_array(entries, shape=(graph.n_local, len(X))), nodes.positions

    rows, positions = zip(*run_on_ranks(run_stage, X, borders, **options), strict=True)
    positions = np.concatenate(positions)
    return scipy.sparse.vstack(rows).tocsr()[positions][:, positions]


def make_blobs(sizes, spread=1.0):
    rng = np.random.default_rng(0)
    truth = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    return (4 * np.eye(len(sizes), 6)[truth] + spread * rng.normal(size=(len(truth), 6))).astype("float32"), truth


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weights": "binary", "symmetrize": "mutual"},
        {"weights": "gaussian", "metric": "cosine"},
        {"weights": "self_tuning", "metric": "correlation"},
        {"weights": "shared_neighbors"},
    ],
    ids=str,
)
def test_exact_graph_matches_single_rank(options):
    X = make_blobs([300, 400, 500])[0]
    whole, sharded = (
        build_sharded_graph(X, borders, knn_method="exact", **options) for borders in ([], [100, 100, 900])
    )
    assert whole.nnz == sharded.nnz
    assert abs(whole - sharded).max() < 1e-6


@pytest.mark.parametrize("method", ["ivf", "faiss"])
def test_neighbors_across_members_are_found(method):
    if method == "faiss":
        pytest.importorskip("faiss")
    X = np.random.default_rng(0).normal(size=(5000, 6)).astype("float32")
    exact = build_sharded_graph(X, [], knn_method="exact", weights="binary")
    actual = build_sharded_graph(X, [1000, 3000], knn_method=method, weights="binary")
    assert exact.multiply(actual).nnz > 0.95 * exact.nnz


@pytest.mark.skipif(not select_backend("cpu", None, 1).can_scan_pairs(16, 100), reason="needs AVX2")
def test_pairs_across_members_serve_both_their_ends():
    X = datasets.cells(90_000, 4, 16)[0]
    whole, sharded = (build_sharded_graph(X, borders, weights="binary") for borders in ([], [0, 20_000, 50_000]))
    assert (whole != sharded).nnz == 0


@pytest.mark.parametrize("laplacian", ["symmetric", "random_walk", "unnormalized"])
@pytest.mark.parametrize("solver", ["auto", "lanczos", "lobpcg", "dense"])
def test_eigenpairs_are_those_of_one_member(solver, laplacian):
    X = make_blobs([200, 250, 300])[0]
    options = {"n_clusters": 3, "n_components": 3, "laplacian": laplacian, "knn_method": "exact", "eigen_tol": 1e-3}
    _, expected, whole = fit_on_ranks(X, [], eigen_solver="dense", **options)
    _, vectors, sharded = fit_on_ranks(X, [50, 400], eigen_solver=solver, **options)
    assert sharded.converged
    np.testing.assert_allclose(sharded.eigenvalues, whole.eigenvalues, rtol=1e-2, atol=1e-6)
    assert scipy.linalg.subspace_angles(vectors, expected).max() < 0.02


@pytest.mark.parametrize(
    "options",
    [{"assign_labels": rule} for rule in ("merge", "kmeans", "cluster_qr", "discretize", "sign")]
    + [{"n_clusters": "auto"}, {"regularization": 0.2}, {"assign_labels": "kmeans", "laplacian": "random_walk"}],
    ids=str,
)
def test_labels_are_those_of_one_member(options):
    X = make_blobs([500, 700, 900, 1100], 0.8)[0]
    whole, sharded = (fit_on_ranks(X, borders, **{"n_clusters": 4} | options)[0] for borders in ([], [0, 1500]))
    assert adjusted_rand_score(whole, sharded) > 0.98


@pytest.mark.parametrize("kind", ["peaks", "tails", "a small sample"])
def test_count_is_corrected_on_every_rank(kind, device):
    rng = np.random.default_rng(0)
    X, count = {
        "peaks": (rng.normal(5 * np.indices((3, 3)).reshape(2, -1).T.repeat(100, axis=0)), 9),
        "tails": (np.random.default_rng(1).lognormal(size=(500, 10)), 1),
        "a small sample": (rng.normal(size=(12, 20)), 1),
    }[kind]
    assert fit_on_ranks(X, [0, 7], device=device, n_clusters="auto")[0].max() + 1 == count


@pytest.mark.parametrize(("make", "k", "rule"), [(datasets.cells, 8, "merge"), (datasets.rings, 4, "cluster_qr")])
def test_larger_inputs_take_the_sampled_and_multilevel_paths(make, k, rule):
    (X, truth), options = make(20_000, k), {"n_clusters": k, "assign_labels": rule}
    whole, sharded = (fit_on_ranks(X, borders, **options)[0] for borders in ([], [5000, 10_000, 15_000]))
    assert adjusted_rand_score(whole[truth >= 0], sharded[truth >= 0]) > 0.98


@pytest.mark.parametrize("n_rows", [2000, 10_000])
def test_even_an_arbitrary_split_is_that_of_one_member(n_rows):
    X = make_blobs([n_rows])[0]
    whole, sharded = (fit_on_ranks(X, borders, n_clusters=5)[0] for borders in ([], [700, 1500]))
    assert adjusted_rand_score(whole, sharded) > 0.98


def test_random_block_does_not_depend_on_the_communicator(device):
    def run_stage(backend, rows, *_):
        return backend.copy_to_host(draw_random_rows(backend, len(rows), 8, "float32", np.random.default_rng(0)))

    whole, sharded = (
        np.vstack(run_on_ranks(run_stage, np.zeros(50), borders, device)) for borders in ([], [1, 1, 7, 20, 33])
    )
    np.testing.assert_array_equal(whole, sharded)


@pytest.mark.parametrize("rule", ["merge", "kmeans", "cluster_qr", "discretize", "sign"])
@pytest.mark.parametrize(("n_rows", "method"), [(12, "auto"), (20, "ivf"), (70, "ivf"), (300, "ivf")])
def test_members_may_be_left_with_no_points(n_rows, method, rule):
    X, truth = make_blobs([n_rows // 2] * 2, 0.3)
    labels = fit_on_ranks(
        X, [0, 3, 3, 6, 7, 8, 9, 10, 11, n_rows], n_clusters=2, assign_labels=rule, knn_method=method
    )[0]
    assert adjusted_rand_score(truth, labels) == 1


def test_repeats_on_different_members_are_one_point():
    X = make_blobs([300, 300], 0.8)[0].astype("float64") + 1e6
    labels, vectors, report = fit_on_ranks(np.vstack([X, X]), [600], n_clusters=2)
    assert (report.n_rows, report.n_distinct_rows) == (1200, 600)
    np.testing.assert_array_equal(labels[:600], labels[600:])
    np.testing.assert_array_equal(vectors[:600], vectors[600:])


def test_components_span_members_and_small_components_join_the_nearest_cluster():
    X, truth = make_blobs([900, 700], 0.3)
    small_component = X[truth == 1][:20] / 100 + 12 * np.eye(6, dtype="float32")[1]
    labels, _, report = fit_on_ranks(np.vstack([X, small_component]), [400, 800, 1200], n_clusters=2)
    assert report.component_sizes == [900, 700, 20]
    np.testing.assert_array_equal(labels, [*truth, *[1] * 20])


def test_invalid_row_error_gives_global_index():
    X = make_blobs([100, 100])[0]
    X[170, 2] = np.nan
    with pytest.raises(ValueError, match="X row 170 "):
        fit_on_ranks(X, [80, 150], n_clusters=2)


def test_sharded_projection_matches_single_rank(device):
    counts = gallery.make_documents(300)[0]

    def run_stage(backend, rows, options, _):
        own = to_device(backend, counts[backend.copy_to_host(rows)])
        return backend.copy_to_host(fit_projection(backend, own, 3, options.create_rng(5)).project_rows(backend, own))

    whole, sharded = (np.vstack(run_on_ranks(run_stage, np.arange(300), borders, device)) for borders in ([], [0, 100]))
    np.testing.assert_allclose(sharded @ sharded.T, whole @ whole.T, atol=1e-3)


def test_sharded_fit_runs_on_cuda(cupy):
    X, truth = make_blobs([120, 150, 180], 0.6)
    labels, _, report = fit_on_ranks(X, [0, 200], device="cuda", n_clusters=3, knn_method="ivf")
    assert report.device == "cuda"
    assert adjusted_rand_score(truth, labels) > 0.98


def test_faiss_queries_visit_only_the_workers_that_they_probe(monkeypatch):
    pytest.importorskip("faiss")
    X, searched, search = np.random.default_rng(0).random((9000, 2), "float32"), [], InvertedFile.search

    def count_calls(file, backend, queries, *arguments):
        searched.append(len(queries))
        return search(file, backend, queries, *arguments)

    monkeypatch.setattr(InvertedFile, "search", count_calls)
    build_sharded_graph(X, [2000, 4000, 6000], knn_method="faiss")
    assert len(X) < sum(searched) < 2 * len(X)
