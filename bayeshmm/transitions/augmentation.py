"""State augmentation for emissions that depend on earlier states, and silent starts.

The transition has K declared states and N trellis states. A history is the `n_lags` declared states
before the current one, encoded as a base-K number with the oldest state first. An augmented trellis
state has the index history * N + the transition's trellis state.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bayeshmm.parameters import sample_categorical
from bayeshmm.state_mapping import StateMapping
from bayeshmm.transitions.base import ExpectedCounts
from bayeshmm.trellis.batch import MAX_STATES, ChainArrays
from bayeshmm.trellis.operators import Sparse, TransitionOperator
from bayeshmm.types import Integers

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


class ChainTensors(NamedTuple):
    """The arguments of `HiddenMarkov` that define the chain."""

    initial: TensorVariable | str
    transition: TensorVariable  # (N, N) or (T, N, N); with `operator`, (E,) or (T, E) weights
    operator: TransitionOperator | None = None


@dataclass(frozen=True, eq=False)
class LagAugmentation:
    """The conversion of a chain to one whose states include their history, with the same weights.

    The history at a sequence's first step repeats its first state. With `has_silent_start`, that
    state is one step before the data, and has no observation.
    """

    base_mapping: StateMapping
    n_lags: int = 0
    has_silent_start: bool = False

    def __post_init__(self) -> None:
        if self.n_lags and self._n_histories * self._n_base_states > MAX_STATES:
            raise ValueError(
                f"the emission depends on the {self.n_lags} previous states, which makes "
                f"{self._n_states}^{self.n_lags} x {self._n_base_states} trellis states, over the "
                f"limit of {MAX_STATES:,}; use fewer states, a lower order, or an emission that "
                "depends only on the current state"
            )

    @cached_property
    def is_identity(self) -> bool:
        """Whether chains are left unchanged."""
        return not (self.n_lags or self.has_silent_start)

    @property
    def _n_states(self) -> int:
        return len(self.base_mapping.states)

    @property
    def _n_base_states(self) -> int:
        return self.base_mapping.n_trellis_states

    @property
    def _n_histories(self) -> int:
        return int(self._n_states**self.n_lags)

    @cached_property
    def _base_state_indices(self) -> Integers:
        return self.base_mapping.map_paths(np.arange(self._n_base_states))

    @cached_property
    def _windows(self) -> Integers:
        """(histories, N): the history followed by the current declared state, in base K."""
        return self._n_states * np.arange(self._n_histories)[:, None] + self._base_state_indices

    @cached_property
    def _history_mapping(self) -> StateMapping:
        """The mapping from the augmented states to the transition's trellis states."""
        base_states = np.arange(self._n_base_states)
        repunit = sum(self._n_states**lag for lag in range(self.n_lags))
        start_indices = self._base_state_indices * repunit * self._n_base_states + base_states
        state_indices = np.tile(base_states, self._n_histories)
        return StateMapping(tuple(range(self._n_base_states)), state_indices, start_indices)

    @cached_property
    def state_mapping(self) -> StateMapping:
        """The mapping from the augmented states to the declared states."""
        if not self.n_lags:
            return self.base_mapping
        history_starts, base_starts = (
            mapping.start_indices for mapping in (self._history_mapping, self.base_mapping)
        )
        assert history_starts is not None
        return replace(
            self.base_mapping,
            state_indices=np.tile(self._base_state_indices, self._n_histories),
            start_indices=history_starts if base_starts is None else history_starts[base_starts],
        )

    @cached_property
    def window_mapping(self) -> StateMapping:
        """The mapping from the augmented states to the windows of `n_lags` + 1 declared states."""
        if not self.n_lags:
            return self.base_mapping
        windows = tuple(range(self._n_states * self._n_histories))
        indices = None if self.base_mapping.is_identity else self._windows.ravel()
        return StateMapping(windows, indices)

    def _repeat_edges(self, edges: np.ndarray) -> NDArray[np.uint32]:
        """Return a copy of each (source, target, weight index) edge for every history."""
        source, target, weight_index = edges.T.astype(np.int64)
        size, histories = self._n_base_states, np.arange(self._n_histories)[:, None]
        next_histories = self._windows[:, source] % self._n_histories
        columns = (histories * size + source, next_histories * size + target, weight_index)
        return np.stack(np.broadcast_arrays(*columns), axis=-1).reshape(-1, 3).astype(np.uint32)

    @cached_property
    def _dense_edges(self) -> NDArray[np.uint32]:
        indices = np.arange(self._n_base_states**2)
        return self._repeat_edges(np.column_stack([*divmod(indices, self._n_base_states), indices]))

    def _add_histories(self, chain: ChainArrays) -> ChainArrays:
        if not self.n_lags:
            return chain
        initial = np.ascontiguousarray(self._history_mapping.expand_initial(chain.initial))
        if isinstance(chain.operator, Sparse):
            weights, edges = chain.weights, self._repeat_edges(chain.operator.edges)
        else:
            weights = np.ascontiguousarray(chain.operator.to_dense(chain.weights, chain.n_states))
            edges = self._dense_edges
        return replace(chain, initial=initial, weights=weights, operator=Sparse(edges))

    def augment_arrays(self, chain: ChainArrays) -> ChainArrays:
        """Return the augmented chain."""
        chain = self._add_histories(chain)
        if not self.has_silent_start:
            return chain
        initial = chain.continue_from(chain.log_initial).initial
        return replace(chain, initial=np.ascontiguousarray(initial))

    def augment_tensors(self, chain: ChainTensors, lengths: TensorVariable) -> ChainTensors:
        """Return the augmented chain, as `augment_arrays` does for arrays."""
        if self.is_identity:
            return chain
        import pytensor.tensor as pt

        from bayeshmm.pymc_backend import ChainStructure, build_bounds, convert_initial

        n_base, bounds = self._n_base_states, build_bounds(lengths, None)
        transition, operator = pt.as_tensor(chain.transition), chain.operator
        initial = convert_initial(chain.initial, transition, n_base, bounds, True)
        weights = transition
        if operator is None:
            weights = transition.reshape((*tuple(transition.shape)[:-2], n_base * n_base))
        if self.n_lags:
            initial, transition = self._history_mapping.expand_initial(initial, pt), weights
            if isinstance(operator, Sparse):
                operator = Sparse(self._repeat_edges(operator.edges))
            else:
                operator = Sparse(self._dense_edges)
        if self.has_silent_start:
            size = self.state_mapping.n_trellis_states
            first_weights = weights[bounds[:-1]] if weights.ndim == 2 else weights[None]
            matrices = ChainStructure(None, operator, size).to_dense(first_weights)
            matrices = matrices.reshape((first_weights.shape[0], size, size))
            initial = (initial[..., None] * matrices).sum(axis=1)
        initial = initial[0] if initial.type.broadcastable[0] else initial
        return ChainTensors(initial, transition, operator)

    def reduce_counts(
        self, chain: ChainArrays, counts: ExpectedCounts, rng: np.random.Generator | None
    ) -> ExpectedCounts:
        """Convert counts of the augmented chain to those of `chain`.

        The state before a silent start is sampled with `rng`, or averaged over if that is None.
        """
        if self.has_silent_start:
            counts = _add_silent_step(self._add_histories(chain), counts, rng)
        transitions, initial = counts.transitions, counts.initial
        if self.n_lags and not isinstance(chain.operator, Sparse):
            transitions = chain.operator.fold_counts(transitions, chain.weights.shape[-1])
        initial = initial.reshape(*initial.shape[:2], self._n_histories, -1).sum(axis=2)
        return counts._replace(transitions=transitions, initial=initial)


