"""The `Model` protocol, which declared models and users' PyMC models implement."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.times import Spacing
from bayeshmm.emissions import EncodedData, ObservedVariable
from bayeshmm.parameters import DependencyEdge, Draws, Parameters
from bayeshmm.state_mapping import StateMapping
from bayeshmm.trellis.batch import ChainArrays, Trellis
from bayeshmm.types import Floats, Integers


@dataclass(eq=False)
class Observations:
    """A data set with its encoding for one model."""

    data: Sequences
    encoded: EncodedData
    state_mapping: StateMapping
    known_states: Integers | None = None  # (T,) or (T, processes) state indices, -1 where unknown

    @cached_property
    def _known_state_penalty(self) -> Floats:
        assert self.known_states is not None
        return np.where(self.state_mapping.build_known_state_mask(self.known_states), 0.0, -np.inf)

    def build_trellis(self, chain: ChainArrays, log_emission: Floats) -> Trellis:
        """Return the trellis, after excluding states in `log_emission` in place where known."""
        if self.known_states is not None:
            log_emission += self._known_state_penalty
        return Trellis(chain, log_emission)

    @property
    def trellis_size(self) -> int:
        """The number of array elements in the trellis of one draw."""
        n_states = self.state_mapping.n_trellis_states
        return (self.data.n_steps + n_states) * n_states


class Model(Protocol):
    """A model with resolved priors, as decoding, forecasting, checking and plotting use it.

    B is the number of parameter draws, T of steps, K of declared states, N of trellis states, M of
    processes, and C of observed columns. See `optional_protocols` for further abilities.
    """

    @property
    def states(self) -> tuple[Hashable, ...]:
        """The K state names."""

    @property
    def state_mapping(self) -> StateMapping:
        """The mapping from the trellis states to `states`."""

    @property
    def parameters(self) -> Parameters:
        """Every parameter, with its prior or fixed value."""

    @property
    def variables(self) -> list[ObservedVariable]:
        """The observed variables."""

    @property
    def by(self) -> Hashable:
        """The column that identifies the sequences, if any."""

    @property
    def time(self) -> Hashable:
        """The column that orders the rows, if any."""

    @property
    def spacing(self) -> Spacing:
        """The interval between consecutive steps."""

    @property
    def covariate_columns(self) -> tuple[Hashable, ...]:
        """The columns that are read but not modeled."""

    @property
    def order_by(self) -> str | None:
        """The parameter by which exchangeable states are sorted, if any."""

    def encode_data(self, data: DataLike, known_states: DataLike = None) -> Observations:
        """Read, validate and encode data in any accepted form."""

    def build_chain_arrays(self, draws: Draws, data: Sequences) -> ChainArrays:
        """Return the chain over the steps of `data`, of which only the covariates are read."""

    def build_trellis(self, draws: Draws, observations: Observations) -> Trellis:
        """Return the chain with the (B, T, N) log emission densities."""

    def compute_cdf(self, draws: Draws, observations: Observations) -> tuple[Floats, Floats]:
        """Return P(Y < y | state) and P(Y <= y | state), each (B, T, N, C) and NaN if missing."""

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        """Return (B, T, C) encoded observations for (B, T) trellis states, given `data`."""

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        """Relabel each draw, by (B, M) `processes` and (B, M, K) `states`. A single chain is M = 1.

        In draw b, process m was `processes[b, m]`, and its state k was `states[b, m, k]`.
        """

    def rename_states(self, states: tuple[Hashable, ...]) -> Model:
        """Return the same model with other state names."""

    def get_dependencies(self) -> list[DependencyEdge]:
        """Return the edges of the influence diagram."""


def build_sequence_key(by: Hashable) -> Hashable:
    """Return the name under which formulas and covariates refer to the sequence of a step."""
    return "sequence" if by is None else by


def get_sequence_key(model: Model) -> Hashable:
    """Return `build_sequence_key` of the model's column `by`."""
    return build_sequence_key(model.by)
