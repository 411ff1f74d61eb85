"""The `InferenceMethod` interface, the checks and warnings that methods share, and `Optimizer`.

`Sampler` is in `sampler`, because it uses two of the optimizers to initialize its chains.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real

import numpy as np

from bayeshmm import parallel
from bayeshmm.inference.initialization import InitialValues
from bayeshmm.inference.label_switching import (
    check_names_identified,
    list_order_warnings,
    match_labels_to_priors,
    relabel_states,
)
from bayeshmm.inference.multistart import run_multistart_search
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.partitions import (
    DataPartitions,
    build_distributed_objective,
    split_across_threads,
)
from bayeshmm.inference.result import InferenceResult, MultiStartResult, OptimizationRun
from bayeshmm.model import DeclaredModel, Observations
from bayeshmm.parameters import Draws
from bayeshmm.types import Floats, Seed
from bayeshmm.validation import check_memory, validate_count

# An expected count below this is treated as 0.
_MIN_EXPECTED_COUNT = 0.01

DEFAULT_MAX_ITER = 2000
DEFAULT_TOLERANCE = 1e-10


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The options that every method receives. `HMM.fit_map` and `HMM.sample` document them."""

    method: str  # the name under which the method is registered
    seed: Seed = None
    cores: parallel.Workers = None
    n_starts: int | None = None
    start_from: InitialValues | None = None


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions(FitOptions):
    """The options of a point estimate."""

    with_priors: bool
    max_iter: int
    tol: float  # in nats for each step of the data
    # The full data, if the objective's observations are only a subsample of it.
    partitions: DataPartitions | None = None


@dataclass(frozen=True, kw_only=True)
class SamplerOptions(FitOptions):
    """The options of posterior sampling."""

    draws: int
    tune: int
    chains: int
    progressbar: bool = False
    # Whether an interrupt returns the draws so far, instead of propagating.
    keep_partial_draws: bool = False
    # The keywords of `HMM.sample` that only this method understands.
    method_options: Mapping[str, object] = field(default_factory=dict)


class InferenceMethod[Options: FitOptions](ABC):
    """An algorithm that `method=` can select, once it is listed in `registry.METHODS`.

    A local optimizer subclasses `Optimizer` and an MCMC sampler subclasses `Sampler`. Both
    implement this interface, and add initialization, relabeling and warnings.
    """

    # The method is offered only for models of this type.
    model_type: type = DeclaredModel

    @abstractmethod
    def check_model(self, objective: Objective) -> None:
        """Raise `ValueError` if the method cannot fit this model to this data."""

    @abstractmethod
    def fit_model(self, objective: Objective, options: Options) -> InferenceResult:
        """Fit an objective that `check_model` accepts."""


def check_estimable(objective: Objective) -> None:
    """Raise `ValueError` if no iterative method can fit the model."""
    if not objective.parameters.free:
        raise ValueError("every parameter is fixed, so nothing is left to fit; use with_parameters")
    observations, n_states = objective.observations, objective.n_states
    n_observed = int(observations.encoded.observed_mask.sum())
    if n_observed < n_states and not objective.model.parameters.states_are_observed:
        raise ValueError(
            f"the data has {n_observed} observed steps, fewer than the {n_states} states"
        )
    check_memory("fitting", 4 * observations.trellis_size, "use fewer steps or states")
    check_names_identified(objective)


def reject_method_options(options: SamplerOptions) -> None:
    """Raise `TypeError` if `options` has keywords for a sampler that accepts none."""
    if options.method_options:
        raise TypeError(
            f'method="{options.method}" got unexpected keywords: '
            f'{", ".join(options.method_options)}; check the spelling, or use method="nuts" for '
            "options of NUTS"
        )


def _count_visits(observations: Observations, occupancy: Floats) -> Floats:
    """Return the (2, N) expected visits to each trellis state: at all steps, and at final steps."""
    final_occupancy = occupancy[observations.data.bounds[1:] - 1]
    return np.array([np.einsum("tk->k", x) for x in (occupancy, final_occupancy)])


def list_state_warnings(objective: Objective, point: Draws) -> list[str]:
    """Return warnings about parameters that the data does not inform, and about `order_by`."""
    model, chain, mapping = objective.model, objective.model.chain, objective.model.state_mapping
    counts = objective.build_occupancy_reducer(point)(_count_visits)
    visits, final_visits = mapping.sum_by_state(counts).reshape(2, -1)
    has_free_row = np.resize(chain.support.sum(axis=1) > 1, len(visits))
    has_free_row &= any(p.name not in chain.initial.parameters for p in chain.parameters.free)
    names = [f"{state} of process {name}" for name in mapping.processes for state in model.states]
    labels, messages = names or model.states, list(chain.get_warnings(point))
    if empty := [labels[k] for k in np.flatnonzero(visits < _MIN_EXPECTED_COUNT)]:
        messages.append(
            f"The data leaves states {empty} empty, so their parameters keep their prior or "
            "initial values. Consider fewer states."
        )
    is_never_left = (visits - final_visits < _MIN_EXPECTED_COUNT) & has_free_row
    if never_left := [labels[k] for k in np.flatnonzero(is_never_left)]:
        messages.append(
            f"No transition out of states {never_left} is counted, so those rows of the transition "
            "matrix keep their prior or initial values."
        )
    return messages + list_order_warnings(objective, point)


