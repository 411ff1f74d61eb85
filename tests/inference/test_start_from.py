"""`start_from` is matched to the model by the labels of its axes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayeshmm as bh

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

MATRIX = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.3, 0.1, 0.6]])
VALUES = {"transition": MATRIX, "mu": [0, 3, 6], "sigma": [0.5, 1, 1.5]}
Y = bh.HMM(3, bh.Normal()).with_parameters(**VALUES).simulate(300, seed=0)["y"].to_numpy()


def test_named_states_are_matched_by_name():
    source = bh.HMM(["a", "b", "c"], bh.Normal()).with_parameters(**VALUES)
    # The fixed values distinguish the states, so they are not reordered afterward.
    fit = bh.HMM(["c", "a", "b"], bh.Normal(sigma=[1.5, 0.5, 1])).fit_ml(Y, start_from=source)
    assert_allclose(fit.search.history[0], source.log_likelihood(Y))
    assert_allclose(fit.params["mu"].sel(state=["a", "b", "c"]), [0, 3, 6], atol=0.4)


@pytest.mark.parametrize(
    ("source_states", "target_states"), [(3, "cab"), ("cab", 3), ("xyz", "abc")]
)
def test_unrelated_state_labels_are_matched_by_position(source_states, target_states):
    source_states, target_states = (
        states if states == 3 else list(states) for states in (source_states, target_states)
    )
    source = bh.HMM(source_states, bh.Normal()).with_parameters(**VALUES)
    fit = bh.HMM(target_states, bh.Normal(sigma=VALUES["sigma"])).fit_ml(Y, start_from=source)
    assert_allclose(fit.search.history[0], source.log_likelihood(Y))


def test_partly_overlapping_names_are_rejected():
    source = bh.HMM(["a", "b", "c"], bh.Normal()).with_parameters(**VALUES)
    with pytest.raises(ValueError, match="would misplace 'b'"):
        bh.HMM(["b", "c", "d"], bh.Normal(), order_by="mu").fit_ml(Y, start_from=source)


def test_symbols_are_matched_by_name():
    p = [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.3, 0.1, 0.6]]
    source = bh.HMM(3, bh.Categorical(symbols=list("zxy"))).with_parameters(transition=MATRIX, p=p)
    symbols = source.simulate(200, seed=0)["y"].to_numpy()
    fit = bh.HMM(3, bh.Categorical()).fit_ml(symbols, start_from=source, max_iter=1)
    assert_allclose(fit.search.history[0], source.log_likelihood(symbols))


def test_additive_effects_are_converted_to_the_new_baseline_state():
    def build_model(states, processes):
        return bh.HMM(states, bh.Normal(), transition=bh.Factorial(processes), order_by="effect")

    rows = [[[0.9, 0.1], [0.3, 0.7]], [[0.6, 0.4], [0.05, 0.95]]]
    source = build_model(["off", "on"], ["p", "q"]).with_parameters(
        transition=rows, mu=0, effect=[[2], [4]], sigma=1
    )
    fit = build_model(["on", "off"], ["q", "p"]).fit_ml(Y, start_from=source, max_iter=1)
    assert_allclose(fit.search.history[0], source.log_likelihood(Y))
