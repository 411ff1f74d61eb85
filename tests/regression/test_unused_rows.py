"""Covariates in rows that the likelihood does not use."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model
from tests import oracles
from tests.regression import cases
from tests.regression.cases import MU_COEF, TRANSITION_COEF, TRUE_FIT

DATA = cases.simulate_data(90).assign(g=np.resize(["a", "b"], 90), id=np.arange(90) // 30)
FIRST_ROWS, UNOBSERVED_ROWS = [0, 30, 60], [4, 30, 89]
SERIES = DATA[["x", "y"]][:8]
MATRIX = [[0.9, 0.1], [0.2, 0.8]]
MISSING_FIRST = r"covariate 'x' is missing at step 0 "


def replace_values(data, rows, **values):
    return data.assign(**{n: data[n].mask(data.index.isin(rows), x) for n, x in values.items()})


def build_logit_fit(**options):
    hmm = bh.HMM(2, bh.Normal(), transition=bh.LogitRows("x"), **options)
    return hmm.with_parameters(transition_coef=TRANSITION_COEF, mu=[0, 3], sigma=1)


def build_regression_fit(**options):
    hmm = bh.HMM(2, bh.Normal("x"), **options)
    return hmm.with_parameters(transition=MATRIX, mu_coef=MU_COEF, sigma=1)


def test_missing_first_covariate_agrees_with_enumeration():
    fit, data = build_logit_fit(), replace_values(SERIES, [0], x=np.nan)
    inputs = (
        [0.5, 0.5],
        cases.compute_matrices(TRANSITION_COEF, SERIES["x"]),
        norm.logpdf(SERIES[["y"]], [0, 3]),
    )
    expected = oracles.log_likelihood(*inputs)
    assert fit.log_likelihood(data) == pytest.approx(expected)
    np.testing.assert_allclose(fit.state_probabilities(data), oracles.compute_smoothed(*inputs))
    hmm = bh.HMM(2, bh.Normal(), transition=bh.LogitRows("x"))
    assert cases.compute_pymc_log_densities(hmm, data, fit)[0] == pytest.approx(expected)
    stream = fit.stream()
    for _, row in data.iterrows():
        stream.update(row)
    assert stream.log_score == pytest.approx(expected)
    simulated = (fit.simulate(covariates=d[["x"]], seed=0) for d in (data, SERIES))
    assert next(simulated).equals(next(simulated))


def test_missing_covariate_of_a_missing_response_agrees_with_enumeration():
    fit, data = build_regression_fit(), replace_values(SERIES, [3], x=np.nan, y=np.nan)
    densities = norm.logpdf(SERIES[["y"]], MU_COEF[:, 0] + MU_COEF[:, 1] * SERIES[["x"]].to_numpy())
    densities[3] = 0.0
    expected = oracles.log_likelihood([0.5, 0.5], np.array(MATRIX), densities)
    assert fit.log_likelihood(data) == pytest.approx(expected)
    hmm = bh.HMM(2, bh.Normal("x"))
    assert cases.compute_pymc_log_densities(hmm, data, fit)[0] == pytest.approx(expected)
    dated = SERIES.set_index(pd.date_range("2024-01-01", periods=8)).drop("2024-01-04")
    assert build_regression_fit(spacing="D").log_likelihood(dated) == pytest.approx(expected)


def compute_scores(hmm, data):
    """Return the log prior and the log-likelihood at two fixed draws from the prior."""
    model = get_declared_model(hmm).resolve(data)
    draws = model.parameters.sample_prior(np.random.default_rng(0), 2)
    log_likelihood = (
        model.build_trellis(draws, model.encode_data(data)).log_likelihood().sum(axis=1)
    )
    return np.concatenate([model.parameters.compute_log_prior(draws), log_likelihood])


FORMULA = "scale(x) + log(x + 9) + C(g) + (x | id)"
UNUSED_VALUES = [
    {"x": np.nan, "g": None},
    {"x": np.inf, "g": "other"},
    {"x": -999.0, "g": "A"},
    {"x": 1e6, "g": "b"},
]


@pytest.mark.parametrize(
    ("hmm", "rows", "response"),
    [
        (bh.HMM(2, bh.Normal(), transition=bh.LogitRows(FORMULA), by="id"), FIRST_ROWS, 1.0),
        (bh.HMM(2, bh.Normal(FORMULA), by="id"), UNOBSERVED_ROWS, np.nan),
        (bh.HMM(2, bh.Normal(sigma="bs(x, df=4) + g"), by="id"), UNOBSERVED_ROWS, np.nan),
        (bh.HMM(2, bh.Mixture(bh.Normal("x + g"), 2), by="id"), UNOBSERVED_ROWS, np.nan),
        (bh.HMM(2, bh.Categorical("x + g"), by="id"), UNOBSERVED_ROWS, np.nan),
        (bh.HMM(2, bh.Poisson("g", zero_mass="x"), by="id"), UNOBSERVED_ROWS, np.nan),
        (bh.HMM(2, {"y": bh.Gamma(zero_mass="x + g")}, by="id"), UNOBSERVED_ROWS, np.nan),
        (bh.HMM(2, bh.LogNormal("x + g", zero_mass=True), by="id"), UNOBSERVED_ROWS, 0.0),
    ],
    ids=["logit", "mean", "spline", "mixture", "symbols", "inflated", "zero", "hurdle"],
)
def test_unused_rows_influence_neither_prior_nor_likelihood(hmm, rows, response):
    data = replace_values(DATA.assign(y=1.0 + np.arange(90) % 3), rows, y=response)
    expected = compute_scores(hmm, data)
    assert np.isfinite(expected).all()
    for values in UNUSED_VALUES:
        actual = compute_scores(hmm, replace_values(data, rows, **values))
        np.testing.assert_array_equal(actual, expected)
    for values in ({"x": 3.0}, {"g": "a"}):  # row 5 is used
        assert (compute_scores(hmm, replace_values(data, [5], **values)) != expected).any()


def test_row_without_trials_needs_no_covariate():
    data = pd.DataFrame({"x": [0.5, np.nan, -1, 2], "n": [3, 0, 4, 2], "y": [1, 0, 2, 2]})
    hmm = bh.HMM(1, bh.Binomial("n", "x"))
    np.testing.assert_allclose(compute_scores(hmm, data), compute_scores(hmm, data.dropna()))


def test_each_response_needs_only_its_own_covariates():
    hmm = bh.HMM(2, {"y": bh.Normal("x"), "u": bh.Normal("z")})
    complete = replace_values(SERIES.assign(z=SERIES["x"] ** 2, u=-SERIES["y"]), [2], y=np.nan)
    data = replace_values(complete, [2], x=np.nan)
    np.testing.assert_array_equal(compute_scores(hmm, data), compute_scores(hmm, complete))
    with pytest.raises(ValueError, match="covariate 'z' is missing at step 2 "):
        hmm.resolve(replace_values(complete, [2], z=np.nan))


@pytest.mark.parametrize("formula", ["1 + (1 | g)", "C(g)"])
@pytest.mark.parametrize("dtype", ["Int64", "category", "object", "float64"])
def test_group_label_of_an_unused_row_may_be_missing(formula, dtype):
    complete = SERIES[["y"]].assign(g=np.resize([7, 8], 8)).astype({"g": dtype})
    hmm = bh.HMM(2, bh.Normal(), transition=bh.LogitRows(formula))
    expected = compute_scores(hmm, complete)
    actual = compute_scores(hmm, replace_values(complete, [0], g=np.nan))
    np.testing.assert_array_equal(actual, expected)


def test_fit_with_unused_rows_supports_queries_and_round_trips(tmp_path):
    hmm = bh.HMM(2, bh.Normal("z"), transition=bh.LogitRows("x"), by="id", order_by="mu")
    complete = replace_values(DATA.drop(columns="g").assign(z=DATA["x"]), UNOBSERVED_ROWS, y=np.nan)
    data = replace_values(replace_values(complete, FIRST_ROWS, x=np.nan), UNOBSERVED_ROWS, z=np.nan)
    expected, fit = (hmm.fit_map(d, n_starts=2, tol=1e-13) for d in (complete, data))
    for name, values in expected.params.items():
        np.testing.assert_allclose(fit.params[name], values, atol=1e-4)
    fit.save(tmp_path / "fit.nc")
    assert bh.load(tmp_path / "fit.nc").log_likelihood() == pytest.approx(fit.log_likelihood())
    replicates = [fit.sample_predictive(d, draws=3, seed=0) for d in (data, complete)]
    np.testing.assert_allclose(*(tree["posterior_predictive"]["y"] for tree in replicates))
    np.testing.assert_array_equal(*(fit.residuals(d, seed=0) for d in (data, complete)))
    assert hmm.sample_prior_predictive(data, draws=2)["prior_predictive"]["y"].shape == (1, 2, 87)


@pytest.mark.parametrize(
    "query",
    [
        lambda data: build_logit_fit(initial="stationary").log_likelihood(data),
        lambda data: build_logit_fit(silent_start=True).log_likelihood(data),
        lambda data: bh.HMM(
            2, bh.Normal(), transition=bh.LogitRows("x"), silent_start=True
        ).fit_map(data),
        lambda data: build_logit_fit(silent_start=True).simulate(covariates=data[["x"]]),
        lambda data: build_logit_fit().forecast(SERIES, steps=8, covariates=data[["x"]]),
        lambda data: build_logit_fit().dwell_times(covariates=data[["x"]]),
        lambda data: build_logit_fit().stationary(covariates={"x": np.nan}),
        lambda data: build_logit_fit().transition_curves("x", data["x"]),
        lambda data: (
            bh.HMM(2, bh.AR(1, switching="mean"), transition=bh.LogitRows("x"))
            .fit_map(DATA[["x", "y"]], n_starts=1, max_iter=1)
            .log_likelihood(data, continues=True)
        ),
    ],
    ids=[
        *("stationary_start", "silent_start", "silent_fit", "silent_simulate", "forecast"),
        *("dwell_times", "stationary", "curves", "continues"),
    ],
)
@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
def test_query_that_needs_a_first_row_raises(query):
    with pytest.raises(ValueError, match=MISSING_FIRST):
        query(replace_values(SERIES, [0], x=np.nan))


def test_silent_start_counts_the_levels_of_first_rows():
    data = replace_values(DATA[["g", "y", "id"]], FIRST_ROWS, g="first")
    hmm = bh.HMM(2, bh.Normal(), transition=bh.LogitRows("g"), by="id", silent_start=True)
    parameters = get_declared_model(hmm).resolve(data).parameters
    assert "g[first]" in parameters["transition_coef"].axes["transition_term"]


def test_stream_needs_covariates_after_its_first_step():
    stream = build_logit_fit().stream()
    stream.update(0.5, covariates={"x": np.nan})
    for observation in (0.5, None):
        with pytest.raises(ValueError, match="'x' is missing at step 1 of the stream"):
            stream.update(observation, covariates={"x": np.nan})


def test_transition_into_a_missing_response_needs_its_covariate():
    with pytest.raises(ValueError, match="covariate 'x' is missing at step 7 "):
        TRUE_FIT.viterbi(replace_values(SERIES, [7], x=np.nan, y=np.nan))


@pytest.mark.parametrize("columns", [["x"], ["x", "y"]])
def test_simulation_needs_emission_covariates_at_every_step(columns):
    fit = build_regression_fit()
    covariates = replace_values(SERIES, [0], x=np.nan, y=np.nan)[columns]
    with pytest.raises(ValueError, match=MISSING_FIRST):
        fit.simulate(covariates=covariates)
    with pytest.raises(ValueError, match=MISSING_FIRST):
        fit.forecast(SERIES, steps=8, covariates=covariates)


def test_replicate_of_a_hurdle_zero_needs_its_covariates():
    hmm = bh.HMM(2, bh.LogNormal("x", zero_mass="z"))
    fit = hmm.with_parameters(transition=MATRIX, mu_coef=MU_COEF, sigma=1, zero_coef=MU_COEF)
    data = pd.DataFrame({"x": [np.nan, 1, 2], "z": [np.nan, 0, 1], "y": [np.nan, 1, 2]})
    assert fit.sample_predictive(data, draws=2)["posterior_predictive"]["y"].shape == (1, 2, 2)
    with pytest.raises(ValueError, match=MISSING_FIRST):
        fit.sample_predictive(replace_values(data, [0], y=0.0, z=0.0), draws=2)
    with pytest.raises(ValueError, match="covariate 'z' is missing at step 0 "):
        fit.log_likelihood(replace_values(data, [0], y=0.0))
