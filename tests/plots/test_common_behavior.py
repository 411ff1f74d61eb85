import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text
from numpy.testing import assert_array_equal

import bayeshmm as bh
from bayeshmm.plots.style import get_state_colors
from tests.plots.artists import get_rendered_strings

DATA_PLOTS = [
    bh.plot_states,
    bh.plot_emissions,
    bh.plot_trellis,
    bh.plot_forecast,
    bh.plot_residuals,
]
MODEL_PLOTS = [bh.plot_transition, bh.plot_state_diagram, bh.plot_estimates, bh.plot_influence]


@pytest.mark.parametrize("plot", DATA_PLOTS + MODEL_PLOTS)
def test_plot_escapes_names_and_changes_no_global_state(mixed_fit, plot):
    figure, ax = plt.subplots()
    settings = dict(mpl.rcParams)
    assert np.ravel(plot(mixed_fit, ax=ax))[0] is ax
    figure.draw_without_rendering()
    text = "\n".join(get_rendered_strings(figure.findobj(Text)))
    labels_columns = plot in (bh.plot_residuals, bh.plot_influence)
    assert all(
        name in text for name in ([r"$\nonsense$", "_n"] if labels_columns else mixed_fit.states)
    )
    assert dict(mpl.rcParams) == settings
    assert plt.get_fignums() == [figure.number]


@pytest.mark.parametrize("plot", DATA_PLOTS)
@pytest.mark.parametrize(
    "data",
    [[1.0], [2.0, 2.0, np.nan], pd.Series([0.0, 1, 3], ["$x$", "b", "a"])],
    ids=["one step", "constant", "text index"],
)
def test_tiny_data_gives_finite_axes(known_fit, plot, data):
    axes = np.ravel(plot(known_fit, data))
    assert np.isfinite([ax.axis() for ax in axes]).all()
    assert all(ax.has_data() for ax in axes)


def test_state_colors_are_distinct_and_stable():
    colors = get_state_colors(60)
    assert len(np.unique(colors, axis=0)) == 60
    assert_array_equal(get_state_colors(3), colors[:3])
    distances = np.linalg.norm(colors[:20, None] - colors[:20], axis=2) + np.eye(20)
    assert distances.min() > 0.2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda fit: bh.plot_states(fit.model), TypeError, "fit must be a Fit"),
        (lambda fit: bh.plot_states(fit, ax="left"), TypeError, "ax must be"),
        (lambda fit: bh.plot_states(fit, ax=plt.subplots(3)[1]), ValueError, "ax has 3 Axes"),
        (lambda fit: bh.plot_states(fit, sequence="z"), ValueError, "no sequence 'z'"),
        (lambda fit: bh.plot_emissions(fit, columns="z"), ValueError, "columns has 'z'"),
        (lambda fit: bh.plot_trellis(fit, steps=slice(900, 910)), ValueError, "none of the 150"),
        (lambda fit: bh.plot_trellis(fit, steps="all"), TypeError, "steps must be"),
        (lambda fit: bh.plot_transition(fit, interval=89), ValueError, "interval must be"),
        (lambda fit: bh.plot_estimates(fit, parameters="nu"), ValueError, "got 'nu'"),
        (lambda fit: bh.plot_influence(fit, steps=0), ValueError, "steps must be at least 1"),
    ],
)
def test_invalid_argument_is_named_in_the_error(ml_fit, call, error, message):
    with pytest.raises(error, match=message):
        call(ml_fit)
