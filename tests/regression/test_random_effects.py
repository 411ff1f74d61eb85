"""Random effects and hierarchical rows."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.parameters import select_draws
from tests import oracles
from tests.regression import cases

MEAN_MATRIX = np.array([[0.9, 0.1], [0.3, 0.7]])
HIERARCHICAL_HMM = bh.HMM(2, bh.Normal(), transition=bh.HierarchicalRows())
TRUE_FIT = HIERARCHICAL_HMM.with_parameters(transition=MEAN_MATRIX, strength=8, mu=[0, 4], sigma=1)
SERIES = np.split(TRUE_FIT.simulate([80] * 8, seed=1)["y"].values, 8)


@pytest.fixture(scope="module")
def posterior():
    return HIERARCHICAL_HMM.sample(SERIES, method="gibbs", seed=1, tune=200, progressbar=False)


def repeat_draws(fixed, n):
    """Return a posterior with `n` copies of the fixed parameters."""
    fitted = get_fitted_model(fixed)
    draws = select_draws(fitted.draws, np.zeros(n, dtype=int))
    return bh.Fit(replace(fitted, result=replace(fitted.result, draws=draws, estimate="posterior")))


def compute_log_prior(hmm, data, fit):
    parameters = get_declared_model(hmm).resolve(data).parameters
    return parameters.compute_log_prior(get_fitted_model(fit).point)[0]


def test_random_slopes_agree_with_enumeration():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(3, 1, 8), "y": rng.normal(size=8), "g": list("qppqqqpp")})
    hmm = bh.HMM(2, bh.Normal("x + (x | g)", 1.0), transition=bh.LogitRows("1 + (1 | g)"))
    z, sd = rng.normal(size=(2, 2, 2)), np.array([[0.5, 0.2], [1.0, 0.3]])
    transition_z = rng.normal(size=(2, 2, 2, 1)) * (1 - np.eye(2))[..., None, None]
    fixed = hmm.resolve(data).with_parameters(
        **{"mu_coef": cases.MU_COEF, "mu_g_sd": sd, "mu_g_z": z, "transition_g_z": transition_z},
        **{"transition_coef": cases.TRANSITION_COEF[..., :1], "transition_g_sd": 0.7},
    )
    x, group = data[["x"]].to_numpy(), (data["g"] == "q").to_numpy(int)
    effects = (z * sd[:, None]).swapaxes(0, 1)[group]
    mu = (
        cases.MU_COEF[:, 0]
        + cases.MU_COEF[:, 1] * x
        + effects[..., 0]
        + effects[..., 1] * (x - x.mean())
    )
    odds = np.exp(
        cases.TRANSITION_COEF[..., 0] + 0.7 * np.moveaxis(transition_z[:, :, group, 0], 2, 0)
    )
    stack = odds / odds.sum(axis=2, keepdims=True)
    expected = oracles.log_likelihood([0.5, 0.5], stack, stats.norm.logpdf(data[["y"]], mu))
    assert fixed.log_likelihood(data) == pytest.approx(expected)
    prior = compute_log_prior(hmm, data, fixed)
    np.testing.assert_allclose(
        cases.compute_pymc_log_densities(hmm, data, fixed), [expected, prior]
    )


def test_hierarchical_rows_agree_with_enumeration_and_their_prior():
    matrices, y = np.array([[[0.6, 0.4], [0.1, 0.9]], MEAN_MATRIX]), [SERIES[0][:5], SERIES[1][:4]]
    hmm = bh.HMM(2, bh.Normal([0, 4], 1), transition=bh.HierarchicalRows(), initial="stationary")
    fixed = hmm.with_parameters(
        transition=MEAN_MATRIX, strength=[5, 9], sequence_transition=matrices
    )
    expected = sum(
        oracles.log_likelihood(
            cases.compute_stationary(m), m, stats.norm.logpdf(s[:, None], [0, 4])
        )
        for m, s in zip(matrices, y, strict=True)
    )
    prior = stats.beta.logpdf(matrices[..., 0], *(MEAN_MATRIX * [[5], [9]]).T).sum()
    prior += stats.beta.logpdf(MEAN_MATRIX[:, 0], 1.1, 1.1).sum()
    prior += stats.gamma.logpdf([5, 9], 1.5, scale=50).sum()
    assert fixed.log_likelihood(y) == pytest.approx(expected)
    assert compute_log_prior(hmm, y, fixed) == pytest.approx(prior)
    np.testing.assert_allclose(cases.compute_pymc_log_densities(hmm, y, fixed), [expected, prior])


def test_identical_groups_equal_the_homogeneous_hmm():
    values = {"mu": [0, 4], "sigma": 1}
    homogeneous = bh.HMM(2, bh.Normal()).with_parameters(transition=MEAN_MATRIX, **values)
    logits = np.log(MEAN_MATRIX / np.diag(MEAN_MATRIX)[:, None])[..., None]
    effects = bh.HMM(2, bh.Normal(), transition=bh.LogitRows("1 + (1 | sequence)"))
    for fixed in (
        HIERARCHICAL_HMM.with_parameters(transition=MEAN_MATRIX, strength=1e12, **values),
        effects.with_parameters(transition_coef=logits, transition_sequence_sd=0, **values),
    ):
        score = repeat_draws(fixed, 5).log_score(SERIES)
        assert score == pytest.approx(homogeneous.log_likelihood(SERIES), abs=1e-3)


def test_new_sequence_has_dirichlet_rows():
    dwell = repeat_draws(TRUE_FIT, 2000).dwell_times(covariates={"sequence": "new"})[0]
    assert stats.kstest(1 / dwell[:, 1], stats.beta(2.4, 5.6).cdf).pvalue > 0.01
    assert stats.kstest(1 / dwell[:, 1], stats.beta(4.8, 11.2).cdf).pvalue < 1e-6
    np.testing.assert_allclose(repeat_draws(TRUE_FIT, 3).dwell_times()[0], [[10, 10 / 3]] * 3)


def test_new_group_is_sampled_once_per_simulation():
    hmm = bh.HMM(1, bh.Normal("1 + (1 | id)", 1e-6), by="id")
    fixed = hmm.with_parameters(transition=[[1]], mu_coef=[[3]], mu_id_sd=2)
    y = fixed.simulate([2, 2], draws=2000, seed=0)["y"].values
    np.testing.assert_allclose(y[:, 0], y[:, 1], atol=1e-4)
    assert stats.kstest(y[:, 0], stats.norm(3, 2).cdf).pvalue > 0.01
    assert abs(np.corrcoef(y[:, 1], y[:, 2])[0, 1]) < 4 / np.sqrt(2000)


def test_log_score_of_a_new_group_integrates_over_the_population():
    hmm = bh.HMM(1, bh.Normal("1 + (1 | id)", 1.0), by="id")
    fit = repeat_draws(hmm.with_parameters(transition=[[1]], mu_coef=[[0]], mu_id_sd=2), 4000)
    data = pd.DataFrame({"y": [2.0, 3.0, 2.5], "id": "k"})
    exact = stats.multivariate_normal.logpdf(data["y"], cov=np.eye(3) + 4)
    assert fit.log_score(data) == pytest.approx(exact, abs=0.12)  # four standard errors
    assert fit.log_likelihood(data) == pytest.approx(stats.norm.logpdf(data["y"]).sum())
    stream = fit.stream(covariates={"id": "k"})
    for y in data["y"]:
        stream.update(y)
    assert stream.log_score == pytest.approx(fit.log_score(data))


def test_unnamed_sequences_are_new_unless_they_equal_the_fitted_data(posterior):
    matrices = posterior.params["sequence_transition"].values
    values = {name: posterior.params[name].values for name in ("mu", "sigma")}
    homogeneous = bh.HMM(2, bh.Normal()).with_parameters
    fitted = sum(
        homogeneous(transition=m, **values).log_likelihood(y)
        for m, y in zip(matrices, SERIES, strict=True)
    )
    assert posterior.log_likelihood(list(SERIES)) == pytest.approx(fitted)
    typical = homogeneous(transition=posterior.params["transition"].values, **values)
    assert posterior.log_likelihood(SERIES[::-1]) == pytest.approx(typical.log_likelihood(SERIES))


def test_continuations_use_the_matrix_of_their_sequence(posterior):
    forecast = posterior.forecast(steps=1, draws=2).state_probabilities[3]
    np.testing.assert_allclose(posterior.stream(True, sequence=3).update(None), forecast)
    missing = [np.full(1, np.nan)] * 8
    np.testing.assert_allclose(posterior.state_probabilities(missing, continues=True)[3], forecast)


def test_gibbs_recovers_the_population(posterior):
    table = posterior.summary()
    assert posterior.converged
    for row, truth in (("transition[0, 1]", 0.1), ("transition[1, 0]", 0.3), ("strength[1]", 8)):
        assert abs(table.loc[row, "mean"] - truth) < 3 * table.loc[row, "sd"]


def test_transition_curves_give_each_sequences_matrix(posterior):
    curves = posterior.transition_curves("sequence")
    np.testing.assert_allclose(curves["transition"], posterior.params["sequence_transition"])


def test_saved_posterior_has_the_same_log_score(posterior, tmp_path):
    posterior.save(tmp_path / "fit.nc")
    assert bh.load(tmp_path / "fit.nc").log_score(SERIES[:2]) == posterior.log_score(SERIES[:2])


@pytest.mark.slow
def test_nuts_and_gibbs_agree_on_hierarchical_rows(posterior):
    nuts = HIERARCHICAL_HMM.sample(SERIES, seed=1, progressbar=False)
    concentrated = bh.HMM(2, bh.Normal(), transition=bh.HierarchicalRows(strength=500))
    wrong = concentrated.sample(SERIES, method="gibbs", seed=1, progressbar=False)

    def compute_max_z_score(other):
        a, b = nuts.summary(), other.summary()
        return (abs(a["mean"] - b["mean"]) / np.hypot(a["mcse_mean"], b["mcse_mean"])).max()

    assert nuts.converged
    assert compute_max_z_score(posterior) < 4.5 < compute_max_z_score(wrong)


@pytest.mark.slow
def test_nuts_recovers_random_effects(tmp_path):
    data = pd.DataFrame(
        {"x": np.random.default_rng(0).normal(size=1200), "id": np.arange(1200) // 100}
    )
    hmm = bh.HMM(2, bh.Normal("1 + (1 | id)"), transition=bh.LogitRows("x + (1 | id)"), by="id")
    values = {"transition_coef": cases.TRANSITION_COEF, "transition_id_sd": 0.7, "mu_id_sd": 0.5}
    truth = hmm.with_parameters(**values, mu_coef=[[0], [4]], sigma=1)
    data["y"] = truth.simulate(covariates=data, seed=1)["y"].values
    fit = hmm.sample(data, seed=1, progressbar=False)
    assert fit.converged
    for name in (*values, "mu_coef"):
        draws = fit.draws[name]
        assert (abs(draws.mean(axis=0) - truth.draws[name][0]) <= 3.5 * draws.std(axis=0)).all()
    assert np.quantile(fit.draws["mu_id_sd"], 0.01) > 0.1
    fit.save(tmp_path / "fit.nc")
    assert bh.load(tmp_path / "fit.nc").log_likelihood() == fit.log_likelihood()


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_fixed_sequence_matrices_are_not_updated():
    matrices = np.array([[[0.9, 0.1], [0.2, 0.8]], [[0.6, 0.4], [0.5, 0.5]]])
    fixed = bh.HMM(2, bh.Normal(0.0, 1.0), transition=bh.HierarchicalRows()).with_parameters(
        transition=matrices[0], strength=5, sequence_transition=matrices
    )
    hmm = bh.HMM(2, bh.Normal(), transition=fixed.model.transition)
    y = [np.sin(np.arange(30)), np.cos(np.arange(30))]
    posterior = hmm.sample(y, method="gibbs", draws=10, tune=5, chains=1, progressbar=False)
    for fit in (hmm.fit_map(y, n_starts=1), posterior):
        np.testing.assert_array_equal(fit.draws["sequence_transition"][-1], matrices)
