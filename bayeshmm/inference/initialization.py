"""Initial parameter values for a search: derived from the data, or taken from another fit."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from bayeshmm import parallel
from bayeshmm.emissions import AdditiveEffects, SeparableProcesses
from bayeshmm.inference import initial_paths
from bayeshmm.inference.objective import Objective, split_processes
from bayeshmm.model import ConjugateModel, Permutation, permute_labels
from bayeshmm.parameters import (
    Axes,
    AxisLabels,
    Draws,
    Parameter,
    Parameters,
    concatenate_draws,
    maximize_parameters,
    select_draws,
)
from bayeshmm.trellis.batch import Trellis
from bayeshmm.types import Floats, Integers

# The fraction of each step's weight that is spread over all states, so that every state can emit
# every symbol.
_INITIAL_SMOOTHING = 0.2
_NEIGHBOR_SMOOTHING = 0.03
# The penalty in nats for each step at which a trellis path deviates from the proposed path.
_MISMATCH_PENALTY = 1e3
# The initial probability that a factorial process keeps its state.
_FACTORIAL_PERSISTENCE = 0.9
# A change of this many times the noise is treated as a switch of some process.
_MIN_JUMP_TO_NOISE = 4.0

# Computes a (T,) or (T, processes) state path. It has its own generator, so any thread can run it.
type PathTask = Callable[[], Integers]


class Initializer(ABC):
    """A source of starts that are in the interior of the support and do not depend on units."""

    # The number of starts, if the search need not adapt it to the data.
    fixed_start_count: int | None = None
    # For each round of successive halving, its iterations and the fraction of runs that survive.
    halving_rounds: tuple[tuple[int, float], ...] = ((3, 0.5), (9, 0.4), (30, 1.0))
    # The gain in nats that counts as convergence in those rounds.
    halving_tolerance = 0.005

    def __init__(
        self, objective: Objective, rng: np.random.Generator, cores: parallel.Workers = None
    ) -> None:
        self._objective, self._rng, self._cores = objective.smooth_priors(), rng, cores
        self._start_count = 0

    @abstractmethod
    def generate_starts(self, n_starts: int) -> Draws:
        """Return the next `n_starts` starts that are derived from the data alone."""

    @abstractmethod
    def generate_neighbors(self, point: Draws, n_starts: int) -> Draws | None:
        """Return about `n_starts` rearrangements of the optimum `point`, or None if it has none."""


def build_initializer(
    objective: Objective, rng: np.random.Generator, cores: parallel.Workers = 1
) -> Initializer:
    """Return the initializer for the objective's kind of model."""
    model = objective.model
    if isinstance(model, ConjugateModel):
        return _ConjugateInitializer(objective, rng, cores)
    if isinstance(model.emission, AdditiveEffects):
        return _FactorialInitializer(objective, rng, cores)
    if isinstance(model.emission, SeparableProcesses):
        return _CoupledInitializer(objective, rng, cores)
    return _ClusteringInitializer(objective, rng, cores)


def _sample_nonexchangeable_pairs(
    groups: Integers, max_count: int, rng: np.random.Generator
) -> Iterable[Integers]:
    """Return up to `max_count` random pairs of labels from different groups."""
    pairs = [(i, j) for i, j in combinations(range(len(groups)), 2) if groups[i] != groups[j]]
    return rng.permutation(pairs)[:max_count] if pairs else ()


