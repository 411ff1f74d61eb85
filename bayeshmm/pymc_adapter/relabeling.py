"""Label switching in a user's model: each draw's permutation, and the variables' state axes.

A declared model knows its state axes and its symmetries. Here both are inferred from the values of
the trellis inputs. In `permutations` (B, K), new state k of draw b is old state [b, k].
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, combinations, islice
from typing import NamedTuple

import numpy as np
import pymc as pm
from pytensor.tensor import TensorVariable
from scipy.special import softmax

from bayeshmm import parallel
from bayeshmm.inference import align_to_reference
from bayeshmm.model.symmetry import LabelSymmetries
from bayeshmm.parameters import (
    STATE_DIMS,
    Draws,
    Parameter,
    Parameters,
    build_constraint,
    count_draws,
    select_draws,
    sum_per_draw,
)
from bayeshmm.pymc_adapter.snapshot import GraphSnapshot
from bayeshmm.pymc_backend import ArrayFunction, build_log_density_terms
from bayeshmm.trellis.batch import Trellis
from bayeshmm.types import Floats, Integers

# The state axes of each trellis input.
INPUT_STATE_AXES = {"emission": (-1,), "transition": (-2, -1), "initial": (-1,)}
_MAX_PROBE_DRAWS = 32
_MAX_PROBE_PERMUTATIONS = 8
_MAX_AXIS_SUBSETS = 1024


class StateAxis(NamedTuple):
    """An axis of the draws of `names`, where 0 is the draw; None if each name is one state."""

    names: tuple[str, ...]
    axis: int | None


def permute_axes(values: Floats, axes: Iterable[int], permutations: Integers) -> Floats:
    """Return (B, ...) `values` with each draw permuted along each of `axes`."""
    for axis in axes:
        other_axes = tuple(a for a in range(1, values.ndim) if a != axis % values.ndim)
        values = np.take_along_axis(values, np.expand_dims(permutations, other_axes), axis)
    return np.ascontiguousarray(values)


def permute_draws(draws: Draws, state_axes: Iterable[StateAxis], permutations: Integers) -> Draws:
    """Return `draws` permuted along `state_axes`."""
    draws = dict(draws)
    for names, axis in state_axes:
        stacked = np.stack([draws[name] for name in names], axis=1)
        stacked = permute_axes(stacked, [1 if axis is None else axis + 1], permutations)
        draws.update({name: stacked[:, i] for i, name in enumerate(names)})
    return draws


# The permutation of each draw


class _ProbeSummary(NamedTuple):
    """What a few single-draw trellises show about the model."""

    log_likelihoods: Floats
    # The entries of the transition matrix, and the zero pattern of the initial distribution, that
    # are the same in every probe. The others are -1.
    fixed_entries: Parameters
    # The states that exclude some observation in every probe, as known states would.
    restricted_states: Integers


def _summarize_probes(trellises: Iterable[Trellis]) -> _ProbeSummary:
    log_likelihoods, is_excluded = [], np.array(True)
    fixed: dict[str, Floats] = {}
    for trellis in trellises:
        n_states = trellis.chain.n_states
        log_likelihoods.append(trellis.log_likelihood().sum())
        current = {
            "transition": trellis.chain.weights[0].max(axis=0).reshape(n_states, n_states),
            "initial": np.sign(trellis.chain.initial[0].max(axis=0)),
        }
        fixed = {name: np.where(x == fixed.get(name, x), x, -1) for name, x in current.items()}
        is_excluded = is_excluded & np.isneginf(trellis.log_emission[0])
    fixed_entries = Parameters()
    states: tuple[Hashable, ...] = tuple(range(n_states))
    for name, value in fixed.items():
        axes = dict.fromkeys(get_state_dims(value.ndim), states)
        fixed_entries[name] = Parameter(name, axes, build_constraint("real", value), value)
    restricted_states = np.flatnonzero(np.any(is_excluded, axis=0))
    return _ProbeSummary(
        np.nan_to_num(log_likelihoods, nan=-np.inf), fixed_entries, restricted_states
    )


def get_state_dims(n_state_axes: int) -> Sequence[str]:
    """Return the dimension names of a variable's state axes: "state", or "from" and "to" ones."""
    return STATE_DIMS[:1] if n_state_axes == 1 else STATE_DIMS[1:]


