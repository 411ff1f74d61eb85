"""Conversion of a PyMC model and its draws to the model, result and observations of a fit."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable

from bayeshmm.data import Sequences, read
from bayeshmm.emissions import ObservedVariable
from bayeshmm.inference import InferenceResult
from bayeshmm.model import Observations
from bayeshmm.parameters import Draws, count_draws
from bayeshmm.pymc_adapter.adapter import PyMCModelAdapter
from bayeshmm.pymc_adapter.parameter_table import (
    CHAIN_INPUTS,
    PERMUTATION_KEY,
    SAMPLED_PREFIX,
    build_parameter_table,
    get_axis_labels,
)
from bayeshmm.pymc_adapter.relabeling import StateAxisSearch, find_permutations
from bayeshmm.pymc_adapter.snapshot import GraphSnapshot
from bayeshmm.pymc_backend import (
    HiddenMarkovRV,
    get_current_shape,
    get_emission_columns,
    is_discrete,
    require_length,
)
from bayeshmm.state_mapping import build_label_index
from bayeshmm.types import Floats
from bayeshmm.validation import check_elements, to_float_array, validate_choice

type PyMCResult = xr.DataTree | xr.Dataset | Mapping[str, ArrayLike]
type AdaptedFit = tuple[PyMCModelAdapter, InferenceResult, Observations]

_SAMPLE_DIMS = ("chain", "draw")


def adapt_pymc_model(
    idata: PyMCResult, model: pm.Model, var_name: str | None, align: bool
) -> AdaptedFit:
    """Return the contents of a fit, from the arguments of `Fit.from_pymc`."""
    variable = _find_hmm_variable(model, var_name)
    return _build_adapter(_read_result(idata, model), model, variable, align)


def restore_pymc_fit(
    result: InferenceResult, model: pm.Model, var_name: str, align: bool
) -> AdaptedFit:
    """Return the contents of a saved fit, whose `result` has the free variables as sampled."""
    variable = _find_hmm_variable(model, var_name)
    draws = _validate_draws({name: x[None] for name, x in result.draws.items()}, model)
    return _build_adapter(replace(result, draws=draws), model, variable, align)


def _build_adapter(
    result: InferenceResult, model: pm.Model, variable: TensorVariable, align: bool
) -> AdaptedFit:
    sampled = result.draws
    snapshot = GraphSnapshot(model, variable, sampled)
    data, n_states = _read_sequences(model, snapshot), snapshot.n_states
    identity_keys = {name: name for name in sampled}
    # This first adapter evaluates every trellis input from the draws as sampled.
    adapter = PyMCModelAdapter(
        snapshot,
        tuple(range(n_states)),
        _describe_variables(snapshot, data),
        data,
        sampled,
        align,
        source_keys=dict.fromkeys(snapshot.trellis_inputs, identity_keys),
    )
    known_states = snapshot.known_states
    if known_states is not None:
        known_states = np.tile(known_states, snapshot.n_series).astype(np.int64)
    observations = adapter.encode_sequences(data, known_states)

    if align and count_draws(sampled) > 1 and n_states > 1:
        build_trellis = partial(adapter.build_trellis, observations=observations)
        permutations = find_permutations(build_trellis, sampled, observations.known_states)
    else:
        permutations = np.tile(np.arange(n_states), (count_draws(sampled), 1))
    search = StateAxisSearch(model, snapshot, sampled, permutations)
    states, parameters, draws, keys = build_parameter_table(
        model, snapshot, sampled, permutations, search
    )

    evaluated_inputs = [
        name
        for name in snapshot.trellis_inputs
        if name not in CHAIN_INPUTS or name in snapshot.varying_inputs
    ]
    permuted_inputs = frozenset(
        search.unresolved_inputs.intersection(evaluated_inputs) if search.has_switches else ()
    )
    sampled_keys = {name: SAMPLED_PREFIX + name for name in sampled}
    if permuted_inputs:
        draws |= {key: sampled[name] for name, key in sampled_keys.items()}
        draws[PERMUTATION_KEY] = permutations
    adapter = replace(
        adapter,
        states=states,
        parameters=parameters,
        source_keys={
            name: sampled_keys if name in permuted_inputs else keys for name in evaluated_inputs
        },
        permuted_inputs=permuted_inputs,
    )
    warnings = _format_warnings([name for name in sampled if name not in keys])
    observations = replace(observations, state_mapping=adapter.state_mapping)
    return adapter, replace(result, draws=draws, warnings=warnings), observations


def _format_warnings(omitted_names: list[str]) -> tuple[str, ...]:
    if not omitted_names:
        return ()
    return (
        f"The draws have label switching, and no axis of {', '.join(omitted_names)} is a state "
        "axis, so the fit omits these variables. The parameters of each state are aligned.",
    )


def _find_hmm_variable(model: pm.Model, var_name: str | None) -> TensorVariable:
    if not isinstance(model, pm.Model):
        raise TypeError(f"model must be a pm.Model, got {model!r:.80}")
    candidates = {v.name: v for v in model.observed_RVs if isinstance(v.owner.op, HiddenMarkovRV)}
    if not candidates:
        raise ValueError("model has no bh.HiddenMarkov variable with observed data")
    if var_name is None and len(candidates) == 1:
        return next(iter(candidates.values()))
    validate_choice("var_name", var_name, tuple(candidates))
    return candidates[var_name]


# The draws


def _read_result(idata: PyMCResult, model: pm.Model) -> InferenceResult:
    """Return a copy of the free variables' draws, and of the sampler's statistics."""
    sample_stats = {}
    if isinstance(idata, xr.DataTree):
        if "posterior" not in idata.children:
            raise ValueError(f"idata has no posterior group; it has {list(idata.children)}")
        if "sample_stats" in idata.children:
            sample_stats = dict(idata["sample_stats"].data_vars)
        idata = idata["posterior"].to_dataset()
    if not isinstance(idata, Mapping):
        raise TypeError(f"idata must be a result of pm.sample or pm.find_MAP, got {idata!r:.80}")
    names = [variable.name for variable in model.free_RVs if variable.name in idata]
    if isinstance(idata, xr.Dataset):
        posterior = idata.expand_dims([dim for dim in _SAMPLE_DIMS if dim not in idata.dims])
        sizes = {dim: posterior.sizes[dim] for dim in _SAMPLE_DIMS}
        if 0 in sizes.values():
            raise ValueError("idata has no draws")
        arrays = {
            name: to_float_array(name, posterior[name].transpose(*_SAMPLE_DIMS, ...).values)
            for name in names
        }
    else:
        sizes = dict.fromkeys(_SAMPLE_DIMS, 1)
        arrays = {name: to_float_array(name, idata[name])[None, None] for name in names}
    draws = _validate_draws(arrays, model)
    if count_draws(draws) == 1 and "diverging" not in sample_stats:
        return InferenceResult(draws, "map", "pymc")
    scalar_stats = {
        str(name): values.transpose(*_SAMPLE_DIMS).values.copy()
        for name, values in sample_stats.items()
        if dict(values.sizes) == sizes and values.dtype.kind in "biuf"
    }
    return InferenceResult(draws, "posterior", "pymc", sizes["chain"], scalar_stats)


def _validate_draws(arrays: Mapping[str, Floats], model: pm.Model) -> Draws:
    """Return copies of the free variables' (chain, draw, ...) `arrays`, with one draw axis."""
    if not model.free_RVs:
        raise ValueError("model has no free variables; use HMM.with_parameters for known values")
    draws = {}
    for variable in model.free_RVs:
        name = variable.name
        if name not in arrays:
            raise ValueError(f"idata has no values of the model's free variable {name!r}")
        values = to_float_array(name, arrays[name])
        actual, expected = values.shape[2:], get_current_shape(variable)
        if len(actual) != len(expected) or any(
            length not in (None, actual_length)
            for actual_length, length in zip(actual, expected, strict=True)
        ):
            raise ValueError(f"{name} has shape {actual} in idata, but {expected} in the model")
        check_elements(f"in idata, {name}", values, np.isfinite(values), "finite")
        draws[name] = values.reshape(values.shape[0] * values.shape[1], *actual).copy()
    return draws


