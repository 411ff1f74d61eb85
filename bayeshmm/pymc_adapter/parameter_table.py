"""The variables that a fit of a user's model reports: their relabeled draws and their dimensions.

A variable's *name* is the user's. Its *key* in the fit's draws is the same, with underscores
appended if the name is reserved.
"""

import inspect
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RandomVariable

from bayeshmm import parallel
from bayeshmm.parameters import (
    STATE_DIMS,
    Circle,
    Draws,
    Parameter,
    Parameters,
    Real,
    count_draws,
    select_draws,
)
from bayeshmm.pymc_adapter.relabeling import (
    INPUT_STATE_AXES,
    StateAxis,
    StateAxisSearch,
    get_state_dims,
    permute_axes,
    permute_draws,
)
from bayeshmm.pymc_adapter.snapshot import GraphSnapshot
from bayeshmm.pymc_backend import is_discrete, require_length, use_float64
from bayeshmm.pymc_backend.pymc_internals import CircularTransform
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_labels

# The trellis inputs that a fit reports as parameters, unless they vary between steps or sequences.
CHAIN_INPUTS = ("transition", "initial")
# If some variable cannot be relabeled, the draws also hold every free variable as sampled, under
# this prefix, and each draw's permutation.
SAMPLED_PREFIX = "as sampled: "
PERMUTATION_KEY = "order of the states"

_RESERVED_NAMES = (*CHAIN_INPUTS, *STATE_DIMS)
_CHAIN_STATE_AXES = [
    StateAxis(("transition",), 1),
    StateAxis(("transition",), 2),
    StateAxis(("initial",), 1),
]


class PyMCParameters(Parameters):
    """The reported variables. Their priors stay in the PyMC model, so none of them is free."""

    # By key. None if some variable cannot be relabeled.
    state_axes: tuple[StateAxis, ...] | None = None
    # The number of unconstrained coordinates of the PyMC model.
    n_coordinates = 0

    @property
    def n_free(self) -> int:
        return self.n_coordinates

    def rename_states(self, states: tuple[Hashable, ...]) -> PyMCParameters:
        renamed = PyMCParameters(super().rename_states(states))
        renamed.state_axes, renamed.n_coordinates = self.state_axes, self.n_coordinates
        return renamed

    def compute_mean(self, draws: Draws) -> Draws:
        """Return the mean. Variables kept as sampled are averaged over the unpermuted draws."""
        mean = super().compute_mean(draws)
        if (permutations := draws.get(PERMUTATION_KEY)) is None:
            return mean
        is_identity = (permutations == np.arange(permutations.shape[1])).all(axis=1)
        selection = is_identity if is_identity.any() else [0]
        sampled_means = {
            key: values[selection].mean(axis=0, keepdims=True)
            for key, values in draws.items()
            if key.startswith(SAMPLED_PREFIX)
        }
        return mean | sampled_means | {PERMUTATION_KEY: permutations[selection][:1]}

    def permute_states(self, draws: Mapping[str, np.ndarray], order: Integers) -> Draws:
        return permute_draws(dict(draws), self.state_axes or (), order)


@dataclass(frozen=True, eq=False)
class _IntegerConstraint(Real):
    """Integers. Their mean need not be a valid value, so the mode replaces it."""

    def compute_mean(self, values: Floats) -> Floats:
        from scipy.stats import mode

        return np.asarray(mode(values, axis=0).mode)


class ParameterTable(NamedTuple):
    """What a fit reports."""

    states: tuple[Hashable, ...]
    parameters: PyMCParameters
    draws: Draws  # relabeled, by key
    keys: dict[str, str]  # by name


def build_parameter_table(
    model: pm.Model,
    snapshot: GraphSnapshot,
    sampled: Draws,
    permutations: Integers,
    search: StateAxisSearch,
) -> ParameterTable:
    """Return the reported variables for the `sampled` free variables, after `permutations`."""
    variables, axes = _relabel_variables(snapshot, sampled, permutations, search)
    draws = _evaluate_chain(snapshot, sampled, permutations)
    keys = {}
    for name, values in variables.items():
        key = name
        if name in _RESERVED_NAMES and not _is_duplicate(values, draws.get(name)):
            while key in _RESERVED_NAMES or key in variables:
                key += "_"
        keys[name] = key
        draws.setdefault(key, values)

    states = _find_state_names(model, snapshot, axes)
    names = {key: name for name, key in keys.items()}
    parameters = PyMCParameters(
        {
            key: _build_parameter(model, key, names.get(key), values, axes, states)
            for key, values in draws.items()
        }
    )
    parameters.n_coordinates = sum(
        _count_coordinates(model, v, sampled[v.name][0]) for v in model.free_RVs
    )
    if not search.unresolved_inputs:
        parameters.state_axes = tuple(
            a for a in _convert_axes_to_keys(axes, keys) if a.names[0] in draws
        )
    return ParameterTable(states, parameters, draws, keys)


