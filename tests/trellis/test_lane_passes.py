"""The passes in SIMD lanes, against the textbook recursion in log space."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

from bayeshmm.trellis import lane_passes
from bayeshmm.trellis.batch import ChainArrays, Trellis
from tests.trellis.cases import compute_log, sample_stochastic_rows

EMPTY = np.empty((0, 0))


def run_reference(initial, transition, log_emission, bounds):
    """Return scores, smoothed probabilities and counts. Rows are normalized for precision."""
    log_transition, scores = compute_log(transition), np.zeros(len(bounds) - 1)
    alpha, beta = np.zeros((2, *log_emission.shape))
    counts = np.zeros(transition.shape)
    for s in range(len(scores)):
        log_prediction = compute_log(initial[min(s, len(initial) - 1)])
        for t in range(bounds[s], bounds[s + 1]):
            log_normalizer = np.logaddexp.reduce(log_prediction + log_emission[t])
            alpha[t], scores[s] = (
                log_prediction + log_emission[t] - log_normalizer,
                scores[s] + log_normalizer,
            )
            log_prediction = np.logaddexp.reduce(alpha[t, :, None] + log_transition, axis=0)
        for t in range(bounds[s + 1] - 1, bounds[s], -1):
            after = log_transition + log_emission[t] + beta[t]
            beta[t - 1] = np.logaddexp.reduce(after - after.max(), axis=1)
            pairs = alpha[t - 1, :, None] + after
            counts += np.exp(pairs - np.logaddexp.reduce(pairs, axis=None))
    return scores, softmax(alpha + beta, axis=1), counts


def run_lane_passes(initial, transition, log_emission, bounds, factor=1.0):
    """Return the same for a batch of draws from the lane kernels, which must accept the input."""
    n_draws, _, n = log_emission.shape
    weights, tables = transition.reshape(n_draws, 1, -1), np.empty((2, *log_emission.shape))
    scores, counts = np.full((n_draws, len(bounds) - 1), np.nan), np.zeros(weights.shape)
    assert lane_passes.run_forward(n)(initial, weights, log_emission, bounds, *tables, scores)
    factors = np.full(scores.shape, factor)
    assert lane_passes.run_backward(n)(weights, bounds, *tables, factors, tables[0], counts)
    return scores, tables[0] / factor, counts.reshape(transition.shape) / factor


def assert_matches_reference(initial, transition, log_emission, bounds, factor=1.0):
    actual_results = run_lane_passes(initial, transition, log_emission, bounds, factor)
    for b in range(len(transition)):
        expected = run_reference(initial[b], transition[b], log_emission[b], bounds)
        for actual_value, expected_value in zip(actual_results, expected, strict=True):
            assert_allclose(actual_value[b], expected_value, rtol=1e-9, atol=1e-12)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    n=st.sampled_from([2, 3, 4]),
    n_steps=st.integers(lane_passes.MIN_STEPS, 400),
    n_boundaries=st.sampled_from([0, 1, 9, 150]),
    exit_probability=st.sampled_from([1, 0.1, 1e-4, 1e-50]),
    emission_scale=st.sampled_from([0, 0.1, 3, 2000]),
    has_initial_per_sequence=st.booleans(),
)
def test_lanes_match_the_reference_for_any_boundaries_and_mixing_rate(
    seed, n, n_steps, n_boundaries, exit_probability, emission_scale, has_initial_per_sequence
):
    rng = np.random.default_rng(seed)
    bounds = np.unique([0, *rng.integers(n_steps, size=n_boundaries), n_steps])
    transition = (1 - exit_probability) * np.eye(n) + exit_probability * sample_stochastic_rows(
        rng, (2, n, n)
    )
    log_emission = emission_scale * rng.normal(size=(2, n_steps, n))
    log_emission[rng.random((2, n_steps)) < 0.2] = 0
    log_emission[..., 1][rng.random((2, n_steps)) < 0.02] = -np.inf
    initial = sample_stochastic_rows(
        rng, (2, len(bounds) - 1 if has_initial_per_sequence else 1, n)
    )
    assert_matches_reference(initial, transition, log_emission, bounds, factor=-2.5)


@pytest.mark.parametrize(("n", "n_steps"), [(4, 2000), (4, 2001), (4, 4013), (7, 2500), (8, 1001)])
@pytest.mark.parametrize("emission_scale", [0.01, 2])
def test_each_block_continues_from_the_previous_one(n, n_steps, emission_scale):
    rng = np.random.default_rng(n_steps)
    transition = 0.999 * np.eye(n) + 0.001 * sample_stochastic_rows(rng, (1, n, n))
    log_emission = emission_scale * rng.normal(size=(1, n_steps, n))
    for bounds in ([0, n_steps], np.unique([*range(0, n_steps, 125), n_steps - 1, n_steps])):
        assert_matches_reference(
            sample_stochastic_rows(rng, (1, 1, n)), transition, log_emission, np.array(bounds)
        )


@pytest.mark.parametrize("fault", ["zero transition", "impossible step", "NaN", "improbable start"])
def test_unsupported_input_falls_back_to_the_general_recursion(fault):
    initial, transition = np.array([1.0, 0.0]), np.array([[0.9, 0.1], [0.2, 0.8]])
    log_emission, bounds = np.random.default_rng(0).normal(size=(300, 2)), np.array([0, 130, 300])
    if fault == "zero transition":
        transition[1] = 0, 1
    elif fault == "improbable start":
        log_emission[130, 0] = -900
    else:
        log_emission[200] = np.nan if fault == "NaN" else -np.inf
    chain = ChainArrays(initial[None, None], transition.reshape(1, 1, 4), bounds)
    tables = EMPTY[None]
    arguments = (chain.initial, chain.weights, log_emission[None], bounds, tables, tables)
    assert not lane_passes.run_forward(2)(*arguments, np.empty((1, 2)))
    forward = Trellis(chain, log_emission[None]).forward()
    n_possible = 2 if fault in ("zero transition", "improbable start") else 1
    scores, smoothed, counts = run_reference(
        initial[None], transition, log_emission[: bounds[n_possible]], bounds[: n_possible + 1]
    )
    assert_allclose(forward.log_likelihood[0], [*scores, -np.inf][:2], rtol=1e-12)
    actual_value = forward.smooth_with_counts()
    assert_allclose(actual_value[0][0, : len(smoothed)], smoothed, atol=1e-12)
    assert_allclose(actual_value[1].reshape(2, 2), counts, atol=1e-10)


def test_every_query_reads_the_tables_of_the_lane_pass():
    rng = np.random.default_rng(0)
    initial, transition = (
        sample_stochastic_rows(rng, (1, 1, 3)),
        sample_stochastic_rows(rng, (1, 3, 3)),
    )
    chain = ChainArrays(initial, transition.reshape(1, 1, 9), np.array([0, 333, 700]))
    trellis = Trellis(chain, 5 * rng.normal(size=(1, 700, 3)))
    uniforms, factors = rng.random((1, 2, 700)), np.array([[1.0, -3.0]])
    for query in (
        lambda tables: [tables.filter()],
        lambda tables: tables.predict(),
        lambda tables: tables.leave_one_out(),
        lambda tables: [tables.sample(uniforms)],
        lambda tables: tables.smooth_with_counts(factors),
        lambda tables: [logsumexp(tables.compute_final_filter()[..., :2], axis=2)],
    ):
        results = (
            query(trellis.forward()),
            query(trellis._run_forward(store_tables=True, force_log_space=True)),
        )
        for actual_value, expected_value in zip(*results, strict=True):
            assert_allclose(actual_value, expected_value, rtol=1e-9, atol=1e-12)
