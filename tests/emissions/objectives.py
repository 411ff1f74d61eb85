"""Access to the internal model and objective of a fit, for checks that the public API lacks."""

from dataclasses import replace

import numpy as np

from bayeshmm.fit import Fit, get_fitted_model
from bayeshmm.inference import Objective
from bayeshmm.model_wrapper import get_declared_model


def attach_data(fit, data):
    """Return the parameters of `fit` as a fit to `data`."""
    fitted = get_fitted_model(fit)
    return Fit(replace(fitted, observations=fitted.model.encode_data(data)))


def build_objective(hmm, data, known_states=None):
    """Return the log posterior of `hmm` given `data`."""
    model, observations = get_declared_model(hmm).prepare_fit(data, known_states)
    return Objective(model, observations, model.parameters)


def compute_gradient(objective, point, step=1e-5):
    """Return the gradient in unconstrained coordinates, by central differences."""
    x = objective.parameters.unconstrain_draws(point)
    upper, lower = (objective.constrain_coordinates(x + h * np.eye(x.size)) for h in (step, -step))
    return (objective.compute_value(upper) - objective.compute_value(lower)) / (2 * step)


def compute_max_gradient(fit, step=1e-5, with_priors=True):
    """Return the largest absolute gradient of the objective at the estimate of `fit`."""
    fitted = get_fitted_model(fit)
    parameters = fitted.model.parameters if with_priors else fitted.model.parameters.drop_priors()
    objective = Objective(fitted.model, fitted.observations, parameters)
    return abs(compute_gradient(objective, fitted.point, step)).max()


def assert_pymc_matches_numpy(objective, scale):
    """Compare the PyMC log density and gradient with NumPy's, at coordinates of size `scale`."""
    x = np.random.default_rng(0).normal(0, scale, objective.parameters.n_free)
    point = objective.constrain_coordinates(x[None])
    evaluate = objective.compiled_density.get_value_and_gradient(prior=True, jacobian=False)
    value, gradient = evaluate(x)
    np.testing.assert_allclose(value, objective.compute_value(point)[0], rtol=1e-6)
    expected = compute_gradient(objective, point, 1e-6)
    np.testing.assert_allclose(gradient, expected, rtol=1e-4, atol=1e-3)
