import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import softmax

from bayeshmm import trellis
from tests import oracles
from tests.trellis.cases import (
    REFERENCE_CASES,
    TrellisCase,
    compute_log,
    compute_reference_counts,
    generate_cases,
    sample_stochastic_rows,
)

EXACT = {"rtol": 0, "atol": 1e-9}
DECODERS = [trellis.filter, trellis.smooth, trellis.viterbi, trellis.sample_paths]


@pytest.mark.parametrize(("case", "expected"), REFERENCE_CASES)
def test_results_match_high_precision_references(case, expected):
    assert_allclose(trellis.log_likelihood(*case), float(expected["log_likelihood"]), **EXACT)
    if expected["smoothed"] is None:
        for decode in DECODERS:
            with pytest.raises(ValueError, match=r"impossible .* step \d of sequence 0"):
                decode(*case)
        return
    smoothed, counts = trellis.smooth_with_counts(*case)
    assert_allclose(smoothed, expected["smoothed"], **EXACT)
    assert_allclose(counts, compute_reference_counts(*case[:3]), **EXACT)
    assert_allclose(trellis.filter(*case)[-1], expected["smoothed"][-1], **EXACT)
    decoded = trellis.viterbi(*case)
    assert_allclose(decoded.log_prob, expected["viterbi_log_prob"], **EXACT)
    if expected["viterbi_path"] is not None:
        assert_array_equal(decoded.states, expected["viterbi_path"])


def test_viterbi_tables_match_a_worked_example():
    transition = [[0.1, 0.35, 0.55], [0.85, 0.05, 0.1], [0.05, 0.15, 0.8]]
    symbol_a, symbol_b, symbol_c = np.log([[0.5, 0.05, 0.6], [0.35, 0.05, 0.15], [0.15, 0.9, 0.25]])
    data = [symbol_b, symbol_a, symbol_b, symbol_c, symbol_c, symbol_a]
    decoded = trellis.viterbi([0.5, 0.1, 0.4], transition, data, tables=True)
    assert_array_equal(decoded.states + 1, [1, 3, 3, 3, 3, 3])
    assert_allclose(
        np.exp(decoded.log_scores[-1]), [7.952175e-5, 2.087446e-6, 1.33056e-4], rtol=1e-6
    )
    pointers = [[1, 1, 1], [3, 3, 3], [2, 3, 3], [2, 3, 3], [2, 1, 3]]
    assert_array_equal(decoded.backpointers[1:] + 1, pointers)
    assert_array_equal(trellis.backtrack(decoded.log_scores, decoded.backpointers), decoded.states)


def test_left_to_right_chain_returns_to_an_abandoned_state():
    data = np.repeat([0, 5, 0], [10, 5, 10])
    log_emission = stats.norm.logpdf(data[:, None], [0, 5])
    score = trellis.log_likelihood([1, 0], [[0.9, 0.1], [0, 1]], log_emission)
    assert score == pytest.approx(-88.0021, abs=1e-4)


@given(generate_cases(impossible=True))
def test_log_likelihood_matches_enumeration(case):
    assert_allclose(trellis.log_likelihood(*case), case.compute_log_likelihoods().sum(), **EXACT)


@given(generate_cases())
def test_smoothing_and_counts_match_enumeration(case):
    smoothed, counts = case.compute_expectations()
    assert_allclose(trellis.smooth(*case), smoothed, **EXACT)
    assert_allclose(trellis.smooth_with_counts(*case)[1], counts, **EXACT)


@given(generate_cases())
def test_filtering_is_smoothing_with_the_future_masked(case):
    filtered = trellis.filter(*case)
    for t in range(len(filtered)):
        past = np.where(np.arange(len(filtered))[:, None] <= t, case.log_emission, 0)
        expected = case._replace(log_emission=past).compute_expectations()[0][t]
        assert_allclose(filtered[t], expected, **EXACT)


