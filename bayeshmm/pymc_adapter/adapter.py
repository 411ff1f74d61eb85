"""`PyMCModelAdapter`, the implementation of the `Model` protocol for a user's PyMC model."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from bayeshmm.data import DataLike, Sequences, read
from bayeshmm.data.alignment import encode_per_step
from bayeshmm.data.times import Spacing
from bayeshmm.emissions import EncodedData, ObservedVariable
from bayeshmm.model import Observations
from bayeshmm.parameters import (
    STATE_NODE,
    DependencyEdge,
    DependencyNode,
    Draws,
    Parameters,
    count_draws,
)
from bayeshmm.pymc_adapter.parameter_table import CHAIN_INPUTS, PERMUTATION_KEY
from bayeshmm.pymc_adapter.relabeling import INPUT_STATE_AXES, permute_axes
from bayeshmm.pymc_adapter.snapshot import GraphSnapshot
from bayeshmm.pymc_backend import check_observed_values
from bayeshmm.state_mapping import StateMapping
from bayeshmm.trellis.batch import ONE_MATRIX, ChainArrays, Trellis
from bayeshmm.types import Floats, Integers


@dataclass(frozen=True, eq=False)
class PyMCModelAdapter:
    """One `HiddenMarkov` variable of a PyMC model, as it was when the fit was created.

    See `bayeshmm.model.Model` for the methods.
    """

    snapshot: GraphSnapshot
    states: tuple[Hashable, ...]
    variables: list[ObservedVariable]
    data: Sequences  # the fitted data
    # The free variables before relabeling, and the argument of `from_pymc`. A saved fit has both.
    sampled_draws: Draws
    align: bool
    # For each trellis input that is evaluated from the graph, the key in the draws of each model
    # variable. The other inputs are in the draws under their own names.
    source_keys: Mapping[str, Mapping[str, str]]
    # The inputs that are evaluated from the variables as sampled, and then permuted.
    permuted_inputs: frozenset[str] = frozenset()
    parameters: Parameters = field(default_factory=Parameters)

    # Only a declared model has these options.
    by: ClassVar[None] = None
    time: ClassVar[None] = None
    order_by: ClassVar[None] = None
    spacing: ClassVar[Spacing] = "rows"
    covariate_columns: ClassVar[tuple[Hashable, ...]] = ()

    @property
    def variable_name(self) -> str:
        """The name of the `HiddenMarkov` variable."""
        return self.snapshot.name

    @cached_property
    def state_mapping(self) -> StateMapping:
        return StateMapping(self.states)

    def rename_states(self, states: tuple[Hashable, ...]) -> PyMCModelAdapter:
        return replace(self, states=states, parameters=self.parameters.rename_states(states))

    def permute_states(self, draws: Draws, processes: Integers, states: Integers) -> Draws:
        return self.parameters.permute_states(draws, states[:, 0])

    def get_dependencies(self) -> list[DependencyEdge]:
        """Return the edges of a first-order HMM. Covariates in the graph are not detected."""
        observed = [DependencyNode(variable.name, "observed") for variable in self.variables]
        emission_edges = [DependencyEdge(STATE_NODE, node) for node in observed]
        return [DependencyEdge(STATE_NODE, STATE_NODE, lag=1), *emission_edges]

    def encode_data(self, data: DataLike, known_states: object = None) -> Observations:
        self._check_steps(data, *self.snapshot.trellis_inputs)
        sequences = read(data, spacing="rows")
        codes = encode_per_step(sequences, "known_states", known_states, self.states)
        if isinstance(known_states, str):
            sequences = sequences.select_columns(c for c in sequences.columns if c != known_states)
        return self.encode_sequences(sequences, codes)

    def encode_sequences(self, data: Sequences, known_states: Integers | None) -> Observations:
        """Return `data` as observations, with (T,) `known_states` that are -1 where unknown."""
        if known_states is not None and not (known_states >= 0).any():
            known_states = None
        if data is self.data:
            values = self.snapshot.values
        else:
            if data.named and self.data.named:
                data = data.select_columns(self.data.columns)
            if len(data.columns) != len(self.data.columns):
                raise ValueError(
                    f"{self.variable_name!r} has {len(self.data.columns)} values at each step, but "
                    f"the data has {len(data.columns)} columns: {list(data.columns)!r:.100}"
                )
            values, emissions = data.to_numbers(), self.snapshot.emissions
            check_observed_values(
                values.reshape(-1, *self.snapshot.event_shape), emissions, len(emissions) > 1
            )
        return Observations(data, EncodedData(values), self.state_mapping, known_states)

    def build_chain_arrays(self, draws: Draws, data: Sequences) -> ChainArrays:
        self._check_steps(data, *CHAIN_INPUTS)
        n_draws, n_states, n_series = count_draws(draws), len(self.states), self.snapshot.n_series
        initial = self._compute_input("initial", draws).reshape(n_draws, -1, n_states)
        weights = self._compute_input("transition", draws).reshape(n_draws, -1, n_states**2)
        if initial.shape[1] > 1:
            initial = np.tile(initial, (1, n_series, 1))
        is_time_varying = weights.shape[1] > 1
        index = (
            np.tile(np.arange(self.snapshot.n_steps), n_series) if is_time_varying else ONE_MATRIX
        )
        return ChainArrays(initial, weights, data.bounds, index)

    def build_trellis(self, draws: Draws, observations: Observations) -> Trellis:
        chain = self.build_chain_arrays(draws, observations.data)
        self._check_steps(observations.data, "emission")
        if (values := observations.encoded.values) is self.snapshot.values:
            log_emission = self._compute_input("emission", draws)
        else:
            sources = self._select_sources("emission", draws)
            log_emission = self._permute_input(
                "emission", self.snapshot.compute_log_emission(sources, values), draws
            )
        return observations.build_trellis(chain, log_emission)

    def compute_cdf(self, draws: Draws, observations: Observations) -> tuple[Floats, Floats]:
        values, sources = observations.encoded.values, self._select_sources("emission", draws)
        is_discrete = np.zeros(values.shape[1], dtype=bool)
        for variable in self.variables:
            is_discrete[variable.columns] = variable.kind != "continuous"

        def evaluate_cdf(y: Floats) -> Floats:
            cdf = self.snapshot.compute_cdf(sources, np.nan_to_num(y, nan=0.0))
            if "emission" in self.permuted_inputs:
                cdf = permute_axes(cdf, [2], draws[PERMUTATION_KEY])
            return np.where(np.isnan(y)[:, None], np.nan, cdf)

        cdf = evaluate_cdf(values)
        return (evaluate_cdf(values - is_discrete) if is_discrete.any() else cdf), cdf

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        self._check_steps(data, "emission")
        if "emission" in self.permuted_inputs:
            states = np.take_along_axis(draws[PERMUTATION_KEY], states, axis=1)
        return self.snapshot.sample_observations(
            self._select_sources("emission", draws), states, rng
        )

    def _check_steps(self, data: DataLike, *input_names: str) -> None:
        """Raise a ValueError if one of the trellis inputs is undefined at the steps of `data`."""
        varying = sorted(self.snapshot.varying_inputs.intersection(input_names))
        if varying and not (isinstance(data, Sequences) and self._has_fitted_steps(data)):
            raise ValueError(
                f"in {self.variable_name!r}, {' and '.join(varying)} can change from step to step "
                f"or from sequence to sequence, and the fit has only the {self.data.n_steps} "
                "fitted steps. Give the model the other steps with pm.set_data, and call "
                "Fit.from_pymc again"
            )

    def _has_fitted_steps(self, data: Sequences) -> bool:
        # A forecast horizon has times but no values, and may have the fitted length by chance.
        is_forecast = not data.columns and data.index is not None
        return not is_forecast and np.array_equal(data.bounds, self.data.bounds)

    def _select_sources(self, input_name: str, draws: Draws) -> Draws:
        """Return the draws from which to evaluate a trellis input, by the model's names."""
        sources = {name: draws[key] for name, key in self.source_keys[input_name].items()}
        # The unnamed entry gives the number of draws, in case there is no other.
        return {"": next(iter(draws.values()))} | sources

    def _compute_input(self, name: str, draws: Draws) -> Floats:
        """Return a trellis input at the fitted steps, for each draw."""
        if name not in self.source_keys:
            return np.ascontiguousarray(draws[name])
        tensor, sources = self.snapshot.trellis_inputs[name], self._select_sources(name, draws)
        return self._permute_input(name, self.snapshot.evaluate_tensor(tensor, sources), draws)

    def _permute_input(self, name: str, values: Floats, draws: Draws) -> Floats:
        if name not in self.permuted_inputs:
            return values
        return permute_axes(values, INPUT_STATE_AXES[name], draws[PERMUTATION_KEY])
