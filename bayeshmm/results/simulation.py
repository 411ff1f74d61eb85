"""Simulation of new data, and prior and posterior predictive replicates of observed data."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from bayeshmm import parallel
from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.times import STEP_NUMBER
from bayeshmm.emissions import ObservedVariable, validate_covariates
from bayeshmm.model import DeclaredModel, Model, Observations, get_sequence_key
from bayeshmm.parameters import Draws, compute_derived, count_draws, select_draws
from bayeshmm.results.covariates import build_simulation_steps
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.labeling import build_observation_dataset, build_posterior_dataset
from bayeshmm.results.query import build_query, restore_known_states
from bayeshmm.types import Floats, Integers, Seed
from bayeshmm.validation import check_memory, validate_choice, validate_count

# From a batch of draws and its slice of all the draws, to (B, T) trellis states.
type PathSampler = Callable[[Draws, slice, np.random.Generator], Integers]

DEFAULT_N_REPLICATES = 1000


def choose_draw_indices(
    fitted: FittedModel, n_replicates: int | None, rng: np.random.Generator
) -> tuple[Integers, int]:
    """Return the index of each replicate's parameter draw, and the number of chains they form."""
    if n_replicates is None:
        if fitted.n_draws > 1:
            return np.arange(fitted.n_draws), fitted.result.n_chains
        n_replicates = DEFAULT_N_REPLICATES
    n_replicates = validate_count("draws", n_replicates)
    draw_size = sum(values.size for values in fitted.point.values())
    check_memory(f"simulating {n_replicates} draws", n_replicates * draw_size, "use fewer draws")
    return fitted.sample_draw_indices(n_replicates, rng), 1


def sample_replicates(
    model: Model,
    draws: Draws,
    data: Sequences,
    rng: np.random.Generator,
    sample_paths: PathSampler | None = None,
    *,
    observed_only: bool = False,
) -> tuple[Integers, Floats]:
    """Return (B, T) trellis states and (B, T, C) coded observations at the steps of `data`.

    States come from `sample_paths`, or by default from the chain. With `observed_only`, the caller
    discards the values where `data` is missing, so emission covariates may be missing there.
    """
    if isinstance(model, DeclaredModel) and not observed_only:
        validate_covariates(model.emission, replace(data, key_name=get_sequence_key(model)))
    n_draws, n_columns = count_draws(draws), model.variables[-1].columns.stop
    size = n_draws * data.n_steps * (2 * n_columns + 3)
    check_memory("simulating", size, "use fewer draws or steps")
    draws = model.parameters.add_group_seeds(draws, rng)
    states = np.empty((n_draws, data.n_steps), dtype=np.int64)
    values = np.empty((*states.shape, n_columns))
    n_states = model.state_mapping.n_trellis_states
    size_per_draw = data.n_steps * max(n_columns, n_states) + data.n_sequences * n_states**2
    batches = parallel.split_batches(n_draws, size_per_draw)

    def sample_batch(task: tuple[slice, np.random.Generator]) -> None:
        batch, batch_rng = task
        batch_draws = select_draws(draws, batch)
        if sample_paths is None:
            states[batch] = model.build_chain_arrays(batch_draws, data).simulate_paths(batch_rng)
        else:
            states[batch] = sample_paths(batch_draws, batch, batch_rng)
        values[batch] = model.sample_observations(batch_draws, states[batch], data, batch_rng)

    tasks = list(zip(batches, rng.spawn(len(batches)), strict=True))
    list(parallel.map_parallel(sample_batch, tasks))
    return states, values


def label_replicates(model: Model, data: Sequences, states: Integers, values: Floats) -> xr.Dataset:
    """Label the result of `sample_replicates`, with `draw` only if `states` has two axes."""
    dims = ("draw", "time")[-states.ndim :]
    observed = build_observation_dataset(model.variables, values, data, dims, decode_symbols=True)
    return xr.Dataset({"states": model.state_mapping.label_paths(data, states, dims), **observed})


def simulate_sequences(
    fitted: FittedModel,
    length: ArrayLike | None = None,
    *,
    n_replicates: int | None = None,
    seed: Seed = None,
    covariates: DataLike = None,
) -> xr.Dataset:
    """Return new states and observations. See `Fit.simulate`."""
    data = build_simulation_steps(fitted.model, length, covariates)
    rng = np.random.default_rng(seed)
    if fitted.observations is not None:
        data = replace(data, presample=fitted.observations.encoded.get_presample("first"))
    n_draws = 1 if n_replicates is None else validate_count("draws", n_replicates)
    states, values = sample_replicates(fitted.model, fitted.sample_draws(n_draws, rng), data, rng)
    if n_replicates is None:
        states, values = states[0], values[0]
    result = label_replicates(fitted.model, data, states, values)
    if data.time_values is None:
        result["time"].attrs["long_name"] = STEP_NUMBER
    return result