@given(generate_cases())
def test_viterbi_matches_enumeration(case):
    decoded, total = trellis.viterbi(*case, tables=True), 0.0
    for steps, arguments in case.iterate_sequences():
        paths, joint = oracles.enumerate_paths(*arguments)
        assert_allclose(joint[(paths == decoded.states[steps]).all(axis=1)], joint.max(), **EXACT)
        final_scores = [joint[paths[:, -1] == k].max() for k in range(len(case.initial))]
        assert_allclose(decoded.log_scores[steps][-1], final_scores, **EXACT)
        total += joint.max()
    assert_allclose(decoded.log_prob, total, **EXACT)
    assert_array_equal(trellis.viterbi(*case).states, decoded.states)
    for lengths in (None, case.lengths):
        path = trellis.backtrack(decoded.log_scores, decoded.backpointers, lengths)
        assert_array_equal(path, decoded.states)


def test_viterbi_breaks_ties_by_lowest_state_index():
    decoded = trellis.viterbi(np.ones(3) / 3, np.ones((3, 3)) / 3, np.zeros((4, 3)))
    assert_array_equal(decoded.states, 0)


def compute_max_frequency_error(sampled, case):
    """Return the largest error of any path in standard errors, or inf for an impossible path."""
    max_error = 0.0
    for steps, arguments in case.iterate_sequences():
        paths, joint = oracles.enumerate_paths(*arguments)
        actual = (sampled[:, None, steps] == paths).all(axis=2).sum(axis=0)
        if actual[joint == -np.inf].any():
            return np.inf
        expected = softmax(joint) * len(sampled)
        max_error = max(max_error, (abs(actual - expected) / np.sqrt(expected + 1)).max())
    return max_error


@given(generate_cases())
def test_sampled_paths_have_their_posterior_frequencies(case):
    assert compute_max_frequency_error(trellis.sample_paths(*case, draws=2000, seed=0), case) < 5


def test_path_frequencies_reject_a_transposed_chain():
    cycle = 0.1 + 0.7 * np.roll(np.eye(3), 1, axis=1)
    case = TrellisCase(np.ones(3) / 3, cycle, np.zeros((3, 3)), [3])
    sampled = trellis.sample_paths(*case, draws=2000, seed=0)
    assert compute_max_frequency_error(sampled, case._replace(transition=cycle.T)) > 10


def test_sample_paths_is_reproducible_with_a_seed():
    first, second = (trellis.sample_paths(*VALID_CASE, draws=2000, seed=0) for _ in range(2))
    assert_array_equal(first, second)


def test_sample_paths_without_draws_returns_one_path():
    assert trellis.sample_paths(*VALID_CASE, seed=0).shape == (80,)


@pytest.mark.parametrize("banded", [False, True], ids=["dense", "left-to-right"])
@pytest.mark.parametrize(
    "n", [2, 3, *(pytest.param(n, marks=pytest.mark.slow) for n in (4, 5, 7, 30, 70, 75))]
)
def test_long_sequences_match_hmmlearn(n, banded):
    from hmmlearn import _hmmc

    rng = np.random.default_rng(n)
    transition = sample_stochastic_rows(rng, (n, n))
    if banded:
        transition = 0.9 * np.eye(n) + 0.1 * np.eye(n, k=1)
        transition[-1, -1] = 1
    lengths = [700, 1, 513, 2, 1100]  # none is aligned with a block of the forward pass
    log_emission = 3 * rng.normal(size=(sum(lengths), n))
    case = TrellisCase(sample_stochastic_rows(rng, (n,)), transition, log_emission, lengths)
    (smoothed, counts), decoded = trellis.smooth_with_counts(*case), trellis.viterbi(*case)
    filtered, total, expected_counts = trellis.filter(*case), 0.0, 0.0
    for steps, arguments in case.iterate_sequences():
        score, alpha = _hmmc.forward_log(*arguments)
        beta = _hmmc.backward_log(*arguments)
        assert_allclose(filtered[steps], softmax(alpha, axis=1), **EXACT)
        assert_allclose(smoothed[steps], softmax(alpha + beta, axis=1), **EXACT)
        assert_array_equal(decoded.states[steps], _hmmc.viterbi(*arguments)[1])
        expected_counts += np.exp(_hmmc.compute_log_xi_sum(alpha, transition, beta, arguments[2]))
        total += score
    assert_allclose(trellis.log_likelihood(*case), total, rtol=1e-12)
    assert_allclose(counts, expected_counts, rtol=1e-9, atol=1e-9)


