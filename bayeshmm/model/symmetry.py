"""A model's label symmetries: the permutations of its states and processes that change nothing.

The multi-start search, relabeling, the evidence and `Fit.from_pymc` all read them here. B is the
number of draws, T of steps, K of states and M of processes. A single chain counts as one process.
"""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from bayeshmm.emissions import ProcessEmission, list_exchangeable_dims
from bayeshmm.model.declared import DeclaredModel
from bayeshmm.parameters import (
    Draws,
    HalfLine,
    Interval,
    Parameter,
    Parameters,
    Simplex,
    count_draws,
    find_exchangeable_groups,
    find_rotations,
    match_permutations,
    sort_within_groups,
)
from bayeshmm.types import Floats, Integers

# Beyond these sizes, the search for rotations would take longer than the fit.
_MAX_ROTATED_STATES = 24
_MAX_ROTATION_CANDIDATES = 200


class Permutation(NamedTuple):
    """A relabeling of each draw. With B = 1, it applies to any number of draws.

    In draw b, process m is the old process `processes[b, m]`, and its state k is that process's
    old state `states[b, m, k]`.
    """

    processes: Integers  # (B, M)
    states: Integers  # (B, M, K)

    @classmethod
    def from_states(cls, states: Integers) -> Permutation:
        """Return the permutation by (B, M, K) `states` that keeps the processes in order."""
        return cls(np.tile(np.arange(states.shape[1]), (len(states), 1)), states)

    @classmethod
    def from_batches(cls, permutations: Iterable[Permutation]) -> Permutation:
        """Concatenate permutations along the draws."""
        return cls(*map(np.concatenate, zip(*permutations, strict=True)))


@dataclass(frozen=True, eq=False)
class LabelSymmetries:
    """The permutations under which a density is invariant.

    Each is a rotation followed by any swaps within groups. A group is named by its lowest member.

    Attributes
    ----------
    state_groups : (M, K) array
        The group of each state of each process.
    process_groups : (M,) array
        The group of each process.
    rotations : (R, K) array
        The identity, and for a single chain the invariant permutations that no swaps generate.
    """

    state_groups: Integers
    process_groups: Integers
    rotations: Integers

    @classmethod
    def from_groups(cls, groups: Integers, rotations: Integers | None = None) -> Self:
        """Return the symmetries of a single chain with (K,) `groups` of exchangeable states."""
        if rotations is None:
            rotations = np.arange(len(groups))[None]
        return cls(groups[None], np.zeros(1, dtype=np.int64), rotations)

    @classmethod
    def from_parameters(
        cls, parameters: Parameters, n_states: int, pinned: Iterable[int] = ()
    ) -> Self:
        """Return the swaps of a single chain's states that leave `parameters` unchanged."""
        return cls.from_groups(find_exchangeable_groups(parameters, n_states, pinned))

    @property
    def identity(self) -> Permutation:
        """The permutation that changes no label."""
        n_processes, n_states = self.state_groups.shape
        return Permutation.from_states(np.tile(np.arange(n_states), (1, n_processes, 1)))

    @property
    def is_trivial(self) -> bool:
        """Whether the identity is the only invariant permutation."""
        n_processes, n_states = self.state_groups.shape
        return bool(
            len(self.rotations) == 1
            and (self.state_groups == np.arange(n_states)).all()
            and (self.process_groups == np.arange(n_processes)).all()
        )

    @property
    def has_nonexchangeable_states(self) -> bool:
        """Whether some process has two states that cannot be swapped."""
        return bool(self.state_groups.any())

    def select_process(self, index: int) -> Self:
        """Return the symmetries of one process, as a single chain."""
        return self.from_groups(self.state_groups[index], self.rotations)

    def sort_by_effects(self, effects: Floats) -> Permutation:
        """Return the permutation that sorts states by (B, M, K) `effects`, processes by range."""
        all_processes, all_states = [], []
        for draw in effects:
            states = np.array(list(map(sort_within_groups, self.state_groups, draw, strict=True)))
            processes = sort_within_groups(self.process_groups, np.ptp(draw, axis=1))
            all_processes.append(processes)
            all_states.append(states[processes])
        return Permutation(np.array(all_processes), np.array(all_states))

    def match_states(self, agreement: Floats) -> Integers:
        """Return a single chain's (B, K) orders that maximize `sum(agreement[b, k, order[k]])`."""
        (groups,) = self.state_groups
        if len(self.rotations) == 1:
            return match_permutations(agreement, groups)
        candidates = np.stack(
            [order[match_permutations(agreement[..., order], groups)] for order in self.rotations],
            axis=2,
        )
        best = np.take_along_axis(agreement, candidates, axis=2).sum(axis=1).argmax(axis=1)
        return candidates[np.arange(len(candidates)), :, best]

    def match_labels(self, probabilities: Floats, reference: Floats) -> Permutation:
        """Return the permutation that brings each draw's probabilities closest to `reference`.

        `probabilities` is (B, T, K), or (B, T, M, K) for a model with processes, and `reference`
        is one draw of it.
        """
        if reference.ndim == 2:
            return Permutation.from_states(self.match_states(reference.T @ probabilities)[:, None])
        n_draws, n_steps, m, k = probabilities.shape
        # Without centering, any two processes that are nearly always off would agree.
        centered = (reference - reference.mean(axis=0)).reshape(n_steps, -1).T
        agreement = centered @ probabilities.reshape(n_draws, n_steps, -1)
        agreement = agreement.reshape(n_draws, m, k, m, k)
        # First match the states within every pair of processes, and then the processes.
        orders, scores = np.empty((n_draws, m, m, k), dtype=np.int64), np.empty((n_draws, m, m))
        for process, groups in enumerate(self.state_groups):
            pairs = agreement[:, process].swapaxes(1, 2)
            best = match_permutations(pairs.reshape(-1, k, k), groups).reshape(n_draws, m, k)
            orders[:, process] = best
            scores[:, process] = np.take_along_axis(pairs, best[..., None], 3).sum(axis=(2, 3))
        processes = match_permutations(scores, self.process_groups)
        states = np.take_along_axis(orders, processes[..., None, None], 2)[:, :, 0]
        return Permutation(processes, states)


