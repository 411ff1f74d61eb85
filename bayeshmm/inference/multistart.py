"""The multi-start search that every iterative method shares.

1. Candidate starts are pruned by successive halving (Jamieson and Talwalkar 2016): all run for a
   few iterations, and only the better ones continue.
2. Unless they agree, more starts follow, and then split-merge steps from the best (Ueda, Nakano,
   Ghahramani and Hinton 2000).
3. The best distinct runs are continued to convergence, and compared to find competing modes.

For long data, steps 1 and 2 use a subsample. Tolerances and gaps are in nats.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

import numpy as np

from bayeshmm import parallel
from bayeshmm.executors import map_tasks
from bayeshmm.inference.initialization import Initializer, InitialValues, build_initializer
from bayeshmm.inference.label_switching import align_probabilities, normalize_baseline
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.result import MultiStartResult, OptimizationRun
from bayeshmm.model import count_presample_steps
from bayeshmm.parameters import Draws, concatenate_draws, count_draws, select_draws
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import validate_count

# The signature of `Optimizer.maximize_objective`: objective, starts, max_iter and tolerance.
type LocalOptimizer = Callable[[Objective, Draws, int, float], list[OptimizationRun]]

_N_INITIAL_STARTS = 5
_N_ADDITIONAL_STARTS = 15
_N_SURVIVORS = 3
_TRIAL_ITERATIONS = 9
# Runs whose objectives differ by less than this have reached the same optimum.
_SAME_OPTIMUM_GAP = 0.05
# A run that is projected to end this far below the best is pruned.
_PRUNING_GAP = 15.0
# No additional starts are needed if most runs agree, and the states' mean squared probability
# exceeds this.
_MIN_STATE_CERTAINTY = 0.9
# The fraction of the way to the default initial value that a start on the boundary is moved.
_BOUNDARY_SHRINKAGE = 0.01
# A competing mode is within this gap of the best, and assigns at least this fraction of some
# state's steps differently.
_MAX_COMPETING_GAP = 3.0
_MIN_COMPETING_DISAGREEMENT = 0.1

# The size of a subsample is the larger of these.
_MIN_SUBSAMPLE_STEPS = 50_000
_MIN_SUBSAMPLE_STEPS_PER_STATE = 1000
_N_SUBSAMPLE_SEGMENTS = 20
# A step is novel if its best log density is this far below that of every step in the subsample.
_NOVELTY_GAP = 15.0


def run_multistart_search(
    objective: Objective,
    optimizer: LocalOptimizer,
    rng: np.random.Generator,
    *,
    n_starts: int | None = None,
    start_from: InitialValues | None = None,
    max_iter: int,
    tolerance: float,
    cores: parallel.Workers = None,
    full_objective: Objective | None = None,
) -> tuple[list[OptimizationRun], MultiStartResult]:
    """Return the runs that were continued to the end, best first, and a summary of the search.

    `tolerance` is in nats for each step of the data. The final runs use `full_objective`, which is
    `objective` (the default), the same in partitions, or one on data that it is a subsample of.
    """
    n_starts = None if n_starts is None else validate_count("n_starts", n_starts)
    full_objective = full_objective or objective
    scheduler = final_scheduler = _RunScheduler(objective, optimizer, max_iter, cores)
    if full_objective is not objective:  # its partitions already run in parallel
        final_scheduler = replace(scheduler, objective=full_objective, cores=1)
    tolerance *= full_objective.n_steps
    if start_from is None:
        candidates, n_tried, subsample = _find_candidates(scheduler, final_scheduler, n_starts, rng)
        candidates = [replace(r, draws=normalize_baseline(objective, r.draws)) for r in candidates]
        runs = final_scheduler.complete_best_runs(candidates, tolerance)
    else:
        start = start_from.align_to_model(objective)
        full_objective.check_possible(start)
        candidates, n_tried, subsample = _create_runs(start), 1, objective
        runs = [_optimize_given_start(final_scheduler, start, tolerance)]
    best = runs[0]
    n_degenerate = n_tried if best.is_degenerate else sum(run.is_degenerate for run in runs)
    # With observed states, runs with equal objectives are not just relabelings of each other.
    others = runs[1:] + (candidates if objective.model.parameters.states_are_observed else [])
    competing_modes = find_competing_modes(subsample, best, others, cores)
    gaps = tuple(best.value - run.value for run in competing_modes)
    return runs, MultiStartResult(best.converged, best.history, n_tried, n_degenerate, gaps)


def find_competing_modes(
    objective: Objective,
    best: OptimizationRun,
    runs: list[OptimizationRun],
    cores: parallel.Workers = None,
) -> list[OptimizationRun]:
    """Return the distinct optima in `runs` that are within `_MAX_COMPETING_GAP` of `best`."""
    close = [run for run in runs if run.converged and best.value - run.value < _MAX_COMPETING_GAP]
    if best.is_degenerate or not close:
        return []
    hidden_steps: slice | Booleans = slice(None)
    if objective.model.parameters.states_are_observed:
        hidden_steps = ~objective.observations.encoded.observed_mask

    def is_distinct(probabilities: Floats, reference: Floats) -> bool:
        aligned = align_probabilities(objective, probabilities, reference)[hidden_steps]
        return _measure_disagreement(aligned, reference[hidden_steps]) > _MIN_COMPETING_DISAGREEMENT

    all_probabilities = parallel.map_parallel(
        lambda run: objective.compute_state_probabilities(run.draws)[0], [best, *close], cores
    )
    references, modes = [next(all_probabilities)], []
    for run, probabilities in zip(close, all_probabilities, strict=True):
        if all(is_distinct(probabilities, reference) for reference in references):
            references.append(probabilities)
            modes.append(run)
    return modes


def _measure_disagreement(first: Floats, second: Floats) -> float:
    """Return the largest fraction of one state's steps on which two probability arrays differ."""
    difference, total = (np.einsum("t...->...", x) for x in (abs(first - second), first + second))
    return float((difference / (total + 2)).max())


