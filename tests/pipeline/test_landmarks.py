"""``n_landmarks``: labels against known classes, and the attributes and methods of a fit on centroids."""

import json
import pickle

import gallery
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import spectral_gpu as sg
from spectral_gpu.backends import to_host

pytestmark = pytest.mark.filterwarnings("ignore::spectral_gpu.DisconnectedGraphWarning")

X, TRUTH = sg.datasets.cells(6000, n_types=5, dim=20, seed=3)


@pytest.fixture(scope="module")
def model():
    return sg.SpectralClustering(5, n_landmarks=400, device="cpu").fit(X[:5000])


def test_labels_match_classes_on_each_device(device, tmp_path):
    points, classes = gallery.make_blobs((500, 300, 200))
    fitted = sg.SpectralClustering(3, n_landmarks=100, device=device).fit(points)
    assert fitted.diagnostics_.device == device
    assert adjusted_rand_score(classes, fitted.labels_) == 1
    assert_array_equal(fitted.predict(points), fitted.labels_)
    assert_array_equal(fitted.predict_proba(points[:50]).argmax(axis=1), fitted.labels_[:50])
    assert_array_equal(fitted.transform(points[:50]), fitted.embedding_[:50])
    fitted.save(tmp_path / "model.npz")
    assert_array_equal(sg.load(tmp_path / "model.npz", "cpu").predict(points), fitted.labels_)


def test_cuda_input_gives_cuda_results(cupy):
    points, classes = gallery.make_blobs((300, 200))
    fitted = sg.SpectralClustering(2, n_landmarks=60).fit(cupy.asarray(points), sample_weight=np.full(500, 2))
    assert isinstance(fitted.labels_, cupy.ndarray)
    assert adjusted_rand_score(classes, to_host(fitted.labels_)) == 1


@pytest.mark.parametrize(
    ("generate", "options"),
    [
        (lambda: sg.datasets.cells(30_000, n_types=12, seed=11), {}),
        (lambda: sg.datasets.cells(30_000, n_types=12, seed=12), {"n_clusters": "auto"}),
        (lambda: sg.datasets.cells(20_000, n_types=6, seed=13), {"metric": "correlation"}),
        (lambda: sg.datasets.taxonomy(40_000, seed=11), {}),
        (lambda: sg.datasets.rings(20_000, seed=11), {}),
        (lambda: sg.datasets.rings(20_000, seed=11), {"assign_labels": "kmeans"}),
    ],
    ids=["cells", "automatic count", "correlation", "taxonomy", "rings", "rings by k-means"],
)
def test_automatic_landmark_count_recovers_classes(generate, options):
    points, classes = generate()
    fitted = sg.SpectralClustering(**{"n_clusters": classes.max() + 1, "n_landmarks": "auto"} | options).fit(points)
    assert fitted.diagnostics_.n_landmarks <= len(points) / 4
    assert adjusted_rand_score(classes[classes >= 0], fitted.labels_[classes >= 0]) > 0.9


def test_attributes_describe_rows(model):
    assert model.labels_.shape == model.confidence_.shape == model.pieces_.shape == (5000,)
    assert model.embedding_.shape == (5000, len(model.eigenvalues_))
    assert model.affinity_matrix_.shape == (5000, 5000)
    assert model.connectivity_.shape == (5, 5)
    assert model.diagnostics_.cluster_sizes == sorted(np.bincount(model.labels_).tolist(), reverse=True)
    assert model.diagnostics_.cluster_sizes == np.bincount(model.labels_).tolist()
    assert len(np.unique(model.embedding_, axis=0)) <= model.diagnostics_.n_landmarks <= 400
    assert "landmarks" in model.diagnostics_.summary()["rows"]


def test_cluster_counts_nest(model):
    coarse, fine = model.labels_at(3), model.labels_at(8)
    assert len(set(zip(coarse, model.labels_, strict=True))) == 5
    assert len(set(zip(model.labels_, fine, strict=True))) == 8


def test_new_rows_get_their_classes(model):
    labels, probabilities = model.predict(X[5000:]), model.predict_proba(X[5000:])
    assert adjusted_rand_score(TRUTH, np.concatenate([model.labels_, labels])) > 0.95
    assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)
    assert_array_equal(probabilities.argmax(axis=1), labels)
    assert_array_equal(model.predict(X[5000:5001]), labels[:1])