class _ClusteringInitializer(Initializer):
    """Proposes state paths, and turns each into parameters by an M step."""

    @cached_property
    def _features(self) -> Floats:
        emission, encoded = self._objective.model.emission, self._objective.observations.encoded
        return initial_paths.standardize_features(emission.compute_features(encoded))

    @cached_property
    def _is_left_to_right(self) -> bool:
        return self._objective.n_states > 1 and self._objective.model.chain.is_left_to_right

    @cached_property
    def _feature_transforms(self) -> Iterator[initial_paths.FeatureTransform]:
        objective = self._objective
        return initial_paths.iterate_feature_transforms(objective.n_steps, objective.n_states)

    def generate_starts(self, n_starts: int) -> Draws:
        tasks = [self.create_path_task() for _ in range(n_starts)]
        return self._run_path_tasks(tasks, _INITIAL_SMOOTHING)

    def generate_neighbors(self, point: Draws, n_starts: int) -> Draws | None:
        """Swap states that are not exchangeable, and take split-merge steps."""
        objective, n_states = self._objective, self._objective.n_states
        if (
            self._is_left_to_right
            or n_states < 2
            or objective.observations.known_states is not None
        ):
            return None
        probabilities, paths = objective.compute_state_probabilities(point)[0], []
        (groups,) = objective.symmetries.state_groups
        for pair in _sample_nonexchangeable_pairs(groups, n_starts, self._rng):
            swap = np.arange(n_states)
            swap[pair] = pair[::-1]
            paths.append(swap[probabilities.argmax(axis=1)])
        if n_states > 2:
            split_merge_paths = initial_paths.iterate_split_merge_paths(
                self._features, probabilities, self._compute_log_emission(point), self._rng
            )
            paths += islice(split_merge_paths, n_starts)
        return self._fit_neighbor_paths(paths) if paths else None

    def create_path_task(self) -> PathTask:
        """Return the task that computes the next path, by clustering or by segmentation."""
        n_states, known = self._objective.n_states, self._objective.observations.known_states
        bounds, features = self._objective.observations.data.bounds, self._features
        index, transform = self._start_count, next(self._feature_transforms)
        rng = np.random.default_rng(self._rng.integers(2**63))
        self._start_count += 1
        # A segmentation ends in the last state, so it agrees with known states that say only that.
        if (self._is_left_to_right and index % 4 != 3) and (
            known is None
            or np.array_equal(known, initial_paths.label_final_steps(bounds, n_states))
        ):
            return partial(
                initial_paths.build_segmented_path, bounds, n_states, rng if index else None
            )

        def cluster_steps() -> Integers:
            clusters = initial_paths.cluster_points(transform(features, bounds), n_states, rng)
            return self._assign_states(clusters, index, rng)

        return cluster_steps

    def _compute_log_emission(self, point: Draws) -> Floats:
        """Return the (T, K) log density of each step under each state's best trellis state."""
        log_emission = self._objective.build_trellis(point).log_emission[0]
        return self._objective.model.state_mapping.max_by_state(log_emission)

    def _assign_states(self, clusters: Integers, index: int, rng: np.random.Generator) -> Integers:
        """Map the (T,) `clusters` of start number `index` to states, if their order matters."""
        objective = self._objective
        if not objective.symmetries.has_nonexchangeable_states:
            return clusters
        from scipy.optimize import linear_sum_assignment

        n, known = objective.n_states, objective.observations.known_states
        scores: np.ndarray  # (cluster, state)
        if known is not None:
            scores = np.bincount(clusters * (n + 1) + known + 1, minlength=n * (n + 1))
            scores = scores.reshape(n, -1)[:, 1:]
        elif self._is_left_to_right:
            step_sums = np.bincount(clusters, np.arange(len(clusters)), n)
            mean_steps = np.nan_to_num(step_sums / np.bincount(clusters, minlength=n))
            scores = np.outer(mean_steps, np.arange(n))
        elif index % 3 == 2:
            scores = rng.random((n, n))
        else:
            prior_center = objective.parameters.get_initial_values()
            log_emission = np.maximum(self._compute_log_emission(prior_center), -1e6)
            scores = np.eye(n)[clusters].T @ (
                log_emission - log_emission.max(axis=1, keepdims=True)
            )
        # Ties keep the order of the clusters, which is that of the first feature.
        path = linear_sum_assignment(scores + 1e-6 * np.eye(n), maximize=True)[1][clusters]
        return np.asarray(path if known is None else np.where(known >= 0, known, path))

    def _fit_neighbor_paths(self, paths: Iterable[Integers]) -> Draws:
        return self._run_path_tasks([partial(np.asarray, p) for p in paths], _NEIGHBOR_SMOOTHING)

    def _run_path_tasks(self, tasks: list[PathTask], smoothing: float) -> Draws:
        """Return one start for each task, working in batches on threads."""

        def run_batch(batch: slice) -> Draws:
            return self._fit_paths(np.array([task() for task in tasks[batch]]), smoothing)

        batches = parallel.split_batches(len(tasks), self._objective.observations.trellis_size)
        return concatenate_draws(list(parallel.map_parallel(run_batch, batches, self._cores)))

    def _fit_paths(self, paths: Integers, smoothing: float) -> Draws:
        """Return the parameters after M steps that treat each of the B `paths` as known."""
        objective, model = self._objective, self._objective.model
        draws = defaults = objective.parameters.get_initial_values(len(paths))
        chain_arrays = model.build_chain_arrays(draws, objective.observations.data)
        if not model.state_mapping.is_identity:
            # Take the most probable of the trellis paths that deviate least from each path.
            matches = model.state_mapping.build_known_state_mask(paths)
            paths = (
                Trellis(chain_arrays, np.where(matches, 0.0, -_MISMATCH_PENALTY)).viterbi().paths
            )
        occupancy, counts = chain_arrays.count_transitions(paths)
        if any(variable.kind == "symbol" for variable in model.variables):
            occupancy += smoothing * (1 / chain_arrays.n_states - occupancy)
        # Every allowed transition gets a pseudocount, since EM is slow to increase a small one.
        pseudocount = min(1.0, 4 / objective.n_states) / counts.shape[1]
        counts = (counts + pseudocount) * (chain_arrays.weights > 0)
        # Two passes, because the first updates each parameter given the defaults of the others.
        for _ in range(2):
            statistics = objective.compute_statistics(draws, occupancy, counts)
            draws = objective.run_m_step(draws, statistics)
        # One proposed first state for each sequence is too little for the initial distribution.
        initial = {name: defaults[name] for name in model.chain.initial.parameters}
        return objective.compute_derived(draws | initial)


