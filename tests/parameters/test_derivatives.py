"""Finite differences and the batched Newton method, against analytic results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bayeshmm.parameters import (
    compute_central_difference,
    compute_coordinate_derivatives,
    compute_negative_hessian,
)
from bayeshmm.parameters.newton import maximize_newton

POINTS = np.array([[0.3, -1.0], [2.0, 0.5], [-0.7, 1.5]])


def test_central_difference_matches_the_derivatives_of_sine():
    difference = compute_central_difference(np.sin, POINTS, 1e-4, 1e-4)
    center = np.sin(POINTS)
    assert_allclose(difference.derivative, np.cos(POINTS), atol=1e-8)
    assert_allclose(difference.compute_second_derivative(center), -center, atol=1e-6)
    assert_allclose(difference.compute_curvature(center), center, atol=1e-6)


def test_coordinate_derivatives_use_each_coordinates_own_step():
    weights = np.array([1.0, 1000.0])
    gradient, curvature = compute_coordinate_derivatives(
        lambda x: np.sin(weights * x).sum(axis=-1), POINTS, 1e-3 / weights
    )
    assert_allclose(gradient, weights * np.cos(weights * POINTS), rtol=1e-5)
    assert_allclose(curvature, weights**2 * np.sin(weights * POINTS), rtol=1e-5)


def test_negative_hessian_allows_a_reused_gradient_buffer():
    precision, buffer = np.array([[2.0, 0.5], [0.5, 1.0]]), np.empty(2)
    actual = compute_negative_hessian(
        lambda x: np.matmul(-precision, x, out=buffer), POINTS[0], 1e-5
    )
    assert_allclose(actual, precision, rtol=1e-8)


@pytest.mark.parametrize("size", [2, 9], ids=["newton", "bfgs"])
def test_each_problem_reaches_its_own_maximum(size):
    maxima = np.random.default_rng(0).normal(size=(4, size))
    actual = maximize_newton(lambda x: -np.cosh(x - maxima).sum(axis=1), np.zeros((4, size)))
    assert_allclose(actual, maxima, atol=1e-3)


def test_point_with_an_infinite_objective_is_unchanged():
    offsets = np.array([0.0, -np.inf, 0.0])
    actual = maximize_newton(lambda x: offsets - (x**2).sum(axis=1), POINTS)
    assert_array_equal(actual[1], POINTS[1])
    assert_allclose(actual[[0, 2]], 0, atol=1e-6)
