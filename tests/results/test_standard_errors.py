"""Standard errors, confidence intervals, AIC and BIC."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.results import standard_errors
from tests.results.helpers import KNOWN_FIT

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

TRANSITION = np.array([[0.9, 0.1], [0.2, 0.8]])
STATIONARY_HMM = bh.HMM(2, bh.Normal(), initial="stationary")


def simulate_series(n_steps, seed=0):
    """Return observations and states."""
    truth = STATIONARY_HMM.with_parameters(transition=TRANSITION, mu=[0, 2.5], sigma=[1, 0.7])
    simulated = truth.simulate(n_steps, seed=seed)
    return simulated["y"].values, simulated["states"].values


def compute_reference_errors(objective, x, h=1e-3):
    """Return standard errors from a finite-difference Hessian of `objective` at `x`."""
    steps = h * np.eye(len(x))
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [sum(s * t * objective(x + s * a + t * b) for s, t in signs) for a in steps] for b in steps
    ]
    return np.sqrt(np.diag(np.linalg.inv(-np.array(hessian) / (4 * h * h))))


def test_known_states_give_the_closed_forms_and_mark_the_boundary():
    # State 0 has no self-transition, and state 2 is absorbing.
    z = np.array([0, 1, 1, 0, 1, 1, 1] * 8 + [0, 1, 0, 2, 2, 2, 2, 2])
    y = np.random.default_rng(0).normal(z, 1)
    table = bh.HMM(3, bh.Normal()).fit_ml(y, known_states=z).summary(interval=0.95)
    counts = np.zeros((3, 3))
    np.add.at(counts, (z[:-1], z[1:]), 1)
    p = counts / counts.sum(axis=1, keepdims=True)
    on_boundary = (p == 0) | (p == 1)
    se = np.where(on_boundary, np.nan, np.sqrt(p * (1 - p) / counts.sum(axis=1, keepdims=True)))
    sd, n = np.array([y[z == k].std() for k in range(3)]), np.bincount(z)
    assert_allclose(table["se"], [*se.ravel(), *sd / np.sqrt(n), *sd / np.sqrt(2 * n)], rtol=1e-3)
    assert table["boundary"].tolist() == [*on_boundary.ravel(), *[False] * 6]
    bounds, z_scores = table[["lower", "upper"]], stats.norm.ppf([0.025, 0.975])
    assert bounds[table["boundary"]].isna().all(axis=None)
    logits = special.logit(p[0, 2]) + z_scores * se[0, 2] / (p[0, 2] * (1 - p[0, 2]))
    assert_allclose(bounds.loc["transition[0, 2]"], special.expit(logits), rtol=1e-3)
    assert_allclose(bounds.loc["sigma[2]"], sd[2] * np.exp(z_scores / 10**0.5), rtol=1e-3)


def test_errors_and_information_criteria_equal_statsmodels():
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    y = simulate_series(400)[0]
    fit = STATIONARY_HMM.fit_ml(y, tol=1e-14)
    table = fit.summary()
    mu, sigma, matrix = (fit.params[name].values for name in ("mu", "sigma", "transition"))
    expected = MarkovRegression(y, 2, switching_variance=True).fit([*matrix[:, 0], *mu, *sigma**2])
    rows = ["transition[0, 0]", "transition[1, 0]", "mu[0]", "mu[1]", "sigma[0]", "sigma[1]"]
    assert_allclose(table["se"][rows] * [1, 1, 1, 1, *2 * sigma], expected.bse, rtol=1e-3)
    a, b = matrix[0, 1], matrix[1, 0]
    gradient = np.array([b, a]) / (a + b) ** 2
    variance = gradient @ expected.cov_params()[:2, :2] @ gradient
    assert table.loc["initial[0]", "se"] == pytest.approx(variance**0.5, rel=1e-3)
    criteria = {"aic": expected.aic, "bic": expected.bic, "n_parameters": 6}
    assert table.attrs == pytest.approx(criteria)


@pytest.fixture(scope="module")
def counts_with_missing_values():
    rates = np.array([2.0, 7.0])[simulate_series(150)[1]]
    y = np.random.default_rng(0).poisson(rates).astype(float)
    y[::10] = np.nan
    return y


def test_map_errors_equal_finite_differences(counts_with_missing_values):
    y = counts_with_missing_values
    hmm = bh.HMM(2, bh.Poisson(), transition=bh.DirichletRows(3, sticky=10))
    fit = hmm.fit_map(y, tol=1e-14)
    prior = get_fitted_model(fit).model.parameters["mu"].prior

    def compute_log_posterior(x):
        known = hmm.with_parameters(transition=[[x[0], 1 - x[0]], [1 - x[1], x[1]]], mu=x[2:])
        rate_prior = stats.gamma.logpdf(x[2:], prior.alpha, scale=1 / prior.beta).sum()
        return known.log_likelihood(y) + stats.beta.logpdf(x[:2], 13, 3).sum() + rate_prior

    table = fit.summary().loc[["transition[0, 0]", "transition[1, 1]", "mu[0]", "mu[1]"]]
    expected = compute_reference_errors(compute_log_posterior, table["estimate"].to_numpy())
    assert_allclose(table["se"], expected, rtol=2e-3)


def test_bic_counts_only_observed_steps(counts_with_missing_values):
    fit = bh.HMM(2, bh.Poisson()).fit_map(counts_with_missing_values)
    assert fit.bic == pytest.approx(-2 * fit.log_likelihood() + 4 * np.log(135))


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_errors_scale_with_the_units_of_the_data(scale):
    y = simulate_series(200)[0]
    original, scaled = (STATIONARY_HMM.fit_ml(x).summary()["se"] for x in (y, scale * (y + 100)))
    assert_allclose(scaled / [*[1] * 6, *[scale] * 4], original, rtol=1e-3)


def test_initial_distribution_estimated_from_one_sequence_is_on_the_boundary():
    table = bh.HMM(2, bh.Normal(), initial="estimated").fit_ml(simulate_series(200)[0]).summary()
    assert table.index[table["boundary"]].tolist() == ["initial[0]", "initial[1]"]
    assert table["se"].isna().tolist() == table["boundary"].tolist()


def test_probability_fixed_by_structural_zeros_has_zero_error():
    y = np.random.default_rng(0).normal(np.repeat([0, 5], 30))
    hmm = bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(allowed="left-to-right"))
    table = hmm.fit_ml(y).summary()
    assert table.loc["transition[1, 1]"].tolist() == [1, 0, 1, 1, False]
    assert table.loc["transition[0, 1]", "se"] == pytest.approx((29 / 30**3) ** 0.5, rel=0.02)


def test_only_the_parameters_of_an_empty_state_have_nan_errors():
    y, z = simulate_series(200)
    table = bh.HMM(3, bh.Normal()).fit_ml(y, known_states=z).summary()
    assert table["se"][["mu[2]", "sigma[2]", "transition[2, 0]"]].isna().all()
    assert table["se"]["mu[0]"] == pytest.approx(y[z == 0].std() / np.sum(z == 0) ** 0.5, rel=1e-3)


def test_parameters_on_a_likelihood_ridge_have_nan_errors():
    # With independent states, only the marginal frequency of each symbol is identified.
    hmm = bh.HMM(2, bh.Categorical(), transition=np.full((2, 2), 0.5))
    assert hmm.fit_ml(simulate_series(200)[1]).summary()["se"].isna().all()


@pytest.mark.parametrize("order", [1, 2])
def test_markov_chain_has_binomial_errors(order):
    z = simulate_series(500)[1]
    counts = np.zeros((2,) * (order + 1))
    np.add.at(counts, tuple(z[lag : len(z) - order + lag] for lag in range(order + 1)), 1)
    totals = counts.sum(axis=-1, keepdims=True)
    expected = np.sqrt(counts * (totals - counts) / totals**3).ravel()
    assert_allclose(bh.MarkovChain(order=order).fit_ml(z).summary()["se"], expected, rtol=1e-3)


def test_summary_warns_if_the_estimate_is_not_an_optimum():
    start = STATIONARY_HMM.with_parameters(transition=TRANSITION, mu=[-1, 0], sigma=[2, 2])
    fit = STATIONARY_HMM.fit_ml(simulate_series(200)[0], start_from=start, max_iter=1)
    with pytest.warns(bh.FitWarning, match="not at an optimum"):
        fit.summary()


def test_summary_omits_errors_above_the_parameter_limit(monkeypatch):
    monkeypatch.setattr(standard_errors, "MAX_PARAMETERS", 5)
    with pytest.warns(bh.FitWarning, match="over the limit"):
        table = STATIONARY_HMM.fit_ml(simulate_series(200)[0]).summary()
    assert table["se"].isna().all()
    assert table["estimate"].notna().all()


def test_known_parameters_count_as_no_free_parameters():
    assert KNOWN_FIT.summary().attrs["n_parameters"] == 0


def test_aic_rejects_a_fit_without_data():
    with pytest.raises(ValueError, match="needs fitted data"):
        _ = KNOWN_FIT.aic


def test_summary_of_a_chain_without_free_parameters_lists_the_fixed_ones():
    assert list(bh.MarkovChain().fit_ml("aaaaaa").summary().iloc[:, 0]) == [1, 1]


def test_standard_errors_do_not_import_pytensor():
    code = (
        "import sys, numpy as np, bayeshmm as bh;"
        "bh.HMM(2, bh.Normal()).fit_ml(np.sin(np.arange(99)) + np.arange(99) // 50 * 5).summary();"
        "assert 'pytensor' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_confidence_intervals_have_nominal_coverage():
    truth, n = np.array([*TRANSITION.ravel(), 2 / 3, 1 / 3, 0, 2.5, 1, 0.7]), 300
    fits = (STATIONARY_HMM.fit_ml(simulate_series(1000, seed)[0]) for seed in range(n))
    tables = [fit.summary(interval=0.9) for fit in fits]
    coverage = np.mean([(t["lower"] < truth) & (truth < t["upper"]) for t in tables], axis=0)
    error = (0.9 * 0.1 / n) ** 0.5
    assert (abs(coverage - 0.9) < 3.5 * error).all()
    halved = np.mean([abs(t["estimate"] - truth) < 1.645 * t["se"] / 2 for t in tables], axis=0)
    assert (abs(halved - 0.9) > 3.5 * error).all()