VALID_CASE = TrellisCase(
    np.array([0.5, 0.5]), np.array(oracles.M["transition"]), np.zeros((80, 2)), None
)


def build_log_emission_with(value):
    log_emission = VALID_CASE.log_emission.copy()
    log_emission[7, 1] = value
    return log_emission


@pytest.mark.parametrize("function", [trellis.log_likelihood, *DECODERS])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [40, 30]}, "lengths sum to 70, but the data has 80"),
        ({"lengths": [40, 0, 40]}, r"lengths\[1\] is 0"),
        ({"lengths": [90, -10]}, r"lengths\[1\] is -10"),
        ({"lengths": [39.5, 40.5]}, r"lengths\[0\] is 39.5"),
        ({"initial": [0.5, 0.6]}, "sum of initial is 1.1"),
        ({"initial": [1.5, -0.5]}, r"initial\[1\] is -0.5"),
        ({"initial": [1, 0, 0]}, r"initial has shape \(3,\)"),
        ({"transition": [[0.9, 0.2], [0.1, 0.8]]}, r"sum of transition\[0\] is 1.1"),
        ({"transition": [[np.nan, 1], [0, 1]]}, r"transition\[0, 0\] is nan"),
        ({"transition": np.full((79, 2, 2), 0.5)}, r"transition has shape \(79, 2, 2\)"),
        ({"log_emission": build_log_emission_with(np.nan)}, r"log_emission\[7, 1\] is nan"),
        ({"log_emission": build_log_emission_with(np.inf)}, r"log_emission\[7, 1\] is inf"),
        ({"log_emission": np.zeros((0, 2))}, r"log_emission must have shape"),
        ({"log_emission": np.zeros((80, 1025))}, "the limit is 1024"),
    ],
)
def test_invalid_input_error_names_the_argument(function, change, message):
    with pytest.raises(ValueError, match=message):
        function(*VALID_CASE._replace(**change))


@given(generate_cases(impossible=True))
def test_single_call_kernels_match_the_general_path(case):
    def compute_results(lengths):
        arguments = (*case[:3], lengths)
        yield trellis.log_likelihood(*arguments)
        try:
            decoded = trellis.viterbi(*arguments)
        except ValueError as error:
            yield str(error)
            with pytest.raises(ValueError, match="impossible"):
                trellis.smooth(*arguments)
        else:
            yield from (decoded.states, decoded.log_prob)
            yield from (trellis.filter(*arguments), trellis.smooth(*arguments))

    for actual, expected in zip(
        compute_results(None), compute_results([len(case.log_emission)]), strict=True
    ):
        if isinstance(expected, str):
            assert actual == expected
        else:
            assert_allclose(actual, expected, rtol=1e-13)


def test_impossible_data_names_its_sequence_step_and_cause():
    log_emission = compute_log([[1, 1], [1, 1], [0, 1], [1, 0]])
    with pytest.raises(ValueError, match=r"step 2 of sequence 1: .* can be reached"):
        trellis.viterbi([0.5, 0.5], [[0.9, 0.1], [0, 1]], log_emission, [1, 3])


def test_backtrack_rejects_a_pointer_out_of_range():
    with pytest.raises(ValueError, match=r"backpointers\[1, 1\] is 2"):
        trellis.backtrack(np.zeros((2, 2)), [[-1, -1], [0, 2]])


def test_memory_layout_and_dtype_do_not_matter():
    log_emission = np.random.default_rng(0).normal(size=(2, 160)).astype(np.float32).T[::2]
    contiguous = np.array(log_emission, dtype=float, order="C")
    contiguous.flags.writeable = False
    actual = trellis.smooth([1, 0], np.asfortranarray(VALID_CASE.transition), log_emission)
    assert_array_equal(actual, trellis.smooth([1.0, 0.0], VALID_CASE.transition, contiguous))


def test_importing_the_trellis_does_not_import_pymc():
    code = "import sys, bayeshmm.trellis; print({'pymc', 'pytensor', 'arviz'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