def get_axis_labels(
    model: pm.Model, name: str | None, axis: int, length: int
) -> tuple[str | None, tuple[Hashable, ...] | None]:
    """Return the dimension and the coordinates of a variable's axis. Either may be None."""
    dims = model.named_vars_to_dims.get(name) or ()
    dim = dims[axis] if -len(dims) <= axis < len(dims) else None
    coords = model.coords.get(dim)
    if coords is None or len(coords) != length:
        return dim, None
    return dim, tuple(x.item() if isinstance(x, np.str_ | np.number) else x for x in coords)


# Draws


def _evaluate_in_batches(snapshot: GraphSnapshot, tensor: TensorVariable, draws: Draws) -> Floats:
    batches = parallel.split_batches(count_draws(draws), snapshot.n_steps)
    return np.concatenate(
        [snapshot.evaluate_tensor(tensor, select_draws(draws, batch)) for batch in batches]
    )


def _relabel_variables(
    snapshot: GraphSnapshot, sampled: Draws, permutations: Integers, search: StateAxisSearch
) -> tuple[Draws, list[StateAxis]]:
    """Return the relabeled free and deterministic variables by name, and their state axes.

    Deterministics with a time axis are omitted. So are variables that cannot be relabeled, and the
    emission's parameters then replace them.
    """
    omitted = search.unresolved_variables if search.has_switches else set()
    free = permute_draws(sampled, search.axes, permutations) if search.has_switches else sampled
    variables = {name: values for name, values in free.items() if name not in omitted}
    axes = list(search.axes)
    for name, tensor in snapshot.deterministics.items():
        shape = snapshot.evaluate_tensor(tensor, select_draws(free, slice(1))).shape[1:]
        has_time_axis = snapshot.n_steps in shape and snapshot.n_steps > snapshot.n_states
        if not has_time_axis and omitted.isdisjoint(snapshot.find_sources([tensor], free)):
            variables[name] = _evaluate_in_batches(snapshot, tensor, free)
            axes += search.find_deterministic_axes(name)
    if omitted and "emission" in search.unresolved_inputs:
        for name, tensor, has_state_axis in _iterate_emission_parameters(snapshot):
            variables[name] = _evaluate_in_batches(snapshot, tensor, sampled)
            if has_state_axis:
                variables[name] = permute_axes(variables[name], [1], permutations)
                axes.append(StateAxis((name,), 1))
    return variables, axes


def _evaluate_chain(snapshot: GraphSnapshot, sampled: Draws, permutations: Integers) -> Draws:
    """Return the relabeled transition matrix and initial distribution, unless they vary."""
    draws = {}
    for name in CHAIN_INPUTS:
        if name not in snapshot.varying_inputs:
            values = _evaluate_in_batches(snapshot, snapshot.trellis_inputs[name], sampled)
            values = values[:, 0] if name == "initial" else values  # drop the sequence axis
            draws[name] = permute_axes(values, INPUT_STATE_AXES[name], permutations)
    return draws


def _is_duplicate(values: Floats, other: Floats | None) -> bool:
    return other is not None and values.shape == other.shape and np.allclose(values, other)


def _iterate_emission_parameters(
    snapshot: GraphSnapshot,
) -> Iterator[tuple[str, TensorVariable, bool]]:
    """Yield each emission parameter's name, its tensor, and whether its first axis is the state.

    Constant and time-varying parameters are skipped, as are those of composite distributions.
    """
    for emission_index, emission in enumerate(snapshot.emissions):
        op = emission.owner.op
        if not isinstance(op, RandomVariable):
            continue
        prefix = snapshot.name + (f"_{emission_index}" if len(snapshot.emissions) > 1 else "")
        argument_names = list(inspect.signature(op.__call__).parameters)
        has_named_arguments = len(argument_names) > len(op.ndims_params) + 1
        for position, tensor in enumerate(op.dist_params(emission.owner)):
            n_batch_axes = tensor.ndim - op.ndims_params[position]
            broadcast_axes = [a for a in range(n_batch_axes) if tensor.type.broadcastable[a]]
            is_time_varying = n_batch_axes == 2 and 0 not in broadcast_axes
            if is_time_varying or not snapshot.find_sources([tensor], snapshot.free_variables):
                continue
            source = tensor.owner.inputs[0] if isinstance(tensor.owner_op, DimShuffle) else tensor
            suffix = argument_names[position] if has_named_arguments else position
            has_state_axis = n_batch_axes > 0 and n_batch_axes - 1 not in broadcast_axes
            yield (
                source.name or f"{prefix}_{suffix}",
                tensor.squeeze(broadcast_axes),
                has_state_axis,
            )


