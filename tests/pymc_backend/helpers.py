import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

from bayeshmm import HiddenMarkov
from tests import oracles

INTERPRETED = {"mode": "FAST_COMPILE"}
TRANSITION = np.array(oracles.M["transition"])
UNIFORM = np.array([0.5, 0.5])

with_both_modes = pytest.mark.parametrize(
    "mode", ["FAST_COMPILE", pytest.param("NUMBA", marks=pytest.mark.slow)]
)


def compute_exact_log_likelihood(log_emission, initial=UNIFORM, transition=TRANSITION):
    """Return the log-likelihood by enumeration. NaN in `log_emission` marks a missing value."""
    table = np.where(np.isnan(log_emission), 0, log_emission)
    return oracles.log_likelihood(initial, transition, table)


def build_model(build_arguments, start=(0.0, 0.0)):
    """Return a model of `HiddenMarkov(**build_arguments(x))`, with a flat prior on x."""
    with pm.Model() as model:
        x = pm.Flat("x", shape=np.shape(start))
        HiddenMarkov("y", **({"transition": TRANSITION} | build_arguments(x)))
    return model


def compile_log_density(model, mode="FAST_COMPILE"):
    """Return the function from x to the log density and its gradient."""
    function = model.compile_fn([model.logp(), model.dlogp()], mode=mode, on_unused_input="ignore")
    return lambda x: function({"x": np.asarray(x, dtype=float)})


def assert_log_density_matches(build_arguments, compute_expected, start, mode="FAST_COMPILE"):
    """Assert that the log density and its gradient at `start` are those of `compute_expected`."""
    start = np.array(start, dtype=float)
    model = build_model(build_arguments, start)
    value, gradient = compile_log_density(model, mode)(start)
    assert np.isfinite(value)
    assert_allclose(value, compute_expected(start), rtol=0, atol=1e-9)
    assert_allclose(
        gradient, oracles.compute_numerical_gradient(compute_expected, start).ravel(), atol=1e-6
    )
    return model
