"""The recursions for a batch of parameter draws, on inputs that are already checked.

B is the number of draws, S of sequences, T of steps and K of states. Treat instances as
immutable; the classes are not frozen only because that would double the cost of a short call.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from bayeshmm.trellis import recursions
from bayeshmm.trellis.dispatch import (
    PYTHON_LINKER,
    build_backward_pass,
    build_forward_pass,
    build_log_converter,
)
from bayeshmm.trellis.operators import DENSE, Dense, TransitionOperator
from bayeshmm.trellis.rows import LOG, SCALED
from bayeshmm.types import Booleans, Floats, Integers

# Rows are compiled as one vector each, which gets slow to compile beyond this.
MAX_STATES = 1024

# The `index` of a chain whose steps all share one matrix.
ONE_MATRIX: Integers = np.empty(0, dtype=np.int64)
_EMPTY_TABLE = np.empty((0, 0, 0))
_EMPTY_SCORES = np.empty((0, 0))
_EMPTY_POINTERS = np.empty((0, 0, 0), dtype=np.int64)
# A vector instruction does about this many dense transitions in the time of one sparse one.
_SPARSE_COST = 24
# With every transition probability above this, no predicted weight comes near underflow.
_MIN_ERGODIC_TRANSITION = 1e-100


@np.errstate(divide="ignore")
def log(probabilities: Floats) -> Floats:
    """Return the logarithm, with -inf for 0 and no warning."""
    return np.log(probabilities)


@dataclass(eq=False)
class ChainArrays:
    """A Markov chain over the steps of some sequences, for each of B draws."""

    initial: Floats  # (B, 1 or S, K) probabilities
    weights: Floats  # (B, M, E) probabilities; E is K * K for the dense operator
    bounds: Integers  # (S + 1,)
    index: Integers = field(default_factory=lambda: ONE_MATRIX)  # (T,) into M, unless M is 1
    operator: TransitionOperator = DENSE
    # Why the transition into some sequence's first step is unknown. Its weights are placeholders.
    entry_error: str | None = None

    @property
    def n_states(self) -> int:
        return self.initial.shape[-1]

    @cached_property
    def log_initial(self) -> Floats:
        return log(self.initial)

    @cached_property
    def log_weights(self) -> Floats:
        return log(self.weights)

    @cached_property
    def log_operator(self) -> TransitionOperator:
        """The operator for log space, which skips structural zeros."""
        convert = build_log_converter(PYTHON_LINKER, type(self.operator), self.n_states)
        return convert(self.operator, self.log_weights)

    @cached_property
    def fast_operator(self) -> TransitionOperator:
        """The operator for the scaled pass and for Viterbi."""
        if self.n_states <= _SPARSE_COST or not isinstance(self.operator, Dense):
            return self.operator
        n_transitions = np.count_nonzero(self.weights.any(axis=(0, 1)))
        return (
            self.log_operator if n_transitions * _SPARSE_COST < self.n_states**2 else self.operator
        )

    def replace_bounds(self, bounds: Integers) -> ChainArrays:
        """Return this one-matrix chain over other sequences, reusing its cached logs."""
        chain = ChainArrays(self.initial, self.weights, bounds, self.index, self.operator)
        chain.log_initial, chain.log_weights = self.log_initial, self.log_weights
        chain.fast_operator = self.fast_operator
        return chain

    def select_sequences(self, first: int, last: int) -> ChainArrays:
        """Return the chain over sequences `first` up to `last`, for one draw and one matrix."""
        chain = self.replace_bounds(self.bounds[first : last + 1] - self.bounds[first])
        if self.initial.shape[1] > 1:
            chain.initial = self.initial[:, first:last]
            chain.log_initial = self.log_initial[:, first:last]
        return chain

    def check_entry(self) -> None:
        """Raise a ValueError unless the transition into each sequence's first step is known."""
        if self.entry_error is not None:
            raise ValueError(self.entry_error)

    def continue_from(self, log_filtered: Floats) -> ChainArrays:
        """Return the chain continued from (B, S, K) log probabilities of the preceding steps."""
        self.check_entry()
        n, starts = self.n_states, self.bounds[:-1]
        if isinstance(self.operator, Dense):
            entry_weights = self.weights[:, self.index[starts]] if len(self.index) else self.weights
            paths = log_filtered[..., None] + log(
                entry_weights.reshape(len(entry_weights), -1, n, n)
            )
            return self._replace_initial(np.ascontiguousarray(np.logaddexp.reduce(paths, axis=2)))
        # Two missing steps for each sequence, so that a structured matrix is never made dense.
        index = np.repeat(self.index[starts], 2) if len(self.index) else self.index
        n_pairs = len(starts) if len(index) else log_filtered.shape[1]
        pairs = replace(self, bounds=2 * np.arange(n_pairs + 1), index=index)
        missing = np.zeros((len(self.weights), 2 * n_pairs, n))
        trellis = Trellis(pairs._replace_initial(log_filtered), missing)
        prediction = trellis._run_forward(store_tables=True, force_log_space=True).predicted[
            :, 1::2
        ]
        return self._replace_initial(prediction + log_filtered.max(axis=2, keepdims=True))

    def _replace_initial(self, log_initial: Floats) -> ChainArrays:
        log_initial = np.ascontiguousarray(log_initial)
        chain = replace(self, initial=np.exp(log_initial))
        # `initial` can underflow for a state that later observations make probable; its log cannot.
        chain.log_initial = log_initial
        return chain

    def count_transitions(self, paths: Integers) -> tuple[Floats, Floats]:
        """Return the result of `ForwardTables.smooth_with_counts` for known (B, T) paths."""
        n, (n_draws, n_matrices, n_weights) = self.n_states, self.weights.shape
        occupancy, counts = np.zeros((*paths.shape, n)), np.zeros((n_draws, n_matrices, n * n))
        recursions.count_paths()(paths, self.index, self.bounds, occupancy, counts)
        return occupancy, self.operator.fold_counts(counts, n_weights)

    def simulate_paths(self, rng: np.random.Generator) -> Integers:
        """Return (B, T) state paths, sampled without conditioning on data."""
        uniforms = rng.random((len(self.initial), self.bounds[-1]))
        paths = np.empty(uniforms.shape, dtype=np.int64)
        matrices = self.operator.to_dense(self.weights, self.n_states)
        recursions.simulate_paths()(
            self.initial, matrices, self.index, self.bounds, uniforms, paths
        )
        return paths


