"""Properties of the transition matrix: its powers, stationary distribution and dwell times.

R is the number of rows of covariates, S of trellis states and K of the user's states.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.values import format_values
from bayeshmm.model import (
    DeclaredModel,
    Model,
    extract_selected_process,
    get_sequence_key,
    select_process,
)
from bayeshmm.parameters import Draws, count_draws, get_covariate_columns
from bayeshmm.results.covariates import (
    build_constant_steps,
    convert_to_frame,
    get_varying_chain,
    is_single_row,
)
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.labeling import DEFAULT_INTERVAL, get_tail_probabilities
from bayeshmm.results.standard_errors import compute_standard_errors
from bayeshmm.state_mapping import StateMapping, build_label_index
from bayeshmm.stationary import solve_stationary
from bayeshmm.transitions import find_communicating_classes
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import check_memory, validate_count

_N_GRID_POINTS = 50
_STATE_DIMS = ("state", "from_state", "to_state")


def _extract_process(fitted: FittedModel) -> FittedModel:
    """Replace the joint chain by the much smaller one of an independent, selected process."""
    if not isinstance(fitted.model, DeclaredModel):
        return fitted
    model, draws = extract_selected_process(fitted.model, fitted.draws)
    return fitted if model is fitted.model else replace(fitted, model=model).replace_draws(draws)


def _map_processes(
    function: Callable[[FittedModel], xr.DataArray], fitted: FittedModel
) -> xr.DataArray:
    """Apply `function` to each entry of the state mapping's extra axis, if it has one."""
    if not (extra_axes := fitted.model.state_mapping.extra_axes):
        return function(_extract_process(fitted))
    ((dim, names),) = extra_axes.items()
    selections = (replace(fitted, model=select_process(fitted.model, name)) for name in names)
    results = [function(_extract_process(selection)) for selection in selections]
    combined = xr.concat(results, build_label_index(names).rename(dim))
    return combined.transpose(..., dim, *(d for d in combined.dims if d in _STATE_DIMS))


def _build_matrices(fitted: FittedModel, steps: Sequences | None, draws: Draws) -> Floats:
    """Return the (B * R, S, S) transition matrices at `steps`, or the constant ones for None."""
    model, size = fitted.model, fitted.model.state_mapping.n_trellis_states
    if steps is None:
        check_memory("the transition matrices", 4 * fitted.n_draws * size**2, "use fewer draws")
        observations = fitted.observations
        data = Sequences.from_lengths(2) if observations is None else observations.data
        weights = model.build_chain_arrays(fitted.point, data).weights
        if (weights != weights[:, :1]).any():
            raise ValueError("this needs one transition matrix, but the model's changes over time")
        chain = model.build_chain_arrays(draws, data)
        weights = chain.weights[:, 0]
    else:
        n_matrices = count_draws(draws) * steps.n_steps
        check_memory("the transition matrices", 6 * n_matrices * size**2, "pass fewer rows")
        if fitted.estimate == "posterior":
            draws = model.parameters.add_group_seeds(draws)
        chain = model.build_chain_arrays(draws, steps)
        chain.check_entry()
        weights = chain.weights.take(chain.index, axis=1)
    return np.asarray(chain.operator.to_dense(weights, size).reshape(-1, size, size))


def _build_matrices_at(fitted: FittedModel, covariates: DataLike) -> Floats:
    return _build_matrices(fitted, build_constant_steps(fitted.model, covariates), fitted.draws)


def _find_recurrent_states(mapping: StateMapping, support: Booleans) -> Integers:
    """Return the trellis states of the only closed class, or raise if there are several."""
    closed_classes = find_communicating_classes(support)[1]
    if len(closed_classes) > 1:
        first, second = (
            [mapping.states[code] for code in np.unique(mapping.map_paths(members))]
            for members in closed_classes[:2]
        )
        raise ValueError(
            f"the chain has no unique stationary distribution: it never leaves states {first}, "
            f"nor {second}, so its limit depends on the initial state"
        )
    return closed_classes[0]


def _solve_reducible(mapping: StateMapping, matrices: Floats) -> Floats:
    """Return the (B, S) stationary distributions, which are exactly 0 for transient states."""
    if matrices.all():
        return np.asarray(solve_stationary(matrices))
    result = np.zeros(matrices.shape[:2])
    supports, support_indices = np.unique(matrices > 0, axis=0, return_inverse=True)
    for index, support in enumerate(supports):
        draws, states = support_indices.ravel() == index, _find_recurrent_states(mapping, support)
        result[np.ix_(draws, states)] = solve_stationary(matrices[np.ix_(draws, states, states)])
    return result


