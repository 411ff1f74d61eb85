"""The bijections between constrained values and unconstrained coordinates."""

import numpy as np
import pytensor.tensor as pt
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from bayeshmm.parameters import Simplex, build_constraint
from bayeshmm.parameters.pymc_variables import build_constrained_tensors
from bayeshmm.pymc_backend import evaluate_graph

BANDED = np.eye(3, dtype=bool) | np.eye(3, k=1, dtype=bool)
COVARIANCES = np.array([np.diag([1.0, 9.0, 4.0])] * 2)
CONSTRAINTS = {
    "real": build_constraint("real", np.array([3.0, -1e4]), 20.0),
    "positive": build_constraint("positive", np.array([0.5, 7.0])),
    "negative": build_constraint("real", np.array([-3.0]), bounds=(-np.inf, 2.0)),
    "interval": build_constraint("real", np.zeros(2), bounds=(-1.0, 4.0)),
    "scalar": build_constraint("unit", np.array(0.5)),
    "simplex": build_constraint("simplex", np.full((2, 3), 1 / 3)),
    "banded": Simplex((3, 3), BANDED, pin_diagonal=True),
    "covariance": build_constraint("covariance", COVARIANCES),
    "diagonal": build_constraint("diagonal", COVARIANCES),
    "spherical": build_constraint("spherical", np.array([4 * np.eye(3)] * 2)),
}
SEEDS = st.integers(0, 1000)

pytestmark = pytest.mark.parametrize("name", CONSTRAINTS)


def sample_coordinates(constraint, seed):
    return np.random.default_rng(seed).normal(size=(1, constraint.size))


def compute_independent_entries(name, coordinates):
    """Return the entries of the constrained value with respect to which its density is defined."""
    constraint = CONSTRAINTS[name]
    value = constraint.constrain_coordinates(coordinates)[0]
    if isinstance(constraint, Simplex):
        return value[constraint.allowed & (constraint.allowed.cumsum(axis=-1) > 1)]
    masks = {"covariance": np.tri(3), "diagonal": np.eye(3), "spherical": np.diag([1, 0, 0])}
    return (value[:, masks[name] > 0] if name in masks else value).ravel()


@given(seed=SEEDS)
def test_unconstraining_inverts_constraining(name, seed):
    constraint = CONSTRAINTS[name]
    coordinates = sample_coordinates(constraint, seed)
    value = constraint.constrain_coordinates(coordinates)
    assert value.shape == (1, *constraint.shape)
    assert_allclose(constraint.unconstrain_value(value), coordinates, atol=1e-9)


@given(seed=SEEDS)
def test_unstandardizing_inverts_standardizing(name, seed):
    constraint = CONSTRAINTS[name]
    value = constraint.constrain_coordinates(sample_coordinates(constraint, seed))
    actual = constraint.unstandardize_value(constraint.standardize_value(value))
    assert_allclose(actual, value, rtol=1e-9)


@given(seed=SEEDS)
def test_log_jacobian_matches_finite_differences(name, seed):
    constraint = CONSTRAINTS[name]
    coordinates = sample_coordinates(constraint, seed)
    upper, lower = (
        np.array([compute_independent_entries(name, coordinates + shift) for shift in shifts])
        for shifts in (1e-6 * np.eye(constraint.size), -1e-6 * np.eye(constraint.size))
    )
    expected = np.linalg.slogdet((upper - lower) / 2e-6)[1]
    assert_allclose(constraint.compute_log_jacobian(coordinates), expected, atol=1e-5)


def test_pytensor_graphs_match_numpy(name):
    constraint = CONSTRAINTS[name]
    coordinates = sample_coordinates(constraint, 0)[0]
    value = constraint.constrain_coordinates(pt.constant(coordinates), pt)
    log_jacobian = constraint.compute_log_jacobian(pt.constant(coordinates), pt)
    actual = evaluate_graph([value, constraint.unconstrain_value(value, pt), log_jacobian])
    assert_allclose(actual[0], constraint.constrain_coordinates(coordinates), atol=1e-10)
    assert_allclose(actual[1], coordinates, atol=1e-10)
    assert_allclose(actual[2], constraint.compute_log_jacobian(coordinates), atol=1e-10)


def test_graph_with_shared_numeric_fields_matches_numpy(name):
    constraint = CONSTRAINTS[name]
    coordinates = sample_coordinates(constraint, 0)[0]
    tensors, log_jacobian = build_constrained_tensors({"x": constraint}, pt.constant(coordinates))
    actual = evaluate_graph([tensors["x"], log_jacobian])
    assert_allclose(actual[0], constraint.constrain_coordinates(coordinates), atol=1e-10)
    assert_allclose(actual[1], constraint.compute_log_jacobian(coordinates), atol=1e-10)