@pytest.mark.parametrize(("knn_method", "min_recall"), [("auto", 0.92), ("exact", 0.999)])
def test_rows_are_assigned_to_nearest_landmark(knn_method, min_recall, tmp_path):
    points = np.random.default_rng(0).standard_normal((8000, 24), np.float32)
    sg.SpectralClustering(2, n_landmarks=1000, knn_method=knn_method).fit(points).save(tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as saved:
        assert np.mean(cdist(points, saved["points"]).argmin(axis=1) == saved["row_nodes"]) > min_recall
        assert_array_equal(saved["copies"], np.bincount(saved["row_nodes"]))


def test_saved_and_pickled_models_predict_alike(model, tmp_path):
    model.save(tmp_path / "model.npz")
    for restored in (sg.load(tmp_path / "model.npz", "cpu"), pickle.loads(pickle.dumps(model))):
        assert restored.get_params() == model.get_params()
        assert_array_equal(restored.labels_at(7), model.labels_at(7))
        assert_array_equal(restored.predict_proba(X[5000:]), model.predict_proba(X[5000:]))


@pytest.mark.parametrize("probe_count", [0, 10**9, "3"])
def test_load_rejects_invalid_probe_count(model, tmp_path, probe_count):
    model.save(path := tmp_path / "model.npz")
    with np.load(path) as archive:
        members = dict(archive)
    description = json.loads(members["description"].tobytes()) | {"landmark_probes": probe_count}
    np.savez(path, **members | {"description": np.frombuffer(json.dumps(description).encode(), np.uint8)})
    with pytest.raises(ValueError, match="landmark_probes"):
        sg.load(path)


def test_result_does_not_depend_on_thread_count(model):
    assert_array_equal(
        sg.SpectralClustering(5, n_landmarks=400, n_jobs=2).fit(X[:5000]).embedding_,
        sg.SpectralClustering(5, n_landmarks=400, n_jobs=1).fit(X[:5000]).embedding_,
    )


@pytest.mark.parametrize("n_landmarks", ["auto", 600, 10**6])
def test_small_input_is_clustered_without_landmarks(n_landmarks):
    fitted = sg.SpectralClustering(5, n_landmarks=n_landmarks).fit(X[:600])
    assert fitted.diagnostics_.n_landmarks is None
    assert_array_equal(fitted.labels_, sg.SpectralClustering(5).fit_predict(X[:600]))


@pytest.mark.parametrize("n_landmarks", [1, 2, 3, 7, 40, 999])
def test_any_landmark_count_gives_requested_clusters(n_landmarks):
    labels = sg.SpectralClustering(min(n_landmarks, 3), n_landmarks=n_landmarks).fit_predict(X[:1000])
    assert len(set(labels)) == min(n_landmarks, 3)


@pytest.mark.parametrize("heavy_count", [1, 1000, 5000])
def test_very_heavy_rows_leave_landmarks_for_the_other_clusters(heavy_count):
    classes = np.arange(6000) // 1000
    points = 12 * np.eye(12)[classes] + np.random.default_rng(0).normal(size=(6000, 12))
    weights = np.where(np.arange(6000) < heavy_count, 10**6, 1)
    labels = sg.SpectralClustering(6, n_landmarks=500).fit(points, sample_weight=weights).labels_
    assert adjusted_rand_score(classes, labels) > 0.99


def test_rows_of_zero_weight_get_no_cluster():
    points, classes = gallery.make_blobs((900, 600, 1500))
    labels = sg.SpectralClustering(2, n_landmarks=150).fit(points, sample_weight=classes < 2).labels_
    assert adjusted_rand_score(classes[classes < 2], labels[classes < 2]) == 1


def test_duplicate_rows_become_one_landmark():
    points = np.repeat(np.eye(3), [700, 200, 100], axis=0)
    fitted = sg.SpectralClustering(3, n_landmarks=50).fit(points)
    assert fitted.diagnostics_.n_landmarks == 3
    assert_array_equal(fitted.labels_, points.argmax(axis=1))
    with pytest.raises(ValueError, match="3 distinct landmarks, fewer than n_clusters=4"):
        sg.SpectralClustering(4, n_landmarks=50).fit(points)


def test_large_offset_of_float64_rows_is_removed():
    assert adjusted_rand_score(TRUTH, sg.SpectralClustering(5, n_landmarks=400).fit_predict(X + np.float64(1e9))) > 0.95


def test_narrow_sparse_rows_give_labels_of_classes():
    labels = sg.SpectralClustering(5, n_landmarks=400).fit_predict(scipy.sparse.coo_array(X))
    assert adjusted_rand_score(TRUTH, labels) > 0.95


def test_wide_sparse_rows_are_projected():
    counts, topics = gallery.make_documents(4000, n_words=3000)
    fitted = sg.SpectralClustering(3, n_landmarks=300, metric="cosine").fit(counts)
    assert fitted.diagnostics_.projected_dimensions
    assert adjusted_rand_score(topics, fitted.labels_) > 0.9
    assert_array_equal(fitted.predict(counts[:100]), fitted.labels_[:100])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"n_landmarks": value}, "^n_landmarks must be an integer") for value in (0, 0.1, True, "many")),
        ({"n_landmarks": 4}, "at least n_clusters=5; got 4"),
        ({"n_landmarks": 100, "affinity": "precomputed"}, "n_landmarks needs points"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(ValueError, match=message):
        sg.SpectralClustering(5, **options).fit(X)


def test_stability_rejects_landmarks(model):
    with pytest.raises(ValueError, match="n_landmarks=400"):
        sg.stability(model, X[:5000])
