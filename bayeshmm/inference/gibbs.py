"""Blocked Gibbs sampling for conjugate models (Chib 1996).

A sweep samples the state path by forward filtering and backward sampling, and then each parameter
from its full conditional.
"""

import threading
from collections.abc import Callable, Iterator

import numpy as np

from bayeshmm import parallel
from bayeshmm.cancellation import INTERRUPTS, raise_if_cancelled
from bayeshmm.emissions import get_emission_name
from bayeshmm.inference.method import SamplerOptions
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.result import MCMCChain
from bayeshmm.inference.sampler import Sampler
from bayeshmm.parameters import (
    Draws,
    Parameter,
    concatenate_draws,
    count_draws,
    find_nonconjugate_parameters,
    resample_parameters,
    select_draws,
)

# The number of sweeps between updates of the progress bar.
_PROGRESS_INTERVAL = 50


class GibbsSampler(Sampler):
    """Blocked Gibbs sampling. Chains advance in batches, with one thread for each batch."""

    def check_model(self, objective: Objective) -> None:
        super().check_model(objective)
        model = objective.model
        for parameter in _iterate_nonconjugate_parameters(objective):
            component_name = type(model.chain.transition).__name__
            if parameter.name in model.emission.parameters:
                component_name = get_emission_name(model.emission)
            raise ValueError(
                f'method="gibbs" needs conjugate priors, and {parameter} is not conjugate to '
                f'{component_name}; use method="nuts"'
            )

    def sample_chains(
        self, objective: Objective, start: Draws, rng: np.random.Generator, options: SamplerOptions
    ) -> list[MCMCChain]:
        batches = parallel.split_batches(options.chains, objective.observations.trellis_size)
        generators, n_sweeps = rng.spawn(len(batches)), options.tune + options.draws
        # The threads append in place, so that the sweeps so far survive an interrupt.
        kept_sweeps: list[list[Draws]] = [[] for _ in batches]
        stop = threading.Event()

        def run_batch(index: int, advance: Callable[[int], None]) -> None:
            n_chains = batches[index].stop - batches[index].start
            draws = select_draws(start, np.zeros(n_chains, dtype=np.int64))
            for sweep_number in range(1, n_sweeps + 1):
                raise_if_cancelled()
                if stop.is_set():
                    return
                draws = run_sweep(objective, draws, generators[index])
                if sweep_number > options.tune:
                    kept_sweeps[index].append(draws)
                if sweep_number % _PROGRESS_INTERVAL == 0:
                    advance(_PROGRESS_INTERVAL * n_chains)

        total = options.chains * n_sweeps
        with parallel.show_progress("Gibbs sampling", total, options.progressbar) as advance:
            results = parallel.map_parallel(
                lambda index: run_batch(index, advance), range(len(batches)), options.cores, stop
            )
            try:
                list(results)
            except INTERRUPTS:
                if not options.keep_partial_draws:
                    raise
        return [chain for sweeps in kept_sweeps if sweeps for chain in _split_chains(sweeps)]


def run_sweep(objective: Objective, draws: Draws, rng: np.random.Generator) -> Draws:
    """Return the next state of each of the B chains in `draws`."""
    trellis = objective.build_trellis(draws)
    n_chains, n_steps, _ = trellis.log_emission.shape
    forward = trellis.forward()
    if forward.log_space_count:
        trellis.check_possible(forward.log_likelihood, objective.observations.data.describe_step)
    paths = forward.sample(rng.random((n_chains, 1, n_steps)))[:, 0]
    occupancy, counts = trellis.chain.count_transitions(paths)
    for component, statistics in objective.compute_statistics(draws, occupancy, counts, rng):
        draws = resample_parameters(component, objective.parameters, draws, statistics, rng)
    return draws


def is_conjugate(objective: Objective) -> bool:
    """Return whether Gibbs sampling can update every free parameter."""
    return not any(_iterate_nonconjugate_parameters(objective))


def _iterate_nonconjugate_parameters(objective: Objective) -> Iterator[Parameter]:
    """Yield the parameters without a Gibbs step, judging by the statistics of an arbitrary path."""
    point, data = objective.parameters.get_initial_values(), objective.observations.data
    chain_arrays = objective.model.build_chain_arrays(point, data)
    occupancy, counts = chain_arrays.count_transitions(np.zeros((1, data.n_steps), np.int64))
    for component, statistics in objective.compute_statistics(point, occupancy, counts):
        yield from find_nonconjugate_parameters(component, objective.parameters, point, statistics)


def _split_chains(sweeps: list[Draws]) -> list[MCMCChain]:
    """Convert the successive states of a batch of chains to one `MCMCChain` each."""
    interleaved, n_chains = concatenate_draws(sweeps), count_draws(sweeps[0])
    return [
        MCMCChain(select_draws(interleaved, slice(chain, None, n_chains)), {})
        for chain in range(n_chains)
    ]