@dataclass(eq=False, slots=True)
class ViterbiTables:
    """Viterbi's results for B draws."""

    paths: Integers  # (B, T)
    log_prob: Floats  # (B, S)
    log_scores: Floats  # (B, T, K)
    backpointers: Integers  # (B, T, K) on request, with -1 at a sequence's first step


@dataclass(eq=False, slots=True)
class Trellis:
    """A chain and its log emission densities. All arrays are contiguous."""

    chain: ChainArrays
    log_emission: Floats  # (B, T, K)

    def log_likelihood(self) -> Floats:
        """Return the (B, S) log-likelihoods, without storing the forward tables."""
        return self._run_forward(store_tables=False).log_likelihood

    def forward(self) -> ForwardTables:
        """Run the forward pass, and return its tables."""
        return self._run_forward(store_tables=True)

    def _run_forward(self, store_tables: bool, force_log_space: bool = False) -> ForwardTables:
        chain, operator, shape = self.chain, self.chain.fast_operator, self.log_emission.shape
        predicted, emission = (
            (np.empty(shape), np.empty(shape)) if store_tables else (_EMPTY_TABLE, _EMPTY_TABLE)
        )
        scores = np.empty((shape[0], len(chain.bounds) - 1))
        is_log_space = np.zeros(scores.shape, np.bool_)
        if force_log_space:
            is_log_space[...] = True
        log_space_count = build_forward_pass(PYTHON_LINKER, type(operator), shape[2])(
            operator,
            chain,
            chain.index,
            self.log_emission,
            chain.bounds,
            is_log_space,
            predicted,
            emission,
            scores,
            force_log_space,
        )
        return ForwardTables(self, scores, is_log_space, log_space_count, predicted, emission)

    def viterbi(self, backpointers: bool = False) -> ViterbiTables:
        """Return the most probable paths, and the `backpointers` table if requested."""
        chain, shape = self.chain, self.log_emission.shape
        result = ViterbiTables(
            np.empty(shape[:2], dtype=np.int64),
            np.empty((shape[0], len(chain.bounds) - 1)),
            np.empty(shape),
            np.full(shape, -1, dtype=np.int64) if backpointers else _EMPTY_POINTERS,
        )
        operator = chain.fast_operator
        recursions.run_viterbi(type(operator), shape[2])(
            *(operator, chain.log_initial, chain.log_weights, chain.index),
            *(self.log_emission, chain.bounds),
            *(result.log_scores, result.backpointers, result.paths, result.log_prob),
        )
        return result

    def check_possible(self, log_likelihood: Floats, format_step: Callable[[int], str]) -> None:
        """Raise, naming the first step that no path reaches, if any score (B, S) is -inf."""
        if log_likelihood.min() > -np.inf:
            return
        draw = int(np.argmin(log_likelihood.min(axis=1)))
        chain, selection = self.chain, slice(draw, draw + 1)
        chain = replace(chain, initial=chain.initial[selection], weights=chain.weights[selection])
        scores = Trellis(chain, self.log_emission[selection]).viterbi().log_scores[0]
        step = int(np.argmin(scores.max(axis=1) > -np.inf))
        can_emit = self.log_emission[draw, step].max() > -np.inf
        cause = (
            "no state that could emit it can be reached there"
            if can_emit
            else "no state can emit it"
        )
        raise ValueError(f"the data is impossible under the model at {format_step(step)}: {cause}")


