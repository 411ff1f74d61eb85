"""Likelihoods, state probabilities and state paths."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats
from scipy.special import logsumexp

from bayeshmm.results.decoding import rank_paths
from bayeshmm.trellis.batch import ChainArrays, Trellis
from tests import oracles
from tests.results.helpers import (
    KNOWN_FIT,
    LEFT_TO_RIGHT_FIT,
    SHORT_SERIES,
    build_two_draw_fit,
    enumerate_log_likelihoods,
    enumerate_smoothed,
    get_posterior,
    iterate_oracle_inputs,
)

KINDS = ["smoothed", "filtered", "predicted"]


def enumerate_probabilities(fit, kind):
    """Return the (time, state) probabilities of `SHORT_SERIES`, by masking the later steps."""
    rows = []
    for t in range(len(SHORT_SERIES)):
        y = SHORT_SERIES.copy()
        y[{"smoothed": len(y), "filtered": t + 1, "predicted": t}[kind] :] = np.nan
        rows.append(enumerate_smoothed(fit, y)[:, t].mean(axis=0))
    return np.array(rows)


@pytest.mark.parametrize("kind", KINDS)
def test_state_probabilities_are_the_mean_over_draws(kind):
    fit = build_two_draw_fit()
    assert_allclose(fit.state_probabilities(kind=kind), enumerate_probabilities(fit, kind))


@pytest.mark.parametrize("kind", KINDS)
def test_state_probabilities_of_continued_data_condition_on_the_fitted_data(kind):
    fit = build_two_draw_fit(SHORT_SERIES[:4])
    actual = fit.state_probabilities(SHORT_SERIES[4:], kind=kind, continues=True)
    assert_allclose(actual, enumerate_probabilities(fit, kind)[4:])


def test_state_probabilities_do_not_allocate_an_array_for_all_draws():
    fit, y = get_posterior(), np.tile(oracles.Y, 25)
    tracemalloc.start()
    fit.state_probabilities(y)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    full_array_bytes = 8 * fit.n_draws * len(y) * 2
    assert peak_bytes < full_array_bytes / 2


def test_log_score_is_the_log_mean_likelihood_over_draws():
    fit = build_two_draw_fit(SHORT_SERIES[:4])
    expected = logsumexp(enumerate_log_likelihoods(fit, SHORT_SERIES), b=0.5)
    assert_allclose(fit.log_score(SHORT_SERIES), expected)


def test_log_score_of_continued_data_conditions_each_draw_on_the_fitted_data():
    fit = build_two_draw_fit(SHORT_SERIES[:4])
    joint, past = (enumerate_log_likelihoods(fit, y) for y in (SHORT_SERIES, SHORT_SERIES[:4]))
    assert_allclose(fit.log_score(SHORT_SERIES[4:], continues=True), logsumexp(joint - past, b=0.5))


def test_log_likelihood_of_continued_data_follows_the_chain_rule():
    fit = build_two_draw_fit(SHORT_SERIES[:4])
    expected = fit.log_likelihood(SHORT_SERIES) - fit.log_likelihood()
    assert_allclose(fit.log_likelihood(SHORT_SERIES[4:], continues=True), expected)


def test_sampled_paths_follow_the_enumerated_distribution():
    fit, n_paths = build_two_draw_fit(SHORT_SERIES[:3]), 20_000
    log_joints = [
        oracles.enumerate_paths(*inputs)[1] for inputs in iterate_oracle_inputs(fit, SHORT_SERIES)
    ]
    # The marginal distribution of the last three states.
    expected = special.softmax(log_joints, axis=1).reshape(-1, 8, 8).sum(axis=1).mean(axis=0)

    def compute_p_value(continues):
        paths = fit.sample_paths(SHORT_SERIES[3:], draws=n_paths, seed=1, continues=continues)
        counts, is_common = np.bincount(paths.values @ [4, 2, 1], minlength=8), expected > 1e-3
        expected_counts = expected[is_common] * n_paths
        return stats.chisquare(counts[is_common], expected_counts, sum_check=False).pvalue

    assert compute_p_value(continues=True) > 0.001 > compute_p_value(continues=False)


@given(st.integers(0, 10**6), st.sampled_from([(5,), (1,), (2, 1, 2)]), st.integers(1, 300))
def test_ranked_paths_equal_enumeration(seed, lengths, n_paths):
    rng, n_steps, bounds = np.random.default_rng(seed), sum(lengths), np.cumsum([0, *lengths])
    # Few distinct values produce ties, and zeros produce impossible paths.
    matrices = rng.integers(0, 3, (n_steps, 3, 3)) + np.eye(3)
    matrices /= matrices.sum(axis=2, keepdims=True)
    initial, log_emission = np.array([0.5, 0.5, 0]), -rng.integers(0, 3, (n_steps, 3)).astype(float)
    weights = matrices.reshape(1, n_steps, 9)
    chain = ChainArrays(initial[None, None], weights, bounds, np.arange(n_steps))
    viterbi = Trellis(chain, log_emission[None]).viterbi(backpointers=True)
    log_probs, paths = zip(*rank_paths(chain, viterbi, n_paths), strict=True)

    matrices_with_restarts = matrices.copy()
    matrices_with_restarts[bounds[:-1]] = initial
    all_paths, log_joint = oracles.enumerate_paths(initial, matrices_with_restarts, log_emission)
    expected = dict(zip(map(tuple, all_paths), log_joint, strict=True))
    assert_allclose(log_probs, np.sort(log_joint[log_joint > -np.inf])[::-1][:n_paths])
    assert_allclose(log_probs, [expected[tuple(path)] for path in paths])
    assert len(set(map(tuple, paths))) == len(paths)


def test_best_paths_are_the_most_probable_and_begin_with_the_viterbi_path():
    paths, log_joint = oracles.enumerate_paths(
        *next(iterate_oracle_inputs(KNOWN_FIT, SHORT_SERIES))
    )
    best, viterbi = KNOWN_FIT.best_paths(SHORT_SERIES, n=4), KNOWN_FIT.viterbi(SHORT_SERIES)
    assert_array_equal([path.states for path in best], paths[np.argsort(-log_joint)[:4]])
    assert_array_equal(best[0].states, viterbi.states)
    assert_allclose([best[0].log_prob, viterbi.log_prob], log_joint.max())


def test_best_paths_omit_paths_with_a_forbidden_transition():
    assert len(LEFT_TO_RIGHT_FIT.best_paths(SHORT_SERIES, n=100)) == len(SHORT_SERIES)


def test_best_paths_omit_paths_that_contradict_known_states():
    known_states = [0, 1, None, 1, None, 0]
    assert len(KNOWN_FIT.best_paths(SHORT_SERIES, n=9, known_states=known_states)) == 4


def test_best_paths_rejects_a_count_of_zero():
    with pytest.raises(ValueError, match="n must be at least 1"):
        KNOWN_FIT.best_paths(SHORT_SERIES, n=0)
