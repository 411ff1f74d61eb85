"""Label switching: choosing among the equivalent labelings that `model.symmetry` describes.

Draws are aligned by matching their state probabilities to those of a reference point, as in
Stephens (2000) with a fixed reference. Then one permutation puts all draws in a canonical order.
B is the number of draws, T of steps and K of states.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bayeshmm import parallel
from bayeshmm.emissions import AdditiveEffects, SeparableProcesses, align_mixture_components
from bayeshmm.inference.objective import (
    Objective,
    OccupancyFunction,
    OccupancyReducer,
    split_processes,
)
from bayeshmm.model import (
    DeclaredModel,
    LabelSymmetries,
    Observations,
    Permutation,
    find_likelihood_symmetries,
    permute_labels,
    sum_emission_terms_by_state,
)
from bayeshmm.parameters import (
    CentralDifference,
    Draws,
    Parameter,
    count_draws,
    select_draws,
    sort_within_groups,
)
from bayeshmm.types import Floats, Integers

# A parameter separates two states if their values are this many standard errors apart.
_MIN_SEPARATION = 4.0
# The number of leading entries of each parameter that are tried as sort keys.
_MAX_KEY_ENTRIES = 16
_DIFFERENCE_STEP = 1e-3
# The fraction of the way to the prior's center that a point is moved before its prior is evaluated.
_BOUNDARY_SHRINKAGE = 1e-3
_NEGLIGIBLE_WEIGHT = 1e-9


def relabel_states(
    objective: Objective,
    draws: Draws,
    reference: Draws | None = None,
    cores: parallel.Workers = None,
) -> Draws:
    """Align each draw with the point `reference`, if given, and then sort the labels."""
    model, symmetries, encoded = (
        objective.model,
        objective.symmetries,
        objective.observations.encoded,
    )
    if reference is not None:
        if not symmetries.is_trivial:
            permutation = align_to_reference(
                objective.compute_state_probabilities,
                draws,
                objective.compute_state_probabilities(reference)[0],
                symmetries,
                cores,
                objective.observations.trellis_size,
            )
            draws = permute_labels(model, draws, permutation)
        draws = align_mixture_components(model.emission, draws, reference, encoded)
    draws = align_mixture_components(model.emission, draws, None, encoded)
    if symmetries.is_trivial:
        return draws
    point = model.parameters.compute_mean(draws)
    return permute_labels(model, draws, _find_canonical_permutation(objective, point))


# Alignment


def align_to_reference(
    compute_probabilities: Callable[[Draws], Floats],
    draws: Draws,
    reference: Floats,
    symmetries: LabelSymmetries,
    cores: parallel.Workers = None,
    trellis_size: int | None = None,
) -> Permutation:
    """Return the permutation that brings each draw's state probabilities closest to `reference`.

    `trellis_size` sets the batch size, and defaults to the size of `reference`.
    """
    reference = np.asfortranarray(reference)  # every batch is multiplied by its transpose

    def match_batch(batch: slice) -> Permutation:
        return symmetries.match_labels(compute_probabilities(select_draws(draws, batch)), reference)

    batches = parallel.split_batches(count_draws(draws), trellis_size or reference.size)
    return Permutation.from_batches(parallel.map_parallel(match_batch, batches, cores))


def align_probabilities(objective: Objective, probabilities: Floats, reference: Floats) -> Floats:
    """Return one point's state `probabilities`, relabeled to be closest to `reference`."""
    symmetries = _find_objective_symmetries(objective)
    (processes,), (states,) = symmetries.match_labels(probabilities[None], reference)
    by_process = probabilities.reshape(len(probabilities), *states.shape)
    return np.asarray(by_process[:, processes[:, None], states].reshape(probabilities.shape))


def _find_objective_symmetries(objective: Objective) -> LabelSymmetries:
    """Return the objective's symmetries, which for ML include the swaps that priors break."""
    symmetries, parameters = objective.symmetries, objective.parameters
    if not symmetries.has_nonexchangeable_states or parameters.active_priors:
        return symmetries
    likelihood_symmetries = find_likelihood_symmetries(
        objective.model, objective.observations.known_states, parameters, include_rotations=False
    )
    if np.array_equal(likelihood_symmetries.state_groups, symmetries.state_groups):
        return symmetries
    return likelihood_symmetries


