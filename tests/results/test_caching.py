"""A fit caches values that depend on its parameters. The cache must never change a result."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayeshmm as bh
from bayeshmm.emissions.families import normal
from bayeshmm.fit import get_fitted_model
from tests import oracles
from tests.results.helpers import NORMAL_HMM

Y = np.array([0.0, 2.0, 1.0, 2.0, 0.0])
# The family, the name and value of its parameter, and a reference log density.
CASES = {
    "normal": (
        bh.Normal(sigma=1.0),
        "mu",
        [0.0, 2.0],
        lambda y, mu: stats.norm.logpdf(y[:, None], mu),
    ),
    "poisson": (bh.Poisson(), "mu", [0.5, 2.0], lambda y, mu: stats.poisson.logpmf(y[:, None], mu)),
    "categorical": (
        bh.Categorical(),
        "p",
        [[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]],
        lambda y, p: np.log(p[:, y.astype(int)].T),
    ),
}


def build_known_fit(case="normal"):
    family, name, value, _ = CASES[case]
    return bh.HMM(2, family).with_parameters(transition=[[0.9, 0.1], [0.3, 0.7]], **{name: value})


def enumerate_log_likelihood(fit, y, case="normal"):
    _, name, _, compute_log_density = CASES[case]
    initial, transition, value = (fit.draws[key][0] for key in ("initial", "transition", name))
    return oracles.log_likelihood(initial, transition, compute_log_density(y, value))


@pytest.mark.parametrize("case", CASES)
def test_results_follow_in_place_changes_to_the_draws(case):
    fit = build_known_fit(case)
    assert_allclose(fit.log_likelihood(Y), enumerate_log_likelihood(fit, Y, case))
    for name in ("transition", CASES[case][1]):
        before = fit.log_likelihood(Y)
        fit.draws[name][0] = fit.draws[name][0, ::-1].copy()
        assert fit.log_likelihood(Y) != pytest.approx(before)
        assert_allclose(fit.log_likelihood(Y), enumerate_log_likelihood(fit, Y, case))


@pytest.mark.parametrize("case", CASES)
def test_results_follow_in_place_changes_to_the_data(case):
    fit, y = build_known_fit(case), Y.copy()
    fit.log_likelihood(y)
    y[1] = 0
    assert_allclose(fit.log_likelihood(y), enumerate_log_likelihood(fit, y, case))
    expected = sum(enumerate_log_likelihood(fit, sequence, case) for sequence in (y[:2], y[2:]))
    assert_allclose(fit.log_likelihood([y[:2], y[2:]]), expected)


def test_fit_with_a_filled_cache_can_be_pickled():
    fit = build_known_fit()
    expected = fit.viterbi(Y).log_prob
    assert pickle.loads(pickle.dumps(fit)).viterbi(Y).log_prob == expected


def test_renamed_fit_does_not_use_cached_state_names():
    fit = build_known_fit()
    expected = np.array(["a", "b"])[fit.viterbi(Y).states]
    assert_array_equal(fit.rename_states(["a", "b"]).viterbi(Y).states, expected)


def test_copy_with_other_draws_does_not_share_the_cache():
    fit = build_known_fit()
    fit.viterbi(Y)
    other = bh.Fit(get_fitted_model(fit).replace_draws(fit.draws | {"mu": np.array([[5.0, 1.0]])}))
    assert_allclose(other.log_likelihood(Y), enumerate_log_likelihood(other, Y))
    assert_allclose(fit.log_likelihood(Y), enumerate_log_likelihood(fit, Y))


def test_density_coefficients_are_computed_once_for_all_methods(monkeypatch):
    calls, original = [], normal.build_density_coefficients

    def record_call(*args):
        calls.append(args)
        return original(*args)

    monkeypatch.setattr(normal, "build_density_coefficients", record_call)
    fit = build_known_fit()
    for method in (fit.log_likelihood, fit.viterbi, fit.state_probabilities, fit.sample_paths):
        method(Y)
    assert len(calls) == 1


@pytest.mark.parametrize("data", [Y, [Y, Y], pd.Series(Y, pd.date_range("2020", periods=5))])
def test_results_share_no_mutable_state(data):
    fit = bh.HMM(2, bh.Normal([0, 2], 1)).fit_map(data)
    first = fit.state_probabilities()
    expected = first.copy(deep=True)
    for name in first.coords:
        first[name].attrs["unit"] = first[name].encoding["unit"] = "changed"
    with pytest.raises(ValueError, match="read-only"):
        first["sequence"].values[0] = 7
    first[:], first["state"] = 0.0, ["a", "b"]
    second = fit.state_probabilities()
    assert second.identical(expected)
    assert not any(second[name].encoding for name in second.coords)


def test_result_keeps_the_frequency_and_does_not_rename_the_input_index():
    series = pd.Series(Y, pd.date_range("2020", periods=5, freq="MS", name="month"))
    time = build_known_fit().viterbi(series).states.indexes["time"]
    assert (time.name, time.freqstr, series.index.name) == ("time", "MS", "month")


def test_renaming_the_index_of_one_result_changes_no_other():
    series = pd.Series(oracles.Y, pd.RangeIndex(len(oracles.Y), name="time"))
    fit = NORMAL_HMM.fit_ml(series)
    earlier, stream = fit.state_probabilities(series), fit.stream()
    table = fit.state_probabilities().to_pandas()
    table.index.name = table.columns.name = series.index.name = "other"
    fit.viterbi().states.to_series().index.name = stream.update(0.0).index.name = "other"
    other_fit = NORMAL_HMM.fit_ml(oracles.Y)
    for result in (earlier, fit.state_probabilities(), other_fit.state_probabilities()):
        assert result.to_series().index.names == ["time", "state"]
        assert result.sel(time=3, state=1) == earlier.values[3, 1]
    assert fit.viterbi().states.to_series().index.name == "time"
    assert stream.update(0.0).index.name == "state"