def _rank_runs(runs: list[OptimizationRun]) -> list[OptimizationRun]:
    """Sort `runs` by decreasing objective, with the degenerate ones last."""
    return sorted(runs, key=lambda run: (run.is_degenerate, -run.value))


def _create_runs(starts: Draws) -> list[OptimizationRun]:
    """Return a run that has not been evaluated for each draw in `starts`."""
    indices = range(count_draws(starts))
    return [OptimizationRun(select_draws(starts, [index]), (-np.inf,)) for index in indices]


def _project_final_value(run: OptimizationRun) -> float:
    """Return an optimistic final objective: the current one plus four times the latest gains."""
    if run.converged:
        return run.value
    return run.value + 4 * (run.value - run.history[-min(len(run.history), 4)])


def _continue_runs(
    objective: Objective,
    optimizer: LocalOptimizer,
    n_iterations: int,
    max_iter: int,
    tolerance: float,
    runs: list[OptimizationRun],
) -> list[OptimizationRun]:
    """Continue one batch of runs. This is the task that an executor receives."""
    remaining = max_iter + 1 - max(len(run.history) for run in runs)
    starts = concatenate_draws([run.draws for run in runs])
    continuations = optimizer(objective, starts, min(n_iterations, remaining), tolerance)
    return [
        replace(continuation, history=run.history[:-1] + continuation.history)
        for run, continuation in zip(runs, continuations, strict=True)
    ]


@dataclass(frozen=True)
class _RunScheduler:
    """Allocates the iterations of `optimizer` to runs. Its methods return ranked runs."""

    objective: Objective
    optimizer: LocalOptimizer
    max_iter: int
    cores: parallel.Workers

    def advance_runs(
        self, runs: list[OptimizationRun], n_iterations: int, tolerance: float
    ) -> list[OptimizationRun]:
        """Continue each unfinished run for up to `n_iterations`."""
        active = [run for run in runs if not run.is_finished and len(run.history) <= self.max_iter]
        batches = parallel.split_batches(len(active), self.objective.observations.trellis_size)
        task = partial(
            _continue_runs, self.objective, self.optimizer, n_iterations, self.max_iter, tolerance
        )
        results = map_tasks(task, [active[batch] for batch in batches], self.cores)
        advanced = [run for result in results for run in result]
        return _rank_runs(advanced + [run for run in runs if run not in active])

    def run_successive_halving(
        self, initializer: Initializer, starts: Draws, min_survivors: int, best_value: float
    ) -> list[OptimizationRun]:
        """Run the initializer's rounds, also pruning the runs that cannot reach `best_value`."""
        runs = _create_runs(starts)
        pruned: list[OptimizationRun] = []
        for n_iterations, surviving_fraction in initializer.halving_rounds:
            runs = self.advance_runs(runs, n_iterations, initializer.halving_tolerance)
            valid = [run for run in runs if not run.is_degenerate]
            threshold = max([best_value, *(run.value for run in valid)]) - _PRUNING_GAP
            survivors = valid[: max(min_survivors, round(surviving_fraction * len(runs)))]
            survivors = [run for run in survivors if _project_final_value(run) >= threshold]
            pruned += [run for run in runs if run not in survivors]
            runs = survivors
        return _rank_runs(runs + pruned)

    def complete_best_runs(
        self, runs: list[OptimizationRun], tolerance: float
    ) -> list[OptimizationRun]:
        """Continue the best distinct runs to the end, and the next ones if all those degenerate."""
        finished = [run for run in runs if run.is_degenerate]
        pending = [run for run in runs if not run.is_degenerate]
        while pending and all(run.is_degenerate for run in finished):
            threshold = pending[0].value - _PRUNING_GAP
            selected = _select_distinct_runs(pending, threshold)
            pending = [run for run in pending if run not in selected]
            # A run that was selected only for its projection must first keep improving.
            on_trial = [run for run in selected if run.value < threshold]
            selected = [run for run in selected if run not in on_trial]
            for run in self.advance_runs(on_trial, _TRIAL_ITERATIONS, tolerance):
                passed = run.is_degenerate or _project_final_value(run) >= threshold
                (selected if passed else pending).append(run)
            resumed = [replace(run, converged=False) for run in selected]
            finished += self.advance_runs(resumed, self.max_iter, tolerance)
            pending = _rank_runs(pending)
        return _rank_runs(finished)


