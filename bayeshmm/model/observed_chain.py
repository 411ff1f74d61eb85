"""`ObservedChainModel`: the model behind `MarkovChain`, whose states are the observations.

The likelihood is conditional on the first `order` steps of each sequence, the *leading steps*. An
observed leading step has probability 1, and a missing one follows the initial distribution. B is
the number of parameter draws, K of states and S of sequences.
"""

from collections.abc import Hashable, Iterable, Mapping
from copy import replace
from functools import cached_property
from typing import TYPE_CHECKING, Self, final
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm import parallel
from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.times import Spacing
from bayeshmm.data.values import format_values
from bayeshmm.emissions import (
    IdentityEmission,
    ObservedStates,
    StateCodes,
    copy_compactly,
    encode_states,
)
from bayeshmm.model.declared import DeclaredModel
from bayeshmm.model.observed_chain_counts import (
    TransitionCounts,
    compute_count_log_evidence,
    compute_count_log_likelihood,
    compute_dirichlet_mode,
    compute_log_mean,
    concatenate_segments,
    update_dirichlet_priors,
)
from bayeshmm.model.optional_protocols import (
    ConditionalLikelihoodModel,
    ConjugateModel,
    CountScoredModel,
    SelfCheckingModel,
)
from bayeshmm.model.protocol import Observations
from bayeshmm.parameters import (
    STATE_NODE,
    AxisLabels,
    DependencyEdge,
    DependencyNode,
    Draws,
    Parameters,
    SettingLike,
    compute_derived,
    count_draws,
    priors,
    select_draws,
)
from bayeshmm.transitions import (
    DirichletRows,
    LatentChain,
    Transition,
    align_state_vector,
    build_dirichlet_rows,
    build_observed_rows,
    check_history_count,
    count_declared_states,
    get_declared_states,
    is_declared_left_to_right,
    parse_states,
)
from bayeshmm.trellis.batch import ONE_MATRIX, ChainArrays, Trellis
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_count

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

    from bayeshmm.model.pymc_model import ObservedVariableInputs

# A history with fewer expected transitions out of it is reported as never left.
_MIN_EXPECTED_TRANSITIONS = 0.01
# One more than `format_values` prints, so that it marks the list as truncated.
_MAX_LISTED_HISTORIES = 13

# One fit calls several methods that need the counts, and counting dominates its run time.
_COUNTS_CACHE: WeakKeyDictionary[Observations, TransitionCounts] = WeakKeyDictionary()


