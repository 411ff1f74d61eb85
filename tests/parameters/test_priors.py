"""Priors given as PyMC distributions."""

import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.parameters import convert_setting
from tests.oracles import Y

CASES = {
    "Normal": (lambda: pm.Normal.dist(1, 2), stats.norm(1, 2)),
    "Gamma": (lambda: pm.Gamma.dist(3, 2), stats.gamma(3, scale=0.5)),
    "Beta": (lambda: pm.Beta.dist(2, 5), stats.beta(2, 5)),
    "RootInverseGamma": (
        lambda: pm.math.sqrt(pm.InverseGamma.dist(3, 2)),
        stats.gengamma(3, -2, scale=np.sqrt(2)),
    ),
    "PyMCPrior": (lambda: pm.HalfNormal.dist(2), stats.halfnorm(scale=2)),
}


@pytest.mark.parametrize("kind", CASES)
def test_converted_prior_has_the_same_density(kind):
    build, reference = CASES[kind]
    prior = convert_setting("x", build())
    assert type(prior).__name__ == kind
    points = np.array([[0.1], [0.5], [0.9]])
    assert_allclose(prior.compute_log_density(points), reference.logpdf(points[:, 0]))


@pytest.mark.parametrize("kind", CASES)
def test_converted_prior_samples_from_the_same_distribution(kind):
    build, reference = CASES[kind]
    prior = convert_setting("x", build())
    draws = prior.sample_values(np.random.default_rng(0), (4000,))
    assert stats.kstest(draws, reference.cdf).pvalue > 0.001
    assert stats.kstest(1.15 * draws, reference.cdf).pvalue < 0.001


def test_dirichlet_samples_are_normalized_for_tiny_concentrations():
    prior = convert_setting("p", pm.Dirichlet.dist(np.array([0.001, 0.003])))
    draws = prior.sample_values(np.random.default_rng(0), (4000, 2))
    assert_allclose(draws.sum(axis=1), 1)
    assert abs(draws[:, 0].mean() - 0.25) < 4 * np.sqrt(0.25 * 0.75 / 4000)


def test_prior_wider_than_its_constraint_is_truncated():
    model = get_declared_model(bh.HMM(2, bh.Normal(sigma=pm.Normal.dist(0, 2)))).resolve(Y)
    density = model.parameters["sigma"].prior.compute_log_density(np.array([[1.0, 3.0]]))
    assert_allclose(density, stats.halfnorm(scale=2).logpdf([1, 3]).sum())


def test_map_respects_the_bounds_of_a_prior():
    hmm = bh.HMM(2, bh.Normal(mu=pm.Uniform.dist(-1, 4)))
    assert_allclose(hmm.fit_map(Y).params["mu"].max(), 4, atol=1e-3)


def test_maximum_likelihood_ignores_the_bounds_of_a_prior():
    hmm = bh.HMM(2, bh.Normal(mu=pm.Uniform.dist(-1, 4)))
    assert_allclose(hmm.fit_ml(Y).params["mu"], bh.HMM(2, bh.Normal()).fit_ml(Y).params["mu"])


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: bh.Normal(sigma=[1, -1]), ValueError, r"sigma\[1\] is -1"),
        (lambda: bh.Normal(mu=[0, 1, 2]), ValueError, r"mu has shape \(3,\)"),
        (lambda: bh.Normal(mu=pm.Normal.dist([0, 1, 2])), ValueError, "prior of mu has shape"),
        (lambda: bh.Normal(mu=pm.Normal.dist(0, -1)), ValueError, "prior of mu, sigma is -1"),
        (lambda: bh.Normal(mu=pm.Poisson.dist(1)), TypeError, "must be continuous"),
        (lambda: bh.Normal(mu=pm.Normal.dist(pm.Normal.dist())), ValueError, "hierarchical"),
        (lambda: bh.Normal(shared="tau"), ValueError, "'tau'"),
    ],
)
def test_invalid_setting_is_named_in_the_error(build, error, message):
    with pytest.raises(error, match=message):
        bh.HMM(2, build()).resolve(Y)


def test_truncated_prior_is_also_truncated_to_its_constraint():
    prior = pm.Truncated.dist(pm.Logistic.dist(1, 2), upper=9)
    fit = bh.HMM(1, bh.Normal(mu=0, sigma=prior)).fit_map(Y)
    reference = stats.logistic(1, 2)
    sigma = fit.params["sigma"].item()
    expected = reference.logpdf(sigma) - np.log(reference.cdf(9) - reference.cdf(0))
    fitted = get_fitted_model(fit)
    assert_allclose(fitted.model.parameters.compute_log_prior(fitted.point), expected, atol=1e-6)
