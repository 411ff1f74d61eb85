"""Leave-one-out and leave-future-out cross-validation."""

from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.results import fitting
from bayeshmm.results.cross_validation import ExpandingWindow, compute_psis_loo
from tests.results.helpers import (
    KNOWN_FIT,
    NORMAL_HMM,
    SHORT_COUNTS,
    SHORT_SERIES,
    build_poisson_hmm,
    call_without_warnings,
    enumerate_log_evidence,
    enumerate_log_likelihoods,
    get_posterior,
    get_series,
    run_gibbs,
)

DEFAULT_CONCENTRATION = np.full((2, 2), 1.1)


def enumerate_log_likelihood(y):
    return enumerate_log_likelihoods(KNOWN_FIT, y)[0]


def run_lfo(fit, **options):
    return call_without_warnings(fit.lfo, progressbar=False, **options)


def test_loo_terms_equal_masking_each_step():
    y, steps = SHORT_SERIES, np.flatnonzero(~np.isnan(SHORT_SERIES))
    masked = [enumerate_log_likelihood(np.where(np.arange(6) == t, np.nan, y)) for t in steps]
    result = KNOWN_FIT.loo(y)
    assert_allclose(result.elpd_i, enumerate_log_likelihood(y) - np.array(masked))
    assert_array_equal(result.elpd_i["time"], steps)


def test_loo_omits_a_sequence_without_observed_steps():
    sequences = [SHORT_SERIES, [np.nan], SHORT_SERIES[:2]]
    expected = [enumerate_log_likelihood(y) for y in (SHORT_SERIES, SHORT_SERIES[:2])]
    assert_allclose(KNOWN_FIT.loo(sequences, by="sequence").elpd_i, expected)
    assert_array_equal(KNOWN_FIT.loo(sequences).elpd_i["sequence"], [0] * 5 + [2] * 2)


def test_loo_equals_arviz():
    fit = get_posterior()
    actual, efficiency = fit.loo(), fit.diagnostics["ess_bulk"].mean() / fit.n_draws
    expected = az.loo(fit.sample_predictive(given="others"), reff=efficiency, pointwise=True)
    for name in ("elpd", "se", "p", "elpd_i", "pareto_k", "good_k"):
        assert_allclose(actual[name], expected[name], rtol=1e-7, atol=1e-9)


def test_loo_recognizes_the_fitted_data_as_an_argument():
    assert get_posterior().loo(get_series()).elpd == get_posterior().loo().elpd


def test_psis_gives_constant_log_densities_a_shape_of_zero():
    scores, _, shapes = compute_psis_loo(np.full((1, 1000), -2.0), 1.0)
    assert_allclose([scores[0], shapes[0]], [-2, 0])


def test_psis_flags_a_tail_that_underflows_and_keeps_its_score_finite():
    log_densities = -1e4 * np.random.default_rng(1).exponential(size=(1, 1000))
    scores, _, shapes = compute_psis_loo(log_densities, 1.0)
    assert np.isfinite(scores[0])
    assert shapes[0] > 0.7


def test_loo_warns_about_an_influential_outlier():
    with pytest.warns(bh.FitWarning, match="Pareto shape"):
        assert run_gibbs(NORMAL_HMM, np.r_[get_series()[:40], 30]).loo().warning


def test_loo_of_a_posterior_rejects_new_data():
    with pytest.raises(ValueError, match="log_score"):
        get_posterior().loo(get_series()[:50])


def test_loo_by_sequence_rejects_a_single_sequence():
    with pytest.raises(ValueError, match="several sequences"):
        get_posterior().loo(by="sequence")


def test_psis_loo_is_close_to_exact_refits():
    y = np.array([0, 1, 2, 9, 8, 10, 7, 1, 2.0])
    masked = (np.where(np.arange(9) == t, np.nan, y) for t in range(9))
    evidence = enumerate_log_evidence(y, DEFAULT_CONCENTRATION)
    expected = [evidence - enumerate_log_evidence(rest, DEFAULT_CONCENTRATION) for rest in masked]
    result = call_without_warnings(run_gibbs(build_poisson_hmm(2), y, draws=1500).loo)
    # Leaving a step out costs about 0.3 nats here, so the in-sample terms would fail.
    assert_allclose(result.elpd_i, expected, atol=0.1)
    assert abs(result.elpd + result.p - sum(expected)) > 1.5