@final
class ObservedChainModel(
    DeclaredModel, ConjugateModel, CountScoredModel, ConditionalLikelihoodModel, SelfCheckingModel
):
    """A Markov chain with observed states. The constructor's arguments are `MarkovChain`'s.

    `states` is empty until `resolve` infers it, unless the arguments declare it.
    """

    order: int
    # Whether first states are part of the likelihood, which estimating `initial` requires.
    scores_first_step: bool

    def __init__(
        self,
        states: int | Iterable[Hashable] | None = None,
        *,
        transition: DirichletRows | ArrayLike = DirichletRows(),  # noqa: B008 (immutable)
        order: int = 1,
        initial: "str | ArrayLike | TensorVariable | None" = None,
        by: Hashable = None,
        time: Hashable = None,
        spacing: Spacing = None,
    ) -> None:
        rows = _build_rows(transition, order)
        names = get_declared_states(rows) if states is None else parse_states(states)
        if initial is None and is_declared_left_to_right(rows):
            initial = "uniform"  # otherwise a missing leading step could make the data impossible
        chain = LatentChain(names, rows, align_state_vector("initial", initial, names))
        declaration = chain.initial.declaration
        is_fixed = declaration is None or isinstance(declaration, np.ndarray)
        scores_first_step = not is_fixed and declaration != "uniform"
        if scores_first_step and rows.order != 1:
            raise ValueError(f'at order {rows.order}, initial must be "uniform" or a vector')
        self._initialize(chain, IdentityEmission(), by=by, time=time, spacing=spacing)
        self.__dict__.update(order=rows.order, scores_first_step=scores_first_step)
        if known_states := names or tuple(range(count_declared_states(rows) or 0)):
            LatentChain(known_states, rows, declaration).validate_declaration()

    # Declaration

    @property
    def rows(self) -> DirichletRows:
        """The transition component."""
        assert isinstance(self.chain.transition, DirichletRows)
        return self.chain.transition

    @cached_property
    def parameters(self) -> Parameters:
        parameters = Parameters(self.chain.parameters)
        parameters.states_are_observed = True
        return parameters

    def resolve(self, data: DataLike = None) -> Self:
        """Return the model with frozen states: the declared ones, or the symbols of `data`."""
        states = self.states or infer_states(
            None if data is None else self.read_data(data), count_declared_states(self.rows)
        )
        chain = LatentChain(states, self.rows, self.chain.initial.declaration)
        symbols = self.variables[0].symbols or states
        emission = self.emission.resolve_priors(None, {"state": symbols})
        return replace(self, chain=chain.resolve_priors(None), emission=emission)

    def resolve_with(self, states: AxisLabels, initial: Floats | None) -> Self:
        """Return the resolved model, on `states` unless it has its own, with `initial` if given."""
        chain = LatentChain(
            self.states or states,
            self.rows,
            self.chain.initial.declaration if initial is None else initial,
        )
        scores_first_step = self.scores_first_step and initial is None
        return replace(self, chain=chain, scores_first_step=scores_first_step).resolve()

    def fix_parameters(self, values: Mapping[str, object]) -> Self:
        initial_name = self.chain.initial.parameter_name
        without_initial = {name: value for name, value in values.items() if name != initial_name}
        model = super().fix_parameters(without_initial)
        states = self.states or get_declared_states(model.rows)
        initial: SettingLike = self.chain.initial.declaration
        if initial_name in values:
            initial = align_state_vector(initial_name, values[initial_name], states)
        chain = LatentChain(states, model.rows, initial)
        if self.order == 0:  # `Fit.params` includes `initial`, but it only repeats `transition`
            chain = LatentChain(states, model.rows)
        scores_first_step = self.scores_first_step and initial_name not in values
        return replace(model, chain=chain, scores_first_step=scores_first_step)

    def format_lines(self) -> list[str]:
        if self.states:
            return super().format_lines()
        options = {
            "initial": self.chain.initial.declaration,
            "by": self.by,
            "time": self.time,
            "spacing": self.spacing,
        }
        return [
            f"transition ~ {self.rows}",
            *(f"{name} = {value}" for name, value in options.items() if value is not None),
        ]

    def get_dependencies(self) -> list[DependencyEdge]:
        state = DependencyNode(STATE_NODE.name, "observed")
        return [DependencyEdge(state, state, lag) for lag in range(1, self.order + 1)]

    # Data

    def _prepare_data(self, data: DataLike, known_states: DataLike) -> tuple[Self, Observations]:
        sequences = copy_compactly(self.read_data(data))
        state_column = sequences
        if isinstance(known_states, str):
            state_column = sequences.select_columns(
                name for name in sequences.columns if name != known_states
            )
        model = self.resolve(state_column)
        return model, model.encode_data(sequences, known_states)

    def encode_sequences(
        self, data: Sequences, known_states: Integers | None = None
    ) -> Observations:
        observations = super().encode_sequences(data, known_states)
        if known_states is None:
            return observations
        codes = _get_state_codes(replace(observations, known_states=None))
        for step in np.flatnonzero((codes >= 0) & (known_states >= 0) & (codes != known_states)):
            raise ValueError(
                f"known_states is {self.states[known_states[step]]!r} at "
                f"{data.describe_step(int(step))}, but the data has {self.states[codes[step]]!r}"
            )
        return observations

    def count_transitions(
        self, observations: Observations, given: int | None = None
    ) -> TransitionCounts:
        """Return the counts of the steps after the first `given`, by default `order`."""
        if given is None and (cached := _COUNTS_CACHE.get(observations)) is not None:
            return cached
        if given is not None and validate_count("given", given, 0) < self.order:
            raise ValueError(f"given is {given}, but must be at least the order, {self.order}")
        counts = TransitionCounts.from_codes(
            _get_state_codes(observations),
            observations.data.bounds,
            len(self.states),
            self.order,
            self.order if given is None else int(given),
            count_initial=self.scores_first_step and given is None,
        )
        if given is None:
            _COUNTS_CACHE[observations] = counts
        return counts

    def _count_continuation(
        self, observations: Observations, past: Observations, predecessors: Integers
    ) -> TransitionCounts | None:
        """Return the counts of sequences that continue `past`, if its final steps are observed."""
        starts, ends = past.data.bounds[predecessors], past.data.bounds[predecessors + 1]
        if (ends - starts < self.order).any():
            return None
        histories = concatenate_segments(_get_state_codes(past), ends - self.order, ends)[0]
        if (histories < 0).any():
            return None
        bounds = observations.data.bounds
        insertion_points = np.repeat(bounds[:-1], self.order)
        codes = np.insert(_get_state_codes(observations), insertion_points, histories)
        bounds = bounds + self.order * np.arange(len(bounds))
        return TransitionCounts.from_codes(codes, bounds, len(self.states), self.order, self.order)

    # Trellis and PyMC model

    @property
    def n_leading_steps(self) -> int:
        return self.order

    def build_trellis(self, draws: Draws, observations: Observations) -> Trellis:
        codes, bounds = _get_state_codes(observations), observations.data.bounds
        return self._build_code_trellis(draws, codes, bounds, self.scores_first_step)

    def build_segment_trellis(self, draws: Draws, codes: StateCodes, segments: Integers) -> Trellis:
        """Return a trellis with one sequence for each of the (G, 2) `segments` of `codes`."""
        codes, bounds = concatenate_segments(codes, segments[:, 0], segments[:, 1])
        return self._build_code_trellis(draws, codes, bounds, scores_first_step=False)

    def _build_code_trellis(
        self, draws: Draws, codes: StateCodes, bounds: Integers, scores_first_step: bool
    ) -> Trellis:
        check_history_count(len(self.states), self.order)
        chain = self.build_chain_arrays(draws, Sequences((), (), bounds))
        if self.order and not scores_first_step:
            initial = self.chain.initial.get_probabilities(draws)
            chain = _condition_on_leading_steps(chain, self.order, codes, initial)
        log_emission = self.emission.compute_log_density(draws, ObservedStates(codes))
        return Trellis(chain, self.state_mapping.expand_to_trellis(log_emission))

    def continue_leading_steps(self, chain: ChainArrays, log_filtered: Floats) -> ChainArrays:
        histories = log_filtered.reshape(len(log_filtered), 1, len(self.states), -1, 1)
        next_state = self.state_mapping.sum_by_state(chain.initial)[:, :, None]
        initial = np.exp(histories).sum(axis=2) * next_state
        return replace(chain, initial=initial.reshape(log_filtered.shape))

    def _build_observed_inputs(
        self,
        observations: Observations,
        parameters: Parameters,
        tensors: "dict[str, TensorVariable]",
    ) -> "ObservedVariableInputs":
        """Return the inputs of `y`, which starts at the last leading step of each sequence."""
        import pymc as pm
        import pytensor.tensor as pt

        from bayeshmm.model.pymc_model import ObservedVariableInputs

        codes, bounds = _get_state_codes(observations), observations.data.bounds
        history_length = max(self.order, 1)
        is_long_enough = np.diff(bounds) >= history_length
        if not is_long_enough.any():
            raise ValueError(
                f"no sequence has the {history_length} leading steps that order {self.order} needs"
            )
        starts, ends = bounds[:-1][is_long_enough], bounds[1:][is_long_enough]
        values, bounds = concatenate_segments(codes, starts + history_length - 1, ends)
        leading = None
        if self.order and not self.scores_first_step:
            histories = np.ones((len(starts), 1))
            initial = self.chain.initial.get_parameter(parameters).value[None]
            for offset in range(self.order):
                step = _compute_leading_probabilities(codes[starts + offset], initial)[0]
                histories = (histories[:, :, None] * step[:, None]).reshape(len(starts), -1)
            leading = pm.Data("leading", histories, shape=(None, histories.shape[1]))
        lengths = pm.Data("lengths", np.diff(bounds))
        chain = self.chain.build_tensors(tensors, observations.data, lengths)
        return ObservedVariableInputs(
            chain if leading is None else chain._replace(initial=leading),
            [pm.Categorical.dist(pt.constant(self.state_mapping.membership))],
            lengths,
            np.where(values < 0, np.nan, values),
        )

    # Likelihood from counts

    def score_first_states(self, draws: Draws, counts: TransitionCounts) -> Floats:
        """Return the (B,) log-likelihoods of the counted first states alone."""
        initial = self.chain.initial.get_probabilities(draws)
        return compute_count_log_likelihood(initial, counts.initial)

    def score_segments(self, draws: Draws, counts: TransitionCounts) -> Floats:
        """Return the (B,) log-likelihoods of the incomplete segments alone."""
        n_draws, size = count_draws(draws), self.state_mapping.n_trellis_states
        if counts.is_complete:
            return np.zeros(n_draws)

        def score_batch(batch: slice) -> Floats:
            selected = select_draws(draws, batch)
            trellis = self.build_segment_trellis(selected, counts.codes, counts.segments)
            return trellis.log_likelihood() @ counts.multiplicities

        batches = parallel.split_batches(n_draws, int(np.diff(counts.segments).sum() + size) * size)
        return np.concatenate(list(parallel.map_parallel(score_batch, batches)))

    def score_counts(
        self, draws: Draws, counts: TransitionCounts, conjugate_data: Observations | None = None
    ) -> tuple[float, float]:
        """Return the log of the mean likelihood over `draws`, and its Monte Carlo error."""
        if conjugate_data is not None and counts.is_complete:
            posterior = self.compute_posterior_parameters(conjugate_data)
            return compute_count_log_evidence(posterior, counts), 0.0
        return compute_log_mean(
            compute_count_log_likelihood(draws["transition"], counts.transitions)
            + self.score_first_states(draws, counts)
            + self.score_segments(draws, counts)
        )

    def compute_count_score(
        self,
        draws: Draws,
        observations: Observations,
        past: tuple[Observations, Integers] | None = None,
        conjugate_data: Observations | None = None,
    ) -> float | None:
        counts = (
            self.count_transitions(observations)
            if past is None
            else self._count_continuation(observations, *past)
        )
        return None if counts is None else self.score_counts(draws, counts, conjugate_data)[0]

    # Conjugate posterior

    @property
    def has_conjugate_priors(self) -> bool:
        return all(isinstance(p.prior, priors.Dirichlet) for p in self.parameters.free)

    def has_closed_form(self, counts: TransitionCounts) -> bool:
        """Return whether the posterior given `counts` is a product of Dirichlet distributions."""
        initial = self.chain.initial.get_parameter(self.parameters)
        scores_stationary_start = initial.is_derived and counts.initial.any()
        return self.has_conjugate_priors and counts.is_complete and not scores_stationary_start

    def is_conjugate(self, observations: Observations) -> bool:
        return self.has_closed_form(self.count_transitions(observations))

    def compute_posterior_parameters(self, observations: Observations) -> Parameters:
        return update_dirichlet_priors(self.parameters, self.count_transitions(observations))

    def compute_posterior_mean(self, observations: Observations) -> Draws:
        posterior = self.compute_posterior_parameters(observations)
        return compute_derived(self.chain, posterior.get_initial_values())

    def compute_posterior_mode(self, observations: Observations, with_priors: bool) -> Draws:
        parameters = self.parameters if with_priors else self.parameters.drop_priors()
        mode = compute_dirichlet_mode(parameters, self.count_transitions(observations))
        return compute_derived(self.chain, mode)

    def compute_exact_log_evidence(self, observations: Observations) -> float | None:
        counts = self.count_transitions(observations)
        if not self.has_closed_form(counts):
            return None
        return compute_count_log_evidence(self.parameters, counts)

    def sample_initial_values(
        self, observations: Observations, n_draws: int, rng: np.random.Generator
    ) -> Draws:
        """Return the mean of the posterior given the counts alone, then draws from it."""
        counts = self.count_transitions(observations)
        posterior = update_dirichlet_priors(self.parameters.smooth_priors(), counts)
        draws = posterior.sample_prior(rng, n_draws)
        for name, values in draws.items():
            values[0] = posterior[name].value
        return compute_derived(self.chain, draws)

    # Checks

    def find_impossible_step(self, point: Draws, counts: TransitionCounts) -> int | None:
        """Return the first step that has probability 0 under the single draw `point`, if any."""
        steps, forbidden = [], point["transition"].ravel() == 0
        if (counted_step := counts.find_forbidden_step(forbidden)) is not None:
            steps.append(counted_step)
        if not counts.is_complete and forbidden.any():
            trellis = self.build_segment_trellis(point, counts.codes, counts.segments)
            best_scores = trellis.viterbi().log_scores[0].max(axis=1)
            indices = concatenate_segments(np.arange(len(counts.codes)), *counts.segments.T)[0]
            steps += indices[best_scores == -np.inf].tolist()
        starts, initial = counts.bounds[:-1], self.chain.initial.get_probabilities(point)[0]
        for state in np.flatnonzero((counts.initial > 0) & (initial == 0)):
            steps.append(int(starts[np.argmax(counts.codes[starts] == state)]))
        return min(steps, default=None)

    def check_observations(self, observations: Observations) -> None:
        counts = self.count_transitions(observations)
        step = self.find_impossible_step(self.parameters.get_initial_values(), counts)
        if step is not None:
            raise ValueError(
                "the data is impossible under the model at "
                f"{observations.data.describe_step(step)}: no allowed transition leads to "
                f"{self.states[counts.codes[step]]!r} there"
            )

    def get_fit_warnings(
        self, draws: Draws, observations: Observations, *, with_priors: bool, is_exact: bool
    ) -> tuple[str, ...]:
        """Return a warning about the rows of the transition matrix that have no data."""
        if is_exact:
            has_no_data = self.count_transitions(observations).transitions.sum(axis=1) == 0
        elif self.order <= 1:  # the rows are states, which the inference method reports itself
            return ()
        else:
            trellis = self.build_trellis(self.parameters.compute_mean(draws), observations)
            expected = trellis.forward().smooth_with_counts()[1][0, 0].reshape(-1, len(self.states))
            has_no_data = expected.sum(axis=1) < _MIN_EXPECTED_TRANSITIONS
        matrix = self.parameters["transition"]
        has_choice = np.count_nonzero(matrix.value.reshape(-1, len(self.states)), axis=1) > 1
        rows = np.flatnonzero(has_no_data & has_choice & matrix.is_free)
        return (self._format_unestimated_rows(rows, with_priors),) if len(rows) else ()

    def _format_unestimated_rows(self, rows: Integers, with_priors: bool) -> str:
        if self.order == 0:
            return "No step is observed, so the data has no information about the probabilities."
        indices = np.unravel_index(rows[:_MAX_LISTED_HISTORIES], (len(self.states),) * self.order)
        histories = [tuple(self.states[k] for k in row) for row in zip(*indices, strict=True)]
        if self.order == 1:
            subject = f"states [{format_values(history[0] for history in histories)}]"
        else:
            subject = f"histories [{format_values(histories)}]"
        consequence = (
            "those rows of the transition matrix keep their prior."
            if with_priors
            else "those rows have no maximum likelihood estimate, and hold placeholders. "
            "fit_map and sample give them their prior."
        )
        return f"The {subject} are never left ({len(rows):,} in all), so {consequence}"


