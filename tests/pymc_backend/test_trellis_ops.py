import os
import subprocess
import sys
from functools import cache

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal

from bayeshmm import trellis
from bayeshmm.pymc_backend.trellis_ops import Backward, Forward
from tests import oracles
from tests.pymc_backend.helpers import with_both_modes
from tests.pymc_backend.likelihood_graph import build_log_likelihood
from tests.trellis.cases import (
    REFERENCE_CASES,
    TrellisCase,
    compute_log,
    compute_reference_counts,
    generate_cases,
    sample_stochastic_rows,
)

EXACT = {"rtol": 0, "atol": 1e-9}
pytestmark = pytest.mark.filterwarnings("error:Numba will use object mode")


@cache
def compile_forward(n_states, mode="FAST_COMPILE"):
    """Return the function of the Op's log-likelihoods, and of their three weighted gradients."""
    initial, weights, emission = pt.dmatrices("initial", "weights", "emission")
    index, bounds, factors = pt.lvector(), pt.lvector(), pt.dvector()
    scores = Forward(n_states)(initial, weights, index, emission, bounds)[0]
    gradients = pt.grad(None, [initial, weights, emission], known_grads={scores: factors})
    inputs = [initial, weights, index, emission, bounds, factors]
    return pytensor.function(inputs, [scores, *gradients], mode=mode)


def evaluate_case(case, mode, factors=None):
    n_steps, n_states = case.log_emission.shape
    scores, initial_counts, counts, smoothed = compile_forward(n_states, mode)(
        compute_log(case.initial)[None],
        compute_log(case.transition).reshape(-1, n_states * n_states),
        np.arange(n_steps if case.transition.ndim == 3 else 0),
        case.log_emission,
        case.bounds,
        np.ones(len(case.lengths)) if factors is None else factors,
    )
    return scores, initial_counts[0], counts.reshape(case.transition.shape), smoothed


@with_both_modes
@pytest.mark.parametrize(("case", "expected"), REFERENCE_CASES)
def test_value_and_gradients_match_high_precision_references(case, expected, mode):
    scores, initial_counts, counts, smoothed = evaluate_case(case, mode)
    assert_allclose(scores, [float(expected["log_likelihood"])], **EXACT)
    if expected["smoothed"] is None:
        assert not any(gradient.any() for gradient in (initial_counts, counts, smoothed))
        return
    assert_allclose(smoothed, expected["smoothed"], **EXACT)
    assert_allclose(initial_counts, expected["smoothed"][0], **EXACT)
    assert_allclose(counts, compute_reference_counts(*case[:3]), **EXACT)


@with_both_modes
@given(generate_cases(impossible=True))
def test_weighted_gradients_match_enumeration(mode, case):
    factors = np.array([0.7, -2.0, 0.0])[: len(case.lengths)]
    scores, initial_counts, counts, smoothed = evaluate_case(case, mode, factors)
    expected_smoothed, expected_counts = case.compute_expectations(factors)
    assert_allclose(scores, case.compute_log_likelihoods(), **EXACT)
    assert_allclose(smoothed, expected_smoothed, **EXACT)
    assert_allclose(counts, expected_counts, **EXACT)
    assert_allclose(initial_counts, expected_smoothed[case.bounds[:-1]].sum(axis=0), **EXACT)


@pytest.mark.parametrize("initial_shape", [(3,), (2, 3)])
@pytest.mark.parametrize("transition_shape", [(3, 3), (7, 3, 3)])
def test_gradient_matches_finite_differences(initial_shape, transition_shape):
    rng = np.random.default_rng(0)
    point = [rng.normal(size=shape) for shape in (initial_shape, transition_shape, (7, 3))]
    inputs = [pt.tensor(shape=x.shape) for x in point]
    total = build_log_likelihood(*inputs, [0, 3, 7]) @ np.array([1.0, -0.5])
    function = pytensor.function(inputs, [total, *pt.grad(total, inputs)], mode="FAST_COMPILE")
    for i, gradient in enumerate(function(*point)[1:]):
        expected = oracles.compute_numerical_gradient(
            lambda x, i=i: function(*point[:i], x, *point[i + 1 :])[0], point[i]
        )
        assert_allclose(gradient, expected, atol=1e-7)


def test_a_value_needs_no_backward_pass_and_a_gradient_one_forward_pass():
    emission = pt.dmatrix()
    total = build_log_likelihood(
        compute_log([0.5, 0.5]), compute_log(oracles.M["transition"]), emission, [0, 4]
    ).sum()
    for outputs, passes in [([total], [1, 0]), ([total, pt.grad(total, emission)], [1, 1])]:
        nodes = pytensor.function([emission], outputs, mode="FAST_COMPILE").maker.fgraph.apply_nodes
        assert [sum(type(node.op) is op for node in nodes) for op in (Forward, Backward)] == passes