# The data


def _read_sequences(model: pm.Model, snapshot: GraphSnapshot) -> Sequences:
    """Return the fitted data, with columns, sequences and times labeled by the model's coords."""

    def get_coords(axis: int, length: int) -> tuple[Hashable, ...] | None:
        return get_axis_labels(model, snapshot.name, axis, length)[1]

    time_axis, n_columns = len(snapshot.batch_shape), snapshot.values.shape[1]
    data = read(snapshot.values, lengths=snapshot.lengths)
    columns = get_coords(-1, n_columns) if len(snapshot.event_shape) == 1 else None
    if columns is not None and len(set(columns)) == n_columns:
        data = replace(data, columns=columns, named=True)
    if time_axis == 1 and (keys := get_coords(0, data.n_sequences)):
        data = replace(data, keys=build_label_index(keys))
    if (times := get_coords(time_axis, snapshot.n_steps)) is None:
        return data
    index = build_label_index(times)[np.tile(np.arange(snapshot.n_steps), snapshot.n_series)]
    data = replace(data, index=index)
    # To PyMC coordinates are only labels, so dates that are out of order are not an error.
    with suppress(ValueError):
        dated = read(pd.Series(0.0, index), spacing="rows", lengths=snapshot.lengths)
        data = replace(data, grid=dated.grid, frequency=dated.frequency)
    return data


def _describe_variables(snapshot: GraphSnapshot, data: Sequences) -> list[ObservedVariable]:
    """Return the name, columns and kind of each emission's value."""
    is_list = len(snapshot.emissions) > 1
    if is_list:
        all_columns = get_emission_columns(snapshot.emissions)
    else:
        all_columns = [slice(0, len(data.columns)) if snapshot.event_shape else 0]
    variables = []
    for i, (emission, columns) in enumerate(zip(snapshot.emissions, all_columns, strict=True)):
        op, name = emission.owner.op, f"{snapshot.name}_{i}" if is_list else snapshot.name
        kind: Literal["continuous", "count", "symbol"] = (
            "count" if is_discrete(emission) else "continuous"
        )
        if isinstance(columns, slice):
            axis = (f"{name}_feature" if is_list else "feature", data.columns[columns])
            variables.append(ObservedVariable(name, columns, kind, axis=axis))
            continue
        symbols: tuple[Hashable, ...] = ()
        if isinstance(op, pm.Categorical):
            n_symbols = require_length("p", op.dist_params(emission.owner)[0], -1)
            kind, symbols = "symbol", tuple(range(n_symbols))
        name = str(data.columns[columns]) if data.named else name
        is_circular = isinstance(op, pm.VonMises)
        variables.append(
            ObservedVariable(name, slice(columns, columns + 1), kind, symbols, circular=is_circular)
        )
    return variables