def infer_states(data: Sequences | None, n_states: int | None) -> AxisLabels:
    """Return the sorted symbols of `data`, for a matrix on `n_states` states if there is one."""
    symbols: AxisLabels = ()
    if data is not None:
        is_integer = data.get_column(0).dtype.kind in "iu"
        symbols = encode_states(data, None)[1] if is_integer else data.infer_alphabet("states=")
    if n_states is None and not symbols:
        raise ValueError("states is needed, since there is no data or matrix to infer it from")
    if n_states is None or len(symbols) == n_states:
        return parse_states(symbols)
    if set(symbols) <= set(range(n_states)):
        return tuple(range(n_states))
    raise ValueError(
        f"the matrix is for {n_states} states, but the data has {len(symbols)}: "
        f"{format_values(symbols)}; name the states in order with states="
    )


def _build_rows(transition: object, order: int) -> DirichletRows:
    """Return the transition component for the arguments `transition` and `order`."""
    if not isinstance(transition, Transition | type | str):
        transition = build_dirichlet_rows(transition)
    if not isinstance(transition, DirichletRows):
        raise TypeError(f"transition must be like bh.DirichletRows(), got {transition!r}")
    order = validate_count("order", order, 0)
    if len({order, transition.order} - {1}) > 1:
        raise ValueError(f"order is {order}, but transition has order {transition.order}")
    if order == 1:
        order = transition.order
    return transition if order == 1 else build_observed_rows(transition, order)


