import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayeshmm as bh
from bayeshmm.plots.style import format_probability
from tests.plots.artists import find_by_label, get_band_bounds, get_fills, get_rendered_strings


def get_interval_bars(ax):
    return (
        np.array(find_by_label(ax.collections, "interval").get_segments())[..., 0]
        - np.array([0, 1, 0, 1])[:, None]
        + 0.4
    ) / 0.8


def test_matrix_shows_the_posterior_mean_and_quantiles(posterior_fit):
    ax, draws = bh.plot_transition(posterior_fit, interval=0.8), posterior_fit.draws["transition"]
    assert_allclose(ax.images[0].get_array(), draws.mean(axis=0))
    assert_allclose(get_interval_bars(ax), np.quantile(draws.reshape(-1, 4), [0.1, 0.9], axis=0).T)


def test_point_estimate_shows_the_intervals_of_its_summary(ml_fit):
    assert_allclose(
        get_interval_bars(bh.plot_transition(ml_fit)), ml_fit.summary()[["lower", "upper"]][:4]
    )


def test_known_values_have_no_intervals(known_fit):
    assert get_rendered_strings(bh.plot_transition(known_fit).texts) == [
        "0.90",
        "0.10",
        "0.20",
        "0.80",
    ]


@pytest.mark.parametrize(
    ("p", "text"),
    [(0, "0"), (1, "1"), (0.9996, "0.9996"), (0.004, "0.004"), (0.0099, "0.01"), (1e-9, "≈0")],
)
def test_small_probability_is_not_rounded_to_zero(p, text):
    assert format_probability(p) == text


def test_curves_match_transition_curves(y):
    data = pd.DataFrame({"y": y, "x": np.random.default_rng(0).normal(size=len(y))})
    fit = bh.HMM(2, {"y": bh.Normal()}, transition=bh.LogitRows("x")).fit_map(data, n_starts=1)
    curves = fit.transition_curves("x")
    from_first, _, stationary = bh.plot_transition_curves(fit, "x")
    assert_allclose(from_first.lines[0].get_data(), [curves["x"], curves["transition"][:, 0, 1]])
    bounds = [curves[f"transition_{bound}"][:, 0, 1] for bound in ("lower", "upper")]
    assert_allclose(get_band_bounds(get_fills(from_first)[0]), bounds)
    assert_allclose([line.get_ydata() for line in stationary.lines], curves["stationary"].T)
