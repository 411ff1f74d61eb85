"""The example family against a forward algorithm, priors and an optimizer written with SciPy."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import bayeshmm as bh
from tests.emissions.example_family import Gumbel

STATES = (np.arange(150) // 15) % 2
Y = np.random.default_rng(0).gumbel(np.array([0.0, 5.0])[STATES], np.array([1.0, 1.5])[STATES])
HMM = bh.HMM(2, Gumbel())
# A point is (P(0 -> 1), P(1 -> 0), mu[0], mu[1], beta[0], beta[1]).
TRUE_POINT = np.array([0.07, 0.07, 0.0, 5.0, 1.0, 1.5])
BOUNDS = [(1e-6, 1 - 1e-6)] * 2 + [(None, None)] * 2 + [(0.1, None)] * 2


def compute_log_likelihood(points):
    switch, mu, beta = np.split(np.atleast_2d(points), 3, axis=1)
    densities = stats.gumbel_r.pdf(Y[:, None, None], mu, beta)
    predicted, total = np.full(mu.shape, 0.5), 0.0
    for density in densities:
        joint = predicted * density
        total = total + np.log(joint.sum(axis=1))
        filtered = joint / joint.sum(axis=1, keepdims=True)
        predicted = filtered * (1 - switch) + (filtered * switch)[:, ::-1]
    return total


def compute_log_posterior(points):
    switch, mu, beta = np.split(np.atleast_2d(points), 3, axis=1)
    log_prior = (
        stats.beta.logpdf(switch, 1.1, 1.1)
        + stats.norm.logpdf(mu, Y.mean(), 2 * Y.std())
        + stats.halfnorm.logpdf(beta, scale=Y.std())
    )
    return compute_log_likelihood(points) + log_prior.sum(axis=1)


def find_maximum(compute_objective):
    options = {"ftol": 1e-14, "gtol": 1e-8}
    return optimize.minimize(
        lambda x: -compute_objective(x)[0], TRUE_POINT, bounds=BOUNDS, options=options
    ).x


def get_point(fit):
    switch = np.diag(fit.params.transition.values[:, ::-1])
    return np.concatenate([switch, fit.params.mu, fit.params.beta])


def test_ml_matches_the_reference():
    fit, expected = HMM.fit_ml(Y, method="em", n_starts=2), find_maximum(compute_log_likelihood)
    assert fit.converged
    np.testing.assert_allclose(get_point(fit), expected, atol=1e-3)
    assert fit.log_likelihood() == pytest.approx(compute_log_likelihood(expected)[0], abs=1e-5)


def test_map_matches_the_reference():
    fit = HMM.fit_map(Y, method="em", n_starts=2)
    assert fit.converged
    np.testing.assert_allclose(get_point(fit), find_maximum(compute_log_posterior), atol=1e-3)
    assert abs(get_point(fit) - find_maximum(compute_log_likelihood)).max() > 2e-3


def estimate_posterior_mean(n_samples=20_000):
    """Return the mean and its standard error, by importance sampling around the mode."""
    mode = find_maximum(compute_log_posterior)
    center = np.concatenate([special.logit(mode[:2]), mode[2:4], np.log(mode[4:])])
    scales = np.array([0.55, 0.55, 0.15, 0.25, 0.12, 0.12])
    proposal = stats.multivariate_t(center, np.diag(scales**2), df=8, seed=1)
    x = proposal.rvs(n_samples)
    points = np.hstack([special.expit(x[:, :2]), x[:, 2:4], np.exp(x[:, 4:])])
    log_jacobian = np.log(points[:, :2] * (1 - points[:, :2])).sum(axis=1) + x[:, 4:].sum(axis=1)
    weights = special.softmax(compute_log_posterior(points) + log_jacobian - proposal.logpdf(x))
    mean = weights @ points
    return mean, np.sqrt(weights**2 @ (points - mean) ** 2)


@pytest.mark.slow
def test_nuts_matches_importance_sampling():
    fit = HMM.sample(Y, seed=1, tune=500, progressbar=False)
    names = ["transition[0, 1]", "transition[1, 0]", "mu[0]", "mu[1]", "beta[0]", "beta[1]"]
    summary, (expected, reference_error) = fit.summary().loc[names], estimate_posterior_mean()
    error = np.hypot(summary["sd"] / np.sqrt(summary["ess_bulk"]), reference_error)
    assert fit.converged
    assert (abs(summary["mean"] - expected) / error).max() < 4
    # The same check rejects the posterior mode.
    assert (abs(summary["mean"] - find_maximum(compute_log_posterior)) / error).max() > 4