@dataclass(eq=False, slots=True)
class ForwardTables:
    """The forward tables, and the quantities derived from them.

    Impossible sequences get zeros from `smooth`. The other methods need possible data.
    """

    trellis: Trellis
    log_likelihood: Floats  # (B, S)
    is_log_space: Booleans  # (B, S): which sequences' tables are in log space
    log_space_count: int
    predicted: Floats
    emission: Floats

    def _list_passes(self) -> list[tuple[int, TransitionOperator, Floats]]:
        """Return the semiring, operator and weights of each kind of table that is present."""
        chain, passes = self.trellis.chain, []
        if self.log_space_count < self.is_log_space.size:
            passes.append((SCALED, chain.fast_operator, chain.weights))
        if self.log_space_count:
            passes.append((LOG, chain.log_operator, chain.log_weights))
        return passes

    def _run_backward(
        self, leave_out: bool, counts: Floats, factors: Floats = _EMPTY_SCORES
    ) -> Floats:
        chain, out = self.trellis.chain, self.predicted
        if self.log_space_count:
            factors = np.where(self.log_likelihood > -np.inf, factors if factors.size else 1.0, 0.0)
        build_backward_pass(PYTHON_LINKER, type(chain.fast_operator), out.shape[2])(
            chain.fast_operator,
            chain,
            chain.index,
            chain.bounds,
            self.is_log_space,
            self.predicted,
            self.emission,
            factors,
            leave_out,
            out,
            counts,
            self.log_space_count,
        )
        return out

    def _normalize_tables(self, update: bool, compute_scores: bool) -> tuple[Floats, Floats]:
        chain = self.trellis.chain
        scores = np.empty(self.predicted.shape[:2]) if compute_scores else _EMPTY_SCORES
        for semiring, _, _ in self._list_passes():
            recursions.normalize_table(chain.n_states, semiring)(
                *(chain.bounds, self.is_log_space, self.predicted, self.emission),
                *(self.trellis.log_emission, update, self.predicted, scores),
            )
        return self.predicted, scores

    def _ensure_relative_accuracy(self) -> ForwardTables:
        """Return tables whose smallest weights are accurate too, since other data can need them."""
        chain = self.trellis.chain
        is_ergodic = chain.operator.get_min_transition(chain.weights) > _MIN_ERGODIC_TRANSITION
        if is_ergodic or self.log_space_count == self.is_log_space.size:
            return self
        return self.trellis._run_forward(store_tables=True, force_log_space=True)

    def compute_final_filter(self) -> Floats:
        """Return (B, S, K) log p(state at a sequence's last step | its steps)."""
        tables, ends = self._ensure_relative_accuracy(), self.trellis.chain.bounds[1:] - 1
        prediction = tables.predicted[:, ends]
        rows = np.where(tables.is_log_space[..., None], prediction, log(abs(prediction)))
        rows += self.trellis.log_emission[:, ends]
        return rows - np.logaddexp.reduce(rows, axis=2, keepdims=True)

    # Each of the next five overwrites the tables with its result, so only one may be called.

    def filter(self) -> Floats:
        """Return (B, T, K) p(state at t | steps up to t)."""
        return self._normalize_tables(update=True, compute_scores=False)[0]

    def predict(self) -> tuple[Floats, Floats]:
        """Return (B, T, K) p(state at t | earlier steps) and (B, T) log p(y_t | earlier steps)."""
        return self._normalize_tables(update=False, compute_scores=True)

    def leave_one_out(self) -> tuple[Floats, Floats]:
        """Return (B, T, K) p(state at t | other steps) and (B, T) log p(y_t | other steps)."""
        tables = self._ensure_relative_accuracy()
        tables._run_backward(True, _EMPTY_TABLE)
        return tables.predict()

    def smooth(self) -> Floats:
        """Return (B, T, K) p(state at t | all steps)."""
        return self._run_backward(False, _EMPTY_TABLE)

    def smooth_with_counts(self, factors: Floats = _EMPTY_SCORES) -> tuple[Floats, Floats]:
        """Return smoothed probabilities, and expected transition counts shaped like the weights.

        Each sequence's are multiplied by its entry of `factors` (B, S), if that is given.
        """
        counts = np.zeros(self.trellis.chain.weights.shape)
        return self._run_backward(False, counts, factors), counts

    def sample(self, uniforms: Floats) -> Integers:
        """Return (B, N, T) paths given the data, from uniform numbers of that shape."""
        chain, paths = self.trellis.chain, np.empty(uniforms.shape, dtype=np.int64)
        for semiring, operator, weights in self._list_passes():
            recursions.sample_backward(type(operator), chain.n_states, semiring)(
                *(operator, weights, chain.index, chain.bounds, self.is_log_space),
                *(self.predicted, self.emission, uniforms, paths),
            )
        return paths
