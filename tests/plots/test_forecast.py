import numpy as np
import pandas as pd
from matplotlib import dates
from numpy.testing import assert_allclose, assert_array_equal

import bayeshmm as bh
from tests.plots.artists import find_by_label, get_band_bounds, get_fills, get_stack_heights


def test_fan_chart_shows_the_forecast_at_future_dates(posterior_fit, y):
    days = pd.date_range("2020", periods=155)
    series, options = pd.Series(y, days[:150]), {"steps": 5, "seed": 3, "draws": 500}
    top, bottom = bh.plot_forecast(posterior_fit, series, history=20, **options)
    forecast, mean = posterior_fit.forecast(series, **options), find_by_label(top.lines, "mean")
    assert_array_equal(top.lines[0].get_ydata()[:20], y[-20:])
    assert_array_equal(mean.get_xdata(), dates.date2num(days[150:]))
    assert_allclose(mean.get_ydata(), forecast.mean["y"])
    assert_allclose(get_band_bounds(get_fills(top)[0]), [forecast.lower["y"], forecast.upper["y"]])
    assert_allclose(get_stack_heights(bottom)[20:], forecast.state_probabilities)


def test_fan_chart_shows_the_selected_sequence(mixed_fit):
    symbols, _, counts, bottom = bh.plot_forecast(mixed_fit, sequence="_b", steps=3, draws=200)
    forecast = mixed_fit.forecast(steps=3, seed=0, draws=200)
    assert_allclose(find_by_label(counts.lines, "mean").get_ydata(), forecast.mean["_n"][3:])
    assert_allclose(get_stack_heights(bottom)[-3:], forecast.state_probabilities[3:])
    assert_allclose(symbols.collections[0].get_sizes().sum(), 3 * 60)


def test_symbols_may_be_tuples():
    hmm = bh.HMM(2, bh.Categorical(symbols=[(0, 0), (0, 1)]))
    fit = hmm.with_parameters(transition=[[0, 1], [1, 0]], p=np.eye(2))
    top, _ = bh.plot_forecast(fit, pd.Series([(0, 1), (0, 0)]), steps=2)
    assert sorted(top.collections[0].get_offsets().tolist()) == [[2, 1], [3, 0]]