def permute_labels(model: DeclaredModel, draws: Draws, permutation: Permutation) -> Draws:
    """Return `draws` with the states and processes relabeled by `permutation`."""
    n_draws = count_draws(draws)
    processes, states = (np.broadcast_to(x, (n_draws, *x.shape[1:])) for x in permutation)
    return model.permute_states(draws, processes, states)


def find_symmetries(model: DeclaredModel, known_states: Integers | None = None) -> LabelSymmetries:
    """Return the symmetries of the posterior.

    Priors, structural zeros, fixed values and `known_states` can all distinguish two states.
    """
    if model.state_mapping.processes:
        return _find_process_symmetries(model, known_states)
    n_states, pinned = len(model.states), _find_pinned_states(model, known_states)
    groups = find_exchangeable_groups(model.parameters, n_states, pinned)
    if not groups.any() or n_states > _MAX_ROTATED_STATES or model.chain.is_left_to_right:
        return LabelSymmetries.from_groups(groups)
    rotations = find_rotations(model.parameters, groups, pinned, _MAX_ROTATION_CANDIDATES)
    return LabelSymmetries.from_groups(groups, rotations)


def find_likelihood_symmetries(
    model: DeclaredModel,
    known_states: Integers | None,
    parameters: Parameters,
    *,
    include_rotations: bool,
) -> LabelSymmetries:
    """Return the symmetries of the likelihood over the support of `parameters`, ignoring priors.

    For a model with processes, these are the symmetries of the posterior.
    """
    if model.state_mapping.processes:
        return _find_process_symmetries(model, known_states)
    supports, component_dims = copy(model.parameters), list_exchangeable_dims(model.emission)
    supports.update({name: _reduce_to_support(p, component_dims) for name, p in parameters.items()})
    pinned = _find_pinned_states(model, known_states)
    groups = find_exchangeable_groups(supports, len(model.states), pinned)
    rotations = find_rotations(supports, groups, pinned) if include_rotations else None
    return LabelSymmetries.from_groups(groups, rotations)


