"""A transition that is defined outside the library works with every part of it."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import bayeshmm as bh
from tests.oracles import enumerate_paths
from tests.transitions.example_transition import Ring

MEANS, SIGMA, ADVANCE = np.array([0.0, 4.0, 2.0]), 0.5, 0.2


def build_matrix(advance):
    stay = 1 - advance
    return np.array([[stay, advance, 0], [0, stay, advance], [advance, 0, stay]])


def build_known_fit(advance=ADVANCE):
    hmm = bh.HMM(3, bh.Normal(), transition=Ring())
    return hmm.with_parameters(advance=advance, mu=MEANS, sigma=SIGMA)


@pytest.fixture(scope="module")
def series():
    return build_known_fit().simulate(400, seed=0)["y"].to_numpy()


def compute_likelihood_grid(series):
    grid = np.linspace(0.05, 0.4, 351)
    hmm = bh.HMM(3, bh.Normal(MEANS, SIGMA))
    fits = (hmm.with_parameters(transition=build_matrix(advance)) for advance in grid)
    return grid, np.array([fit.log_likelihood(series) for fit in fits])


def test_likelihood_matches_path_enumeration():
    y = np.array([0.2, 3.1, 3.8, 2.5, 1.0, 0.1])
    log_emission = stats.norm.logpdf(y[:, None], MEANS, SIGMA)
    expected, reversed_ring = (
        logsumexp(enumerate_paths(np.full(3, 1 / 3), matrix, log_emission)[1])
        for matrix in (build_matrix(ADVANCE), build_matrix(ADVANCE).T)
    )
    actual = build_known_fit().log_likelihood(y)
    assert actual == pytest.approx(expected, abs=1e-10)
    assert actual != pytest.approx(reversed_ring, abs=1)


@pytest.mark.parametrize("method", ["em", pytest.param("auto", marks=pytest.mark.slow)])
def test_maximum_likelihood_matches_grid_search(series, method):
    grid, log_likelihoods = compute_likelihood_grid(series)
    hmm = bh.HMM(3, bh.Normal(MEANS, SIGMA), transition=Ring())
    fit = hmm.fit_ml(series, method=method, seed=0)
    assert fit.params["advance"].item() == pytest.approx(grid[log_likelihoods.argmax()], abs=1e-3)
    assert fit.log_likelihood() >= log_likelihoods.max() - 1e-6


def test_states_are_not_sorted_against_the_direction_of_the_ring(series):
    """Sorting the means would reverse this ring, which is not a symmetry of the model."""
    # `Ring` declares no symmetries, so its rotations are reported as distinct modes.
    with pytest.warns(bh.FitWarning, match="competing mode"):
        fit = bh.HMM(3, bh.Normal(), transition=Ring()).fit_ml(series, method="em", seed=0)
    assert fit.log_likelihood() > build_known_fit().log_likelihood(series)
    means = fit.params["mu"].to_numpy()
    np.testing.assert_allclose(np.roll(means, -means.argmin()), MEANS, atol=0.15)


@pytest.mark.slow
def test_nuts_matches_quadrature(series):
    grid, log_likelihoods = compute_likelihood_grid(series)
    weights = np.exp(log_likelihoods - log_likelihoods.max()) * stats.beta.pdf(grid, 2, 2)
    hmm = bh.HMM(3, bh.Normal(MEANS, SIGMA), transition=Ring())
    fit = hmm.sample(series, draws=1000, tune=300, chains=2, seed=0, progressbar=False)
    row = fit.summary().loc["advance"]
    standard_error = row["sd"] / np.sqrt(row["ess_bulk"])
    assert abs(row["mean"] - np.average(grid, weights=weights)) < 4 * standard_error
    assert abs(row["mean"] - 0.5) > 4 * standard_error  # the prior mean


def test_model_prints_the_prior():
    assert "advance ~ Beta(alpha=2, beta=2)" in repr(bh.HMM(3, bh.Normal(), transition=Ring()))


def test_stationary_start_requires_the_optional_interface():
    with pytest.raises(ValueError, match='Ring does not support initial="stationary"'):
        bh.HMM(3, bh.Normal(), transition=Ring(), initial="stationary")
