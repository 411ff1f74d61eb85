"""`Sampler`: turns an MCMC algorithm into a method for posterior sampling.

Sampling has two stages, which can be called separately: `find_posterior_modes`, and then
`Sampler.sample_mode` for one of the modes.
"""

from abc import abstractmethod
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial

import numpy as np

from bayeshmm.executors import map_tasks, map_until_interrupted
from bayeshmm.inference.em import BaumWelch
from bayeshmm.inference.gradient import LBFGS, unconstrain_finite
from bayeshmm.inference.initialization import build_initializer
from bayeshmm.inference.label_switching import relabel_states
from bayeshmm.inference.method import (
    FitOptions,
    InferenceMethod,
    SamplerOptions,
    check_estimable,
    list_competing_mode_warnings,
    list_state_warnings,
    reject_method_options,
)
from bayeshmm.inference.multistart import run_multistart_search
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.partitions import split_across_threads
from bayeshmm.inference.result import (
    InferenceResult,
    MCMCChain,
    MultiStartResult,
    OptimizationRun,
)
from bayeshmm.model import DeclaredModel, Observations
from bayeshmm.parameters import Draws, Parameters, concatenate_draws, count_draws, select_draws
from bayeshmm.validation import check_memory, validate_count

# MCMC initialization needs only an approximate mode, so these are looser than for `fit_map`.
_INITIALIZATION_TOLERANCE = 1e-7
_INITIALIZATION_MAX_ITER = 300


def find_posterior_modes(
    objective: Objective, rng: np.random.Generator, options: FitOptions
) -> tuple[list[OptimizationRun], MultiStartResult]:
    """Return approximate modes in the interior of the support, best first, and a search summary."""
    uses_em = objective.prefers_em
    optimizer = BaumWelch() if uses_em else LBFGS(include_jacobian=True)
    if uses_em:
        objective = objective.smooth_priors()
    return run_multistart_search(
        objective,
        optimizer.maximize_objective,
        rng,
        n_starts=options.n_starts,
        start_from=options.start_from,
        max_iter=_INITIALIZATION_MAX_ITER,
        tolerance=_INITIALIZATION_TOLERANCE,
        cores=options.cores,
        full_objective=split_across_threads(objective, options.cores),
    )


def initialize_support_points(model: DeclaredModel, observations: Observations) -> Parameters:
    """Return the model's parameters with a rough fit of the emission as PyMC's initial point.

    At the center of the priors all states are identical, and PyMC's optimizer cannot separate them.
    """
    objective, parameters = Objective(model, observations, model.parameters), model.parameters
    names = [parameter.name for parameter in model.emission.parameters.free]
    if not names or observations.encoded.observed_mask.sum() < objective.n_states:
        return parameters
    with np.errstate(all="ignore"):
        start = build_initializer(objective, np.random.default_rng(0)).generate_starts(1)
        start = relabel_states(objective, start)
    start = objective.constrain_coordinates(unconstrain_finite(objective, start))
    initialized = {name: replace(parameters[name], support_point=start[name][0]) for name in names}
    return Parameters(parameters | initialized)


class Sampler(InferenceMethod[SamplerOptions]):
    """An MCMC algorithm, whose chains this class starts at the best mode and relabels.

    A subclass implements `sample_chains`, and extends `check_model` if it has requirements.
    """

    # The smallest valid value of `tune`.
    min_tune = 0
    # Whether `sample_chains` reads `options.method_options`. Otherwise they are an error.
    accepts_method_options = False

    @abstractmethod
    def sample_chains(
        self, objective: Objective, start: Draws, rng: np.random.Generator, options: SamplerOptions
    ) -> list[MCMCChain]:
        """Run `options.chains` chains from the one draw in `start`, in this process.

        Call `cancellation.raise_if_cancelled` regularly. If `options.keep_partial_draws` is set,
        an interrupt may return short or fewer chains instead of propagating.
        """

    def check_model(self, objective: Objective) -> None:
        check_estimable(objective)

    def fit_model(self, objective: Objective, options: SamplerOptions) -> InferenceResult:
        options = self._validate_options(objective, options)
        rng = np.random.default_rng(options.seed)
        modes, search = find_posterior_modes(objective, rng, options)
        result = self.sample_mode(objective, modes[0].draws, rng, options)
        warnings = list_state_warnings(objective, objective.parameters.compute_mean(result.draws))
        warnings += list_competing_mode_warnings(
            search, "The chains started at the best mode, and may never have visited it."
        )
        if result.interrupted:
            length = count_draws(result.draws) // result.n_chains
            # Saved files record the interruption by the start of this message.
            warnings.append(
                f"Sampling was interrupted; {result.n_chains} chains of {length} draws are kept."
            )
        return replace(result, search=search, warnings=tuple(warnings))

    def sample_mode(
        self, objective: Objective, mode: Draws, rng: np.random.Generator, options: SamplerOptions
    ) -> InferenceResult:
        """Return the draws of chains that start at `mode`, aligned to it and in canonical order."""
        if isinstance(options.cores, Executor):
            task_options = replace(options, chains=1, cores=1, progressbar=False)
            run_task = partial(self.sample_chains, objective, mode, options=task_options)
            map_chains = map_until_interrupted if options.keep_partial_draws else map_tasks
            tasks = map_chains(run_task, rng.spawn(options.chains), options.cores)
            chains = [chain for task in tasks for chain in task]
        else:
            chains = self.sample_chains(objective, mode, rng, options)
        chains = _truncate_chains(chains)
        draws = concatenate_draws([chain.draws for chain in chains])
        names = chains[0].sample_stats
        return InferenceResult(
            relabel_states(objective, draws, mode, options.cores),
            "posterior",
            options.method,
            len(chains),
            {name: np.array([chain.sample_stats[name] for chain in chains]) for name in names},
            interrupted=count_draws(draws) < options.chains * options.draws,
        )

    def _validate_options(self, objective: Objective, options: SamplerOptions) -> SamplerOptions:
        options = replace(
            options,
            draws=validate_count("draws", options.draws),
            chains=validate_count("chains", options.chains),
            tune=validate_count("tune", options.tune, minimum=self.min_tune),
        )
        draw_size = sum(parameter.value.size for parameter in objective.parameters.values())
        n_values = 4 * options.draws * options.chains * draw_size
        check_memory("keeping the draws", n_values, "reduce draws or chains")
        if not self.accepts_method_options:
            reject_method_options(options)
        return options


def _truncate_chains(chains: list[MCMCChain]) -> list[MCMCChain]:
    """Truncate or drop interrupted chains to the common length that keeps the most draws."""
    lengths = [count_draws(chain.draws) for chain in chains]
    length = max(lengths, key=lambda n: n * sum(other >= n for other in lengths), default=0)
    if length == 0:
        raise KeyboardInterrupt("interrupted before any draw was made")
    return [
        MCMCChain(select_draws(draws, slice(length)), select_draws(stats, slice(length)))
        for draws, stats in chains
        if count_draws(draws) >= length
    ]