def _add_silent_step(
    chain: ChainArrays, counts: ExpectedCounts, rng: np.random.Generator | None
) -> ExpectedCounts:
    """Count the transition into each first step, and make its source the initial state."""
    n_states, first = chain.n_states, counts.initial
    matrix_index = chain.index[chain.bounds[:-1]] if len(chain.index) else np.zeros(1, np.int64)
    matrices = chain.operator.to_dense(chain.weights[:, matrix_index], n_states)
    joint = chain.initial[..., None] * matrices.reshape(len(first), -1, n_states, n_states)
    marginal = joint.sum(axis=2, keepdims=True)
    backward = joint / np.where(marginal > 0, marginal, 1.0)  # p(silent state | first state)
    silent = (backward @ first[..., None])[..., 0]
    if rng is None:
        is_shared = len(matrix_index) == 1 and joint.shape[1] == 1
        targets = first.sum(axis=1, keepdims=True) if is_shared else first
        pair_counts = backward * targets[:, :, None]
    else:
        silent = np.eye(n_states)[sample_categorical(silent, rng)]
        if len(matrix_index) == 1:
            pair_counts = (silent.mT @ first)[:, None]
        else:
            pair_counts = silent[..., None] * first[:, :, None]
    pair_counts = pair_counts.reshape(*pair_counts.shape[:2], -1)
    weight_counts = chain.operator.fold_counts(pair_counts, chain.weights.shape[-1])
    transitions = counts.transitions.copy()
    matrix_index = np.broadcast_to(matrix_index, weight_counts.shape[1])
    np.add.at(transitions.swapaxes(0, 1), matrix_index, weight_counts.swapaxes(0, 1))
    return counts._replace(transitions=transitions, initial=silent)