def _select_distinct_runs(runs: list[OptimizationRun], threshold: float) -> list[OptimizationRun]:
    """Return the best of the ranked `runs`, and distinct ones projected to reach `threshold`."""
    selected = runs[:1]
    for run in runs[1:]:
        is_distinct = selected[-1].value - run.value > _SAME_OPTIMUM_GAP
        if is_distinct and _project_final_value(run) >= threshold and len(selected) < _N_SURVIVORS:
            selected.append(run)
    return selected


def _has_consensus(objective: Objective, runs: list[OptimizationRun]) -> bool:
    """Return whether three of the ranked `runs` agree on an optimum with well separated states."""
    best = runs[0]
    n_agreeing = sum(run.converged and best.value - run.value < _SAME_OPTIMUM_GAP for run in runs)
    if best.is_degenerate or n_agreeing < 3:
        return False
    probabilities = objective.compute_state_probabilities(best.draws)
    return bool((probabilities**2).sum(axis=-1).mean() > _MIN_STATE_CERTAINTY)


def _search_starts(
    scheduler: _RunScheduler, n_starts: int | None, rng: np.random.Generator
) -> list[OptimizationRun]:
    """Return all runs after successive halving. Without `n_starts`, their number is adaptive."""
    objective = scheduler.objective
    initializer = build_initializer(objective, rng, scheduler.cores)
    run_halving = partial(scheduler.run_successive_halving, initializer)
    n_starts = n_starts or initializer.fixed_start_count
    starts = initializer.generate_starts(n_starts or _N_INITIAL_STARTS)
    objective.check_possible(select_draws(starts, [0]))
    runs = run_halving(starts, _N_SURVIVORS, -np.inf)
    if n_starts is not None:
        return runs
    if not (has_consensus := _has_consensus(objective, runs)):
        best_value = -np.inf if runs[0].is_degenerate else runs[0].value
        starts = initializer.generate_starts(_N_ADDITIONAL_STARTS)
        runs = _rank_runs(runs + run_halving(starts, _N_SURVIVORS, best_value))
    n_processes = objective.model.state_mapping.n_processes
    n_neighbors, remaining_failures = (3, 1) if has_consensus else (6, 2 + n_processes // 3)
    for _ in range(2 * objective.n_states * n_processes):
        best = runs[0]
        if best.is_degenerate:
            break
        if (neighbors := initializer.generate_neighbors(best.draws, n_neighbors)) is None:
            break
        runs = _rank_runs(runs + run_halving(neighbors, 2, best.value))
        if runs[0].value - best.value < 1:
            remaining_failures -= 1
        if not remaining_failures:
            break
    return runs


class _Candidates(NamedTuple):
    runs: list[OptimizationRun]  # to continue on the full data, best first
    n_starts: int
    subsample: Objective  # on which they were found


def _find_candidates(
    scheduler: _RunScheduler,
    final_scheduler: _RunScheduler,
    n_starts: int | None,
    rng: np.random.Generator,
) -> _Candidates:
    """Search a subsample, and search again if the full data has steps that are unlike it."""
    objective, full_objective = scheduler.objective, final_scheduler.objective
    subsample = subsample_objective(objective)
    runs = _search_starts(replace(scheduler, objective=subsample), n_starts, rng)
    if subsample is objective and full_objective.n_steps == objective.n_steps:
        return _Candidates(runs, len(runs), subsample)
    points = [smooth_estimate(subsample, runs[0].draws)]
    if subsample is not objective:
        full_objective.check_possible(points[0])
        if len(novel_steps := find_novel_steps(full_objective, subsample, points[0])):
            subsample = subsample_objective(objective, required_steps=novel_steps)
            second_runs = _search_starts(replace(scheduler, objective=subsample), n_starts, rng)
            points.append(smooth_estimate(subsample, second_runs[0].draws))
    candidates = _create_runs(concatenate_draws(points))
    if len(candidates) > 1:
        n_iterations, tolerance = Initializer.halving_rounds[0][0], Initializer.halving_tolerance
        candidates = final_scheduler.advance_runs(candidates, n_iterations, tolerance)
    return _Candidates(candidates, len(runs), subsample)


def _optimize_given_start(
    scheduler: _RunScheduler, start: Draws, tolerance: float
) -> OptimizationRun:
    """Optimize from `start`, and if it is on the boundary, which EM cannot leave, from inside."""
    objective = scheduler.objective
    run = scheduler.complete_best_runs(_create_runs(start), tolerance)[0]
    if not run.is_finished or np.isfinite(objective.parameters.unconstrain_draws(start)).all():
        return run
    interior = start | {
        p.name: start[p.name] + _BOUNDARY_SHRINKAGE * (p.value - start[p.name])
        for p in objective.parameters.free
    }
    interior_runs = _create_runs(objective.compute_derived(interior))
    interior_run = scheduler.complete_best_runs(interior_runs, tolerance)[0]
    is_better = run.is_degenerate or interior_run.value - run.value > _SAME_OPTIMUM_GAP
    return interior_run if is_better and not interior_run.is_degenerate else run


# Subsampling of long data


def subsample_objective(objective: Objective, required_steps: Integers | None = None) -> Objective:
    """Return the objective on evenly spaced sequences, or time segments if those are long.

    The subsample includes `required_steps`. If the data is short or cannot be subsampled,
    `objective` itself is returned.
    """
    data, model = objective.observations.data, objective.model
    target_size = max(_MIN_SUBSAMPLE_STEPS, _MIN_SUBSAMPLE_STEPS_PER_STATE * objective.n_states)
    if data.n_steps <= 2 * target_size:
        return objective
    segment_size, has_presample = (
        target_size // _N_SUBSAMPLE_SEGMENTS,
        count_presample_steps(model) > 0,
    )
    if data.lengths.max() <= segment_size:
        edges = data.bounds
    elif model.chain.support.all() and (model.chain.can_start_anywhere or not has_presample):
        edges = np.append(np.arange(0, data.n_steps, segment_size), data.n_steps)
    else:
        return objective
    n_segments = len(edges) - 1
    n_selected = n_segments * target_size // data.n_steps
    selected = np.linspace(0, n_segments - 1, n_selected).astype(np.int64)
    if required_steps is not None:
        selected = np.union1d(selected, np.searchsorted(edges, required_steps, side="right") - 1)
    lengths = edges[selected + 1] - edges[selected]
    steps = np.arange(lengths.sum()) + np.repeat(edges[selected + 1] - np.cumsum(lengths), lengths)
    # Segments of one sequence are joined, since only the first follows the initial distribution.
    bounds = np.unique(np.searchsorted(steps, data.bounds))
    if has_presample:  # but then the end of one segment would be read as the lags of the next
        bounds = np.union1d(bounds, np.flatnonzero(np.diff(steps) > 1) + 1)
    subsample = replace(objective, observations=objective.select_steps(steps, bounds))
    if subsample.observations.encoded.observed_mask.sum() < segment_size:
        return objective
    # A subsample that lacks some of the known states has more symmetries than the data.
    if not np.array_equal(subsample.symmetries.state_groups, objective.symmetries.state_groups):
        return objective
    return subsample


def smooth_estimate(subsample: Objective, point: Draws) -> Draws:
    """Take one EM step under smoothed priors, since the subsample may lack some symbols."""
    smoothed = subsample.smooth_priors()
    return smoothed.run_m_step(point, smoothed.run_e_step(point)[1])


def find_novel_steps(objective: Objective, subsample: Objective, point: Draws) -> Integers:
    """Return the steps that `point` fits far worse than the subsample, such as a rare state's."""

    def compute_best_log_density(partition: Objective) -> Floats:
        log_emission = partition.model.build_trellis(point, partition.observations).log_emission
        return reduce(np.maximum, log_emission[0].T)

    threshold = compute_best_log_density(subsample).min() - _NOVELTY_GAP

    def list_worst_steps(partition: Objective, first_step: int) -> list[tuple[float, int]]:
        log_density = compute_best_log_density(partition)
        steps = np.flatnonzero(log_density < threshold)
        steps = steps[np.argsort(log_density[steps])[:_N_SUBSAMPLE_SEGMENTS]]
        return list(zip(log_density[steps].tolist(), (first_step + steps).tolist(), strict=True))

    worst = sorted(chain.from_iterable(objective.map_partitions(point, list_worst_steps)))
    return np.array([step for _, step in worst[:_N_SUBSAMPLE_SEGMENTS]], dtype=np.int64)