def sample_posterior_predictive(
    fitted: FittedModel,
    data: DataLike = None,
    known_states: DataLike = None,
    *,
    n_replicates: int | None = None,
    seed: Seed = None,
    given: str = "parameters",
) -> xr.DataTree:
    """Return replicates of the data as ArviZ groups. See `Fit.sample_predictive`."""
    validate_choice("given", given, ("parameters", "states", "others"))
    if known_states is not None and given != "states":
        raise ValueError(f'known_states applies to given="states" only, got given={given!r}')
    query, rng = build_query(fitted, data, known_states), np.random.default_rng(seed)
    model, sequences = fitted.model, query.observations.data
    if given == "others":
        query.check_leave_one_out('given="others"', "use residuals or lfo")
    indices, n_chains = choose_draw_indices(fitted, n_replicates, rng)
    draws, log_likelihood = select_draws(fitted.draws, indices), None
    needs_loo_terms = given == "others" and fitted.n_draws > 1
    if needs_loo_terms and (training_query := restore_known_states(fitted, query)):
        check_memory("LOO-PIT", 6 * len(indices) * sequences.n_steps, "use fewer draws")
        query, log_likelihood = training_query, np.empty((len(indices), sequences.n_steps))

    def sample_given_data(draws: Draws, batch: slice, rng: np.random.Generator) -> Integers:
        uniforms = rng.random((count_draws(draws), 1, sequences.n_steps))
        return query.run_forward(draws).sample(uniforms)[:, 0]

    def sample_given_others(draws: Draws, batch: slice, rng: np.random.Generator) -> Integers:
        probabilities, log_densities = query.run_forward(draws).leave_one_out()
        if log_likelihood is not None:
            log_likelihood[batch] = log_densities
        remainder = rng.random(log_densities.shape)
        states = np.zeros(log_densities.shape, dtype=np.int64)
        for state in range(probabilities.shape[2] - 1):  # inverse CDF sampling
            remainder -= probabilities[..., state]
            states += remainder >= 0
        return states

    sample_paths = {"states": sample_given_data, "others": sample_given_others}.get(given)
    values = sample_replicates(model, draws, sequences, rng, sample_paths, observed_only=True)[1]
    observed, replicated, pointwise = _build_predictive_groups(
        model.variables, query.observations, n_chains, values, log_likelihood
    )
    groups = {
        "posterior": build_posterior_dataset(model.parameters, draws, n_chains),
        "posterior_predictive": replicated,
        "observed_data": observed,
    }
    if pointwise:
        groups["log_likelihood"] = pointwise
    return xr.DataTree.from_dict(groups)


def sample_prior_predictive(
    model: DeclaredModel, observations: Observations, n_draws: int, seed: Seed
) -> xr.DataTree:
    """Return prior draws of a resolved model and replicates from them, as ArviZ groups."""
    rng, parameters = np.random.default_rng(seed), model.parameters
    draw_size = sum(parameter.value.size for parameter in parameters.values())
    size = 2 * validate_count("draws", n_draws) * draw_size
    check_memory("the prior draws", size, "use fewer draws")
    draws = compute_derived(model.chain, parameters.sample_prior(rng, n_draws))
    values = sample_replicates(model, draws, observations.data, rng, observed_only=True)[1]
    observed, replicated, _ = _build_predictive_groups(model.variables, observations, 1, values)
    prior = build_posterior_dataset(parameters, draws, 1)
    return xr.DataTree.from_dict(
        {"prior": prior, "prior_predictive": replicated, "observed_data": observed}
    )


def _iterate_columns(
    variables: list[ObservedVariable],
) -> Iterator[tuple[str, int, ObservedVariable]]:
    """Yield the name, index and variable of each column, since ArviZ pools a vector's entries."""
    for variable in variables:
        suffixes = [f"_{label}" for label in variable.axis[1]] if variable.axis else [""]
        for column, suffix in enumerate(suffixes, variable.columns.start):
            yield variable.name + suffix, column, variable


def _build_predictive_groups(
    variables: list[ObservedVariable],
    observations: Observations,
    n_chains: int,
    replicates: Floats,
    log_likelihood: Floats | None = None,
) -> tuple[xr.Dataset, xr.Dataset, xr.Dataset]:
    """Label the data, (B, T, C) `replicates` and (B, T) `log_likelihood` at the observed steps."""
    data, values = observations.data, observations.encoded.values
    row_steps = data.label_array(np.arange(data.n_steps), ("time",))
    times, observed_mask = row_steps.get_index("time"), ~np.isnan(values[row_steps.values])
    has_common_mask = (observed_mask == observed_mask[:, :1]).all()
    sample_coords = {"chain": np.arange(n_chains), "draw": np.arange(len(replicates) // n_chains)}
    observed, replicated, pointwise = {}, {}, {}
    for name, column, variable in _iterate_columns(variables):
        rows, prefix = observed_mask[:, column], "" if has_common_mask else f"{name}_"
        if not rows.any():
            continue
        dim, steps = f"{prefix}time", row_steps.values[rows]
        coords: dict[str, object] = {
            dim: times[rows].rename(dim),
            f"{prefix}sequence": (dim, row_steps["sequence"].values[rows]),
            f"{prefix}step": (dim, steps),
        }
        dtype = np.float64 if variable.kind == "continuous" else np.int64
        attrs = {"kind": "angle" if variable.circular else variable.kind}
        column_values = values[steps, column].astype(dtype)
        observed[name] = xr.DataArray(column_values, coords, (dim,), attrs=attrs)

        coords |= sample_coords
        dims, shape = ("chain", "draw", dim), (n_chains, -1, len(steps))
        # A slice avoids copying the replicates.
        selection = slice(None) if np.array_equal(steps, np.arange(data.n_steps)) else steps
        column_replicates = replicates[..., column][:, selection].astype(dtype, copy=False)
        replicated[name] = xr.DataArray(column_replicates.reshape(shape), coords, dims)
        if log_likelihood is not None:
            terms = log_likelihood[:, selection]
            pointwise[name] = xr.DataArray(terms.reshape(shape), coords, dims)
    return xr.Dataset(observed), xr.Dataset(replicated), xr.Dataset(pointwise)