def test_lfo_is_close_to_exact_refits():
    y = np.array([0, 1, 9, 12, 8, 1, np.nan, 0, 2, 10, 7])
    lengths = (5, 6, 8, 9, 10, 11)
    expected = np.diff([enumerate_log_evidence(y[:n], DEFAULT_CONCENTRATION) for n in lengths])
    fit = run_gibbs(build_poisson_hmm(2), y, draws=1000)
    result = run_lfo(fit, min_observations=5, seed=1, tune=100)
    assert_allclose(result.elpd_i, expected, atol=0.12)
    assert_array_equal(result.elpd_i["time"], [5, 7, 8, 9, 10])
    assert abs(result.elpd + result.p - sum(expected)) > 1


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_lfo_default_priors_do_not_depend_on_held_out_data():
    y = get_series()[:44].copy()
    y[-1] = 500

    def score_step(hmm, t):
        return hmm.fit_map(y[:t]).log_likelihood(y[t : t + 1], continues=True)

    result = run_lfo(NORMAL_HMM.fit_map(y), min_observations=41, seed=1)
    expected = [score_step(NORMAL_HMM.resolve(y[:41]), t) for t in (41, 42)]
    assert_allclose(result.elpd_i[:2], expected, atol=1e-5)
    assert abs(score_step(NORMAL_HMM.resolve(y), 41) - expected[0]) > 1e-4


class GibbsSamplingWrapper(az.SamplingWrapper):
    """Refits with the same seeds as `lfo`, scored by an independent forward pass."""

    def __init__(self, y, min_observations):
        super().__init__(NORMAL_HMM.resolve(y[:min_observations]))
        self.y, self.rng = y, np.random.default_rng(1)

    def sel_observations(self, idx):
        return self.y[: idx[0]], idx[0]

    def sample(self, past):
        self.fit = run_gibbs(self.model, past, draws=100, chains=2, tune=20, seed=self.rng)
        return self.fit

    def get_inference_data(self, fit):
        return fit.idata

    def log_likelihood__i(self, cutoff, idata):
        return self.compute_log_densities(self.fit)[..., cutoff:]

    def compute_log_densities(self, fit):
        predicted, log_densities = fit.draws["initial"], []
        for value in self.y:
            joint = predicted * stats.norm.pdf(value, fit.draws["mu"], fit.draws["sigma"])
            log_densities.append(np.log(joint.sum(axis=1)))
            predicted = np.vecmat(joint, fit.draws["transition"]) / joint.sum(axis=1)[:, None]
        values = np.transpose(log_densities).reshape(2, 100, -1)
        return xr.DataArray(values, {"time": range(len(self.y))}, ("chain", "draw", "time"))


