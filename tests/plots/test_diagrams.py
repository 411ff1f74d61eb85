import numpy as np
from matplotlib.patches import Circle, FancyArrowPatch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import bayeshmm as bh
from bayeshmm.plots.style import get_state_colors
from tests.plots.artists import find_by_label, get_rendered_strings


def find_arrows(ax):
    """Return the arrows, keyed by the indices of the nodes nearest to their tail and head."""
    nodes = [p for p in ax.patches if not isinstance(p, FancyArrowPatch)]
    centers = np.array([p.center if isinstance(p, Circle) else p.get_center() for p in nodes])
    arrows = {}
    for patch in ax.patches:
        if isinstance(patch, FancyArrowPatch):
            ends = patch._path_original.vertices[[0, -1]]
            arrows[tuple(np.linalg.norm(ends[:, None] - centers, axis=2).argmin(axis=1))] = patch
    return arrows


def test_state_diagram_has_an_arrow_for_each_allowed_transition():
    matrix = np.array([[0.7, 0.3, 0], [0, 0, 1], [0.15, 0.05, 0.8]])
    fit = bh.HMM(3, bh.Normal()).with_parameters(transition=matrix, mu=[0, 1, 2], sigma=1)
    arrows = find_arrows(bh.plot_state_diagram(fit))
    by_width = sorted(arrows, key=lambda edge: arrows[edge].get_linewidth())
    assert by_width == [(2, 1), (2, 0), (0, 1), (0, 0), (2, 2), (1, 2)]
    for (source, _), patch in arrows.items():
        assert_allclose(patch.get_edgecolor(), get_state_colors(3)[source])
    assert set(arrows) - set(find_arrows(bh.plot_state_diagram(fit, moves=1))) == {(2, 1)}


def test_influence_diagram_accepts_an_unresolved_model():
    ax = bh.plot_influence(bh.HMM(2, {"a": bh.Normal(), "b": bh.Categorical()}), steps=2)
    assert get_rendered_strings(ax.get_yticklabels()) == ["state", "a", "b"]
    assert set(find_arrows(ax)) == {(0, 1), (0, 2), (1, 3), (0, 4), (1, 5)}


def test_influence_diagram_shows_lags_and_covariates():
    ax = bh.plot_influence(bh.HMM(2, {"y": bh.AR(2), "z": bh.Normal(mu="x")}))
    assert get_rendered_strings(ax.get_yticklabels()) == ["state", "y", "z", "x"]
    # The nodes are numbered row by row, with three steps per row.
    chain, emissions = {(0, 1), (1, 2)}, {(0, 3), (1, 4), (2, 5), (0, 6), (1, 7), (2, 8)}
    lags, covariates = {(3, 4), (4, 5), (3, 5)}, {(9, 6), (10, 7), (11, 8)}
    assert set(find_arrows(ax)) == chain | emissions | lags | covariates


def test_trellis_shows_viterbi_scores_and_backpointers(known_fit, y):
    log_transition = np.log(known_fit.draws["transition"][0])
    log_emission = norm.logpdf(y[:, None], [0, 3], [1, 0.7])
    scores, lines = [np.log(0.5) + log_emission[0]], []
    for t in range(1, 9):
        candidates = scores[-1][:, None] + log_transition
        scores.append(candidates.max(axis=0) + log_emission[t])
        lines += [[[t - 4, candidates[:, k].argmax()], [t - 3, k]] for k in (0, 1) if t >= 3]
    ax = bh.plot_trellis(known_fit, y, steps=slice(3, 9))
    assert_allclose([float(text.get_text()) for text in ax.texts], np.ravel(scores[3:]), atol=0.05)
    assert_array_equal(find_by_label(ax.collections, "backpointers").get_segments(), lines)
    assert_array_equal(
        find_by_label(ax.lines, "best path").get_ydata()[1::3], known_fit.viterbi(y).states[3:9]
    )


def test_trellis_has_no_edges_between_sequences_or_into_unreachable_nodes():
    fit = bh.HMM(2, bh.Normal(), initial=[1, 0]).with_parameters(
        transition=[[0.9, 0.1], [0, 1]], mu=[0, 3], sigma=1
    )
    ax = bh.plot_trellis(fit, [[0.0, 3.0], [0.0, 0.0]])
    backpointers = find_by_label(ax.collections, "backpointers").get_segments()
    assert [line[1, 0] for line in backpointers] == [1, 1, 3, 3]
    assert [tuple(text.xy) for text in ax.texts] == [(0, 0), (1, 0), (1, 1), (2, 0), (3, 0), (3, 1)]