class _ConjugateInitializer(_ClusteringInitializer):
    """Draws starts from the closed-form posterior given the fully observed transitions."""

    fixed_start_count = 8
    # If many states are missing, the first few iterations do not predict the final objective.
    halving_rounds = ((200, 1.0),)
    halving_tolerance = 1e-3

    def generate_starts(self, n_starts: int) -> Draws:
        model = self._objective.model
        assert isinstance(model, ConjugateModel)
        return model.sample_initial_values(self._objective.observations, n_starts, self._rng)


class _CoupledInitializer(_ClusteringInitializer):
    """Proposes each process's path from its own column, as for a single chain."""

    def __init__(
        self, objective: Objective, rng: np.random.Generator, cores: parallel.Workers = None
    ) -> None:
        super().__init__(objective, rng, cores)
        self._initializers = [_ClusteringInitializer(x, rng) for x in split_processes(objective)]

    def create_path_task(self) -> PathTask:
        tasks = [initializer.create_path_task() for initializer in self._initializers]
        return lambda: np.column_stack([task() for task in tasks])

    def generate_neighbors(self, point: Draws, n_starts: int) -> Draws | None:
        """Keep the paths of all processes but one, which gets a new proposal."""
        decoded = self._objective.compute_state_probabilities(point).argmax(axis=-1)
        paths = np.repeat(decoded, n_starts, axis=0)
        processes = np.resize(self._rng.permutation(len(self._initializers)), n_starts)
        for path, process in zip(paths, processes, strict=True):
            path[:, process] = self._initializers[process].create_path_task()()
        return self._fit_neighbor_paths(paths)


