"""The consensus of several runs, against the same on dense matrices."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import spectral_gpu as sg
from spectral_gpu.assign import merge
from spectral_gpu.assign.consensus import LabelEnsemble

seeds = st.integers(0, 2**32)


def make_noisy_runs(seed, error):
    """Return five groups, and seven labelings that number them differently and each get some nodes wrong."""
    rng = np.random.default_rng(seed)
    groups = np.arange(300) % 5
    wrong = np.where(rng.random((7, 300)) < error, rng.integers(5, size=(7, 300)), groups)
    return groups, [rng.permutation(5)[labels] for labels in wrong]


@given(seeds)
def test_typical_run_shares_most_pairs(seed):
    runs = make_noisy_runs(seed, 0.3)[1]
    pairs = np.array([labels == labels[:, None] for labels in runs], float)
    scores = 0
    for weighted in (pairs, pairs / pairs.sum(axis=2, keepdims=True)):
        shared = np.einsum("aij,bij->ab", weighted, weighted)
        scores += (shared / (np.diag(shared) + np.diag(shared)[:, None])).sum(axis=1)
    assert_allclose(scores[LabelEnsemble(runs).find_medoid_run()], scores.max())


@given(seeds)
def test_vote_corrects_the_errors_of_a_run(seed):
    groups, runs = make_noisy_runs(seed, 0.1)
    voted = LabelEnsemble(runs).vote_labels(0)
    assert np.sort(np.bincount(5 * groups + voted))[-5:].sum() >= 297


def test_no_cluster_is_voted_away():
    lone = np.repeat([0, 1], [90, 10])
    assert_array_equal(LabelEnsemble([lone, *[np.repeat([0, 1, 0], [10, 10, 80])] * 6]).vote_labels(0), lone)


def test_runs_agree_only_if_every_cluster_has_a_counterpart():
    runs = make_noisy_runs(0, 0.02)[1]
    assert LabelEnsemble(runs[:2]).has_agreement()
    assert not LabelEnsemble([runs[0], np.where(np.arange(300) < 3, 5, runs[0])]).has_agreement()
    assert not LabelEnsemble(make_noisy_runs(0, 0.5)[1][:2]).has_agreement()


@pytest.mark.parametrize(
    ("offset", "n_clusters", "n_init", "expected"),
    [(100, 3, "auto", 1), (100, 3, 4, 4), (100, "auto", "auto", 2), (0, 12, "auto", 3), (0, 12, 1, 1)],
)
def test_run_count_follows_the_evidence(monkeypatch, offset, n_clusters, n_init, expected):
    calls, make_run = [], merge._make_run
    monkeypatch.setattr(merge, "_make_run", lambda *args: calls.append(1) or make_run(*args))
    X = np.random.default_rng(0).normal(size=(600, 5)) + offset * (np.arange(600) % 3)[:, None]
    sg.SpectralClustering(n_clusters, n_init=n_init, device="cpu").fit(X)
    assert len(calls) == expected


def test_concurrent_runs_give_the_labels_of_sequential_ones():
    X = sg.datasets.cells(3000, seed=1)[0]
    one, two = (sg.SpectralClustering(40, n_init=7, device="cpu", n_jobs=n_jobs).fit(X) for n_jobs in (1, 2))
    assert_array_equal(one.labels_, two.labels_)
    assert_array_equal(one.linkage_, two.linkage_)
