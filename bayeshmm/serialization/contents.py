"""Conversion between a fit and the decoded description of its file, with validation."""

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from bayeshmm.data import Sequences
from bayeshmm.data.time_axis import apply_time_axis
from bayeshmm.inference import InferenceResult
from bayeshmm.model import DeclaredModel, Model, get_sequence_key, select_process_index
from bayeshmm.parameters import Draws, Simplex, count_draws, select_draws
from bayeshmm.results import FittedModel, compute_log_likelihood
from bayeshmm.serialization.fit_schema import DATA, PYMC_KEYS, SEARCH
from bayeshmm.serialization.records import Values, validate_keys
from bayeshmm.types import Floats
from bayeshmm.validation import (
    check_elements,
    check_memory,
    compute_bounds,
    to_float_array,
    validate_choice,
    validate_count,
    validate_labels,
)

if TYPE_CHECKING:
    import pymc as pm

    from bayeshmm.pymc_adapter import PyMCModelAdapter

# Part of the file format: a stored note with this prefix marks an interrupted fit.
_INTERRUPTION_PREFIX = "Sampling was interrupted"


def _compute_scores(fitted: FittedModel) -> Floats:
    """Return the log prior and the log-likelihood of the first draw, which identify the model."""
    draws = select_draws(fitted.draws, slice(1))
    first = replace(fitted, result=InferenceResult(draws, "known", "with_parameters"))
    with np.errstate(all="ignore"):
        log_likelihood = 0.0 if first.observations is None else compute_log_likelihood(first)
        return np.array([first.model.parameters.compute_log_prior(draws)[0], log_likelihood])


def describe_fit(fitted: FittedModel) -> Values:
    """Return the value of every key of the description except "model", before encoding."""
    result, observations, model = fitted.result, fitted.observations, fitted.model
    contents = {
        "states": fitted.states,
        "estimate": result.estimate,
        "method": result.method,
        "n_chains": result.n_chains,
        "draws": dict(result.draws),
        "sample_stats": dict(result.sample_stats),
        "search": result.search and SEARCH.read_values(result.search),
        "notes": list(result.warnings),
        "data": observations and DATA.read_values(observations.data),
        "known_states": observations and observations.known_states,
        "scores": _compute_scores(fitted),
        "pymc": None,
        "process": model.state_mapping.selected_process,
    }
    if not isinstance(model, DeclaredModel):
        adapter = cast("PyMCModelAdapter", model)
        contents |= {
            "draws": adapter.sampled_draws,
            "pymc": {"name": adapter.variable_name, "align": adapter.align},
        }
    return contents


