"""Stationary distributions, dwell times and matrix powers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayeshmm as bh
from tests.results.helpers import KNOWN_FIT, LEFT_TO_RIGHT_FIT, build_two_draw_fit, get_posterior


def build_known_chain(matrix):
    return bh.HMM(len(matrix), bh.Poisson()).with_parameters(transition=matrix, mu=1)


def test_point_estimate_has_one_stationary_distribution():
    assert_allclose(KNOWN_FIT.stationary(), [2 / 3, 1 / 3])
    assert KNOWN_FIT.stationary().dims == ("state",)


def test_point_estimate_has_geometric_dwell_times():
    assert_allclose(KNOWN_FIT.dwell_times(), [10, 5])
    assert KNOWN_FIT.dwell_times().dims == ("state",)


def test_posterior_has_a_stationary_distribution_per_draw():
    fit = get_posterior()
    matrices, stationary = fit.idata.posterior["transition"].values, fit.stationary()
    assert stationary.dims == ("chain", "draw", "state")
    assert_allclose(np.einsum("cdi,cdij->cdj", stationary, matrices), stationary)


def test_posterior_has_dwell_times_per_draw():
    fit = get_posterior()
    self_transitions = np.einsum("cdii->cdi", fit.idata.posterior["transition"].values)
    assert fit.dwell_times().dims == ("chain", "draw", "state")
    assert_allclose(fit.dwell_times(), 1 / (1 - self_transitions))


def test_dwell_times_are_accurate_when_the_diagonal_rounds_to_one():
    assert_allclose(build_known_chain([[1, 1e-20], [3e-20, 1]]).dwell_times(), [1e20, 1e20 / 3])


def test_absorbing_state_has_an_infinite_dwell_time():
    assert_allclose(LEFT_TO_RIGHT_FIT.dwell_times(), [10, np.inf])


def test_transient_states_have_zero_stationary_probability():
    assert_array_equal(LEFT_TO_RIGHT_FIT.stationary(), [0, 1])
    periodic = build_known_chain([[0, 1, 0], [1, 0, 0], [0.3, 0.3, 0.4]])
    assert_allclose(periodic.stationary(), [0.5, 0.5, 0])


def test_stationary_rejects_a_chain_with_two_closed_classes():
    with pytest.raises(ValueError, match=r"never leaves states \[0\], nor \[2\]"):
        build_known_chain([[1, 0, 0], [0.3, 0.4, 0.3], [0, 0, 1]]).stationary()


def test_predictive_transition_is_the_mean_of_the_powers():
    fit = build_two_draw_fit()
    expected = np.mean([matrix @ matrix for matrix in fit.draws["transition"]], axis=0)
    assert_allclose(fit.predictive_transition(2), expected)
