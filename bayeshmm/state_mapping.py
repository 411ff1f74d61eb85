"""The mapping between the states of the trellis and the states that the user declared.

Higher-order histories, emission lags, dwell counters and parallel processes all enlarge the state
space of the trellis. Code above the model converts between the two through a `StateMapping`.
K is the number of declared states, N of trellis states, and M of processes.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from types import ModuleType
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd
import xarray as xr

from bayeshmm.data import Sequences
from bayeshmm.data.alignment import encode_per_step
from bayeshmm.data.tables import convert_to_pandas
from bayeshmm.data.values import format_values
from bayeshmm.types import Booleans, Floats, Integers

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


def build_label_index(labels: tuple[Hashable, ...]) -> pd.Index:
    """Return an index of `labels` in which tuples stay scalar labels."""
    return pd.Index(labels, tupleize_cols=False)


@lru_cache(maxsize=64)
def _get_label_array(labels: tuple[Hashable, ...], _: tuple[type, ...]) -> np.ndarray | None:
    """Return `labels` as an array, or None if each equals its index."""
    array = build_label_index(labels).to_numpy()
    return None if array.dtype.kind == "i" and labels == tuple(range(len(labels))) else array


def decode_labels(codes: Integers, labels: tuple[Hashable, ...]) -> np.ndarray:
    """Return the label of each index in `codes`."""
    # The types are part of the cache key, because True and 1 are equal as keys.
    label_array = _get_label_array(labels, tuple(map(type, labels)))
    return codes if label_array is None else label_array[codes]


@dataclass(frozen=True, eq=False)
class StateMapping:
    """The declared state of each trellis state.

    Attributes
    ----------
    states : tuple
        The K declared states.
    state_indices : (N,) int array, optional
        For each trellis state, its index in `states`. None is the identity.
    start_indices : (K,) int array, optional
        For each declared state, the trellis state in which a sequence starts. None is the identity.
    processes : tuple
        The names of the parallel processes. Empty for a single chain.
    selected_process : int, optional
        The index of the only process that results report.
    """

    states: tuple[Hashable, ...]
    state_indices: Integers | None = None
    start_indices: Integers | None = None
    processes: tuple[Hashable, ...] = field(default=(), kw_only=True)
    selected_process: int | None = field(default=None, kw_only=True)

    @cached_property
    def n_trellis_states(self) -> int:
        """N."""
        return len(self.states if self.state_indices is None else self.state_indices)

    @property
    def n_processes(self) -> int:
        """M, which is 1 for a single chain."""
        return len(self.processes) or 1

    @property
    def is_identity(self) -> bool:
        """Whether the trellis states are the declared states."""
        return self.state_indices is None

    @property
    def extra_axes(self) -> dict[str, tuple[Hashable, ...]]:
        """The labels of the result dimensions that precede the state dimension."""
        return {}

    @cached_property
    def membership(self) -> Floats:
        """The (N, K) indicator matrix of `state_indices`."""
        return np.eye(len(self.states))[self.map_paths(np.arange(self.n_trellis_states))]

    def map_paths(self, paths: Integers) -> Integers:
        """Convert indices of trellis states to indices of declared states."""
        return paths if self.state_indices is None else self.state_indices[paths]

    def sum_by_state(self, values: Floats) -> Floats:
        """Sum (..., N) values to (..., K)."""
        return values if self.state_indices is None else values @ self.membership

    def max_by_state(self, values: Floats) -> Floats:
        """Reduce (..., N) values to their (..., K) maxima."""
        if self.state_indices is None:
            return values
        maxima = [values[..., is_member > 0].max(axis=-1) for is_member in self.membership.T]
        return np.stack(maxima, axis=-1)

    def expand_to_trellis(self, values: Floats) -> Floats:
        """Repeat (B, T, K, ...) values to (B, T, N, ...)."""
        return values if self.state_indices is None else values.take(self.state_indices, axis=2)

    @cached_property
    def _start_sources(self) -> Integers:
        """For each trellis state, the declared state that starts in it, or K if none does."""
        sources = np.full(self.n_trellis_states, len(self.states))
        sources[self.start_indices] = np.arange(len(self.states))
        return sources

    def expand_initial(
        self, probabilities: Floats | TensorVariable, xp: ModuleType = np
    ) -> Floats | TensorVariable:
        """Convert a (..., K) initial distribution to (..., N). `xp` is NumPy or PyTensor."""
        if self.start_indices is None:
            return probabilities
        padded = xp.concatenate([probabilities, xp.zeros_like(probabilities[..., :1])], axis=-1)
        return padded[..., self._start_sources]

    def build_known_state_mask(self, known_states: Integers) -> Booleans:
        """Return the (..., N) trellis states consistent with each state index; -1 is unknown."""
        codes = known_states[..., None]
        return np.asarray((codes < 0) | (codes == self.map_paths(np.arange(self.n_trellis_states))))

    def encode_known_states(
        self, data: Sequences, known_states: object
    ) -> tuple[Integers, list[Hashable]]:
        """Return the user's `known_states` as indices, and the data columns that held them."""
        columns: list[Hashable] = [known_states] if isinstance(known_states, str) else []
        return encode_per_step(data, "known_states", known_states, self.states), columns

    def label_paths(
        self, data: Sequences, paths: Integers, dims: tuple[str, ...], name: str = "state"
    ) -> xr.DataArray:
        """Return paths of trellis states as labeled declared states. `dims` ends in "time"."""
        axes, labels = self.extra_axes, decode_labels(self.map_paths(paths), self.states)
        return data.label_array(labels, (*dims, *axes), axes, name)

    def label_probabilities(
        self, data: Sequences, probabilities: Floats, name: str
    ) -> xr.DataArray:
        """Return (T, N) probabilities as labeled probabilities of the declared states."""
        axes = self.extra_axes | {"state": self.states}
        return data.label_array(self.sum_by_state(probabilities), ("time", *axes), axes, name)


