import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import dates
from numpy.testing import assert_allclose, assert_array_equal

import bayeshmm as bh
from bayeshmm.plots.time_axis import N_BINS, TimeAxis
from tests.plots.artists import get_rendered_strings, get_stack_heights


@pytest.mark.parametrize("kind", ["smoothed", "filtered"])
def test_panels_show_series_path_and_probabilities(posterior_fit, y, kind):
    top, bottom = bh.plot_states(posterior_fit, kind=kind)
    assert_array_equal(top.lines[0].get_ydata(), y)
    assert_array_equal(get_stack_heights(top), np.eye(2)[posterior_fit.viterbi().states])
    assert_allclose(
        get_stack_heights(bottom), posterior_fit.state_probabilities(kind=kind), atol=1e-12
    )


def test_window_is_decoded_with_all_the_data(ml_fit):
    bottom = bh.plot_states(ml_fit, steps=slice(20, 25))[1]
    assert_allclose(get_stack_heights(bottom), ml_fit.state_probabilities()[20:25], atol=1e-12)
    assert bottom.get_xlim() == (19.5, 24.5)


@pytest.mark.parametrize(
    "index",
    [
        pd.period_range("1990Q1", periods=150, freq="Q"),
        pd.date_range("2020-03-01", periods=150, freq="h", tz="Asia/Tokyo"),
    ],
)
def test_dates_use_matplotlib_date_numbers(known_fit, y, index):
    top, _ = bh.plot_states(known_fit, pd.Series(y, index))
    timestamps = index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index
    assert_allclose(
        top.lines[0].get_xdata(), dates.date2num(timestamps.to_pydatetime()), rtol=1e-13
    )


def test_missing_dates_break_the_line_but_have_probabilities(known_fit, y):
    series = pd.Series(y, pd.date_range("2020", periods=150))
    series.iloc[[10, 11, 13]] = np.nan
    values = {name: value[0] for name, value in known_fit.draws.items()}
    daily = bh.HMM(2, bh.Normal(), spacing="D").with_parameters(**values)
    top, bottom = bh.plot_states(daily, series.dropna())
    assert_array_equal(top.lines[0].get_ydata(), series)
    assert np.flatnonzero(top.lines[0].get_markevery()).tolist() == [12]
    assert_allclose(get_stack_heights(bottom), known_fit.state_probabilities(series), atol=1e-12)


def test_interleaved_sequences_are_concatenated(mixed_fit, frame):
    symbols, _, counts, bottom = bh.plot_states(mixed_fit)
    order = np.r_[0:150:2, 1:150:2]
    assert_array_equal(
        counts.lines[0].get_ydata(), np.insert(frame["_n"].to_numpy(float)[order], 75, np.nan)
    )
    assert_allclose(get_stack_heights(bottom), mixed_fit.state_probabilities()[order], atol=1e-12)
    names = np.array(get_rendered_strings(symbols.get_yticklabels()))
    assert_array_equal(names[symbols.lines[0].get_ydata()], frame["time"].to_numpy()[order])
    assert get_rendered_strings(bottom.get_xticklabels()) == ["$a$", "_b"]
    selected, _ = bh.plot_states(mixed_fit, sequence="_b", columns="_n")
    assert_array_equal(selected.lines[0].get_ydata(), frame["_n"][1::2])


def test_downsampling_keeps_extremes(known_fit):
    y = known_fit.simulate(1_000_000, seed=0)["y"].to_numpy().copy()
    y[123_457], y[900_001] = 30, -25
    top, bottom = bh.plot_states(known_fit, y)
    (line,) = top.lines
    assert len(line.get_ydata()) == 2 * N_BINS
    assert (line.get_ydata().min(), line.get_ydata().max()) == (-25, 30)
    assert len(top.collections) == len(bottom.collections) == 2
    assert_allclose(get_stack_heights(top)[:, 1].mean(), known_fit.viterbi(y).states.mean())


@given(st.integers(1, 20_000))
def test_bins_cover_every_step_once(n):
    time_axis, codes = TimeAxis(pd.RangeIndex(n)), np.arange(n) % 3
    assert_allclose(
        np.diff(time_axis.bin_edges) @ time_axis.compute_bin_fractions(codes, 3)
        if n > 1
        else [1, 0, 0],
        np.bincount(codes, minlength=3),
    )
    assert_allclose(
        time_axis.average_bins(np.eye(3)[codes]), time_axis.compute_bin_fractions(codes, 3)
    )


def test_supplied_axes_are_used(ml_fit):
    _, pair = plt.subplots(2)
    assert list(bh.plot_states(ml_fit, ax=pair)) == list(pair)
    ax = plt.figure().add_axes((0.5, 0.1, 0.4, 0.6))
    top, bottom = bh.plot_states(ml_fit, ax=ax)
    assert top is ax
    assert_allclose([top.get_position().y1, *bottom.get_position().p0], [0.7, 0.5, 0.1])
