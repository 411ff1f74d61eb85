import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh
from tests import oracles
from tests.markov_chain import reference

_ = None
A, B = (
    reference.sample_transition_array(3, 1, seed=1),
    reference.sample_transition_array(3, 1, seed=2),
)
DATA = [[_, 0, 1, _, _, 2, 2, 1, _], [1, 1, _, 0]]
NAMES = ["x", "y", "z"]


@pytest.mark.parametrize("initial", [None, [0.7, 0.3, 0.0]])
def test_matrices_are_scored_over_all_completions(initial):
    table = bh.identify(DATA, {"A": A, "B": B}, initial=initial, prior={"B": 0.9, "A": 0.1})
    likelihoods = np.array(
        [reference.compute_likelihood(DATA, matrix, initial=initial) for matrix in (A, B)]
    )
    joint = likelihoods * [0.1, 0.9]
    np.testing.assert_allclose(table.loc[["A", "B"], "log_evidence"], np.log(likelihoods))
    np.testing.assert_allclose(table.loc[["A", "B"], "probability"], joint / joint.sum())
    assert table["probability"].is_monotonic_decreasing
    assert (table["se"] == 0).all()


def test_all_kinds_of_candidate_condition_on_the_same_steps():
    data, band = [0, 0, 1, 2, 2, 1, 1, 0], bh.patterns.banded(3)
    hmm = bh.HMM(2, bh.Categorical()).with_parameters(transition=oracles.M["transition"], p=A[:2])
    past = reference.simulate_path(B, 30)
    candidates = {
        "matrix": A,
        "class": band,
        "independent": bh.MarkovChain(order=0),
        "second": bh.MarkovChain(order=2),
        "posterior": bh.MarkovChain().sample(past, draws=2),
        "hmm": hmm,
    }
    steps, emission = reference.list_transitions([data], 1, 2), np.log(A[:2, data].T)
    before, flat = reference.list_transitions([past], 1, 1), np.full((3, 3), 1.1)
    total, leading = (
        oracles.log_likelihood([0.5, 0.5], oracles.M["transition"], emission[:end])
        for end in (8, 2)
    )
    expected = {
        "matrix": reference.compute_likelihood([data], A, given=2),
        "class": reference.compute_urn_probability(steps, band * 1.0),
        "independent": reference.compute_urn_probability(
            reference.list_transitions([data], 0, 2), np.full(3, 1.1)
        ),
        "second": reference.compute_urn_probability(
            reference.list_transitions([data], 2, 2), np.full((3, 3, 3), 1.1)
        ),
        "posterior": reference.compute_urn_probability(before + steps, flat)
        / reference.compute_urn_probability(before, flat),
        "hmm": np.exp(total - leading),
    }
    table = bh.identify(data, candidates)
    assert np.exp(table["log_evidence"]).to_dict() == pytest.approx(expected)
    assert table.loc[["matrix", "class", "posterior"], "kind"].tolist() == [
        "likelihood",
        "evidence",
        "predictive",
    ]


def test_pattern_evidence_with_missing_steps_matches_enumeration():
    band, data = bh.patterns.banded(3), [0, _, 2, 2, _, _, 0, 1]
    row = bh.identify(data, {"band": band, "any": bh.patterns.positive(3)}).loc["band"]
    expected = np.log(reference.compute_posterior([data], band * 1.0)[0])
    assert abs(row["log_evidence"] - expected) < 4 * row["se"] < 0.2


@pytest.mark.parametrize("order", [0, 1, 2])
def test_true_order_ranks_first(order):
    parity = np.indices((2,) * (order + 1)).sum(axis=0) % 2
    data = reference.simulate_path(0.3 + 0.4 * parity, 2000)
    table = bh.identify(data, {m: bh.MarkovChain(order=m) for m in range(4)})
    assert table.index[0] == order


