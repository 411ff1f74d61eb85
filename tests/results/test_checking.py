"""Test statistics for the dynamics, and pseudo-residuals."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayeshmm as bh
from tests import oracles
from tests.results.helpers import (
    KNOWN_FIT,
    NORMAL_HMM,
    SHORT_SERIES,
    TWO_COLUMN_HMM,
    build_ragged_frames,
    build_two_draw_fit,
    enumerate_smoothed,
    get_posterior,
    get_series,
    run_gibbs,
)

POISSON_FIT = bh.HMM(2, bh.Poisson()).with_parameters(
    transition=oracles.M["transition"], mu=[0.5, 4]
)


@pytest.fixture(scope="module")
def interleaved_replicates():
    """Replicates of two sequences whose rows alternate, with one missing value."""
    values = np.r_[[1, 2, np.nan, 9, 8, 7], [9, 1, 2]]
    frame = pd.DataFrame({"id": list("ababaabaa"), "y": values[[0, 6, 1, 7, 2, 3, 8, 4, 5]]})
    fit = bh.HMM(2, bh.Normal(), by="id").with_parameters(**oracles.M)
    return fit.sample_predictive(frame, draws=2)


@pytest.mark.parametrize(
    ("lag", "pairs"),
    [(1, [(1, 2), (9, 8), (8, 7), (9, 1), (1, 2)]), (2, [(2, 9), (9, 7), (9, 2)])],
)
def test_autocorrelation_pairs_observed_steps_of_one_sequence(interleaved_replicates, lag, pairs):
    y = interleaved_replicates.observed_data["y"].values
    centered, deviations = np.array(pairs) - y.mean(), abs(y - y.mean())
    expected = centered.prod(axis=1).mean() / y.var()
    assert_allclose(bh.autocorrelation(interleaved_replicates, lag)(y), expected)
    expected = (abs(centered) - deviations.mean()).prod(axis=1).mean() / deviations.var()
    assert_allclose(bh.autocorrelation(interleaved_replicates, lag, absolute=True)(y), expected)


@pytest.mark.parametrize(
    ("summary", "summarize"), [("mean", np.mean), ("sd", np.std), ("longest", np.max)]
)
def test_runs_end_at_missing_values_and_sequence_ends(interleaved_replicates, summary, summarize):
    y = interleaved_replicates.observed_data["y"].values
    assert_allclose(bh.run_length(interleaved_replicates, summary)(y), summarize([2, 3, 1, 2]))


def test_autocorrelation_rejects_a_lag_longer_than_every_sequence(interleaved_replicates):
    with pytest.raises(ValueError, match="lag is 6"):
        bh.autocorrelation(interleaved_replicates, 6)


def test_statistic_rejects_values_of_another_length(interleaved_replicates):
    y = interleaved_replicates.observed_data["y"].values
    with pytest.raises(ValueError, match="of 8 values"):
        bh.run_length(interleaved_replicates)(y[1:])


def test_statistics_of_symbols_ignore_the_order_of_the_alphabet():
    def compute_observed(symbols):
        hmm = bh.HMM(2, bh.Categorical(symbols=symbols))
        fit = hmm.with_parameters(transition=np.eye(2), p=np.full((2, 3), 1 / 3))
        return fit.check_dynamics("aabbbcca", draws=5)["observed"]["y"]

    assert_allclose(compute_observed("abc"), compute_observed("bca"))
    assert_allclose(compute_observed("abc").iloc[0], (4 / 7 - 22 / 64) / (1 - 22 / 64))


def compute_smaller_tail(fit):
    p_values = fit.check_dynamics(seed=1)["p_value"]["y"]
    return np.minimum(p_values, 1 - p_values)


def test_check_dynamics_accepts_the_true_model():
    assert compute_smaller_tail(get_posterior()).min() > 0.02


def test_check_dynamics_rejects_an_independent_model():
    fit = run_gibbs(bh.HMM(1, bh.Normal()), get_series(), draws=100)
    assert compute_smaller_tail(fit).iloc[0] < 0.002


def test_check_dynamics_rejects_geometric_dwell_times_for_periodic_data():
    y = 5 * (np.arange(400) // 10 % 2) + np.random.default_rng(1).normal(0, 0.5, 400)
    tails = compute_smaller_tail(run_gibbs(NORMAL_HMM, y, draws=100))
    assert tails["run length, sd"] < 0.002
    assert tails["autocorrelation at lag 10"] < 0.002


def test_check_dynamics_accepts_a_scalar_lag():
    y = get_series()
    tables = (KNOWN_FIT.check_dynamics(y, lags=lags, draws=5, seed=0) for lags in (3, [3]))
    pd.testing.assert_frame_equal(*tables)


def enumerate_residuals(fit):
    residuals = []
    for t, value in enumerate(SHORT_SERIES):
        predicted = enumerate_smoothed(fit, np.r_[SHORT_SERIES[:t], np.nan])[:, t]
        cdf = stats.norm.cdf(value, fit.draws["mu"], fit.draws["sigma"])
        residuals.append(stats.norm.ppf(np.vecdot(predicted, cdf).mean()))
    return residuals


def test_residuals_equal_enumeration():
    fit = build_two_draw_fit()
    assert_allclose(fit.residuals(), enumerate_residuals(fit))


def test_residuals_of_continued_data_condition_on_the_fitted_data():
    fit = build_two_draw_fit(SHORT_SERIES[:4])
    assert_allclose(fit.residuals(SHORT_SERIES[4:], continues=True), enumerate_residuals(fit)[4:])


def test_residuals_are_clipped_symmetrically():
    assert_allclose(KNOWN_FIT.residuals([0, 600, -600])[1:], [8.2, -8.2], atol=0.02)


@pytest.mark.parametrize(("fit", "family"), [(KNOWN_FIT, bh.Normal()), (POISSON_FIT, bh.Poisson())])
def test_residuals_are_independent_standard_normal_only_for_the_true_model(fit, family):
    y = fit.simulate(5000, seed=1)["y"].values
    z = fit.residuals(y, seed=2).values
    assert stats.kstest(z, "norm").pvalue > 0.001
    assert abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 3.5 / 5000**0.5
    z = bh.HMM(1, family).fit_ml(y).residuals(seed=2).values
    assert stats.kstest(z, "norm").pvalue < 0.001
    assert np.corrcoef(z[1:], z[:-1])[0, 1] > 3.5 / 5000**0.5


def test_residuals_are_nan_where_their_column_is_missing():
    frames = build_ragged_frames()
    residuals = TWO_COLUMN_HMM.fit_map(frames).residuals(seed=1)
    for name in ("x", "n"):
        assert_array_equal(np.isfinite(residuals[name]), pd.concat(frames)[name].notna())
