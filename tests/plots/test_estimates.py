import numpy as np
from numpy.testing import assert_allclose

import bayeshmm as bh
from tests.plots.artists import find_by_label, get_rendered_strings


def test_markers_match_compare_estimates(ml_fit, posterior_fit):
    table = bh.compare_estimates(ml_fit, posterior_fit)
    axes = bh.plot_estimates(ml_fit, posterior_fit)
    assert [ax.get_xlabel() for ax in axes] == ["transition", "mu", "sigma"]
    for column in ("ML", "posterior mean"):
        markers = [find_by_label(ax.collections, column).get_offsets()[:, 0] for ax in axes]
        assert_allclose(np.concatenate(markers), table[column])
    bars = np.array(axes[1].collections[-2].get_segments())[..., 0]
    assert_allclose(bars, table.loc[["mu[0]", "mu[1]"], ["posterior lower", "posterior upper"]])
    assert get_rendered_strings(axes[0].get_yticklabels()) == ["0 → 0", "0 → 1", "1 → 0", "1 → 1"]


def test_keyword_label_does_not_hide_a_positional_fit(ml_fit, known_fit):
    table = bh.compare_estimates(ml_fit, ML=known_fit)
    assert list(table) == ["ML 2", "ML"]
    assert_allclose(table.loc["mu[1]"], [ml_fit.params["mu"][1], 3])
    legend = bh.plot_estimates(ml_fit, **{"much lower": known_fit})[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["ML", "much lower"]
