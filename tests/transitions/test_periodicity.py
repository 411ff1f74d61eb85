from functools import cache
from itertools import product

import numpy as np
import pytest

import bayeshmm as bh
from bayeshmm.transitions import periodicity


@cache
def enumerate_partitions(n_states, period):
    """Return the (N, n_states) class of each state, in every partition with no empty class."""
    assignments = product([0], *[range(period)] * (n_states - 1))
    return np.array([classes for classes in assignments if len(set(classes)) == period])


def can_generate(partitions, period, sequences):
    """Return the (N,) results of a boolean forward pass for each partition."""
    allowed, is_possible = (partitions[:, :, None] + 1) % period == partitions[:, None], True
    for sequence in sequences:
        reachable = np.ones(partitions.shape, dtype=bool)
        for state in sequence:
            reachable = (reachable[:, :, None] & allowed).any(axis=1)
            if state is not None:
                reachable &= np.arange(partitions.shape[1]) == state
        is_possible &= reachable.any(axis=1)
    return is_possible


def assert_matches_enumeration(sequences, n_states):
    """Check `cyclic_periods` against every partition, and return its result."""
    result = bh.cyclic_periods(sequences, n_states)
    assert list(result) == [
        period
        for period in range(2, n_states + 1)
        if can_generate(enumerate_partitions(n_states, period), period, sequences).any()
    ]
    for period, classes in result.items():
        assert len(classes) == period
        assert all(classes)
        assert sorted(state for members in classes for state in members) == list(range(n_states))
        class_indices = {state: index for index, members in enumerate(classes) for state in members}
        partition = [class_indices[state] for state in range(n_states)]
        assert can_generate(np.array([partition]), period, sequences).all()
    return result


def build_pair(first, n_missing, second):
    return [first, *[None] * n_missing, second]


@pytest.mark.parametrize("n_states", [2, 3, 4, 5, 6])
def test_random_sequences_match_enumeration(n_states):
    rng, period_counts = np.random.default_rng(n_states), set()
    for _ in range(150):
        lengths = rng.integers(1, 7, size=rng.integers(1, 4))
        sequences = [
            [int(rng.integers(n_states)) if rng.random() < 0.5 else None for _ in range(length)]
            for length in lengths
        ]
        period_counts.add(len(assert_matches_enumeration(sequences, n_states)))
    assert period_counts >= {0, 1, n_states - 1}


def test_three_unlinked_pairs_match_enumeration():
    for a, b, c in product(range(4), repeat=3):
        pairs = [build_pair(0, a, 1), build_pair(2, b, 3), build_pair(4, c, 5)]
        assert_matches_enumeration(pairs, 6)


def test_two_unlinked_triples_match_enumeration():
    for a, b, c in product(range(4), repeat=3):
        triples = [[*build_pair(0, a, 1), *[None] * b, 2], [*build_pair(3, c, 4), None, 5]]
        assert_matches_enumeration(triples, 6)


def test_groups_can_permit_a_period_separately_but_not_jointly():
    assert 4 in bh.cyclic_periods([0, 1], 4)
    assert 4 in bh.cyclic_periods([2, None, 3], 4)
    assert 4 not in bh.cyclic_periods([[0, 1], [2, None, 3]], 4)


def test_classes_hold_state_names():
    assert bh.cyclic_periods("abcbabc", ["a", "b", "c"]) == {2: [["a", "c"], ["b"]]}


def test_long_cycle_permits_all_its_divisors():
    result = bh.cyclic_periods(np.arange(100_000) % 1000, 1000)
    assert list(result) == [period for period in range(2, 1001) if 1000 % period == 0]


def test_many_groups_without_missing_steps_permit_every_period():
    assert len(bh.cyclic_periods(np.arange(200).reshape(-1, 2).tolist(), 200)) == 199


def test_search_raises_at_the_placement_limit(monkeypatch):
    monkeypatch.setattr(periodicity, "MAX_PLACEMENTS", 100)
    pairs = [build_pair(2 * k, k, 2 * k + 1) for k in range(10)]
    with pytest.raises(ValueError, match="undecided after the limit of 100 placements"):
        bh.cyclic_periods(pairs, 20)


def test_undeclared_symbol_raises():
    with pytest.raises(ValueError, match="is 7 at step 1"):
        bh.cyclic_periods([0, 7], 3)