def match_labels_to_priors(objective: Objective, point: Draws) -> Draws:
    """Swap the states of an ML estimate while that increases its prior density, as MAP would."""
    if (likelihood_symmetries := _find_objective_symmetries(objective)) is objective.symmetries:
        return point
    (groups,), (prior_groups,) = (
        likelihood_symmetries.state_groups,
        objective.symmetries.state_groups,
    )
    pairs = np.argwhere(
        np.triu((groups == groups[:, None]) & (prior_groups != prior_groups[:, None]))
    )
    # Row 0 is the identity.
    swaps = np.tile(np.arange(objective.n_states), (1 + len(pairs), 1))
    swaps[1 + np.arange(len(pairs))[:, None], pairs] = pairs[:, ::-1]
    parameters = objective.model.parameters
    center = parameters.get_initial_values()
    for _ in range(len(swaps)):
        copies = select_draws(point, np.zeros(len(swaps), dtype=np.int64))
        candidates = parameters.permute_states(copies, swaps)
        # On the boundary, a prior density is 0 or infinite under every labeling.
        interior = {k: x + _BOUNDARY_SHRINKAGE * (center[k] - x) for k, x in candidates.items()}
        with np.errstate(all="ignore"):
            log_priors = np.array(
                [
                    prior.condition_on(interior).compute_log_density(interior[name])
                    for name, prior in parameters.active_priors.items()
                ]
            )
        is_finite = np.isfinite(log_priors)
        totals = np.where(is_finite, log_priors, 0.0).sum(axis=0)
        if (best := np.lexsort((-totals, -is_finite.sum(axis=0)))[0]) == 0:
            break
        point = select_draws(candidates, [best])
    return point


# Canonical order


def normalize_baseline(objective: Objective, point: Draws) -> Draws:
    """Put additive effects in canonical order, and return any other model's `point` unchanged.

    Their priors are relative to the first state, so the final optimization needs the final labels.
    """
    if not isinstance(objective.model.emission, AdditiveEffects):
        return point
    return permute_labels(objective.model, point, _find_canonical_permutation(objective, point))


def _find_canonical_permutation(objective: Objective, point: Draws) -> Permutation:
    emission, symmetries = objective.model.emission, objective.symmetries
    if isinstance(emission, AdditiveEffects):
        return symmetries.sort_by_effects(emission.get_effects(point))
    if not isinstance(emission, SeparableProcesses):
        order = _sort_states(objective, symmetries, point, objective.build_occupancy_reducer(point))
        return Permutation.from_states(order[None, None])
    probabilities, orders = objective.compute_state_probabilities(point)[0], []
    for index, process in enumerate(split_processes(objective)):
        reducer = partial(_apply_to_occupancy, process.observations, probabilities[:, index])
        orders.append(_sort_states(process, symmetries.select_process(index), point, reducer))
    return Permutation.from_states(np.array([orders]))


def _apply_to_occupancy(
    observations: Observations, occupancy: Floats, function: OccupancyFunction
) -> Floats:
    return function(observations, occupancy)


def _sort_states(
    objective: Objective, symmetries: LabelSymmetries, point: Draws, reducer: OccupancyReducer
) -> Integers:
    """Return a single chain's (K,) order: by `order_by`, or the first parameter that separates."""
    (groups,), rotations, order_by = (
        symmetries.state_groups,
        symmetries.rotations,
        objective.model.order_by,
    )
    if order_by is not None:
        keys: list[Floats | Integers] = [_compute_order_key(objective.model, order_by, point)]
    else:
        # Under rotations, states of different groups are compared too.
        compared_groups = groups if len(rotations) == 1 else np.zeros_like(groups)
        keys = _compute_default_keys(objective, compared_groups, point, reducer)
    orders, ranks = sort_within_groups(groups, *keys)[rotations], np.argsort(np.lexsort(keys))
    return np.asarray(min(orders, key=lambda order: ranks[order].tolist()))


def _compute_order_key(model: DeclaredModel, name: str, point: Draws) -> Floats:
    """Return the (K,) values that `order_by=name` compares."""
    parameter = model.parameters[name]
    return _get_state_rows(parameter, parameter.constraint.compute_sort_key(point[name]))[:, 0]


def _compute_default_keys(
    objective: Objective, groups: Integers, point: Draws, reducer: OccupancyReducer
) -> list[Floats | Integers]:
    """Return `np.lexsort` keys: significant differences, then the first entry, then the visits."""
    ranks, first_entry = np.zeros(objective.n_states, dtype=np.int64), list[Floats]()
    with np.errstate(all="ignore"):
        for values, variances in _iterate_state_entries(objective, point, reducer):
            first_entry = first_entry or [values]
            order = np.lexsort((values, ranks, groups))
            standard_errors = np.sqrt(variances[order][1:] + variances[order][:-1])
            is_separated = np.diff(values[order]) > _MIN_SEPARATION * standard_errors
            is_separated |= (np.diff(ranks[order]) != 0) | (np.diff(groups[order]) != 0)
            ranks[order] = np.concatenate([[0], np.cumsum(is_separated)])
            if is_separated.all():
                return [ranks]
    visits = reducer(lambda _, occupancy: occupancy.sum(axis=0))
    return [objective.model.state_mapping.sum_by_state(visits), *first_entry, ranks]