def _get_state_codes(observations: Observations) -> StateCodes:
    """Return the (T,) observed or known states, with -1 at all other steps."""
    assert isinstance(observations.encoded, ObservedStates)
    codes, known_states = observations.encoded.codes, observations.known_states
    return codes if known_states is None else np.maximum(codes, known_states).astype(np.int16)


class _LeadingStepChainArrays(ChainArrays):
    """Arrays whose first matrix is the chain's, and whose other matrices apply to leading steps."""

    def continue_from(self, log_filtered: Floats) -> ChainArrays:
        weights = np.ascontiguousarray(self.weights[:, :1])
        chain = ChainArrays(self.initial, weights, self.bounds, ONE_MATRIX, self.operator)
        return chain.continue_from(log_filtered)


def _compute_leading_probabilities(codes: StateCodes, initial: Floats) -> Floats:
    """Return (B, N, K) distributions of N leading steps: one-hot, or `initial` where missing."""
    one_hot = codes[:, None] == np.arange(initial.shape[1])
    return np.where(codes[:, None] < 0, initial[:, None], one_hot)


def _condition_on_leading_steps(
    chain: ChainArrays, order: int, codes: StateCodes, initial: Floats
) -> ChainArrays:
    """Return `chain` with the first `order` steps of each sequence taken from `codes`."""
    starts, ends, n_states = chain.bounds[:-1], chain.bounds[1:], initial.shape[1]
    first_step = _compute_leading_probabilities(codes[starts], initial)
    if order == 1:
        return replace(chain, initial=first_step)
    steps = starts[:, None] + np.arange(1, order)
    steps = steps[steps < ends[:, None]]
    # Matrix 0 is the chain's, matrix 1 leads to a missing state, and matrix k + 2 to state k.
    matrix_index = np.zeros(len(codes), dtype=np.int64)
    matrix_index[steps] = codes[steps] + 2
    targets = _compute_leading_probabilities(np.arange(-1, n_states, dtype=np.int16), initial)
    weights = np.hstack([chain.weights, np.tile(targets, chain.n_states)])
    # The zeros before the first state are shifted out of the history before matrix 0 is used.
    first_history = np.pad(first_step, ((0, 0), (0, 0), (0, chain.n_states - n_states)))
    return _LeadingStepChainArrays(
        first_history, weights, chain.bounds, matrix_index, chain.operator
    )
