"""Emission parameters that follow formulas."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit, softmax

import bayeshmm as bh
from bayeshmm.emissions import get_emission_dependencies
from bayeshmm.model_wrapper import get_declared_model
from tests import oracles
from tests.regression import cases

MATRIX = np.array([[0.9, 0.1], [0.2, 0.8]])
COEF = np.array([[-0.5, 0.6], [0.9, -0.4]])
STACKED_COEF = np.stack([0 * COEF, COEF, -COEF[::-1]], axis=1)
X = np.array([0.3, -1.2, 0.8, 2.0, -0.4, 0.1])
ETA = COEF[:, 0] + COEF[:, 1] * X[:, None]
COUNTS, SIZES = np.array([0, 2, 1, 0, 1, 2.0]), np.array([0.0, 0.4, 2.2, 0.0, 1.1, 0.7])


def compute_zero_mixture(y, zero, density):
    return np.log((y == 0) * zero + (1 - zero) * density)


# The family, its parameter values, its data, and a reference log density of (T, 1) values.
FAMILIES = {
    "normal": (
        bh.Normal("x", "x", shared="sigma"),
        {"mu_coef": COEF, "sigma_coef": COEF[0]},
        SIZES,
        lambda y: stats.norm.logpdf(y, ETA, np.exp(ETA[:, :1])),
    ),
    "log normal": (
        bh.LogNormal("x"),
        {"mu_coef": COEF, "sigma": 0.5},
        SIZES + 1,
        lambda y: stats.lognorm.logpdf(y, 0.5, scale=np.exp(ETA)),
    ),
    "inflated poisson": (
        bh.Poisson("x", zero_mass="x"),
        {"mu_coef": COEF, "zero_coef": -COEF},
        COUNTS,
        lambda y: compute_zero_mixture(y, expit(-ETA), stats.poisson.pmf(y, np.exp(ETA))),
    ),
    "hurdle gamma": (
        bh.Gamma(2.0, 1.0, zero_mass="x"),
        {"zero_coef": COEF},
        SIZES,
        lambda y: compute_zero_mixture(y, expit(ETA), stats.gamma.pdf(y, 4, scale=0.5)),
    ),
    "binomial": (
        bh.Binomial(3, "x"),
        {"p_coef": COEF},
        COUNTS,
        lambda y: stats.binom.logpmf(y, 3, expit(ETA)),
    ),
    "categorical": (
        bh.Categorical("x"),
        {"p_coef": STACKED_COEF},
        COUNTS,
        lambda y: np.log(
            softmax(STACKED_COEF[..., 0] + STACKED_COEF[..., 1] * X[:, None, None], axis=2)
        )[np.arange(6), :, y[:, 0].astype(int)],
    ),
    "von mises": (
        bh.VonMises("x"),
        {"mu_coef": COEF, "kappa": 2},
        SIZES,
        lambda y: stats.vonmises.logpdf(y, 2, ETA),
    ),
    "student": (
        bh.StudentT(mu="x"),
        {"mu_coef": COEF, "sigma": 1, "nu": 4},
        SIZES,
        lambda y: stats.t.logpdf(y, 4, ETA),
    ),
    "mixture": (
        bh.Mixture(bh.Normal("x"), 3),
        {"mu_coef": STACKED_COEF, "sigma": 1, "weights": np.full(3, 1 / 3)},
        SIZES,
        lambda y: np.log(
            stats.norm.pdf(
                y[..., None], STACKED_COEF[..., 0] + STACKED_COEF[..., 1] * X[:, None, None]
            ).mean(2)
        ),
    ),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_likelihood_agrees_with_enumeration_in_numpy_in_pymc_and_after_loading(name, tmp_path):
    family, values, y, density = FAMILIES[name]
    hmm = bh.HMM(2, family)
    fixed = hmm.with_parameters(transition=MATRIX, **values)
    data, log_densities = pd.DataFrame({"x": X, "y": y}), density(y[:, None])
    data.loc[4, "y"], log_densities[4] = np.nan, 0.0
    expected = oracles.log_likelihood([0.5, 0.5], MATRIX, log_densities)
    assert fixed.log_likelihood(data) == pytest.approx(expected)
    assert cases.compute_pymc_log_densities(hmm, data, fixed)[0] == pytest.approx(expected)
    fixed.save(tmp_path / "fit.nc")
    assert bh.load(tmp_path / "fit.nc").log_likelihood(data) == pytest.approx(expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_residuals_are_normal_only_at_the_simulated_covariates(name):
    family, values, *_ = FAMILIES[name]
    fixed = bh.HMM(2, family).with_parameters(transition=MATRIX, **values)
    data = pd.DataFrame({"x": np.random.default_rng(0).uniform(0, 4, 1500)})
    data["y"] = fixed.simulate(covariates=data, seed=1)["y"].values
    correct, shifted = (fixed.residuals(d, seed=2) for d in (data, data.assign(x=data["x"] - 4)))
    correct, shifted = (r["y"] if hasattr(r, "data_vars") else r for r in (correct, shifted))
    assert stats.kstest(correct, "norm").pvalue > 0.005
    assert stats.kstest(shifted, "norm").pvalue < 1e-4


def test_multivariate_mean_with_missing_values_agrees_with_enumeration():
    cov, coef = np.array([[1.0, 0.5], [0.5, 2.0]]), STACKED_COEF[:, 1:]
    data = pd.DataFrame({"a": SIZES, "x": X, "b": COUNTS})
    hmm = bh.HMM(2, bh.MvNormal("x"))
    fixed = hmm.with_parameters(transition=MATRIX, mu_coef=coef, cov=cov)
    offsets = data[["a", "b"]].to_numpy()[:, None] - coef[..., 0] - coef[..., 1] * X[:, None, None]
    log_densities = stats.multivariate_normal.logpdf(offsets, cov=cov)
    data.loc[2, "b"], log_densities[2] = np.nan, stats.norm.logpdf(offsets[2, :, 0])
    expected = oracles.log_likelihood([0.5, 0.5], MATRIX, log_densities)
    assert fixed.log_likelihood(data) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "reference_model"),
    [("poisson", sm.Poisson), ("bernoulli", sm.Logit), ("symbols", sm.MNLogit)],
)
def test_fit_with_known_states_equals_one_glm_per_state(name, reference_model):
    rng = np.random.default_rng(0)
    states, x = np.arange(400) // 50 % 2, rng.normal(50, 10, 400)
    counts = rng.poisson(np.exp(states + (x - 50) / 20))
    family, y = {
        "poisson": (bh.Poisson("x"), counts),
        "bernoulli": (bh.Bernoulli("x"), 1 * (counts > 1)),
        "symbols": (bh.Categorical("x"), np.minimum(counts, 2)),
    }[name]
    fit = bh.HMM(2, family).fit_ml(pd.DataFrame({"x": x, "y": y}), known_states=states)
    expected = reference_model(y[states == 1], sm.add_constant(x[states == 1])).fit(disp=0)
    rows = fit.summary().filter(like="_coef[1", axis=0)
    np.testing.assert_allclose(rows["estimate"], expected.params.T.ravel(), rtol=1e-4)
    np.testing.assert_allclose(rows["se"], expected.bse.T.ravel(), rtol=1e-2)


def test_default_initialization_finds_states_that_differ_only_in_slope():
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"x": rng.normal(size=1500)})
    hmm = bh.HMM(2, bh.Bernoulli("x"))
    truth = hmm.with_parameters(transition=[[0.98, 0.02], [0.02, 0.98]], p_coef=[[0, -2], [0, 3]])
    data["y"] = truth.simulate(covariates=data, seed=rng)["y"].values
    fit = hmm.fit_ml(data)
    assert fit.log_likelihood() > truth.log_likelihood(data)
    np.testing.assert_allclose(fit.params["p_coef"], [[0, -2], [0, 3]], atol=0.6)


def test_dependencies_follow_each_columns_formula():
    hmm = bh.HMM(2, {"a": bh.Normal("x"), "b": bh.Poisson("a + z")})
    emission = get_declared_model(hmm).emission
    edges = {
        (e.source.name, e.source.kind, e.target.name)
        for e in get_emission_dependencies(emission, ())
    }
    assert edges == {("x", "covariate", "a"), ("a", "observed", "b"), ("z", "covariate", "b")}