@pytest.mark.parametrize(
    ("start", "horizon", "method"), [(20, 1, "approx"), (20, 3, "approx"), (56, 2, "exact")]
)
def test_lfo_equals_arviz(start, horizon, method, monkeypatch):
    split_batches = bh.parallel.split_batches  # small batches exercise the batch boundaries
    monkeypatch.setattr(bh.parallel, "split_batches", lambda n, _: split_batches(n, 10_000))
    y = np.random.default_rng(0).normal(4 * (np.arange(60) // 7 % 2))
    fit, wrapper = GibbsSamplingWrapper(y, 60).sample(y), GibbsSamplingWrapper(y, start)
    log_likelihood = xr.Dataset({"y": wrapper.compute_log_densities(fit)})
    idata = xr.DataTree.from_dict({"log_likelihood": log_likelihood})
    expected = az.lfo_cv(idata, wrapper, start, horizon, pointwise=True, method=method)
    options = {"horizon": horizon, "exact": method == "exact", "tune": 20}
    result = run_lfo(fit, min_observations=start, seed=1, **options)
    assert type(result) is type(expected)
    assert 0 < result.n_refits < 20
    for name in ("refits", "elpd", "p", "elpd_i", "p_lfo_i", "n_data_points"):
        assert_allclose(result[name], expected[name], atol=1e-8)
    # ArviZ 1.3 uses the population variance, and omits the Pareto k that caused a refit.
    is_old, n = az.__version__.startswith("1.3."), expected.n_data_points
    assert_allclose(result.se, expected.se * (np.sqrt(n / (n - 1)) if is_old else 1), atol=1e-8)
    if method == "approx":
        shapes = result.pareto_k.values
        assert (shapes[result.refits - start] > 0.7).all()
        if is_old:
            shapes[result.refits - start] = np.nan
        assert_allclose(shapes, expected.pareto_k, atol=1e-8)


@pytest.mark.parametrize(("draws", "expected"), [(2000, ["gibbs"]), (10, ["gibbs", "nuts"])])
def test_lfo_replaces_nuts_by_gibbs_while_that_converges(draws, expected, monkeypatch):
    fitted = get_fitted_model(run_gibbs(build_poisson_hmm(1), SHORT_COUNTS, draws=draws))
    nuts_fit = bh.Fit(replace(fitted, result=replace(fitted.result, method="nuts")))
    methods, sample_posterior = [], fitting.sample_posterior

    def record_method(model, observations, method, **options):
        methods.append(method)
        return sample_posterior(model, observations, method="gibbs", **options)

    monkeypatch.setattr(fitting, "sample_posterior", record_method)
    run_lfo(nuts_fit, min_observations=6, seed=1)
    assert methods == expected


def test_lfo_refits_accept_a_fit_as_start_from():
    y = get_series()[:44]
    fit = call_without_warnings(NORMAL_HMM.fit_ml, y)
    refit = call_without_warnings(NORMAL_HMM.fit_ml, y[:43], start_from=fit)
    result = run_lfo(fit, min_observations=43, start_from=fit)
    assert_allclose(result.elpd, refit.log_likelihood(y[43:], continues=True))


def test_lfo_does_not_depend_on_state_names():
    fit = call_without_warnings(NORMAL_HMM.fit_map, get_series()[:44])
    renamed = fit.rename_states(["low", "high"])
    options = {"min_observations": 42, "seed": 1}
    assert run_lfo(renamed, **options).elpd == run_lfo(fit, **options).elpd


def test_lfo_scores_a_transition_absent_from_the_training_data_as_impossible():
    result = bh.MarkovChain().fit_ml("ababababaa").lfo(min_observations=7, progressbar=False)
    assert_array_equal(result.elpd_i, [0, 0, -np.inf])


@pytest.fixture(scope="module")
def dated_fit():
    """A fit of two sequences that overlap in time. The symbol "z" occurs only on the last date."""
    days = pd.Timestamp("2020") + pd.to_timedelta([2, 0, 3, 1, 4, 2, 3], "D")
    frame = pd.DataFrame({"id": list("abababb"), "y": list("xxyyzxy")}, days)
    hmm = bh.HMM(2, bh.Categorical(), by="id")
    return call_without_warnings(hmm.fit_map, frame, known_states=[1, 0, None, None, 0, 1, None])


def test_lfo_training_data_is_selected_by_date_and_keeps_known_states(dated_fit):
    window = ExpandingWindow(get_fitted_model(dated_fit), None, {})
    data, known_states = window.select_training_data(4)
    assert list(data.get_column(0)) == list("xxyx")
    assert list(known_states) == [1, 0, None, 1]


def test_lfo_refits_keep_the_alphabet(dated_fit):
    refit = ExpandingWindow(get_fitted_model(dated_fit), None, {}).refit_model(4)
    assert refit.model.variables[0].symbols == ("x", "y", "z")


def test_lfo_scores_are_ordered_by_date(dated_fit):
    result = run_lfo(dated_fit, min_observations=4)
    assert list(result.elpd_i["sequence"].values) == ["a", "b", "a"]


def test_arviz_compare_ranks_the_true_model_first_by_each_criterion(capfd):
    y = KNOWN_FIT.simulate(500, seed=5)["y"].values
    fits = {n: run_gibbs(bh.HMM(n, bh.Normal()), y, draws=150) for n in (1, 2)}
    criteria = {
        bh.Fit.loo: {},
        bh.Fit.lfo: {"min_observations": 470, "tune": 50, "progressbar": False, "seed": 1},
        bh.Fit.log_evidence: {"progressbar": False, "seed": 1},
    }
    for method, options in criteria.items():
        scores = {n: call_without_warnings(method, fit, **options) for n, fit in fits.items()}
        table = az.compare(scores)
        assert table.index[0] == 2
        assert table["weight"].iloc[0] > 0.8
    assert capfd.readouterr() == ("", "")