def _find_pinned_states(model: DeclaredModel, known_states: Integers | None) -> Iterable[int]:
    """Return the states of one process whose labels cannot change, given its (T,) known states."""
    if not model.chain.transition.get_symmetries().states:
        return range(len(model.states))
    return () if known_states is None else np.flatnonzero(np.bincount(known_states + 1)[1:])


def _reduce_to_support(parameter: Parameter, component_dims: list[str]) -> Parameter:
    """Replace a free parameter by a fixed one whose entries differ only where its support does."""
    if parameter.prior is None:
        return parameter
    for dim in set(parameter.dims).intersection(component_dims):
        parameters, n_components = Parameters.from_parameters(parameter), len(parameter.axes[dim])
        if find_exchangeable_groups(parameters, n_components, dims=(dim,)).any():
            return parameter  # its prior also determines which components are exchangeable
    constraint = parameter.constraint
    # A complex key holds both bounds.
    keys: np.ndarray = np.zeros(parameter.value.shape, dtype=np.complex128)
    if isinstance(constraint, Simplex):
        keys += constraint.allowed
    elif isinstance(constraint, HalfLine):
        keys += constraint.origin
    elif isinstance(constraint, Interval):
        keys += constraint.origin + 1j * constraint.scale
    return replace(parameter, prior=None, value=keys)


def _build_symmetry_keys(model: DeclaredModel) -> Draws:
    """Return one draw whose entries are equal where the priors or the fixed values are equal."""
    emission, keys = model.emission, dict[str, np.ndarray]()
    symmetric = emission.symmetric_parameters if isinstance(emission, ProcessEmission) else ()
    for name, parameter in model.parameters.items():
        shape = parameter.value.shape
        if parameter.is_derived or name in symmetric:
            keys[name] = np.zeros((1, *shape))
            continue
        prior = parameter.prior
        arrays = [parameter.value] if prior is None else prior.get_symmetry_keys()
        entries = np.array([np.broadcast_to(x, shape).ravel() for x in [np.zeros(()), *arrays]]).T
        keys[name] = 1.0 + np.unique(entries, axis=0, return_inverse=True)[1].reshape(1, *shape)
    return keys


def _group_labels(
    n_labels: int, pinned: Iterable[int], is_invariant: Callable[[Integers], bool]
) -> Integers:
    """Return the groups of the labels whose swap, as an (n_labels,) order, `is_invariant`."""
    groups, representatives = np.arange(n_labels), list[int]()
    for label in sorted(set(range(n_labels)).difference(pinned)):
        for representative in representatives:
            swap = np.arange(n_labels)
            swap[[representative, label]] = label, representative
            if is_invariant(swap):
                groups[label] = representative
                break
        else:
            representatives.append(label)
    return groups


def _find_process_symmetries(
    model: DeclaredModel, known_states: Integers | None
) -> LabelSymmetries:
    """Return the symmetries of a model with processes, by testing each swap on its priors."""
    n_processes, n_states = model.state_mapping.n_processes, len(model.states)
    keys, identity = _build_symmetry_keys(model), np.tile(np.arange(n_states), (1, n_processes, 1))

    def is_invariant(permutation: Permutation) -> bool:
        permuted = model.permute_states(keys, *permutation)
        return all(np.array_equal(permuted[name], values) for name, values in keys.items())

    def group_states(process: int) -> Integers:
        def is_swap_invariant(swap: Integers) -> bool:
            states = identity.copy()
            states[0, process] = swap
            return is_invariant(Permutation.from_states(states))

        known = None if known_states is None else known_states[:, process]
        return _group_labels(n_states, _find_pinned_states(model, known), is_swap_invariant)

    pinned: Iterable[int] = ()
    if not model.chain.transition.get_symmetries().processes:
        pinned = range(n_processes)
    elif known_states is not None:
        pinned = np.flatnonzero((known_states >= 0).any(axis=0))
    return LabelSymmetries(
        np.array([group_states(process) for process in range(n_processes)]),
        _group_labels(n_processes, pinned, lambda s: is_invariant(Permutation(s[None], identity))),
        np.arange(n_states)[None],
    )