def _iterate_state_entries(
    objective: Objective, point: Draws, reducer: OccupancyReducer
) -> Iterator[tuple[Floats, Floats]]:
    """Yield each emission entry's (K,) standardized values and complete-data variances."""
    model, emission = objective.model, objective.model.emission

    def compute_information(
        shifted: list[Draws], observations: Observations, occupancy: Floats
    ) -> Floats:
        center, upper, lower = (
            emission.compute_log_density(x, observations.encoded)[0] for x in (point, *shifted)
        )
        curvature = CentralDifference(upper, lower, _DIFFERENCE_STEP).compute_curvature(center)
        weights = model.emission_mapping.sum_by_state(occupancy)
        curvature[~np.isfinite(curvature) & (weights <= _NEGLIGIBLE_WEIGHT)] = 0.0
        return sum_emission_terms_by_state(model, np.einsum("tk,tk->k", weights, curvature))

    for parameter in _list_state_parameters(objective):
        name, constraint = parameter.name, parameter.constraint
        standardized = constraint.standardize_value(point[name])
        rows = _get_state_rows(parameter, standardized)
        for entry in range(min(rows.shape[1], _MAX_KEY_ENTRIES)):
            shift = np.zeros(standardized.shape)
            _get_state_rows(parameter, shift)[:, entry] = _DIFFERENCE_STEP
            values = (constraint.unstandardize_value(standardized + s * shift) for s in (1, -1))
            information = reducer(partial(compute_information, [point | {name: x} for x in values]))
            yield rows[:, entry], 1 / np.fmax(abs(information), 1e-294)


def _list_state_parameters(objective: Objective) -> list[Parameter]:
    """Return the free emission parameters whose first axis is the state."""
    # From the objective, because an ML estimate may be outside the support of the model's prior.
    parameters = (objective.parameters[p.name] for p in objective.model.emission.parameters.free)
    return [p for p in parameters if p.dims[:1] in (("state",), ("from_state",))]


def _get_state_rows(parameter: Parameter, value: Floats) -> Floats:
    """Return a (K, entries) view of one draw. For pairs of states, it holds the diagonal."""
    n_states = len(parameter.value)
    if "to_state" in parameter.dims:
        return value.reshape(n_states**2, -1)[:: n_states + 1]
    return value.reshape(n_states, -1)


# Names of states and processes


def list_order_warnings(objective: Objective, point: Draws) -> list[str]:
    """Return a warning if a single chain's states could not be sorted by `order_by`."""
    model, name, states = objective.model, objective.model.order_by, objective.model.states
    if name is None or model.state_mapping.processes:
        return []
    return [
        f"The states are not in ascending order of {name}, as order_by requires: {states[k]!r} "
        f"lies above {states[k + 1]!r}. Priors, structural zeros, fixed values or known states "
        "distinguish the states, so they cannot be reordered. Check that the names are appropriate."
        for k in np.flatnonzero(np.diff(_compute_order_key(model, name, point)) < 0)[:1]
    ]


def check_names_identified(objective: Objective) -> None:
    """Raise `ValueError` if named states or processes are exchangeable and have no `order_by`."""
    model, emission, symmetries = objective.model, objective.model.emission, objective.symmetries
    if isinstance(emission, AdditiveEffects):
        _check_process_names(model, symmetries.process_groups)
    elif isinstance(emission, SeparableProcesses):
        for index, process in enumerate(split_processes(objective)):
            prefix = f"{emission.processes[index]}_"
            _check_state_names(process, symmetries.select_process(index), prefix)
    else:
        _check_state_names(objective, symmetries)


def _check_state_names(objective: Objective, symmetries: LabelSymmetries, prefix: str = "") -> None:
    """Check a single chain. `prefix` is the part of its parameters' names that `order_by` omits."""
    model, states = objective.model, objective.model.states
    if model.order_by is not None:
        if not {"state", "to_state"} & set(model.parameters[model.order_by].dims):
            name = model.order_by.removeprefix(prefix)
            raise ValueError(f"order_by={name!r} cannot order the states, which share it")
    elif states != tuple(range(len(states))):
        orbits = symmetries.state_groups[0][symmetries.rotations].min(axis=0)
        for state in np.flatnonzero(orbits != np.arange(len(states))):
            example = next((p.name for p in _list_state_parameters(objective)), "mu")
            raise ValueError(
                f"states {states[orbits[state]]!r} and {states[state]!r} are exchangeable, "
                "so their names are not identified; give "
                f"order_by={example.removeprefix(prefix)!r} with the names in ascending order, or "
                "fit numbered states and call rename_states on the fit"
            )


def _check_process_names(model: DeclaredModel, groups: Integers) -> None:
    names = model.state_mapping.processes
    if model.order_by or names == tuple(range(len(names))):
        return
    for process in np.flatnonzero(groups != np.arange(len(names))):
        raise ValueError(
            f"processes {names[groups[process]]!r} and {names[process]!r} are exchangeable, "
            "so their names are not identified; give order_by='effect' "
            "with the names in ascending order, or a prior for each one's effect"
        )