def build_valid_arguments():
    rng = np.random.default_rng(1)
    return {
        "initial": compute_log(sample_stochastic_rows(rng, (2, 2))),
        "weights": compute_log(sample_stochastic_rows(rng, (3, 2, 2))).reshape(3, 4),
        "index": np.array([0, 1, 2, 1, 0]),
        "emission": rng.normal(size=(5, 2)),
        "bounds": np.array([0, 2, 5]),
        "factors": np.ones(2),
    }


@with_both_modes
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["initial", "weights", "emission"])
def test_nan_or_inf_in_any_input_gives_minus_inf_and_finite_gradients(name, invalid_value, mode):
    for position in range(build_valid_arguments()[name].size):
        arguments = build_valid_arguments()
        arguments[name].flat[position] = invalid_value
        scores, *gradients = compile_forward(2, mode)(*arguments.values())
        assert scores.sum() == -np.inf
        assert all(np.isfinite(gradient).all() for gradient in gradients)


@with_both_modes
@pytest.mark.parametrize(
    "change",
    [
        {"initial": np.zeros((3, 2))},
        {"initial": np.zeros((0, 2))},
        {"initial": np.zeros((1, 3))},
        {"weights": np.zeros((3, 3))},
        {"weights": np.zeros((2, 4))},
        {"index": np.arange(0)},
        {"index": np.array([0, 1, 2])},
        {"index": np.array([0, 1, -1, 1, 0])},
        {"emission": np.zeros((5, 1))},
        {"emission": np.zeros((4, 2))},
        {"bounds": np.array([0, 7, 5])},
        {"bounds": np.array([0, 5, 5])},
        {"bounds": np.array([-1, 2, 5])},
        {"bounds": np.arange(0)},
        {"factors": np.ones(1)},
    ],
    ids=lambda change: next(iter(change)),
)
def test_inconsistent_shapes_raise_before_a_kernel_runs(change, mode):
    with pytest.raises(ValueError, match="do not fit"):
        compile_forward(2, mode)(*(build_valid_arguments() | change).values())


@with_both_modes
def test_strided_inputs_give_the_same_results_and_are_not_modified(mode):
    arguments = build_valid_arguments()
    strided = [np.repeat(x, 2, axis=-1)[..., ::2] for x in arguments.values()]
    for actual, expected in zip(
        compile_forward(2, mode)(*strided),
        compile_forward(2, mode)(*arguments.values()),
        strict=True,
    ):
        assert_array_equal(actual, expected)
    np.testing.assert_equal(arguments, build_valid_arguments())


@with_both_modes
@pytest.mark.parametrize("stay", [0.9, 1.0], ids=["lanes", "log space"])
def test_the_op_matches_the_trellis_on_long_sequences(stay, mode):
    log_emission = np.random.default_rng(0).normal(size=(600, 2))
    log_emission[100:130, 0] -= 40
    log_emission[130:170, 1] -= 40
    transition = np.array([[0.99, 0.01], [1 - stay, stay]])
    case = TrellisCase(np.array([0.7, 0.3]), transition, log_emission, [30, 570])
    scores, _, counts, smoothed = evaluate_case(case, mode)
    expected_counts = sum(compute_reference_counts(*x) for _, x in case.iterate_sequences())
    assert_allclose(scores.sum(), trellis.log_likelihood(*case), **EXACT)
    assert_allclose(smoothed, trellis.smooth(*case), **EXACT)
    assert_allclose(counts, expected_counts, **EXACT)


def test_log_weights_below_the_range_of_a_probability_stay_exact():
    emission = compute_log([[1, 0], [0, 1]])
    score = build_log_likelihood([0.0, -np.inf], [[0, -5000.0], [-np.inf, 0]], emission, [0, 2])
    assert_allclose(score.eval(mode="FAST_COMPILE"), [-5000], **EXACT)


def test_the_number_of_states_must_be_known():
    with pytest.raises(ValueError, match="specify_shape"):
        build_log_likelihood(pt.dvector(), pt.dmatrix(), pt.dmatrix(), [0, 4])


@pytest.mark.slow
def test_a_new_process_loads_the_graph_from_disk(tmp_path):
    code = """
from numba.core import event
from tests.pymc_backend.test_trellis_ops import build_valid_arguments, compile_forward
with event.install_recorder("numba:compile") as recorder:
    score = compile_forward(2, "NUMBA")(*build_valid_arguments().values())[0].sum()
print(len(recorder.buffer), score)
"""
    environment = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={tmp_path}"}
    root = os.path.dirname(os.path.dirname(oracles.__file__))
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=root).split()
        for _ in range(2)
    )
    assert int(cold[0]) > 0
    assert int(warm[0]) == 0
    expected = compile_forward(2)(*build_valid_arguments().values())[0].sum()
    assert float(cold[1]) == float(warm[1]) == expected
