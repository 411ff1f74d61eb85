"""The changes of variables for NUTS leave the posterior unchanged."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special

import bayeshmm as bh
from bayeshmm.inference.reparameterization import Reparameterization, WhiteningTransform
from bayeshmm.model_wrapper import get_declared_model
from tests.oracles import compute_numerical_gradient

GAMMA_SHAPES = np.array([1.1, 4.0, 300.0])


def build_reparameterization(hmm, data, log_density):
    parameters = get_declared_model(hmm.resolve(data)).parameters
    point = np.random.default_rng(0).normal(size=parameters.n_free)
    return Reparameterization(parameters, log_density, point)


def build_log_gamma_density(shapes, mixing):
    """Return the density of x, where exp(mixing x) has independent gamma entries, and its mode."""

    def compute_log_density(x):
        logs = mixing @ x
        terms = shapes * logs - np.exp(logs) - special.gammaln(shapes)
        return terms.sum() + np.linalg.slogdet(mixing)[1], (shapes - np.exp(logs)) @ mixing

    return compute_log_density, np.linalg.solve(mixing, np.log(shapes))


def test_group_effect_reparameterization_includes_its_jacobian():
    data = pd.DataFrame(
        {"y": np.sin(np.arange(12)), "x": np.cos(np.arange(12)), "g": [0, 1, 2] * 4}
    )
    hmm = bh.HMM(2, bh.Normal("x + (x | g)"), transition=bh.LogitRows("1 + (1 | g)"))

    def compute_log_density(x):
        return -2.5 * x @ x + x.sum(), 1 - 5 * x

    reparameterization = build_reparameterization(hmm, data, compute_log_density)
    transform, log_density = reparameterization.transform_points, reparameterization.log_density
    point = np.random.default_rng(1).normal(size=len(reparameterization.start))
    shifts = 1e-6 * np.eye(len(point))
    log_jacobian = np.linalg.slogdet(
        (transform(point + shifts) - transform(point - shifts)) / 2e-6
    )[1]
    value, gradient = log_density(point)
    assert abs(log_jacobian) > 1
    assert value == pytest.approx(compute_log_density(transform(point))[0] + log_jacobian)
    assert_allclose(
        gradient, compute_numerical_gradient(lambda x: log_density(x)[0], point), atol=1e-5
    )


@pytest.fixture
def uniform_angle_density():
    hmm, data = bh.HMM(1, bh.VonMises(kappa=1.0)), np.array([0.1, 0.5])
    return build_reparameterization(hmm, data, lambda x: (0.0, np.zeros(1))).log_density


def test_winding_weights_have_the_same_sum_at_every_angle(uniform_angle_density):
    windings = np.linspace(0, 6, 7)[:, None] + 2 * np.pi * np.arange(-4, 4)
    totals = [sum(np.exp(uniform_angle_density(np.array([x]))[0]) for x in row) for row in windings]
    assert_allclose(totals, totals[0], rtol=1e-12)


def test_winding_weight_gradient_matches_finite_differences(uniform_angle_density):
    expected = compute_numerical_gradient(lambda x: uniform_angle_density(x)[0], [2.0])
    assert_allclose(uniform_angle_density(np.array([2.0]))[1], expected, atol=1e-7)


def test_whitening_gradient_and_jacobian_match_finite_differences():
    rng = np.random.default_rng(0)
    log_density, mode = build_log_gamma_density(
        GAMMA_SHAPES, np.eye(3) + 0.2 * rng.normal(size=(3, 3))
    )
    whitening, shifts, constants = WhiteningTransform(log_density, mode), 1e-6 * np.eye(3), []
    transform, whitened_density = whitening.transform_point, whitening.compute_log_density
    for point in 2 * rng.normal(size=(5, 3)):
        value, gradient = whitened_density(point)
        changes = [whitened_density(point + d)[0] - whitened_density(point - d)[0] for d in shifts]
        assert_allclose(gradient, np.array(changes) / 2e-6, atol=1e-5)
        jacobian = [(transform(point + d) - transform(point - d)) / 2e-6 for d in shifts]
        constants.append(value - log_density(transform(point))[0] - np.linalg.slogdet(jacobian)[1])
    assert np.ptp(constants) < 1e-6


def test_skew_correction_keeps_the_distribution_and_reduces_the_skew():
    whitening = WhiteningTransform(*build_log_gamma_density(GAMMA_SHAPES[:1], np.eye(1)))
    grid = np.linspace(-25, 25, 5001)
    density = np.exp([whitening.compute_log_density(np.array([s]))[0] for s in grid])
    original = np.array([whitening.transform_point(np.array([s]))[0] for s in grid])

    def compute_mean(values):
        return integrate.trapezoid(values * density) / integrate.trapezoid(density)

    def compute_skewness(values):
        centered = values - compute_mean(values)
        return compute_mean(centered**3) / compute_mean(centered**2) ** 1.5

    expected_skewness = special.polygamma(2, 1.1) / special.polygamma(1, 1.1) ** 1.5
    assert_allclose(compute_mean(original), special.digamma(1.1), atol=1e-8)
    assert_allclose(compute_skewness(original), expected_skewness)
    assert abs(compute_skewness(grid)) < abs(compute_skewness(original)) / 4
