"""Forecasts of states and observations."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayeshmm as bh
from tests import oracles
from tests.results.helpers import (
    KNOWN_FIT,
    NORMAL_HMM,
    SHORT_SERIES,
    build_two_draw_fit,
    call_without_warnings,
    enumerate_smoothed,
    run_gibbs,
)


def enumerate_forecast(fit):
    """Return the (draw, 3, state) probabilities of the three steps after `SHORT_SERIES`."""
    return enumerate_smoothed(fit, np.r_[SHORT_SERIES, [np.nan] * 3])[:, -3:]


def test_forecast_equals_the_published_earthquake_values(shared_data):
    counts = pd.read_csv(shared_data("earthquakes.csv"), index_col=0).iloc[:, 0]
    fit = call_without_warnings(bh.HMM(3, bh.Poisson(), initial="stationary").fit_ml, counts)
    probabilities = fit.forecast(steps=10).state_probabilities
    expected = [[0.951, 0.028, 0.021], [0.674, 0.220, 0.107]]
    assert_allclose(probabilities.sel(time=[2007, 2016]), expected, atol=6e-4)


def test_forecast_state_probabilities_equal_enumeration():
    fit = build_two_draw_fit()
    assert_allclose(fit.forecast(steps=3).state_probabilities, enumerate_forecast(fit).mean(axis=0))


def test_forecast_draws_have_the_enumerated_means():
    fit, n = build_two_draw_fit(), 20_000
    forecast, probabilities = fit.forecast(steps=3, draws=n, seed=1), enumerate_forecast(fit)
    state_means = forecast.draws["states"].mean("draw")
    assert_allclose(state_means, probabilities[..., 1].mean(axis=0), atol=4 * 0.5 / n**0.5)
    expected = np.matvec(probabilities, fit.draws["mu"]).mean(axis=0)
    assert (abs(forecast.mean["y"] - expected) < 4 * forecast.draws["y"].std("draw") / n**0.5).all()


def test_forecast_after_continued_data_conditions_on_the_fitted_data():
    fit = build_two_draw_fit(SHORT_SERIES[:3])
    forecast = fit.forecast(SHORT_SERIES[3:], steps=3, continues=True)
    assert_allclose(forecast.state_probabilities, enumerate_forecast(fit).mean(axis=0))


def test_forecast_starts_from_a_known_last_state():
    forecast = KNOWN_FIT.forecast(SHORT_SERIES, steps=1, known_states=[None] * 5 + [1])
    assert_allclose(forecast.state_probabilities[0], [0.2, 0.8])


def test_each_sequence_continues_its_own_dates():
    days = pd.to_datetime(["2024-02-27", "2023-12-30", "2024-02-28", "2023-12-31"])
    frame = pd.DataFrame({"id": list("abab"), "y": [0, 5, 0, 5.0]}, days)
    fit = bh.HMM(2, bh.Normal(), by="id").with_parameters(**oracles.M)
    forecast = fit.forecast(frame, steps=2, seed=1)
    table = forecast.summary()
    assert [(name, str(day.date())) for name, day in table.index] == [
        *[("a", "2024-02-29"), ("a", "2024-03-01")],
        *[("b", "2024-01-01"), ("b", "2024-01-02")],
    ]
    assert list(table) == ["y mean", "y lower", "y upper", "P(0)", "P(1)"]
    assert_allclose(table["P(0)"], [0.9, 0.83, 0.2, 0.34], atol=1e-4)
    assert forecast.draws.equals(fit.forecast(frame, steps=2, seed=1).draws)


def test_forecast_symbols_are_decoded_and_have_no_mean():
    hmm = bh.HMM(2, bh.Categorical(symbols=["x", "y"]))
    fit = hmm.with_parameters(transition=[[0, 1], [1, 0]], p=np.eye(2))
    forecast = fit.forecast("xyx", steps=3)
    assert (forecast.draws["y"] == ["y", "x", "y"]).all()
    assert list(forecast.summary()) == ["P(0)", "P(1)"]


def test_forecast_angles_have_a_circular_mean_and_interval():
    fit = bh.HMM(2, bh.VonMises()).with_parameters(transition=np.eye(2), mu=[3.1, 0], kappa=30)
    forecast = fit.forecast([3.0, -3.1], steps=1, draws=4000, seed=1, interval=0.9)
    actual = [float(dataset["y"][0]) for dataset in (forecast.lower, forecast.mean, forecast.upper)]
    assert_allclose(actual, 3.1 + stats.vonmises.ppf([0.05, 0.5, 0.95], 30), atol=0.025)


def test_intervals_have_nominal_coverage_only_given_the_true_history():
    n = 1500
    y = KNOWN_FIT.simulate([7] * n, seed=1)["y"].values.reshape(n, 7)
    ends_low = y[:, 4] < 2

    def is_covered(history):
        forecast = KNOWN_FIT.forecast(list(history), steps=2, interval=0.9, draws=600, seed=2)
        lower, upper = (b["y"].values.reshape(n, 2) for b in (forecast.lower, forecast.upper))
        return (lower <= y[:, 5:]) & (y[:, 5:] <= upper)

    covered, subset_error = is_covered(y[:, :5]), 0.3 / ends_low.sum() ** 0.5
    assert_allclose(covered.mean(axis=0), 0.9, atol=3.5 * 0.3 / n**0.5)
    assert_allclose(covered[ends_low].mean(axis=0), 0.9, atol=3.5 * subset_error)
    assert is_covered(5 - y[:, :5])[:, 0].mean() < 0.9 - 3.5 * subset_error


@pytest.mark.slow
def test_posterior_intervals_have_nominal_coverage():
    n, covered = 200, []
    for seed, y in enumerate(KNOWN_FIT.simulate(101, draws=n, seed=4)["y"].values):
        fit = run_gibbs(NORMAL_HMM, y[:-1], draws=100, tune=30, seed=seed, n_starts=2)
        forecast = fit.forecast(steps=1, interval=0.9, seed=seed)
        covered.append(forecast.lower["y"][0] <= y[-1] <= forecast.upper["y"][0])
    assert abs(np.mean(covered) - 0.9) < 3 * 0.3 / n**0.5


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"steps": 0}, ValueError, "steps must be"),
        ({"interval": 90}, ValueError, "interval must be"),
        ({"interval": "89%"}, TypeError, "interval must be a number"),
        ({"draws": 0}, ValueError, "draws must be"),
        ({"covariates": {"x": [1, 2]}}, ValueError, "covariates has 2 rows"),
        ({"steps": 10**11}, MemoryError, "fewer"),
    ],
)
def test_forecast_rejects_invalid_arguments(options, error, message):
    with pytest.raises(error, match=message):
        KNOWN_FIT.forecast(SHORT_SERIES, **options)


@pytest.mark.parametrize("convert", [pd.Series.copy, pd.Series.to_frame])
@pytest.mark.parametrize(
    ("emission", "name"), [(bh.Poisson(), "y"), ({"calls": bh.Poisson()}, "calls")]
)
def test_observed_variable_is_named_y_unless_the_emission_is_a_dict(convert, emission, name):
    data = convert(pd.Series([1, 0, 7, 9, 8, 1], name="calls"))
    fit = call_without_warnings(bh.HMM(2, emission).fit_map, data)
    assert list(fit.forecast(draws=2).mean) == list(fit.idata["observed_data"]) == [name]
    assert list(fit.sample_predictive(draws=2)["posterior_predictive"]) == [name]
