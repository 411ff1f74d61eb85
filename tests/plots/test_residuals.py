import matplotlib.pyplot as plt
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import bayeshmm as bh


def test_panels_show_residuals_quantiles_and_autocorrelation(ml_fit):
    series, quantiles, correlation = bh.plot_residuals(ml_fit, lags=4)
    residuals = ml_fit.residuals().to_numpy()
    assert_allclose(series.lines[0].get_ydata(), residuals)
    expected = stats.norm.ppf((np.arange(150) + 0.5) / 150)
    assert_allclose(quantiles.lines[0].get_data(), [expected, np.sort(residuals)])
    z = stats.zscore(residuals)
    assert_allclose(
        correlation.lines[0].get_ydata(), [np.mean(z[k:] * z[:-k]) for k in (1, 2, 3, 4)]
    )


def test_autocorrelation_omits_pairs_across_sequences_or_missing_steps(known_fit, y):
    pairs = list(np.where(np.arange(150) == 7, np.nan, y).reshape(-1, 2))
    correlation = bh.plot_residuals(known_fit, pairs)[2]
    z = stats.zscore(known_fit.residuals(pairs).to_numpy(), nan_policy="omit")
    assert_allclose(correlation.lines[0].get_data(), [[1], [np.nanmean(z[::2] * z[1::2])]])


def test_long_series_keeps_its_extreme_quantiles(known_fit):
    y = known_fit.simulate(20_000, seed=0)["y"].to_numpy()
    plotted = bh.plot_residuals(known_fit, y)[1].lines[0].get_ydata()
    ordered = np.sort(known_fit.residuals(y))
    assert len(plotted) <= 1000
    assert_array_equal(plotted[np.r_[:5, -5:0]], ordered[np.r_[:5, -5:0]])


def test_supplied_grid_of_axes_is_used(mixed_fit):
    _, grid = plt.subplots(3, 3)
    assert bh.plot_residuals(mixed_fit, ax=grid).tolist() == grid.tolist()