# Dimensions


def _convert_axes_to_keys(axes: list[StateAxis], keys: dict[str, str]) -> list[StateAxis]:
    """Return the `axes` of reported variables by key, and those of the chain exactly once."""
    reported = [
        StateAxis(tuple(keys[name] for name in names), axis)
        for names, axis in axes
        if all(name in keys and keys[name] not in CHAIN_INPUTS for name in names)
    ]
    return reported + _CHAIN_STATE_AXES


def _find_state_names(
    model: pm.Model, snapshot: GraphSnapshot, axes: list[StateAxis]
) -> tuple[Hashable, ...]:
    """Return the coordinates of the state axes if they all agree, and otherwise 0 to K - 1."""
    n_states, default = snapshot.n_states, tuple(range(snapshot.n_states))
    variable_axes = [(name, axis - 1) for names, axis in axes if axis for name in names]
    variable_axes.append((snapshot.trellis_inputs["transition"].name, -1))
    variable_axes += [
        (name, 0)
        for name, _, has_state_axis in _iterate_emission_parameters(snapshot)
        if has_state_axis
    ]
    all_coords = (get_axis_labels(model, name, axis, n_states)[1] for name, axis in variable_axes)
    candidates = {coords for coords in all_coords if coords is not None and coords != default}
    names = candidates.pop() if len(candidates) == 1 else ()
    return validate_labels("the states", names) if len(set(names)) == n_states else default


def _build_parameter(
    model: pm.Model,
    key: str,
    name: str | None,
    values: Floats,
    axes: list[StateAxis],
    states: tuple[Hashable, ...],
) -> Parameter:
    """Return the description of one reported variable. `name` is None if the user has none."""
    shape = values.shape[1:]
    if key in CHAIN_INPUTS:
        state_axes = list(range(len(shape)))
    else:
        state_axes = sorted({axis - 1 for names, axis in axes if axis and name in names})
    state_dims = dict(zip(state_axes, get_state_dims(len(state_axes)), strict=False))
    coords_by_dim: dict[str, tuple[Hashable, ...]] = {}
    for axis, length in enumerate(shape):
        dim, coords = get_axis_labels(model, name, axis, length)
        coords = coords or tuple(range(length))
        if axis in state_dims:
            dim, coords = state_dims[axis], states
        elif dim is None or dim in coords_by_dim or dim in state_dims.values():
            dim = f"{key}_dim_{axis}"
        elif dim in STATE_DIMS and coords != states:
            dim += "_"
        coords_by_dim[dim] = coords
    constraint = _select_constraint(model, model.named_vars.get(name))(shape, 0.0, 1.0)
    is_fixed = key in CHAIN_INPUTS and len(values) > 1 and bool((values == values[0]).all())
    return Parameter(key, coords_by_dim, constraint, values[0], is_derived=not is_fixed)


def _select_constraint(model: pm.Model, variable: TensorVariable | None) -> type[Real]:
    """Return the constraint class that averages the draws of `variable` correctly."""
    if variable is not None and is_discrete(variable):
        return _IntegerConstraint
    return Circle if isinstance(model.rvs_to_transforms.get(variable), CircularTransform) else Real


@use_float64()
def _count_coordinates(model: pm.Model, variable: TensorVariable, value: Floats) -> int:
    """Return the size of `variable` when unconstrained, which is smaller for a simplex."""
    transform = model.rvs_to_transforms.get(variable)
    if transform is None or not value.ndim:
        return int(value.size)
    unconstrained = transform.forward(pt.constant(value), *variable.owner.inputs)
    return math.prod(
        require_length(variable.name, unconstrained, a) for a in range(unconstrained.ndim)
    )