@dataclass(frozen=True, eq=False, kw_only=True)
class ProcessMapping(StateMapping):
    """The K^M joint states of M processes that each have the same K states.

    Paths and known states have a last axis of length M, and probabilities are (..., M, K). If a
    process is selected, paths and probabilities are those of that process alone.

    Attributes
    ----------
    process_states : (N, M) int array
        The state of each process in each joint state. The first process varies slowest.
    """

    process_states: Integers

    @classmethod
    def from_processes(cls, states: tuple[Hashable, ...], processes: tuple[Hashable, ...]) -> Self:
        """Return the mapping for `processes`, with none selected."""
        shape = (len(states),) * len(processes)
        process_states = np.indices(shape).reshape(len(processes), -1).T.copy()
        return cls(states, process_states, processes=processes, process_states=process_states)

    def get_process_index(self, argument_name: str, process: Hashable) -> int:
        """Return the index of `process`, which the user passed in `argument_name`."""
        if process not in self.processes:
            raise ValueError(
                f"{argument_name} names the process {process!r}, but there are "
                f"{format_values(self.processes)}"
            )
        return self.processes.index(process)

    def select_process(self, index: int) -> Self:
        """Return the mapping from the joint states to the states of one process."""
        state_indices = self.process_states[:, index].copy()
        return replace(self, state_indices=state_indices, selected_process=index)

    @property
    def extra_axes(self) -> dict[str, tuple[Hashable, ...]]:
        return {"process": self.processes} if self.selected_process is None else {}

    @cached_property
    def membership(self) -> Floats:
        """The (N, M * K) indicator matrix, or (N, K) if a process is selected."""
        return np.eye(len(self.states))[self.state_indices].reshape(self.n_trellis_states, -1)

    def sum_by_state(self, values: Floats) -> Floats:
        sizes = map(len, (*self.extra_axes.values(), self.states))
        return (values @ self.membership).reshape(*values.shape[:-1], *sizes)

    def expand_initial(
        self, probabilities: Floats | TensorVariable, xp: ModuleType = np
    ) -> Floats | TensorVariable:
        """Convert the (..., M, K) initial distributions of independent processes to (..., N)."""
        return self.compute_joint(probabilities)

    def compute_joint(self, probabilities: Floats | TensorVariable) -> Floats | TensorVariable:
        """Return the (..., N) product of independent (..., M, K) distributions."""
        factors = (probabilities[..., m, states] for m, states in enumerate(self.process_states.T))
        joint = next(factors)
        for factor in factors:
            joint = joint * factor
        return joint

    def build_known_state_mask(self, known_states: Integers) -> Booleans:
        mask = np.ones((*known_states.shape[:-1], self.n_trellis_states), dtype=np.bool_)
        for m, states in enumerate(self.process_states.T):
            codes = known_states[..., m, None]
            mask &= (codes < 0) | (codes == states)
        return mask

    def encode_known_states(
        self, data: Sequences, known_states: object
    ) -> tuple[Integers, list[Hashable]]:
        codes, columns = np.full((data.n_steps, len(self.processes)), -1), []
        for process, labels in self._split_by_process(known_states):
            index = self.get_process_index("known_states", process)
            codes[:, index], label_columns = super().encode_known_states(data, labels)
            columns += label_columns
        return codes, columns

    def _split_by_process(self, known_states: object) -> list[tuple[Hashable, object]]:
        labels = convert_to_pandas(known_states)
        if isinstance(labels, xr.DataArray) and "process" in labels.dims:
            labels = labels.transpose(..., "process").to_pandas()
        if isinstance(labels, Mapping | pd.DataFrame):
            return list(labels.items())
        array = np.asarray(labels, dtype=object)
        if array.ndim != 2 or array.shape[1] != len(self.processes):
            raise ValueError(
                "known_states must be a dict from process to its labels, or a table with one "
                f"column for each of {format_values(self.processes)}; got shape {array.shape}"
            )
        return list(zip(self.processes, array.T, strict=True))