def find_permutations(
    build_trellis: Callable[[Draws], Trellis], draws: Draws, known_states: Integers | None
) -> Integers:
    """Return the (B, K) permutations that align each draw with the most common labeling.

    States that occur in `known_states` are never permuted.
    """
    probe_indices = np.unique(np.linspace(0, count_draws(draws) - 1, _MAX_PROBE_DRAWS).astype(int))
    probes = _summarize_probes(build_trellis(select_draws(draws, [b])) for b in probe_indices)
    pinned = (
        probes.restricted_states
        if known_states is None
        else np.unique(known_states[known_states >= 0])
    )

    def compute_smoothed(batch: Draws) -> Floats:
        return build_trellis(batch).forward().smooth()

    def align_draws(batch: Draws, fixed_entries: Parameters) -> Integers:
        symmetries = LabelSymmetries.from_parameters(fixed_entries, reference.shape[1], pinned)
        return align_to_reference(compute_smoothed, batch, reference, symmetries).states[:, 0]

    reference_draw = select_draws(draws, [probe_indices[np.argmax(probes.log_likelihoods)]])
    reference = compute_smoothed(reference_draw)[0]
    # Structural zeros can allow a rotation but no swap, so the fixed entries constrain only the
    # draws whose unconstrained permutation would change them.
    permutations, fixed = align_draws(draws, Parameters()), probes.fixed_entries
    permuted = fixed.permute_states(fixed.get_initial_values(), permutations)
    changes_fixed = sum(sum_per_draw(permuted[name] != p.value) for name, p in fixed.items()) > 0
    if np.any(changes_fixed):
        permutations[changes_fixed] = align_draws(select_draws(draws, changes_fixed), fixed)
    _reset_spurious_switches(build_trellis, draws, reference_draw, permutations)
    most_common = Counter(map(tuple, permutations.tolist())).most_common(1)[0][0]
    return permutations[:, np.argsort(most_common)]


def _reset_spurious_switches(
    build_trellis: Callable[[Draws], Trellis],
    draws: Draws,
    reference_draw: Draws,
    permutations: Integers,
) -> None:
    """Set to the identity the `permutations` that make the emissions agree less with the reference.

    Overlapping states can appear to switch although priors or fixed values distinguish them. A true
    switch also shows in the emission densities.
    """

    def compute_responsibilities(batch: Draws) -> Floats:
        return np.nan_to_num(softmax(build_trellis(batch).log_emission, axis=2))

    reference = compute_responsibilities(reference_draw)[0]
    identity = np.arange(reference.shape[1])
    switched = np.flatnonzero((permutations != identity).any(axis=1))
    for batch in parallel.split_batches(len(switched), reference.size):
        indices = switched[batch]
        agreement = reference.T @ compute_responsibilities(select_draws(draws, indices))
        permuted_trace = np.take_along_axis(agreement, permutations[indices, :, None], axis=2).sum(
            axis=(1, 2)
        )
        permutations[indices[permuted_trace < np.einsum("bkk->b", agreement) - 1e-9]] = identity


# The state axes of the variables


def _iterate_subsets(candidates: Sequence[StateAxis]) -> Iterator[list[StateAxis]]:
    """Yield subsets, the smallest first, so that an axis that has no effect is not selected."""
    subsets = chain.from_iterable(combinations(candidates, n) for n in range(len(candidates) + 1))
    return map(list, islice(subsets, _MAX_AXIS_SUBSETS))


