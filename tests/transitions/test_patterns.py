from itertools import product

import numpy as np
import pytest
from scipy.stats import entropy

import bayeshmm as bh
from bayeshmm import patterns


@pytest.mark.parametrize(
    ("pattern", "expected_rows"),
    [
        (patterns.positive(2), "11 11"),
        (patterns.triangular(3), "111 011 001"),
        (patterns.triangular(3, lower=True), "100 110 111"),
        (patterns.hessenberg(3), "111 111 011"),
        (patterns.hessenberg(3, lower=True), "110 111 111"),
        (patterns.banded(["a", "b", "c"]), "110 111 011"),
        (patterns.blocks([2, 1]), "110 110 001"),
        (patterns.blocks([[0, 2], [1]]), "101 010 101"),
        (patterns.cyclic([1, 1, 1]), "010 001 100"),
        (patterns.cyclic([["c"], ["b"], ["a"]], ["a", "b", "c"]), "001 100 010"),
    ],
)
def test_pattern_has_the_expected_entries(pattern, expected_rows):
    assert pattern.dtype == bool
    assert pattern.tolist() == [[c == "1" for c in row] for row in expected_rows.split()]


@pytest.mark.parametrize(
    "pattern",
    [[[1, 1], [1, 0]], patterns.hessenberg(6), patterns.banded(30), patterns.cyclic([2, 1, 3])],
)
def test_maximum_entropy_rate_gives_the_parry_chain(pattern):
    values, vectors = np.linalg.eig(np.array(pattern, float))
    eigenvalue, eigenvector = values.real.max(), abs(vectors[:, values.real.argmax()])
    actual = patterns.max_entropy(pattern, "rate")
    np.testing.assert_allclose(
        actual, pattern * eigenvector / eigenvector[:, None] / eigenvalue, atol=1e-10
    )
    assert bh.ChainFacts(actual).entropy_rate == pytest.approx(np.log(eigenvalue))


def test_maximum_entropy_rate_is_accurate_for_an_ill_conditioned_eigenvector():
    pattern = patterns.hessenberg(150)
    actual = patterns.max_entropy(pattern, "rate")
    np.testing.assert_array_equal(actual > 0, pattern)
    assert bh.ChainFacts(actual).entropy_rate == pytest.approx(np.log(4 * np.cos(np.pi / 152) ** 2))


def test_reducible_patterns_give_uniform_rows():
    for pattern in (patterns.triangular(4), patterns.blocks([1, 3])):
        for kind in ("rows", "rate"):
            uniform = pattern / pattern.sum(axis=1, keepdims=True)
            np.testing.assert_allclose(patterns.max_entropy(pattern, kind), uniform)


@pytest.mark.parametrize("n_units", [3, 5, 7])
@pytest.mark.parametrize(
    "pattern", [patterns.banded(3), np.array([[1, 1, 1], [0, 0, 1], [1, 1, 0]])]
)
def test_step_gives_the_optimum_on_the_grid(pattern, n_units):
    grid = (
        np.array([r for r in product(range(n_units + 1), repeat=3) if sum(r) == n_units]) / n_units
    )
    row_candidates = [grid[((grid > 0) == row).all(axis=1)] for row in pattern]
    rows, rate = (
        patterns.max_entropy(pattern, kind, step=1 / n_units) for kind in ("rows", "rate")
    )
    for actual in (rows, rate):
        assert all(
            (candidates == row).all(axis=1).any()
            for row, candidates in zip(actual, row_candidates, strict=True)
        )
    np.testing.assert_allclose(
        entropy(rows.T), [entropy(candidates.T).max() for candidates in row_candidates]
    )
    matrices = np.array(list(product(*row_candidates)))
    rates = (np.linalg.matrix_power(matrices, 1024)[:, 0] * entropy(matrices, axis=2)).sum(axis=1)
    assert bh.ChainFacts(rate).entropy_rate == pytest.approx(rates.max())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: patterns.max_entropy(patterns.positive(3), step=0.3), "must divide 1"),
        (lambda: patterns.max_entropy(patterns.positive(3), step=0.5), "3 entries"),
        (lambda: patterns.max_entropy([[1, 0], [0, 0]]), "state 1 is all False"),
        (lambda: patterns.max_entropy([[0.5, 0.5], [0, 1]]), "True or False"),
        (lambda: patterns.max_entropy([[1]], "parry"), "kind must be one of"),
        (lambda: patterns.cyclic([[0, 1], [1]]), "repeats 1"),
        (lambda: patterns.cyclic([["a"], ["b"]]), "states="),
        (lambda: patterns.blocks([2, 2], 5), "4 states, but there are 5"),
    ],
)
def test_invalid_input_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
