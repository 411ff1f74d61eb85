import sys
import threading

import numba
import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from bayeshmm.trellis import elementary
from bayeshmm.trellis.batch import ONE_MATRIX, ChainArrays, Trellis
from tests.trellis.cases import (
    TrellisCase,
    compute_reference_counts,
    generate_cases,
    sample_stochastic_rows,
)

EXACT = {"rtol": 0, "atol": 1e-9}


def build_batch(*draws):
    n_steps, n = draws[0].log_emission.shape
    chain = ChainArrays(
        np.stack([draw.initial[None] for draw in draws]),
        np.stack([draw.transition.reshape(-1, n * n) for draw in draws]),
        draws[0].bounds,
        np.arange(n_steps) if draws[0].transition.ndim == 3 else ONE_MATRIX,
    )
    return Trellis(chain, np.stack([draw.log_emission for draw in draws]))


def assert_matches_masking(case, result, is_visible):
    """Assert that step t of `result` equals enumeration over the steps `is_visible(steps, t)`."""
    (states,), (scores,) = result
    steps = np.arange(len(states))[:, None]
    for t in range(len(states)):
        excluding, including = (
            case._replace(log_emission=np.where(mask, case.log_emission, 0))
            for mask in (is_visible(steps, t), is_visible(steps, t) | (steps == t))
        )
        assert_allclose(states[t], excluding.compute_expectations()[0][t], **EXACT)
        assert_allclose(
            scores[t],
            (including.compute_log_likelihoods() - excluding.compute_log_likelihoods()).sum(),
            **EXACT,
        )


@given(generate_cases())
def test_prediction_uses_earlier_steps_only(case):
    assert_matches_masking(case, build_batch(case).forward().predict(), np.less)


@given(generate_cases())
def test_leave_one_out_uses_every_other_step(case):
    assert_matches_masking(case, build_batch(case).forward().leave_one_out(), np.not_equal)


def test_a_batch_mixes_scaled_and_log_space_sequences():
    rng = np.random.default_rng(0)
    lengths = [30, 400, 5, 600, 20]
    log_emission = rng.normal(size=(sum(lengths), 2))
    log_emission[100:130, 0] -= 40
    log_emission[130:170, 1] -= 40
    matrices = [
        sample_stochastic_rows(rng, (2, 2)),
        np.array([[0.99, 0.01], [0, 1]]),
        sample_stochastic_rows(rng, (2, 2)),
    ]
    draws = [
        TrellisCase(np.array([0.7, 0.3]), matrix, log_emission, lengths) for matrix in matrices
    ]
    batch = build_batch(*draws)
    forward = batch.forward()
    assert_array_equal(forward.is_log_space[:, :3], [[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    assert_allclose(batch.log_likelihood(), forward.log_likelihood, rtol=1e-14)
    smoothed, counts = forward.smooth_with_counts()
    for b, draw in enumerate(draws):
        expected = sum(
            compute_reference_counts(*arguments) for _, arguments in draw.iterate_sequences()
        )
        assert_allclose(counts[b].reshape(2, 2), expected, **EXACT)
        for s, (steps, arguments) in enumerate(draw.iterate_sequences()):
            single = build_batch(TrellisCase(*arguments, [lengths[s]])).forward()
            assert_allclose(forward.log_likelihood[b, s], single.log_likelihood[0, 0], **EXACT)
            assert_allclose(smoothed[b, steps], single.smooth()[0], **EXACT)


def test_simulated_transitions_have_their_probabilities():
    matrix = np.array([[0.7, 0.3, 0], [0.1, 0.5, 0.4], [0.6, 0, 0.4]])
    case = TrellisCase(np.array([0, 1.0, 0]), matrix, np.zeros((30000, 3)), [10] * 3000)
    paths = build_batch(case).chain.simulate_paths(np.random.default_rng(0)).reshape(-1, 10)
    assert_array_equal(paths[:, 0], 1)
    counts = np.bincount((3 * paths[:, :-1] + paths[:, 1:]).ravel(), minlength=9).reshape(3, 3)
    expected = counts.sum(axis=1, keepdims=True) * matrix
    assert (abs(counts - expected) <= 4 * np.sqrt(expected * (1 - matrix))).all()


def test_polynomial_exp_matches_numpy():
    exp = np.vectorize(numba.njit(lambda x: elementary.exp(x)))
    x = np.concatenate([np.linspace(-708, 708.9, 20001), -np.logspace(-20, 0, 100), [0]])
    assert (abs(exp(x) - np.exp(x)) <= 3 * np.spacing(np.exp(x))).all()
    with np.errstate(invalid="ignore", over="ignore"):
        assert_array_equal(exp([-709, -1e300, -np.inf, np.nan]), [0, 0, 0, np.nan])


def test_kernels_release_the_gil():
    batch = build_batch(
        TrellisCase(np.ones(2) / 2, np.ones((2, 2)) / 2, np.zeros((200_000, 2)), [200_000])
    )
    batch.log_likelihood()
    progress, interval = [], sys.getswitchinterval()

    def score_repeatedly():
        while len(progress) < 200 and "interleaved" not in progress:
            batch.log_likelihood()
            progress.append("scored")

    # Without forced switches, this thread runs before the worker ends only if the GIL is free.
    sys.setswitchinterval(1000)
    try:
        worker = threading.Thread(target=score_repeatedly)
        worker.start()
        progress.append("interleaved")
        worker.join()
    finally:
        sys.setswitchinterval(interval)
    assert progress[-1] == "scored"


@pytest.mark.parametrize("log_density_range", [150, 400, 1000])
def test_the_scaled_pass_is_kept_only_where_it_equals_log_space(log_density_range):
    """Zeros, tiny transitions and misleading observations make weights underflow and recover."""
    rng = np.random.default_rng(log_density_range)
    n_draws, n_steps, n = 600, 40, 4
    weights = sample_stochastic_rows(rng, (n_draws, n, n), zero_fraction=0.5)
    weights *= 10.0 ** -rng.choice([0, 0, 120, 290], weights.shape)
    weights /= weights.sum(axis=2, keepdims=True)
    runs = np.repeat(rng.random((n_draws, n_steps // 4, n)), 4, axis=1)
    chain = ChainArrays(
        np.full((n_draws, 1, n), 1 / n), weights.reshape(n_draws, 1, -1), np.array([0, n_steps])
    )
    trellis = Trellis(chain, -log_density_range * runs**3)
    scaled, log_space = (
        trellis.forward(),
        trellis._run_forward(store_tables=True, force_log_space=True),
    )
    underflowed = (scaled.predicted[:, 1:].min(axis=(1, 2)) < 1e-200) & ~scaled.is_log_space[:, 0]
    assert underflowed.any()
    assert scaled.is_log_space.any()
    assert_allclose(scaled.log_likelihood, log_space.log_likelihood, rtol=1e-12)
    for actual, expected in zip(
        scaled.smooth_with_counts(), log_space.smooth_with_counts(), strict=True
    ):
        assert_allclose(actual, expected, atol=1e-9)