class StateAxisSearch:
    """Finds the axes of the free variables whose permutation permutes the trellis inputs.

    Attributes
    ----------
    axes : list of StateAxis
    has_switches : bool
        Whether any draw has a permutation other than the identity.
    unresolved_inputs : set
        The names of the trellis inputs for which there are no such axes.
    unresolved_variables : set
        The names of the free variables that therefore cannot be relabeled.
    """

    def __init__(
        self, model: pm.Model, snapshot: GraphSnapshot, draws: Draws, permutations: Integers
    ) -> None:
        self._model, self._snapshot = model, snapshot
        # Reordering a sum changes its last digits, of which a float32 model has fewer.
        is_float32 = any(variable.dtype == "float32" for variable in model.free_RVs)
        self._tolerances = (1e-5, 1e-5) if is_float32 else (1e-7, 1e-9)
        identity = np.arange(snapshot.n_states)
        distinct, indices = np.unique(permutations, axis=0, return_index=True)
        indices = indices[(distinct != identity).any(axis=1)][:_MAX_PROBE_PERMUTATIONS]
        self.has_switches = len(indices) > 0
        # Without a switch the axes only name dimensions, and any permutation reveals them.
        self._permutations = (
            permutations[indices] if self.has_switches else np.roll(identity, 1)[None]
        )
        self._probes = select_draws(draws, indices if self.has_switches else [0])
        self.axes: list[StateAxis] = []
        self.unresolved_inputs: set[str] = set()

        used: set[str] = set()
        resolved: set[str] = set()
        for name, tensor in snapshot.trellis_inputs.items():
            sources = list(snapshot.find_sources([tensor], draws))
            used.update(sources)
            axes = self._find_input_axes(name, [s for s in sources if s not in resolved])
            if axes is None:
                self.unresolved_inputs.add(name)
            else:
                self.axes += axes
                resolved.update(sources)
        self.unresolved_variables = used - resolved
        remaining = self._list_candidates(name for name in draws if name not in used)
        if self.unresolved_inputs:
            self.unresolved_variables.update(name for axis in remaining for name in axis.names)
        elif remaining and self.has_switches:
            self.axes += self._find_density_preserving_axes(remaining)

    def find_deterministic_axes(self, name: str) -> list[StateAxis]:
        """Return the state axes of the `pm.Deterministic` called `name`."""
        tensor = self._snapshot.deterministics[name]
        original = self._snapshot.evaluate_tensor(tensor, self._probes)
        expected = self._snapshot.evaluate_tensor(tensor, self._permute_probes([]))
        for axes in _iterate_subsets(self._list_matching_axes(name, original)):
            if self._is_close(
                permute_draws({name: original}, axes, self._permutations)[name], expected
            ):
                return axes
        return []

    def _find_input_axes(self, input_name: str, sources: list[str]) -> list[StateAxis] | None:
        """Return the fewest further axes of `sources` that permute a trellis input, if any do."""
        tensor = self._snapshot.trellis_inputs[input_name]
        original = self._snapshot.evaluate_tensor(tensor, self._probes)
        expected = permute_axes(original, INPUT_STATE_AXES[input_name], self._permutations)
        for axes in _iterate_subsets(self._list_candidates(sources)):
            actual = self._snapshot.evaluate_tensor(tensor, self._permute_probes(axes))
            if self._is_close(actual, expected):
                return axes
        return None

    def _find_density_preserving_axes(self, candidates: list[StateAxis]) -> list[StateAxis]:
        """Return the `candidates` whose permutation changes the joint log density least.

        This serves variables that no trellis input reads, such as hyperparameters.
        """
        variables = self._model.free_RVs

        def build_log_density(**tensors: TensorVariable) -> TensorVariable:
            values = {v.name: tensors[f"value_{i}"] for i, v in enumerate(variables)}
            log_prior, log_likelihood = build_log_density_terms(self._model, values)
            return log_prior + log_likelihood

        function = ArrayFunction(build_log_density)

        def compute_log_density(draws: Draws) -> float:
            values = {
                f"value_{i}": np.asarray(draws[v.name][0], v.dtype) for i, v in enumerate(variables)
            }
            return float(function(None, **values))

        original = compute_log_density(self._probes)

        def compute_change(axes: list[StateAxis]) -> float:
            change = abs(compute_log_density(self._permute_probes(axes)) - original)
            return round(np.nan_to_num(change, nan=1e9), 6)

        return min(_iterate_subsets(candidates), key=compute_change)

    def _list_candidates(self, names: Iterable[str]) -> list[StateAxis]:
        """Return the axes of length K, and the groups of K variables of one distribution."""
        n_states, candidates, names_by_type = self._snapshot.n_states, [], defaultdict(list)
        for name in names:
            candidates += self._list_matching_axes(name, self._probes[name])
            names_by_type[type(self._model[name].owner.op), self._probes[name].shape].append(name)
        for similar in names_by_type.values():
            # The user may have declared them parameter by parameter, or state by state.
            n_groups = len(similar) // n_states
            groups = [similar[i * n_states : (i + 1) * n_states] for i in range(n_groups)]
            if n_groups > 1:
                groups += [similar[i::n_groups][:n_states] for i in range(n_groups)]
            candidates += [StateAxis(tuple(group), None) for group in groups]
        return candidates

    def _list_matching_axes(self, name: str, values: Floats) -> list[StateAxis]:
        axes = range(1, values.ndim)
        return [StateAxis((name,), a) for a in axes if values.shape[a] == self._snapshot.n_states]

    def _permute_probes(self, further_axes: list[StateAxis]) -> Draws:
        return permute_draws(self._probes, self.axes + further_axes, self._permutations)

    def _is_close(self, actual: Floats, expected: Floats) -> bool:
        return bool(np.allclose(actual, expected, *self._tolerances, equal_nan=True))
