"""The table of estimates of one fit, and its information criteria."""

import math
from statistics import NormalDist

import numpy as np
import pandas as pd

from bayeshmm.parameters import (
    CentralDifference,
    Circle,
    Constraint,
    Covariance,
    Interval,
    Parameter,
    Simplex,
)
from bayeshmm.results.decoding import compute_log_likelihood
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.fitting import emit_fit_warning
from bayeshmm.results.labeling import (
    DEFAULT_INTERVAL,
    build_row_index,
    build_row_mask,
    flatten_draws,
    get_reported_parameters,
    get_tail_probabilities,
)
from bayeshmm.types import Floats

_DERIVATIVE_STEP = 1e-4


def compute_information_criteria(fitted: FittedModel) -> dict[str, float]:
    """Return "aic" and "bic" at the point estimate. See `Fit.aic` and `Fit.bic`."""
    observations = fitted.require_observations("AIC or BIC")
    if observations.known_states is None:
        log_likelihood = compute_log_likelihood(fitted)
    else:
        trellis = fitted.model.build_trellis(fitted.point, observations)
        log_likelihood = float(trellis.log_likelihood().sum())
    n_parameters = fitted.model.parameters.n_free
    n_observed = int(observations.encoded.observed_mask.sum())
    return {
        "aic": -2 * log_likelihood + 2 * n_parameters,
        "bic": -2 * log_likelihood + n_parameters * math.log(max(n_observed, 1)),
    }


def _compute_wald_interval(constraint: Constraint, value: Floats, margin: Floats) -> Floats:
    """Return the (2, *shape) bounds `value` -/+ `margin`, applied on the unconstrained scale."""
    signs = np.array([-1.0, 1.0]).reshape(2, *[1] * value.ndim)
    if isinstance(constraint, Simplex):
        constraint = Interval(constraint.shape, 0.0, 1.0)
    elif constraint.core_ndim or constraint.size != value.size:
        is_variance = isinstance(constraint, Covariance) and np.eye(value.shape[-1], dtype=np.bool_)
        return np.where(is_variance, value * np.exp(signs * margin / value), value + signs * margin)
    if isinstance(constraint, Circle):
        return np.asarray(value + signs * np.minimum(margin, np.pi))
    center = constraint.unconstrain_value(value)
    upper, lower = constraint.constrain_coordinates(
        np.stack([center + _DERIVATIVE_STEP, center - _DERIVATIVE_STEP])
    )
    shift = (margin / abs(CentralDifference(upper, lower, _DERIVATIVE_STEP).derivative)).ravel()
    return np.sort(
        constraint.constrain_coordinates(np.stack([center - shift, center + shift])), axis=0
    )


def _summarize_point_estimate(
    fitted: FittedModel, parameters: list[Parameter], upper_probability: float
) -> pd.DataFrame:
    errors, estimates = fitted.standard_errors, flatten_draws(parameters, fitted.point)[0]
    margins = NormalDist().inv_cdf(upper_probability) * errors.values
    offsets, bounds = np.cumsum([p.value.size for p in parameters])[:-1], []
    for parameter, margin in zip(parameters, np.split(margins, offsets), strict=True):
        constraint, value = parameter.constraint, fitted.point[parameter.name][0]
        if fitted.estimate == "ml" and parameter.default_parameter is not None:
            constraint = parameter.default_parameter.constraint  # ML ignores the prior's support
        with np.errstate(all="ignore"):
            interval = _compute_wald_interval(constraint, value, margin.reshape(value.shape))
        bounds.append(interval.reshape(2, -1))
    # A margin of 0 gives the estimate itself, and a margin of NaN gives NaN.
    lower, upper = np.where(margins > 0, np.concatenate(bounds, axis=1), estimates + margins)
    columns = {
        "estimate": estimates,
        "se": errors.values,
        "lower": lower,
        "upper": upper,
        "boundary": errors.on_boundary,
    }
    table = pd.DataFrame(columns, build_row_index(parameters), copy=True)
    table = table[build_row_mask(parameters)]
    if errors.unavailable_reason is not None:
        table.attrs["no_errors"] = errors.unavailable_reason
        if fitted.estimate != "known":
            emit_fit_warning(f"There are no standard errors: {errors.unavailable_reason}.")
    return table


def _summarize_posterior(
    fitted: FittedModel, parameters: list[Parameter], tail_probabilities: tuple[float, float]
) -> pd.DataFrame:
    values = flatten_draws(parameters, fitted.draws)
    lower, upper = np.quantile(values, tail_probabilities, axis=0)
    columns = {
        "mean": flatten_draws(parameters, fitted.point)[0],
        "sd": values.std(axis=0, ddof=min(1, len(values) - 1)),
        "lower": lower,
        "upper": upper,
    }
    table = pd.DataFrame(columns, build_row_index(parameters))[build_row_mask(parameters)]
    return pd.concat([table, fitted.diagnostics], axis=1)


def build_summary(fitted: FittedModel, interval: float = DEFAULT_INTERVAL) -> pd.DataFrame:
    """Return one row per estimated scalar. See `Fit.summary`."""
    parameters = get_reported_parameters(fitted.model.parameters)
    tail_probabilities = get_tail_probabilities(interval)
    if fitted.estimate == "posterior":
        table = _summarize_posterior(fitted, parameters, tail_probabilities)
    else:
        table = _summarize_point_estimate(fitted, parameters, tail_probabilities[1])
    if fitted.observations is not None:
        table.attrs |= compute_information_criteria(fitted)
    table.attrs["n_parameters"] = fitted.model.parameters.n_free
    return table
