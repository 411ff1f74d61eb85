from functools import reduce
from math import gcd

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayeshmm as bh


@st.composite
def generate_sparse_matrices(draw):
    n_states = draw(st.integers(1, 6))
    matrix = np.zeros((n_states, n_states))
    for row in matrix:
        weights = draw(
            st.dictionaries(st.integers(0, n_states - 1), st.integers(1, 3), min_size=1, max_size=3)
        )
        row[list(weights)] = list(weights.values())
    return matrix / matrix.sum(axis=1, keepdims=True)


def compute_hitting_time(matrix, targets):
    """Return, for each state, the sum over t of P(no target is entered in steps 1 to t)."""
    taboo = matrix.copy()
    taboo[:, targets] = 0
    total = np.eye(len(matrix))
    for _ in range(30):
        total, taboo = total + taboo @ total, taboo @ taboo
    return np.where(taboo.sum(axis=1) > 1e-9, np.inf, total.sum(axis=1))


@given(generate_sparse_matrices())
def test_facts_match_powers_of_the_matrix(matrix):
    facts, n_states = bh.ChainFacts(matrix), len(matrix)
    powers = np.array([np.linalg.matrix_power(matrix, t) for t in range(40)])
    reachable = powers.any(axis=0)
    classes = sorted({tuple(np.flatnonzero(row)) for row in reachable & reachable.T})
    closed = [list(members) for members in classes if reachable[members[0]].sum() == len(members)]
    assert (facts.classes, facts.closed_classes) == (list(map(list, classes)), closed)
    assert facts.absorbing_states == np.flatnonzero(np.diag(matrix) == 1).tolist()
    assert facts.periods.tolist() == [
        reduce(gcd, np.flatnonzero(powers[:, k, k])) for k in range(n_states)
    ]
    assert (facts.irreducible, facts.ergodic) == (reachable.all(), powers[-1].all())
    np.testing.assert_allclose(facts.n_step(13), powers[13])
    passage = np.column_stack([compute_hitting_time(matrix, [k]) for k in range(n_states)])
    np.testing.assert_allclose(facts.first_passage_times, passage, rtol=1e-6)
    recurrent = np.concatenate(closed)
    absorption = compute_hitting_time(matrix, recurrent) * np.isin(
        range(n_states), facts.transient_states
    )
    np.testing.assert_allclose(facts.absorption_times, absorption, rtol=1e-6)
    limit = np.linalg.matrix_power((matrix + np.eye(n_states)) / 2, 2**20)
    actual = facts.absorption_probabilities.values @ facts.stationary_laws.values
    np.testing.assert_allclose(actual, limit, atol=1e-8)


def test_cyclic_chain_has_period_classes_and_entropy_rate():
    facts = bh.ChainFacts(bh.patterns.max_entropy(bh.patterns.cyclic([2, 1, 3])), list("abcdef"))
    assert (facts.period, facts.ergodic) == (3, False)
    assert facts.cyclic_classes == [["a", "b"], ["c"], ["d", "e", "f"]]
    assert facts.entropy_rate == pytest.approx(np.log(6) / 3)
    assert "period 3" in repr(facts)


def test_tiny_probabilities_keep_their_relative_accuracy():
    up, down = 1e-12, 0.5
    matrix = up * np.eye(12, k=1) + down * np.eye(12, k=-1)
    facts = bh.ChainFacts(matrix + np.diag(1 - matrix.sum(axis=1)))
    weights = (up / down) ** np.arange(12)
    np.testing.assert_allclose(facts.stationary, weights / weights.sum(), rtol=1e-12)
    np.testing.assert_allclose(
        np.diag(facts.first_passage_times), weights.sum() / weights, rtol=1e-12
    )
    np.testing.assert_allclose(facts.n_step(10**30).iloc[5], weights / weights.sum(), rtol=1e-9)


def test_fits_and_labeled_matrices_give_named_states():
    matrix = [[0.9, 0.1], [0.2, 0.8]]
    fit = bh.HMM(["lo", "hi"], bh.Poisson()).with_parameters(transition=matrix, mu=[1, 5])
    frame = pd.DataFrame(matrix, ["lo", "hi"], ["lo", "hi"])[["hi", "lo"]]
    for source in (fit, frame, fit.params["transition"].T):
        assert bh.ChainFacts(source).stationary.to_dict() == pytest.approx(
            {"lo": 2 / 3, "hi": 1 / 3}
        )


def test_states_of_a_higher_order_fit_are_histories():
    facts = bh.ChainFacts(bh.MarkovChain(order=2).fit_ml("aabbaabbaa"))
    assert facts.cyclic_classes == [[("a", "a")], [("a", "b")], [("b", "b")], [("b", "a")]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bh.ChainFacts(np.eye(2)).stationary, "not unique"),
        (lambda: bh.ChainFacts(np.eye(2)).period, "reducible"),
        (lambda: bh.ChainFacts([[0.5, 0.5], [0.5, 0.6]]), r"sum of transition\[1\] is 1.1"),
        (lambda: bh.ChainFacts([[0.5, 0.5]]), "square"),
        (lambda: bh.ChainFacts(np.eye(2), 3), "2 states, but there are 3"),
        (lambda: bh.ChainFacts(pd.DataFrame(np.eye(2), ["a", "b"], ["a", "c"])), "'a', 'c'"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