def _check_condition(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _validate_indices(
    name: str, values: np.ndarray, shape: tuple[int, ...], lowest: int, stop: int
) -> None:
    """Raise `ValueError` unless `values` is an int64 array of `shape` in `range(lowest, stop)`."""
    is_valid = isinstance(values, np.ndarray) and values.dtype == np.int64 and values.shape == shape
    _check_condition(is_valid, f"{name} must be {shape[0]} integers")
    check_elements(
        name, values, (values >= lowest) & (values < stop), f"from {lowest} to {stop - 1}"
    )


def build_data(contents: Values) -> Sequences | None:
    """Return the validated data, or None if the fit has none."""
    if contents["data"] is None:
        return None
    data: Sequences = DATA.restore("data", contents["data"])
    bounds = compute_bounds(np.diff(data.bounds), data.n_steps)
    _check_condition(
        np.array_equal(bounds, data.bounds) and len(bounds) > 1, "bounds must begin at 0"
    )
    check_memory("the data", data.n_steps * len(data.columns), "load it on a larger machine")
    if data.rows is not None:
        _validate_indices("rows", data.rows, (len(data.rows),), 0, data.n_steps)
        _check_condition(np.bincount(data.rows).max() == 1, "two rows of the data share a step")
    cells = data.cells
    shapes = [c.shape for c in cells] if isinstance(cells, tuple) else [c.shape for c in cells.T]
    expected = [(data.n_rows,)] * len(data.columns)
    _check_condition(
        shapes == expected, f"the data must have {data.n_rows} rows of {data.columns!r:.80}"
    )
    sizes = {"keys": data.n_sequences, "grid": data.n_steps}
    for name, n in (sizes | dict.fromkeys(("index", "row_labels"), data.n_rows)).items():
        labels = contents["data"][name]
        is_valid = labels is None or (isinstance(labels, pd.Index) and len(labels) == n)
        _check_condition(is_valid, f"the data's {name} must have {n} labels")
    if (known := contents["known_states"]) is not None:
        shape = (data.n_steps, *np.shape(known)[1:2])  # one column for each of several processes
        _validate_indices("known_states", known, shape, -1, len(contents["states"]))
    return replace(data, bounds=bounds)


def build_result(contents: Values) -> InferenceResult:
    """Return the validated draws, with the record of the inference that produced them."""
    validate_choice(
        "estimate", contents["estimate"], ("posterior", "map", "ml", "known", "mmi", "mdi")
    )
    draws = {name: to_float_array(name, values) for name, values in contents["draws"].items()}
    n_draws, n_chains = count_draws(draws), validate_count("n_chains", contents["n_chains"])
    _check_condition(
        n_draws and n_draws % n_chains == 0, f"{n_draws} draws cannot form {n_chains} chains"
    )
    _check_condition(
        n_draws == 1 or contents["estimate"] == "posterior", "an estimate has several draws"
    )
    for name, values in draws.items():
        _check_condition(len(values) == n_draws, f"{name} has {len(values)} draws, not {n_draws}")
    stats, shape = contents["sample_stats"], (n_chains, n_draws // n_chains)
    for name, values in stats.items():
        _check_condition(values.shape == shape, f"{name} has shape {values.shape}, not {shape}")
    record = contents["search"]
    search = None if record is None else SEARCH.restore("search", record)
    estimate, method, notes = contents["estimate"], str(contents["method"]), contents["notes"]
    warnings = tuple(map(str, notes))
    interrupted = any(message.startswith(_INTERRUPTION_PREFIX) for message in warnings)
    return InferenceResult(draws, estimate, method, n_chains, stats, search, warnings, interrupted)


def check_draws(model: DeclaredModel, draws: Draws) -> None:
    """Raise `ValueError` unless `draws` are valid values of the parameters of `model`."""
    parameters = model.parameters
    _check_condition(
        set(draws) == set(parameters),
        f"there are draws of {list(draws)}, not of {list(parameters)}",
    )
    for name, parameter in parameters.items():
        values, shape = draws[name], parameter.value.shape
        _check_condition(
            values.shape[1:] == shape, f"{name} has shape {values.shape[1:]}, not {shape}"
        )
        if parameter.prior is None and not parameter.is_derived:
            _check_condition(
                np.allclose(values, parameter.value, 1e-9, 0), f"{name} is not at its fixed value"
            )
        elif parameter.is_free:
            constraint = (parameter.default_parameter or parameter).constraint
            with np.errstate(all="ignore"):
                inside = ~np.isnan(constraint.standardize_value(values)) | ~np.isnan(
                    parameter.constraint.standardize_value(values)
                )
            check_elements(name, values, inside, "in its range")
            if isinstance(constraint, Simplex):
                constraint.check_value(name, values)


def _validate_states(model: Model, contents: Values) -> tuple[Hashable, ...]:
    states, n = validate_labels("states", contents["states"]), len(model.states)
    _check_condition(len(states) == n, f"there are {len(states)} states, not {n}")
    return states


def build_declared_fit(
    declared: DeclaredModel, contents: Values, result: InferenceResult, data: Sequences | None
) -> FittedModel:
    """Return the saved fit of a declared model."""
    model = declared.resolve(data)
    model = model.rename_states(_validate_states(model, contents))
    check_draws(model, result.draws)
    if (known := contents["known_states"]) is not None:
        is_valid = known.shape[1:] == tuple(map(len, model.state_mapping.extra_axes.values()))
        _check_condition(
            is_valid, f"known_states has shape {known.shape}, which does not fit the model"
        )
    observations = None
    if data is not None:
        # Version 1 kept a named numeric index as row labels, which may not be valid times.
        with suppress(ValueError):
            data = apply_time_axis(data, model.by, None, "rows")
        # Like a new fit, a loaded one keeps only the columns and labels that its model reads.
        observations = model.encode_sequences(
            replace(data, key_name=get_sequence_key(model)).copy(), known
        )
    if (index := contents["process"]) is not None:
        indices = range(len(model.state_mapping.processes))
        _check_condition(index in indices, f"the model has no process at index {index!r}")
        model = select_process_index(model, index)
    return FittedModel(model, result, observations)


def build_pymc_fit(model: "pm.Model", contents: Values, result: InferenceResult) -> FittedModel:
    """Return the saved fit that `Fit.from_pymc` made from `model`."""
    from bayeshmm.pymc_adapter import restore_pymc_fit

    validate_keys("pymc", contents["pymc"], PYMC_KEYS)
    name, align = contents["pymc"]["name"], contents["pymc"]["align"]
    adapter, result, observations = restore_pymc_fit(result, model, name, align)
    return FittedModel(
        adapter.rename_states(_validate_states(adapter, contents)), result, observations
    )


def check_scores(fitted: FittedModel, stored: Floats) -> None:
    """Raise `ValueError` unless `fitted` reproduces the `stored` scores."""
    computed = _compute_scores(fitted)
    for name, actual, expected in zip(
        ("log prior", "log-likelihood"), computed, stored, strict=True
    ):
        is_close = np.isclose(actual, expected, rtol=1e-8, atol=1e-8, equal_nan=True)
        _check_condition(
            is_close,
            f"it gives a {name} of {actual:.8g}, where the saved model gave {expected:.8g}",
        )


def check_redundant_values(fitted: FittedModel, scores: Floats) -> None:
    """Raise `ValueError` if `fitted` contradicts what its file also stores elsewhere.

    This detects damage in version-1 files, whose description has no checksum.
    """
    check_scores(fitted, scores)
    if (observations := fitted.observations) is None:
        return
    index, grid = observations.data.index, observations.data.grid
    has_dates = isinstance(index, pd.DatetimeIndex) and isinstance(grid, pd.DatetimeIndex)
    if index is not None and has_dates and not index.isin(grid).all():
        raise ValueError("the dates of the rows differ from the dates of the steps")