def test_states_in_other_orders_are_matched_by_name():
    data = [[None if k is None else NAMES[k] for k in sequence] for sequence in DATA]
    permuted = pd.DataFrame(A, NAMES, NAMES).loc[list("zxy"), list("yxz")]
    fit = bh.MarkovChain(list("yzx")).with_parameters(transition=permuted)
    candidates, initial = {"plain": A, "frame": permuted, "fit": fit}, [0.6, 0.3, 0.1]
    table = bh.identify(data, candidates, states=NAMES, initial=initial)
    np.testing.assert_allclose(
        np.exp(table["log_evidence"]), reference.compute_likelihood(DATA, A, initial=initial)
    )
    with pytest.raises(ValueError, match="'plain' does not name its states"):
        bh.identify(data, candidates)


RESTRICTED = {"up": bh.patterns.triangular(3), "cycle": np.roll(np.eye(3), 1, axis=1)}


def test_impossible_candidates_have_probability_zero():
    table = bh.identify([0, 1, _, 0], RESTRICTED)
    assert table["probability"].to_dict() == {"cycle": 1, "up": 0}
    assert table.loc["up", "log_evidence"] == -np.inf


def test_error_names_the_failing_steps_if_no_candidate_is_possible():
    with pytest.raises(
        ValueError, match=r"no candidate.*'up' fails at step 3.*'cycle' fails at step 1"
    ):
        bh.identify([1, 1, _, 0], RESTRICTED)


def test_data_is_read_as_the_candidates_read_it():
    frame = pd.DataFrame({"id": [1, 2] * 3, "x": [0, 1, 0, 2, 1, 2]})
    table = bh.identify(frame, {"A": A, "any": bh.MarkovChain(by="id")})
    expected = reference.compute_likelihood([[0, 0, 1], [1, 2, 2]], A)
    assert table.loc["A", "log_evidence"] == pytest.approx(np.log(expected))


POISSON_FIT = bh.HMM(2, bh.Poisson([1, 2])).with_parameters(transition=np.eye(2))


@pytest.mark.parametrize(
    ("data", "candidates", "message"),
    [
        (
            [0, 1],
            {"A": A, "bad": [[0.5, 0.4], [0, 1]]},
            r"'bad': the sum of transition\[0\] is 0.9",
        ),
        ([0, 1], {"A": A, "small": np.eye(2)}, "'small' is on 2 states, not on the 3"),
        (
            "xy",
            {"A": bh.MarkovChain(NAMES), "B": bh.MarkovChain(3)},
            "'B' is .* the states 0, 1, 2",
        ),
        ("xyq", {"A": bh.MarkovChain(NAMES)}, "'q' at step 2"),
        ("xy", {"A": A}, "for 3 states, but the data has 2"),
        ([0, 1], {"A": A, "counts": POISSON_FIT}, "'counts'.*symbols"),
        ([0, 1], {"row": [0.5, 0.5]}, "'row'.*square"),
        ([0, 1], {}, "candidates is empty"),
    ],
)
def test_invalid_input_is_rejected(data, candidates, message):
    with pytest.raises(ValueError, match=message):
        bh.identify(data, candidates)


def test_invalid_types_are_rejected():
    with pytest.raises(TypeError, match="must be a dict"):
        bh.identify([0, 1], [A, B])
    with pytest.raises(TypeError, match="fitted first"):
        bh.identify([0, 1], {"hmm": bh.HMM(2, bh.Categorical())})


def test_autoregression_is_scored_on_the_same_steps_as_the_others():
    def build_uniform_fit(family, shape):
        hmm = bh.HMM(2, family)
        return hmm.with_parameters(transition=np.full((2, 2), 0.5), p=np.full(shape, 0.5))

    candidates = {
        "lagged": build_uniform_fit(
            bh.CategoricalAR(2, symbols=["a", "b"], gaps="restart"), (2, 2, 2, 2)
        ),
        "plain": build_uniform_fit(bh.Categorical(symbols=["a", "b"]), (2, 2)),
        "matrix": np.full((2, 2), 0.5),
    }
    table = bh.identify([[*"abbab", _], [*"bba"]], candidates)
    np.testing.assert_allclose(table["log_evidence"], 4 * np.log(0.5))
    for data, step in [([_, *"abbab"], 2), ([*"abb", _, *"aba"], 4)]:
        with pytest.raises(ValueError, match=f"'lagged': it cannot score step {step} "):
            bh.identify(data, candidates)