def list_competing_mode_warnings(search: MultiStartResult, consequence: str) -> list[str]:
    """Return a warning about the closest competing mode, if there is one."""
    if not search.rivals:
        return []
    return [
        f"A competing mode, {search.rivals[0]:.2f} nats below the best, assigns the steps to "
        f"different states. {consequence} Use more data, fewer states or stronger priors."
    ]


class Optimizer(InferenceMethod[OptimizerOptions]):
    """A local optimizer, which this class runs from several initial points.

    A subclass implements `maximize_objective`, and extends `check_model` if it has requirements.
    """

    # Whether the data is read only through `Objective.run_e_step`, so that it can be partitioned.
    supports_partitions = False

    @abstractmethod
    def maximize_objective(
        self, objective: Objective, starts: Draws, max_iter: int, tolerance: float
    ) -> list[OptimizationRun]:
        """Return one run for each draw in `starts`. A gain of `tolerance` nats is convergence."""

    def check_model(self, objective: Objective) -> None:
        check_estimable(objective)
        _check_mode_exists(objective)

    def fit_model(self, objective: Objective, options: OptimizerOptions) -> InferenceResult:
        start_from, n_starts = options.start_from, options.n_starts
        if not (isinstance(options.tol, Real) and options.tol >= 0):
            raise ValueError(f"tol must be a number, 0 or more, got {options.tol!r}")
        if n_starts is not None and start_from is not None:
            raise ValueError("give n_starts or start_from, not both: start_from is the only start")
        full_objective = self._partition_objective(objective, options)
        runs, search = run_multistart_search(
            objective,
            self.maximize_objective,
            np.random.default_rng(options.seed),
            n_starts=n_starts,
            start_from=start_from,
            max_iter=validate_count("max_iter", options.max_iter),
            tolerance=options.tol,
            cores=options.cores,
            full_objective=full_objective,
        )
        point = runs[0].draws
        if start_from is None:
            point = match_labels_to_priors(objective, point)
        point = relabel_states(full_objective, point)
        warnings = (
            *list_state_warnings(full_objective, point),
            *list_competing_mode_warnings(search, "The estimate is sensitive to the data."),
            *_list_convergence_warnings(search, options.max_iter),
        )
        return InferenceResult(
            point,
            "map" if options.with_priors else "ml",
            options.method,
            search=search,
            warnings=warnings,
        )

    def _partition_objective(self, objective: Objective, options: OptimizerOptions) -> Objective:
        """Return the objective on the full data, in partitions where that is possible."""
        if options.partitions is None:
            if self.supports_partitions:
                return split_across_threads(objective, options.cores)
            return objective
        distributed = build_distributed_objective(objective, options.partitions)
        if not self.supports_partitions:
            raise ValueError(f"for partitioned data, method must be 'em', got {options.method!r}")
        return distributed


def _check_mode_exists(objective: Objective) -> None:
    """Raise `ValueError` if the objective is unbounded, or its mode is of no use."""
    for parameter in objective.parameters.free:
        if parameter.is_group_scale:
            raise ValueError(
                f"{parameter.name} is the scale of group effects, and has no useful mode: the "
                "optimum pools the groups completely or not at all. Use sample() for the posterior"
            )
        if parameter.prior is not None and (reason := parameter.prior.explain_unbounded_density()):
            raise ValueError(
                f"the posterior has no mode: for {parameter.name}, {reason}, so its density is "
                "unbounded at the boundary. Use sample() for the posterior, or a prior with a mode"
            )


def _list_convergence_warnings(search: MultiStartResult, max_iter: int) -> list[str]:
    if search.n_collapsed == search.n_starts:
        return [
            "The optimum is degenerate: from every start, a state's density collapsed onto a "
            "point, where the likelihood is unbounded. This is the last iterate before that. "
            "Use fit_map or sample with the default priors, or fewer states."
        ]
    if search.converged:
        return []
    n_iterations = len(search.history) - 1
    advice = "raise max_iter" if n_iterations >= max_iter else "it stalled, so try another method"
    return [f"The fit had not converged after {n_iterations} iterations; {advice}."]
