"""Conversion of coded arrays to labeled tables and xarray objects."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm.data import Sequences
from bayeshmm.emissions import ObservedVariable
from bayeshmm.parameters import Draws, Parameter, Parameters, count_draws
from bayeshmm.state_mapping import build_label_index, decode_labels
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_positive

DEFAULT_INTERVAL = 0.89


def get_tail_probabilities(interval: float) -> tuple[float, float]:
    """Return the quantile levels that bound an equal-tailed interval of probability `interval`."""
    if validate_positive("interval", interval) >= 1:
        raise ValueError(f"interval must be a probability between 0 and 1, got {interval!r}")
    return (1 - interval) / 2, (1 + interval) / 2


def get_reported_parameters(parameters: Parameters) -> list[Parameter]:
    """Return the free and derived parameters, or all parameters if all are fixed."""
    estimated = [p for p in parameters.values() if p.is_free or p.is_derived]
    return estimated or list(parameters.values())


def build_row_index(parameters: list[Parameter]) -> pd.Index:
    """Return a label such as "transition[0, 1]" for each scalar entry of `parameters`."""
    names = [
        f"{parameter.name}[{', '.join(map(str, labels))}]" if labels else parameter.name
        for parameter in parameters
        for labels in product(*parameter.axes.values())
    ]
    return pd.Index(names, name="parameter")


def build_row_mask(parameters: list[Parameter]) -> Booleans:
    """Return a mask over `build_row_index(parameters)` that is False for structural zeros."""
    # The axes may be truncated for display, and are then shorter than the constraint's mask.
    masks = (p.constraint.nonzero_mask[*map(slice, map(len, p.axes.values()))] for p in parameters)
    return np.concatenate([np.ravel(mask) for mask in masks])


def flatten_draws(parameters: list[Parameter], draws: Draws) -> Floats:
    """Return `draws` as a (B, rows) matrix, with angles unwrapped around their mean."""
    arrays = [p.constraint.unwrap_draws(draws[p.name]) for p in parameters]
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)


def build_parameter_dataset(
    parameters: Parameters, draws: Draws, **sample_sizes: int
) -> xr.Dataset:
    """Return a labeled copy of `draws`, with the draw axis reshaped to `sample_sizes`."""
    variables = {}
    for name, parameter in parameters.items():
        values = draws[name].reshape((*sample_sizes.values(), *parameter.value.shape))
        variables[name] = (*sample_sizes, *parameter.dims), values.copy()
    sample_coords = {dim: np.arange(size) for dim, size in sample_sizes.items()}
    coords = {dim: build_label_index(labels) for dim, labels in parameters.coords.items()}
    return xr.Dataset(variables, sample_coords | coords)


def build_posterior_dataset(parameters: Parameters, draws: Draws, n_chains: int) -> xr.Dataset:
    """Return the draws of the reported parameters, with the dimensions `chain` and `draw`."""
    reported = Parameters.from_parameters(*get_reported_parameters(parameters))
    n_draws = count_draws(draws) // n_chains
    return build_parameter_dataset(reported, draws, chain=n_chains, draw=n_draws)


def build_observation_dataset(
    variables: list[ObservedVariable],
    values: Floats,
    data: Sequences,
    dims: tuple[str, ...] = ("time",),
    *,
    decode_symbols: bool = False,
) -> xr.Dataset:
    """Split coded (..., T, C) `values` by variable and label them. `dims` ends in "time"."""
    arrays = {}
    for variable in variables:
        columns: np.ndarray = values[..., variable.columns]
        if variable.kind != "continuous" and not np.isnan(columns).any():
            columns = columns.astype(np.int64)
            if decode_symbols and variable.kind == "symbol":
                columns = decode_labels(columns, variable.symbols)
        if variable.axis is None:
            array = data.label_array(columns[..., 0], dims, name=variable.name)
        else:
            dim, labels = variable.axis
            array = data.label_array(columns, (*dims, dim), {dim: labels}, variable.name)
        arrays[variable.name] = array
    return xr.Dataset(arrays)


def build_statistic_dataset(
    variables: list[ObservedVariable], values: Floats, data: Sequences
) -> xr.Dataset:
    """Label (T, C) real-valued statistics of `variables`, which may themselves be discrete."""
    continuous = [replace(variable, kind="continuous") for variable in variables]
    return build_observation_dataset(continuous, values, data)


def get_sequence_names(data: Sequences, steps: Integers) -> pd.Index:
    """Return the name of the sequence that contains each of `steps`."""
    return data.names[np.searchsorted(data.bounds, steps, side="right") - 1]


def label_steps(data: Sequences, values: Floats, steps: Integers, name: str) -> xr.DataArray:
    """Label one value for each of `steps` with the time and the sequence of that step."""
    coords = {
        "time": data.step_times[steps].rename("time"),
        "sequence": ("time", get_sequence_names(data, steps).to_numpy()),
    }
    return xr.DataArray(values, coords, ("time",), name)
