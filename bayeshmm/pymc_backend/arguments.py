"""Conversion of the arguments of `HiddenMarkov` to tensors, with validation of current values."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorLike, TensorVariable

from bayeshmm.pymc_backend.emission_density import count_emission_columns, get_emission_columns
from bayeshmm.pymc_backend.kernel_op import Tensors
from bayeshmm.pymc_backend.pymc_internals import (
    check_dist_not_registered,
    get_distribution_name,
    is_random_variable,
)
from bayeshmm.pymc_backend.tensors import (
    get_current_length,
    get_current_shape,
    get_current_value,
    is_discrete,
    split_gather,
)
from bayeshmm.stationary import check_irreducible, solve_stationary
from bayeshmm.types import Floats
from bayeshmm.validation import (
    check_elements,
    compute_bounds,
    to_float_array,
    validate_choice,
    validate_probabilities,
)

_COUNT_DISTRIBUTIONS = (
    *(pm.Bernoulli, pm.BetaBinomial, pm.Binomial, pm.Categorical, pm.DirichletMultinomial),
    *(pm.Geometric, pm.Multinomial, pm.NegativeBinomial, pm.Poisson),
)
_NON_NEGATIVE_DISTRIBUTIONS = (*_COUNT_DISTRIBUTIONS, pm.Exponential, pm.HalfNormal)
_POSITIVE_DISTRIBUTIONS = (pm.Gamma, pm.InverseGamma, pm.LogNormal, pm.Weibull)


def _is_symbolic(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_symbolic, value))
    return isinstance(value, Variable)


def _stack_tensors(value: TensorLike) -> TensorVariable:
    """Return one tensor from a tensor, or from nested lists that contain tensors."""
    if isinstance(value, list | tuple):
        return pt.stack([_stack_tensors(item) for item in value])
    return pt.as_tensor_variable(value)


def _convert_with_nan(name: str, value: TensorLike) -> Floats:
    """Return a float array with NaN for None, `pd.NA` and masked entries."""
    array = np.ma.asarray(value.to_numpy() if hasattr(value, "to_numpy") else value)
    is_missing = np.ma.getmaskarray(array) | pd.isna(array.data)
    if is_missing.any() and array.dtype.kind in "biufO":
        return to_float_array(name, np.where(is_missing, np.nan, array.data))
    return to_float_array(name, array.data)


def _convert_data(name: str, value: TensorLike) -> TensorVariable:
    """Return a symbolic `value` as one tensor, and any other as a constant with NaN if missing."""
    if _is_symbolic(value):
        return _stack_tensors(value)
    return pt.constant(_convert_with_nan(name, value))


def convert_probabilities(name: str, value: TensorLike) -> TensorVariable:
    """Return a float64 tensor whose last axis holds a probability distribution."""
    if not _is_symbolic(value):
        return pt.constant(validate_probabilities(name, value))
    tensor = _stack_tensors(value).astype("float64")
    if (current := get_current_value(tensor)) is not None:
        validate_probabilities(name, current)
    return tensor


def validate_emissions(emission: TensorVariable | Tensors, n_states: int) -> list[TensorVariable]:
    """Return `emission` as a list of unnamed distributions whose batch shapes fit (T, K)."""
    is_list = isinstance(emission, list | tuple)
    emissions: list[TensorVariable] = list(emission) if is_list else [emission]
    if not emissions:
        raise ValueError("emission is an empty list")
    for i, dist in enumerate(emissions):
        name = f"emission[{i}]" if is_list else "emission"
        if not is_random_variable(dist):
            raise TypeError(
                f"{name} must be a PyMC distribution made with .dist(), such as "
                f"pm.Poisson.dist(rate), got {dist!r:.80}"
            )
        try:
            check_dist_not_registered(dist)
        except ValueError:
            raise ValueError(
                f"{name} is the model's variable {dist.name!r}, but must be an unnamed "
                "distribution made with .dist(), such as pm.Poisson.dist(rate)"
            ) from None
        if is_list and dist.owner.op.ndim_supp > 1:
            raise ValueError(f"{name} has matrix values, so it cannot be in a list of emissions")
        n_batch = dist.ndim - dist.owner.op.ndim_supp
        if n_batch > 2:
            raise ValueError(f"{name} has {n_batch} batch axes, but may have only (time, state)")
        if n_batch and not dist.type.broadcastable[n_batch - 1]:
            n_emission_states = get_current_length(dist, n_batch - 1)
            if n_emission_states not in (None, n_states):
                raise ValueError(
                    f"{name} has {n_emission_states} states (its last batch axis), "
                    f"but transition has {n_states}"
                )
    return emissions


def find_time_varying(
    transition: TensorVariable, emissions: Tensors, known_states: TensorVariable | None
) -> list[tuple[str, TensorVariable]]:
    """Return the name and the tensor of each argument whose first axis is time."""
    varying = [("transition", transition)] if transition.ndim == 3 else []
    varying += [
        ("emission", dist)
        for dist in emissions
        if dist.ndim - dist.owner.op.ndim_supp == 2 and not dist.type.broadcastable[0]
    ]
    return varying if known_states is None else [*varying, ("known_states", known_states)]


def convert_lengths(value: TensorLike, n_steps: int | None) -> TensorVariable:
    """Return (S,) integer lengths, checked against `n_steps` if that is known."""
    tensor = _stack_tensors(value) if _is_symbolic(value) else None
    current = value if tensor is None else get_current_value(tensor)
    if current is not None:
        total = int(np.nansum(to_float_array("lengths", current))) if n_steps is None else n_steps
        bounds = compute_bounds(current, total)
        if len(bounds) == 1:
            raise ValueError("lengths is empty")
    return pt.constant(np.diff(bounds)) if tensor is None else tensor.astype("int64")


def convert_known_states(value: TensorLike, n_states: int) -> TensorVariable:
    """Return (T,) state indices, with -1 where the state is unknown."""
    if _is_symbolic(value):
        tensor = _stack_tensors(value)
    else:
        tensor = pt.constant(
            np.nan_to_num(_convert_with_nan("known_states", value), nan=-1, posinf=np.inf)
        )
    if tensor.ndim != 1 or tensor.type.shape == (0,):
        raise ValueError(
            f"known_states must have one entry for each step, got shape {tensor.type.shape}"
        )
    if (current := get_current_value(tensor)) is not None:
        expected = f"a state from 0 to {n_states - 1}, or -1, NaN or None where unknown"
        valid = np.isin(current, np.arange(-1, n_states)) | np.isnan(current)
        check_elements("known_states", current, valid, expected)
        if not _is_symbolic(value):
            return pt.constant(current.astype(np.int64))
    return tensor if is_discrete(tensor) else pt.switch(pt.isnan(tensor), -1, tensor)


def convert_initial(
    value: TensorLike | str | None,
    transition: TensorVariable,
    n_states: int,
    bounds: TensorVariable,
    has_lengths: bool,
) -> TensorVariable:
    """Return the (1 or S, K) initial distribution, with K in its static shape."""
    if value is None:
        return pt.constant(np.full((1, n_states), 1 / n_states))
    if isinstance(value, str):
        validate_choice("initial", value, ("stationary",))
        if transition.ndim == 3:
            first_steps = bounds[:-1] if has_lengths else slice(1)
            matrices, index = split_gather(transition)
            transition = matrices[first_steps if index is None else index[first_steps]]
        if (current := get_current_value(transition)) is not None:
            for matrix in current.reshape(-1, n_states, n_states):
                check_irreducible(matrix)
        initial = solve_stationary(transition, pt)
    else:
        initial = convert_probabilities("initial", value)
        if initial.ndim not in (1, 2) or get_current_length(initial, -1) not in (None, n_states):
            shape = get_current_shape(initial)
            raise ValueError(f"initial has shape {shape}, but transition has {n_states} states")
        if initial.ndim == 2:
            n_rows, n_bounds = get_current_length(initial, 0), get_current_length(bounds, 0)
            if n_rows is not None and n_bounds is not None and n_rows not in (1, n_bounds - 1):
                raise ValueError(
                    f"initial has {n_rows} rows, but there are {n_bounds - 1} sequences"
                )
    initial = pt.atleast_2d(initial)
    if all(isinstance(root, Constant) for root in graph_inputs([initial])):
        return pt.constant(get_current_value(initial))
    return pt.specify_shape(initial, (None, n_states))


def convert_mask(value: TensorLike) -> TensorVariable:
    """Return the argument `missing` as a boolean tensor."""
    tensor = _convert_data("missing", value)
    if (current := get_current_value(tensor)) is not None:
        check_elements("missing", current, np.isin(current, (0, 1)), "True or False")
        if not _is_symbolic(value):
            return pt.constant(current.astype(bool))
    return tensor.astype("bool")


def convert_observed(value: TensorLike, missing: TensorLike | None) -> TensorVariable:
    """Return the data as one tensor, with NaN for every missing value."""
    tensor = _convert_data("observed", value)
    if missing is None:
        return tensor
    is_missing = convert_mask(missing)
    shapes = get_current_shape(is_missing), get_current_shape(tensor)
    if shapes[0] != shapes[1]:
        raise ValueError(f"missing has shape {shapes[0]}, but observed has shape {shapes[1]}")
    merged = pt.switch(is_missing, np.nan, tensor.astype("float64"))
    is_constant = not (_is_symbolic(value) or _is_symbolic(missing))
    return pt.constant(get_current_value(merged)) if is_constant else merged


def get_event_shape(emissions: Tensors, is_list: bool) -> tuple[int | None, ...]:
    """Return the shape of one step's value."""
    if is_list:
        return (count_emission_columns(emissions),)
    (emission,) = emissions
    return tuple(
        get_current_length(emission, axis) for axis in range(-emission.owner.op.ndim_supp, 0)
    )


def check_observed_values(values: np.ndarray, emissions: Tensors, is_list: bool) -> None:
    """Raise a ValueError for observed `values` outside the emissions' support."""
    if values.size == 0:
        raise ValueError(f"observed is empty: it has shape {values.shape}")
    check_elements("observed", values, ~np.isinf(values), "finite, or NaN if missing")
    all_columns = get_emission_columns(emissions) if is_list else [slice(None)]
    for emission, columns in zip(emissions, all_columns, strict=True):
        op, ignored = emission.owner.op, np.ones(values.shape, dtype=bool)
        ignored[..., columns] = np.isnan(values[..., columns])
        for is_required, valid, expected in (
            (is_discrete(emission), values == np.floor(values), "a whole number"),
            (isinstance(op, _NON_NEGATIVE_DISTRIBUTIONS), values >= 0, "0 or more"),
            (isinstance(op, _POSITIVE_DISTRIBUTIONS), values > 0, "positive"),
        ):
            if is_required:
                reason = f"{expected} for the emission {get_distribution_name(emission)}"
                check_elements("observed", values, valid | ignored, reason)