class _FactorialInitializer(Initializer):
    """Proposes additive effects from the jumps of the series.

    M processes mostly switch one at a time, so a jump is one effect. Clustering the values would
    fail, since there are K^M levels and few of them occur.
    """

    def __init__(
        self, objective: Objective, rng: np.random.Generator, cores: parallel.Workers = None
    ) -> None:
        super().__init__(objective, rng, cores)
        values = objective.observations.encoded.values[:, 0]
        self._values = values[~np.isnan(values)]
        self._changes = np.nan_to_num(np.diff(values))
        self._changes[objective.observations.data.bounds[1:-1] - 1] = 0.0
        sizes = abs(self._changes[self._changes != 0])
        # The lower quartile of |x - y| is 0.45 for independent standard normal x and y.
        self._noise = np.quantile(sizes, 0.25) / 0.45 if len(sizes) else 1.0
        self._jumps = sizes[sizes > _MIN_JUMP_TO_NOISE * self._noise]

    def generate_starts(self, n_starts: int) -> Draws:
        starts = [self._build_start(self._propose_effects()) for _ in range(n_starts)]
        if (known_states := self._objective.observations.known_states) is not None:
            starts[::2] = [self._fit_known_steps(start, known_states) for start in starts[::2]]
        return concatenate_draws(starts)

    def generate_neighbors(self, point: Draws, n_starts: int) -> Draws | None:
        """Reassign effects to poorly explained jumps, and swap non-exchangeable processes."""
        groups = self._objective.symmetries.process_groups
        # With more processes, there are more ways to assign a jump to the wrong one.
        n_starts *= 1 + len(groups) // 6
        starts = list(self._reassign_jumps(point, n_starts)) if len(self._changes) else []
        for pair in _sample_nonexchangeable_pairs(groups, n_starts, self._rng):
            effects = point["effect"][0].copy()
            effects[pair] = effects[pair[::-1]]
            starts.append(self._build_start(effects))
        return concatenate_draws(starts) if starts else None

    def _propose_effects(self) -> Floats:
        """Return the next (M, K - 1) effects: the prior's, clusters of jumps, or random ones."""
        rng, default = self._rng, self._objective.parameters["effect"].value
        index, n_effects = self._start_count, default.size
        self._start_count += 1
        if index == 0 and default.std() > 0:
            return default
        if len(self._jumps) >= 2 * n_effects and index % 4 != 3:
            # Extra clusters absorb the jumps of two processes that switch together.
            n_clusters = min(n_effects + (index % 4) * (n_effects + 1) // 2, len(self._jumps) // 2)
            points = self._jumps[:, None] ** (1, 0.5)[index // 4 % 2]
            clusters = initial_paths.cluster_points(points, n_clusters, rng)
            by_size = np.argsort(-np.bincount(clusters, minlength=n_clusters), kind="stable")
            sizes = np.array([np.median(self._jumps[clusters == c]) for c in by_size[:n_effects]])
            sizes = np.sort(rng.permutation(sizes).reshape(default.shape), axis=1)
        else:
            sizes = np.cumsum(rng.gamma(2.0, size=default.shape), axis=1)
            sizes *= (np.ptp(np.quantile(self._values, [0.02, 0.98])) or 1.0) / sizes[:, -1].sum()
        # If the priors distinguish the processes, the sizes take the order of their centers.
        jitter = 1e-9 * self._noise * rng.random(len(default))
        ranks = np.argsort(np.argsort(abs(default[:, -1]) + jitter))
        return np.asarray(sizes[np.argsort(sizes[:, -1])][ranks] * np.where(default < 0, -1, 1))

    def _build_start(self, effects: Floats, baselines: Iterable[float] = ()) -> Draws:
        """Return a start with `effects`, and the best of `baselines` and three from the data."""
        objective, sigma = self._objective, 1.5 * self._noise
        levels = np.pad(effects, ((0, 0), (1, 0)))
        low, high = np.quantile(self._values, [0.01, 0.99])
        means = [
            *baselines,
            low + sigma - levels.min(axis=1).sum(),
            self._values.mean() - levels.mean(axis=1).sum(),
            high - sigma - levels.max(axis=1).sum(),
        ]
        rows, persistence = objective.parameters["transition"].value, _FACTORIAL_PERSISTENCE
        rows = (1 - persistence) * rows + persistence * np.eye(objective.n_states) * (rows > 0)
        proposals = {
            "mu": np.array(means),
            "effect": effects,
            "sigma": np.array(sigma),
            "transition": rows / rows.sum(axis=-1, keepdims=True),
        }
        draws = objective.parameters.get_initial_values(len(means))
        with np.errstate(all="ignore"):
            for parameter in objective.parameters.free:
                if (name := parameter.name) in proposals:
                    draws[name] = _merge_valid_entries(parameter, proposals[name], draws[name])
            draws = objective.compute_derived(draws)
            starts = [select_draws(draws, [index]) for index in range(len(means))]
            values = [objective.compute_value(start)[0] for start in starts]
        return starts[np.argmax(np.nan_to_num(values, nan=-np.inf))]

    def _fit_known_steps(self, start: Draws, known_states: Integers) -> Draws:
        """Return `start` with the emission fitted to the steps that have known states."""
        objective, emission = self._objective, self._objective.model.emission
        mask = objective.model.state_mapping.build_known_state_mask(known_states)
        mask = mask & (known_states >= 0).any(axis=1, keepdims=True)
        weights = (mask / np.maximum(mask.sum(axis=1, keepdims=True), 1))[None]
        statistics = emission.compute_statistics(start, objective.observations.encoded, weights)
        return maximize_parameters(emission, objective.parameters, start, statistics)

    def _reassign_jumps(self, point: Draws, n_starts: int) -> Iterator[Draws]:
        """Yield starts in which a little-used process takes the size of a poorly explained jump.

        The usual local optimum has sums or differences of the true effects, so that several
        processes must switch together to explain one jump.
        """
        objective, rng = self._objective, self._rng
        assert isinstance(objective.model.emission, AdditiveEffects)
        levels = objective.model.emission.get_effects(point)[0]
        n_processes, n_states = levels.shape
        trellis_path = objective.build_trellis(point).viterbi().paths[0]
        path = objective.model.state_mapping.map_paths(trellis_path)
        switched = np.diff(path, axis=0) != 0
        n_switched = switched.sum(axis=1)
        residuals = self._changes - np.diff(levels[np.arange(n_processes), path].sum(axis=1))
        misfit = np.minimum(abs(residuals) / (_MIN_JUMP_TO_NOISE * self._noise), 1.0)
        step_weights = ((n_switched > 1) + misfit**8 + 1e-9) * (self._changes != 0) + 1e-300
        n_single_switches = switched[n_switched == 1].sum(axis=0)
        signal_to_noise = np.minimum(np.ptp(levels, axis=1) / self._noise, 2.0)
        usefulness = (n_single_switches + 1.0) * signal_to_noise + 1e-9
        if not objective.symmetries.has_nonexchangeable_states:
            levels = np.sort(levels, axis=1)
        baseline = point["mu"][0] + levels[:, 0].sum()
        for step in rng.choice(len(step_weights), n_starts, p=step_weights / step_weights.sum()):
            weights = usefulness**-2.0 * (switched[step] + 0.1 if n_switched[step] > 1 else 1.0)
            entry = rng.choice(n_processes, p=weights / weights.sum()), rng.integers(n_states - 1)
            effects = levels[:, 1:] - levels[:, :1]
            old = effects[entry]
            effects[entry] = new = np.copysign(self._changes[step], old)
            # Many processes are rarely all off, so the optimum locates the baseline best.
            shifts = np.array([0.0, old, old - new, -new, *effects.ravel(), *-effects.ravel()])
            yield self._build_start(effects, baseline + shifts)


def _merge_valid_entries(parameter: Parameter, proposal: Floats, default: Floats) -> Floats:
    """Return `proposal` where it is in the interior of the support, and `default` elsewhere."""
    proposal = np.broadcast_to(proposal, default.shape)
    is_valid = np.isfinite(parameter.constraint.unconstrain_value(proposal))
    if is_valid.size == proposal.size:
        return np.where(is_valid.reshape(proposal.shape), proposal, default)
    return np.where(is_valid.all(), proposal, default)


class InitialValues(NamedTuple):
    """The argument `start_from`: another fit's point, and the parameters that label its axes."""

    point: Draws
    parameters: Parameters

    def align_to_model(self, objective: Objective) -> Draws:
        """Return the point with the model's fixed values, and its label order along every axis."""
        for parameter in objective.parameters.free:
            name, expected_shape = parameter.name, parameter.value.shape
            if name not in self.parameters:
                raise ValueError(f"start_from has no parameter {name!r}")
            if (shape := self.point[name].shape[1:]) != expected_shape:
                raise ValueError(f"{name} in start_from has shape {shape}, not {expected_shape}")
        point, parameters = self._convert_baseline(objective)
        start = objective.parameters.get_initial_values()
        for parameter in objective.parameters.free:
            name = parameter.name
            value = _reorder_axes(point[name][0], parameters[name].axes, parameter.axes)
            parameter.constraint.check_value(f"{name} in start_from", value)
            start[name] = value[None]
        return objective.compute_derived(start)

    def _convert_baseline(self, objective: Objective) -> InitialValues:
        """Express additive effects relative to the model's first state, if that is another one."""
        model, states = objective.model, objective.model.states
        source_states = self.parameters.coords.get("to_state", ())
        is_reordered = states != source_states and set(states) == set(source_states)
        if not is_reordered or not isinstance(model.emission, AdditiveEffects):
            return self
        if (parameters := model.emission.relabel_effects(self.parameters, states)) is None:
            return self
        order = np.take(
            _match_labels("state", source_states, states), objective.symmetries.identity.states
        )
        point = permute_labels(model, self.point, Permutation.from_states(order))
        return InitialValues(point, parameters)


def _reorder_axes(values: Floats, source: Axes, target: Axes) -> Floats:
    """Reorder the dimensions and labels of `values` from `source` to `target`."""
    if set(source) == set(target):
        values = values.transpose([list(source).index(dim) for dim in target])
    for axis, (dim, labels) in enumerate(target.items()):
        values = values.take(_match_labels(dim, source.get(dim, ()), labels), axis)
    return np.array(values, order="C")


def _match_labels(dim: str, source: AxisLabels, target: AxisLabels) -> list[int]:
    """Return each `target` label's index in `source`. Unrelated labels are matched by position."""
    source_indices, identity = (
        {label: i for i, label in enumerate(source)},
        list(range(len(target))),
    )
    if set(source) == set(target):
        return [source_indices[label] for label in target]
    if tuple(identity) not in (source, target):
        for index, label in enumerate(target):
            if source_indices.get(label, index) != index:
                raise ValueError(
                    f"start_from has the {dim} labels {list(source)}, and this model "
                    f"{list(target)}: they differ, and matching by position would misplace "
                    f"{label!r}"
                )
    return identity
