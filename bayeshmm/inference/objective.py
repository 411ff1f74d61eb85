"""`Objective`: a model with its data and priors, and the operations that methods are built from.

B is the number of draws, T of steps, K of states and N of trellis states.
"""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Self

import numpy as np

from bayeshmm.emissions import ColumnsData, SeparableProcesses, has_cheap_m_step
from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.model import DeclaredModel, LabelSymmetries, Observations, find_symmetries
from bayeshmm.parameters import Component, Draws, Parameters, compute_derived, maximize_parameters
from bayeshmm.transitions import DirichletRows, LatentChain
from bayeshmm.trellis.batch import Trellis
from bayeshmm.types import Booleans, Floats, Integers

if TYPE_CHECKING:
    from bayeshmm.pymc_backend import CompiledLogDensity

# The chain and the emission, each with its sufficient statistics.
type Statistics = list[tuple[Component, object]]
# Maps the observations of one partition of the data and its (T, N) occupancy to an array.
type OccupancyFunction = Callable[[Observations, Floats], Floats]
# Sums an `OccupancyFunction` over all partitions.
type OccupancyReducer = Callable[[OccupancyFunction], Floats]


@dataclass(frozen=True, eq=False)
class Objective:
    """The log-likelihood of `observations` under `model`, plus the log prior in `parameters`.

    `parameters` is `model.parameters`, or a copy whose priors are dropped (maximum likelihood) or
    smoothed (initialization).
    """

    model: DeclaredModel
    observations: Observations
    parameters: Parameters

    def __getstate__(self) -> dict[str, object]:
        """Omit the compiled code, which cannot be sent to another process."""
        return {name: x for name, x in self.__dict__.items() if name != "_compiled_density"}

    @property
    def n_states(self) -> int:
        return len(self.model.states)

    @property
    def n_steps(self) -> int:
        return self.observations.data.n_steps

    @property
    def prefers_em(self) -> bool:
        """Whether every component with free parameters has a cheap M step."""
        chain, emission = self.model.chain, self.model.emission
        return (chain.prefers_em or not chain.parameters.free) and (
            has_cheap_m_step(emission) or not emission.parameters.free
        )

    @cached_property
    def symmetries(self) -> LabelSymmetries:
        """The label symmetries under the model's own priors."""
        return find_symmetries(self.model, self.observations.known_states)

    @property
    def compiled_density(self) -> "CompiledLogDensity":
        """The log density of the PyMC model, in unconstrained coordinates."""
        with GLOBAL_STATE_LOCK:  # so that concurrent runs compile it once
            return self._compiled_density

    @cached_property
    def _compiled_density(self) -> "CompiledLogDensity":
        from bayeshmm.parameters.pymc_variables import build_constrained_tensors
        from bayeshmm.pymc_backend import CompiledLogDensity, use_float64

        with use_float64():
            pymc_model = self.model.build_pymc_model(self.observations, self.parameters)
        constraints = {parameter.name: parameter.constraint for parameter in self.parameters.free}
        constrain = partial(build_constrained_tensors, constraints)
        return CompiledLogDensity(pymc_model, self.parameters.n_free, constrain)

    def smooth_priors(self) -> Self:
        """Return the objective under priors whose mode is in the interior of the support."""
        smoothed = replace(self, parameters=self.parameters.smooth_priors())
        if "symmetries" in self.__dict__:
            smoothed.__dict__["symmetries"] = self.symmetries
        return smoothed

    def select_steps(self, steps: Integers, bounds: Integers) -> Observations:
        """Return the observations at `steps`, split into sequences at the new `bounds`."""
        data, known = self.observations.data, self.observations.known_states
        return self.model.encode_sequences(
            data.take_steps(steps, bounds), None if known is None else known[steps]
        )

    def compute_derived(self, draws: Draws) -> Draws:
        """Return `draws` with the derived parameters recomputed."""
        return compute_derived(self.model.chain, draws)

    def constrain_coordinates(self, coordinates: Floats) -> Draws:
        """Return the draws at (B, n_free) unconstrained `coordinates`."""
        return self.compute_derived(self.parameters.constrain_coordinates(coordinates))

    def build_trellis(self, draws: Draws) -> Trellis:
        return self.model.build_trellis(draws, self.observations)

    def compute_value(self, draws: Draws) -> Floats:
        """Return the (B,) log-likelihood plus the log prior."""
        log_likelihood = self.build_trellis(draws).log_likelihood().sum(axis=1)
        return log_likelihood + self.parameters.compute_log_prior(draws)

    def compute_occupancy(self, draws: Draws) -> Floats:
        """Return the (B, T, N) smoothed probabilities of the trellis states."""
        return self.build_trellis(draws).forward().smooth()

    def compute_state_probabilities(self, draws: Draws) -> Floats:
        """Return the smoothed probabilities: (B, T, K), or (B, T, processes, K)."""
        return self.model.state_mapping.sum_by_state(self.compute_occupancy(draws))

    def find_degenerate_draws(self, draws: Draws) -> Booleans:
        """Return the (B,) mask of the draws in which a state's density has collapsed."""
        return self.model.emission.find_degenerate_draws(draws, self.observations.encoded)

    def compute_statistics(
        self,
        draws: Draws,
        occupancy: Floats,
        transition_counts: Floats,
        rng: np.random.Generator | None = None,
    ) -> Statistics:
        """Return each component's statistics. `rng` samples the chain's other latent variables."""
        chain, emission, observations = self.model.chain, self.model.emission, self.observations
        weights = self.model.emission_mapping.sum_by_state(occupancy)
        counts = chain.compute_statistics(
            draws, observations.data, occupancy, transition_counts, rng
        )
        return [
            (chain, counts),
            (emission, emission.compute_statistics(draws, observations.encoded, weights)),
        ]

    def run_m_step(self, draws: Draws, statistics: Statistics) -> Draws:
        """Return the draws after an M step on each component."""
        for component, component_statistics in statistics:
            draws = maximize_parameters(component, self.parameters, draws, component_statistics)
        return draws

    # The subclasses in `partitions` override the following, to process the data in parts.

    def run_e_step(self, draws: Draws) -> tuple[Floats, Statistics]:
        """Return the (B,) log-likelihood and the expected statistics."""
        forward = self.build_trellis(draws).forward()
        statistics = self.compute_statistics(draws, *forward.smooth_with_counts())
        return forward.log_likelihood.sum(axis=1), statistics

    def map_partitions[R](
        self, draws: Draws, function: Callable[[Objective, int], R]
    ) -> Iterable[R]:
        """Return `function(partition, index of its first step)` for each partition of the data."""
        return [function(self, 0)]

    def build_occupancy_reducer(self, point: Draws) -> OccupancyReducer:
        """Return a function that sums an `OccupancyFunction` over the data, under one draw."""
        occupancy = self.compute_occupancy(point)[0]
        return lambda function: function(self.observations, occupancy)

    def check_possible(self, draws: Draws) -> None:
        """Raise `ValueError`, naming the step, if the data has probability 0 under `draws`."""
        trellis = self.build_trellis(draws)
        trellis.check_possible(trellis.log_likelihood(), self.observations.data.describe_step)


def split_processes(objective: Objective) -> list[Objective]:
    """Return a single-chain objective for each process that has an observed column of its own."""
    model, observations = objective.model, objective.observations
    emission, encoded, known = model.emission, observations.encoded, observations.known_states
    assert isinstance(emission, SeparableProcesses)
    assert isinstance(encoded, ColumnsData)
    rows = DirichletRows(allowed=model.chain.support)
    chain, objectives = LatentChain(model.states, rows).resolve_priors(None), []
    for index, (name, column) in enumerate(zip(emission.processes, emission.children, strict=True)):
        order_by = model.order_by and f"{name}_{model.order_by}"
        process_model = copy.replace(model, chain=chain, emission=column, order_by=order_by)
        process_observations = Observations(
            observations.data,
            encoded.parts[index],
            process_model.state_mapping,
            None if known is None or known[:, index].max() < 0 else known[:, index],
        )
        parameters = chain.parameters | {n: objective.parameters[n] for n in column.parameters}
        objectives.append(Objective(process_model, process_observations, Parameters(parameters)))
    return objectives
