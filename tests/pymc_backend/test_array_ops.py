import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import log_softmax, softmax

import bayeshmm as bh
from bayeshmm.pymc_backend.array_ops import LogSoftmax, ToTimeMajor, rewrite_as_state_major
from tests import oracles

Y = np.random.default_rng(0).gamma(3.0, size=7)
SCALES = np.array([0.5, 1.0, 2.0])


def test_log_softmax_is_exact_for_extreme_and_forbidden_logits():
    logits = np.random.default_rng(0).normal(0, 300, (400, 3, 3))
    logits[:, 0, 2] = -np.inf
    logs, probabilities = pytensor.function([], LogSoftmax(3)(logits), mode="FAST_COMPILE")()
    assert_allclose(logs, log_softmax(logits, axis=2), rtol=1e-13, atol=1e-15)
    assert_allclose(probabilities, softmax(logits, axis=2), rtol=1e-13, atol=1e-300)


def test_steps_that_share_a_softmax_have_the_right_density_and_gradient():
    rng, index = np.random.default_rng(1), np.array([0, -1, 1, 1, 0])
    point, y = rng.normal(size=(2, 3, 3)), rng.normal(size=5)

    def compute_expected(logits):
        stack = softmax(logits, axis=2)[index]
        return oracles.log_likelihood(
            np.full(3, 1 / 3), stack, stats.norm.logpdf(y[:, None], [0, 1, 2])
        )

    logits = pt.tensor(shape=point.shape)
    stack = pt.special.softmax(logits, axis=-1)[index]
    density = pm.logp(bh.HiddenMarkov.dist(stack, pm.Normal.dist([0, 1, 2])), y)
    outputs = [density, pt.grad(density, logits)]
    value, gradient = pytensor.function([logits], outputs, mode="FAST_COMPILE")(point)
    assert value == pytest.approx(compute_expected(point))
    assert_allclose(
        gradient, oracles.compute_numerical_gradient(compute_expected, point), atol=1e-7
    )


@pytest.mark.parametrize("mode", ["FAST_COMPILE", "NUMBA"])
def test_state_major_rewrite_preserves_the_densities_and_gradient(mode):
    scale, y = pt.vector(shape=(3,)), pt.vector()
    densities = rewrite_as_state_major(pm.logp(pm.Exponential.dist(scale=scale), y[:, None]), 3)
    assert isinstance(densities.owner.op, ToTimeMajor)
    weights = np.arange(21.0).reshape(7, 3)
    outputs = [densities, pt.grad((densities * weights).sum(), scale)]
    actual, gradient = pytensor.function([scale, y], outputs, mode=mode)(SCALES, Y)
    assert_allclose(actual, stats.expon.logpdf(Y[:, None], scale=SCALES))
    assert_allclose(gradient, (weights * (Y[:, None] / SCALES**2 - 1 / SCALES)).sum(axis=0))


def test_state_major_rewrite_skips_a_graph_with_a_full_matrix_input():
    densities = pm.logp(pm.Normal.dist(pt.matrix(shape=(None, 3))), Y[:, None])
    assert rewrite_as_state_major(densities, 3) is densities