def _compute_state_transitions(mapping: StateMapping, matrices: Floats, steps: int = 1) -> Floats:
    """Return the (B, K, K) probabilities of the state `steps` ahead, given the current state.

    The trellis states of one state are weighted by their stationary probabilities.
    """
    powers = np.linalg.matrix_power(matrices, steps)
    if mapping.is_identity:
        return np.asarray(powers)
    weights = _solve_reducible(mapping, matrices)
    # The trellis states of a transient state get equal weights.
    weights += mapping.sum_by_state(weights)[:, mapping.state_indices] == 0
    joint = mapping.membership.T @ (weights[..., None] * mapping.sum_by_state(powers))
    return np.asarray(joint / joint.sum(axis=2, keepdims=True))


def _build_row_coordinate(model: Model, covariates: DataLike) -> dict[str, ArrayLike]:
    """Return the coordinate `row` if `covariates` is a table that the transition depends on."""
    if covariates is None or is_single_row(covariates) or not get_varying_chain(model):
        return {}
    return {"row": convert_to_frame(covariates).index.to_flat_index().rename("row")}


def _label_by_draw(
    fitted: FittedModel, values: Floats, name: str, covariates: DataLike
) -> xr.DataArray:
    """Label (B * R, K) `values` with the dimensions ([chain, draw,] [row,] state)."""
    coords: dict[str, ArrayLike] = {}
    if fitted.estimate == "posterior":
        n_chains = fitted.result.n_chains
        coords = {"chain": np.arange(n_chains), "draw": np.arange(fitted.n_draws // n_chains)}
    coords |= _build_row_coordinate(fitted.model, covariates)
    coords["state"] = build_label_index(fitted.states)
    return xr.DataArray(values.reshape([*map(np.size, coords.values())]), coords, (*coords,), name)


def compute_predictive_transition(
    fitted: FittedModel, steps: int = 1, covariates: DataLike = None
) -> xr.DataArray:
    """Return the mean over draws of the matrix power. See `Fit.predictive_transition`."""

    def average_powers(fitted: FittedModel) -> xr.DataArray:
        mapping = fitted.model.state_mapping
        is_linear = validate_count("steps", steps, 0) == 1 and mapping.is_identity
        if is_linear and fitted.is_exact_posterior:  # the mean has no Monte Carlo error
            fitted = fitted.replace_draws(fitted.point)
        powers = _compute_state_transitions(mapping, _build_matrices_at(fitted, covariates), steps)
        coords = _build_row_coordinate(fitted.model, covariates)
        coords["from_state"] = coords["to_state"] = build_label_index(fitted.states)
        mean = powers.reshape(-1, *map(np.size, coords.values())).mean(axis=0)
        return xr.DataArray(mean, coords, tuple(coords), name="transition")

    return _map_processes(average_powers, fitted)


def compute_stationary(fitted: FittedModel, covariates: DataLike = None) -> xr.DataArray:
    """Return each draw's stationary distribution. See `Fit.stationary`."""

    def solve_chain(fitted: FittedModel) -> xr.DataArray:
        mapping = fitted.model.state_mapping
        stationary = _solve_reducible(mapping, _build_matrices_at(fitted, covariates))
        return _label_by_draw(fitted, mapping.sum_by_state(stationary), "stationary", covariates)

    return _map_processes(solve_chain, fitted)


def compute_dwell_times(fitted: FittedModel, covariates: DataLike = None) -> xr.DataArray:
    """Return each draw's mean dwell times. See `Fit.dwell_times`."""

    def invert_exit_probabilities(fitted: FittedModel) -> xr.DataArray:
        mapping = fitted.model.state_mapping
        matrices = _compute_state_transitions(mapping, _build_matrices_at(fitted, covariates))
        # Sum the off-diagonal entries, because 1 - p[i, i] cancels when p[i, i] is close to 1.
        exit_probabilities = (matrices * (1 - np.eye(len(fitted.states)))).sum(axis=2)
        with np.errstate(divide="ignore"):
            return _label_by_draw(fitted, 1 / exit_probabilities, "dwell_time", covariates)

    return _map_processes(invert_exit_probabilities, fitted)


def get_reference_covariates(fitted: FittedModel, covariates: DataLike) -> dict[Hashable, object]:
    """Return the scalars in `covariates`, and the fitted mean or mode of each other covariate."""
    overrides: dict[Hashable, object] = {}
    if is_single_row(covariates):
        overrides = dict(covariates.items())
    elif covariates is not None:
        raise TypeError(f"covariates must be a dict of single values, got {covariates!r:.80}")
    chain = get_varying_chain(fitted.model)
    defaults: dict[Hashable, object] = {
        name: column.value_counts().idxmax()
        if isinstance(column, pd.Categorical)
        else column.mean()
        for name, column in (chain.reference_covariates if chain else {}).items()
    }
    return defaults | overrides


def _build_grid(fitted: FittedModel, covariate: Hashable, values: ArrayLike | None) -> pd.Index:
    """Return `values`, or else a grid over the fitted range or levels of `covariate`."""
    if (chain := get_varying_chain(fitted.model)) is None:
        raise ValueError(
            f"the chain does not depend on {covariate!r}; it has one matrix for all steps"
        )
    names = get_covariate_columns(chain) or (get_sequence_key(fitted.model),)
    if covariate not in names:
        raise ValueError(
            f"the chain does not depend on {covariate!r}; it depends on {format_values(names)}"
        )
    if values is not None:
        if np.ndim(values) != 1 or not np.size(values):
            raise ValueError(f"values must be a flat list of values, got {values!r:.80}")
        return pd.Index(values)
    if (column := chain.reference_covariates.get(covariate)) is not None:
        if isinstance(column, pd.Categorical):
            return column.categories
        return pd.Index(np.linspace(column.min(), column.max(), _N_GRID_POINTS))
    if fitted.observations is None:
        raise ValueError(
            f"this fit holds no data to take the range of {covariate!r} from; give values"
        )
    data = fitted.observations.data
    if covariate not in data.columns:
        return data.names
    return pd.Index(data.select_columns([covariate]).get_column(0)).unique()


def compute_transition_intervals(
    fitted: FittedModel, covariates: DataLike, interval: float
) -> tuple[Floats, Floats | None]:
    """Return (3, R, K, K) transition matrices and (3, R, K) stationary distributions.

    The first axis is (estimate, lower bound, upper bound). The second result is None if the
    stationary distribution is not unique.
    """
    mapping, n_states = fitted.model.state_mapping, len(fitted.states)
    steps = build_constant_steps(fitted.model, covariates)
    support = _build_matrices(fitted, steps, fitted.point)[0] > 0
    has_stationary = len(find_communicating_classes(support)[1]) == 1

    def compute_probabilities(draws: Draws) -> Floats:
        """Return (B, R, K + 1, K): each matrix, with its stationary distribution as a last row."""
        matrices = _build_matrices(fitted, steps, draws)
        transitions = _compute_state_transitions(mapping, matrices)
        last_row = transitions[:, 0]  # a placeholder
        if has_stationary:
            last_row = mapping.sum_by_state(_solve_reducible(mapping, matrices))
        stacked = np.concatenate([transitions, last_row[:, None]], axis=1)
        return stacked.reshape(-1, steps.n_steps if steps else 1, n_states + 1, n_states)

    if fitted.estimate == "posterior":
        values = compute_probabilities(fitted.draws)
        bounds = np.quantile(values, get_tail_probabilities(interval), axis=0)
        result = np.array([values.mean(axis=0), *bounds])
    else:
        result = _compute_logit_intervals(fitted, compute_probabilities, interval)
    return result[:, :, :-1], result[:, :, -1] if has_stationary else None


def _compute_logit_intervals(
    fitted: FittedModel, compute_probabilities: Callable[[Draws], Floats], interval: float
) -> Floats:
    """Return (estimate, lower, upper) by the delta method, symmetric on the logit scale."""
    p = compute_probabilities(fitted.draws)[0]
    errors = compute_standard_errors(
        fitted.model,
        fitted.result,
        fitted.observations,
        lambda draws: compute_probabilities(draws).reshape(-1, p.size),
    )
    se = np.full(p.shape, np.nan) if errors.unavailable_reason else errors.values.reshape(p.shape)
    z_score = NormalDist().inv_cdf(get_tail_probabilities(interval)[1])
    with np.errstate(all="ignore"):
        odds_ratio = np.exp(z_score * se / (p * (1 - p)))
        bounds = [np.where(se == 0, p, p / (p + (1 - p) * odds_ratio**sign)) for sign in (1, -1)]
    return np.array([p, *bounds])


def compute_transition_curves(
    fitted: FittedModel,
    covariate: Hashable,
    values: ArrayLike | None = None,
    *,
    covariates: DataLike = None,
    interval: float = DEFAULT_INTERVAL,
) -> xr.Dataset:
    """Return the probabilities along a grid of `covariate`. See `Fit.transition_curves`."""
    get_tail_probabilities(interval)  # validates `interval` before the costly part
    grid = _build_grid(fitted, covariate, values)
    rows = get_reference_covariates(fitted, covariates) | {covariate: grid}
    transitions, stationary = compute_transition_intervals(fitted, rows, interval)
    is_reserved = covariate in (*_STATE_DIMS, "transition", "stationary")
    dim = f"{covariate}_value" if is_reserved else covariate
    variables: dict[str, tuple[tuple[Hashable, ...], Floats]] = {}
    for index, suffix in enumerate(("", "_lower", "_upper")):
        variables[f"transition{suffix}"] = (dim, "from_state", "to_state"), transitions[index]
        if stationary is not None:
            variables[f"stationary{suffix}"] = (dim, "state"), stationary[index]
    coords = {dim: grid.rename(dim)} | dict.fromkeys(_STATE_DIMS, build_label_index(fitted.states))
    return xr.Dataset(variables, coords, {"interval": interval})
