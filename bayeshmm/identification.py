"""`identify`: Bayesian comparison of candidate Markov chains for some sequences of symbols."""

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bayeshmm.data import DataLike, Sequences, read
from bayeshmm.data.ambiguity import validate_nested_list
from bayeshmm.data.times import Spacing
from bayeshmm.data.values import format_values
from bayeshmm.emissions import copy_compactly, encode_states
from bayeshmm.fit import Fit, get_fitted_model
from bayeshmm.markov_chain import DEFAULT_EVIDENCE_DRAWS, MarkovChain, estimate_chain_evidence
from bayeshmm.model import (
    ConditionalLikelihoodModel,
    DeclaredModel,
    Model,
    ObservedChainModel,
    count_presample_steps,
    infer_states,
)
from bayeshmm.model.observed_chain_counts import (
    TransitionCounts,
    compute_log_mean,
    concatenate_segments,
)
from bayeshmm.model_wrapper import ModelWrapper, get_declared_model
from bayeshmm.parameters import AxisLabels, Draws, find_label_indices
from bayeshmm.results import FittedModel, Query, build_query
from bayeshmm.transitions import (
    DirichletRows,
    align_state_vector,
    count_declared_states,
    parse_states,
    read_square_matrix,
)
from bayeshmm.trellis.batch import log
from bayeshmm.types import Floats, Seed
from bayeshmm.validation import validate_count, validate_labels, validate_probabilities

# A chain that is scored under its prior, or a fit that is scored under its draws.
type _Candidate = ObservedChainModel | FittedModel


def identify(
    data: DataLike,
    candidates: Mapping[Hashable, ArrayLike | MarkovChain | Fit],
    *,
    states: int | Iterable[Hashable] | None = None,
    initial: str | ArrayLike | None = None,
    prior: Mapping[Hashable, float] | ArrayLike | None = None,
    given: int | None = None,
    by: Hashable = None,
    time: Hashable = None,
    spacing: Spacing = None,
    draws: int = DEFAULT_EVIDENCE_DRAWS,
    seed: Seed = 0,
) -> pd.DataFrame:
    """Rank the chains, or classes of chains, that may have generated the data.

    All candidates are scored on the same steps, conditional on the same leading steps.

    Parameters
    ----------
    data : array, Series, DataFrame, str, or a list of them for several sequences
        The symbols. NaN, None and `pd.NA` are missing steps, which are marginalized out.
    candidates : dict
        Maps each name to one of:

        - a (K, K) transition matrix;
        - a (K, K) boolean pattern, as from `bayeshmm.patterns`, which stands for a uniform prior
          over all chains with those positive entries;
        - a `MarkovChain`, which stands for its prior;
        - a `Fit` of a `MarkovChain`, or of an `HMM` with a `Categorical` or `CategoricalAR`
          emission.
    states : int or list of symbols, optional
        The order of the rows of unlabeled matrices. By default the states that the candidates
        name, or otherwise the sorted symbols of the data.
    initial : "uniform" or (K,) array-like, optional
        The distribution of a missing leading step, for every chain. By default each chain uses its
        own, which is uniform for a matrix. An HMM always uses its own.
    prior : dict or array-like, optional
        The prior probability of each candidate. By default, uniform.
    given : int, optional
        The number of leading steps of each sequence that are conditioned on instead of scored. By
        default, the highest order among the candidates.
    by, time, spacing
        As for `HMM`. By default, the values that the candidates declare.
    draws : int, default 2000
        The number of importance samples in each round, for the evidence if steps are missing.
    seed : int or numpy.random.Generator, default 0
        For the importance sampling.

    Returns
    -------
    pandas.DataFrame
        One row per candidate, with the most probable first. `log_evidence` is
        log p(data | candidate), `se` is its Monte Carlo standard error, and `probability` is the
        posterior probability of the candidate. `kind` is "likelihood" for fixed parameters,
        "evidence" for a mean over a prior, and "predictive" for a mean over a posterior.

    Raises
    ------
    ValueError
        If the data is impossible under every candidate. The message names the step at which each
        chain fails.
    """
    if not isinstance(candidates, Mapping):
        raise TypeError(f"candidates must be a dict from names to chains, got {candidates!r:.80}")
    names, parsed = validate_labels("candidates", candidates), {}
    for name, candidate in zip(names, candidates.values(), strict=True):
        with _add_error_context(name):
            parsed[name] = _parse_candidate(candidate)
    models = {name: _get_model(candidate) for name, candidate in parsed.items()}

    by = _resolve_option("by", by, {model.by for model in models.values()})
    spacing = _resolve_option("spacing", spacing, {model.spacing for model in models.values()})
    time = _resolve_option("time", time, {model.time for model in models.values()})
    validate_nested_list(data, expects_vectors=False)
    sequences = copy_compactly(read(data, by=by, time=time, spacing=spacing))
    states = _find_common_states(models, sequences, states)
    max_order = max(map(_count_leading_steps, models.values()))
    given = max_order if given is None else validate_count("given", given, max_order)
    if isinstance(initial, str) and initial == "uniform":
        initial = np.full(len(states), 1 / len(states))
    initial = None if initial is None else _parse_distribution("initial", initial, states)
    log_prior = 0.0 if prior is None else log(_parse_distribution("prior", prior, names))

    scorer, scores = _CandidateScorer(sequences, states, given, initial), []
    draws, rng = validate_count("draws", draws, 2), np.random.default_rng(seed)
    for name in names:
        with _add_error_context(name):
            scores.append(scorer.score_candidate(name, parsed[name], draws, rng))
    log_evidence, standard_errors, kinds = map(np.array, zip(*scores, strict=True))

    log_joint = log_evidence + log_prior
    if log_joint.max() == -np.inf:
        qualifier = "" if log_evidence.max() == -np.inf else " with a prior above 0"
        raise ValueError(
            f"no candidate{qualifier} can generate this data{scorer.format_failures()}"
        )
    weights, ranking = np.exp(log_joint - log_joint.max()), np.argsort(-log_joint, kind="stable")
    columns = {
        "log_evidence": log_evidence,
        "se": standard_errors,
        "probability": weights / weights.sum(),
        "kind": kinds,
    }
    return pd.DataFrame(
        {title: column[ranking] for title, column in columns.items()},
        pd.Index([names[index] for index in ranking], name="candidate", tupleize_cols=False),
    )


@contextmanager
def _add_error_context(name: Hashable) -> Iterator[None]:
    """Prefix the message of a `TypeError` or `ValueError` with the candidate's `name`."""
    try:
        yield
    except (TypeError, ValueError) as error:
        error_type = TypeError if isinstance(error, TypeError) else ValueError
        raise error_type(f"candidate {name!r}: {error}") from None


def _parse_candidate(candidate: ArrayLike | ModelWrapper | Fit) -> _Candidate:
    if isinstance(candidate, ModelWrapper):
        if not isinstance(model := get_declared_model(candidate), ObservedChainModel):
            raise TypeError("an HMM must be fitted first, or given values by with_parameters")
        return model
    if isinstance(candidate, Fit):
        fitted = get_fitted_model(candidate)
        if [variable.kind for variable in fitted.model.variables] != ["symbol"]:
            raise ValueError("its model must emit one column of symbols, as bh.Categorical does")
        return fitted
    read_square_matrix("its matrix", candidate)
    if all(isinstance(entry, bool | np.bool_) for entry in np.asarray(candidate).flat):
        return ObservedChainModel(transition=DirichletRows(1.0, allowed=candidate))
    return ObservedChainModel(transition=candidate)


def _get_model(candidate: _Candidate) -> Model:
    return candidate.model if isinstance(candidate, FittedModel) else candidate


def _get_symbols(model: Model) -> AxisLabels:
    """Return the symbols that `model` declares, which may be none."""
    return tuple(model.variables[0].symbols or model.states)


def _count_leading_steps(model: Model) -> int:
    """Return the number of steps of each sequence that the likelihood of `model` conditions on."""
    if isinstance(model, ConditionalLikelihoodModel):
        return model.n_leading_steps
    return count_presample_steps(model) if isinstance(model, DeclaredModel) else 0


def _resolve_option[T](name: str, value: T, declared: set[T]) -> T:
    """Return `value`, or if it is None, the only value that the candidates declare."""
    options = [option for option in declared if option is not None]
    if value is not None or not options:
        return value
    if len(options) > 1:
        raise ValueError(
            f"the candidates differ in {name}: {format_values(options)}; choose with {name}="
        )
    return options[0]


def _find_common_states(
    models: Mapping[Hashable, Model], data: Sequences, states: int | Iterable[Hashable] | None
) -> AxisLabels:
    """Return the ordered states for unlabeled arguments, and check each candidate against them."""
    labeled: dict[Hashable, AxisLabels] = {}
    unlabeled_sizes: dict[Hashable, int] = {}
    for name, model in models.items():
        if symbols := _get_symbols(model):
            labeled[name] = symbols
        elif isinstance(model, ObservedChainModel) and (size := count_declared_states(model.rows)):
            unlabeled_sizes[name] = size
    if states is not None:
        common = parse_states(states)
    elif labeled:
        common = next(iter(labeled.values()))
    else:
        common = infer_states(data, next(iter(unlabeled_sizes.values()), None))
    for name, symbols in labeled.items():
        find_label_indices(f"candidate {name!r}", symbols, common)
    for name, size in unlabeled_sizes.items():
        if size != len(common):
            raise ValueError(
                f"candidate {name!r} is on {size} states, not on the {len(common)} states "
                f"{format_values(common)}"
            )
        if states is None and len(set(labeled.values())) > 1:
            raise ValueError(
                f"candidate {name!r} does not name its states, and the others list them in "
                "different orders; give its order as states="
            )
    return common


def _parse_distribution(name: str, value: object, labels: AxisLabels) -> Floats:
    """Return the argument `name` as probabilities in the order of `labels`."""
    probabilities = validate_probabilities(name, align_state_vector(name, value, labels))
    if probabilities.shape != (len(labels),):
        raise ValueError(
            f"{name} has shape {probabilities.shape}, but must be over {format_values(labels)}"
        )
    return probabilities


class _Score(NamedTuple):
    log_evidence: float
    standard_error: float
    kind: str


class _CandidateScorer:
    """Scores candidates on one data set, which is counted once per order and state ordering."""

    def __init__(
        self, data: Sequences, states: AxisLabels, n_leading_steps: int, initial: Floats | None
    ) -> None:
        self._data, self._states = data, states
        self._n_leading_steps, self._initial = n_leading_steps, initial
        self._codes = encode_states(data, states)[0]
        self._counts: dict[tuple[int, AxisLabels], TransitionCounts] = {}
        # What `format_failures` needs from each observed chain.
        self._scored_chains: dict[Hashable, tuple[ObservedChainModel, Draws, TransitionCounts]] = {}

    def score_candidate(
        self, name: Hashable, candidate: _Candidate, n_draws: int, rng: np.random.Generator
    ) -> _Score:
        """Return the score of a chain under its prior, or of a fit under its draws."""
        if isinstance(candidate, FittedModel):
            kind = "predictive" if candidate.n_draws > 1 else "likelihood"
            if isinstance(candidate.model, ObservedChainModel):
                return _Score(*self._score_chain_fit(name, candidate.model, candidate), kind)
            return _Score(*compute_log_mean(self._score_hmm_draws(candidate)), kind)
        counts = self._count_transitions(candidate)
        model = candidate.resolve_with(self._states, self._align_initial(candidate))
        self._scored_chains[name] = model, model.parameters.get_initial_values(), counts
        kind = "evidence" if model.parameters.free else "likelihood"
        return _Score(*estimate_chain_evidence(model, counts, n_draws, rng), kind)

    def format_failures(self) -> str:
        """Return a clause for each scored chain that names its first impossible step."""
        return "".join(
            f"; {name!r} fails at {self._data.describe_step(step)}"
            for name, (model, point, counts) in self._scored_chains.items()
            if (step := model.find_impossible_step(point, counts)) is not None
        )

    def _count_transitions(self, model: ObservedChainModel) -> TransitionCounts:
        """Return the counts of the data, with the states in the order of `model`."""
        symbols = _get_symbols(model) or self._states
        if (key := (model.order, symbols)) not in self._counts:
            codes = self._codes
            if symbols != self._states:
                # The appended entry maps the code of a missing step, -1, to itself.
                recoding = np.append(find_label_indices("", symbols, self._states), -1)
                codes = recoding.astype(np.int16)[codes]
            self._counts[key] = TransitionCounts.from_codes(
                codes, self._data.bounds, len(symbols), model.order, self._n_leading_steps
            )
        return self._counts[key]

    def _align_initial(self, model: ObservedChainModel) -> Floats | None:
        """Return the shared initial distribution in the state order of `model`, if it applies."""
        if self._initial is None or model.order == 0:
            return None
        symbols = _get_symbols(model) or self._states
        return self._initial[find_label_indices("", self._states, symbols)]

    def _score_chain_fit(
        self, name: Hashable, model: ObservedChainModel, fitted: FittedModel
    ) -> tuple[float, float]:
        counts = self._count_transitions(model)
        if (initial := self._align_initial(model)) is not None:
            draws = model.chain.initial.replace_probabilities(fitted.draws, initial)
            fitted = fitted.replace_draws(draws)
        self._scored_chains[name] = model, fitted.point, counts
        conjugate_data = fitted.observations if fitted.is_exact_posterior else None
        return model.score_counts(fitted.draws, counts, conjugate_data)

    def _score_hmm_draws(self, fitted: FittedModel) -> Floats:
        """Return log p(all steps) - log p(leading steps) for each draw, with shape (B,)."""

        def score_query(query: Query) -> Floats:
            return query.collect_batches(
                lambda draws: query.build_trellis(draws).log_likelihood().sum(axis=1), fitted.draws
            )

        data, query = self._data, build_query(fitted, self._data)
        if not self._n_leading_steps:
            return score_query(query)
        starts = data.bounds[:-1]
        ends = np.minimum(starts + self._n_leading_steps, data.bounds[1:])
        leading_steps, bounds = concatenate_segments(np.arange(data.n_steps), starts, ends)
        is_unscored = (self._codes >= 0) & ~query.observations.encoded.observed_mask
        is_unscored[leading_steps] = False
        for step in np.flatnonzero(is_unscored):
            raise ValueError(
                f"it cannot score {data.describe_step(int(step))} as the others do, since a lag of "
                "that step is missing; split the data at its missing steps"
            )
        total = score_query(query)
        leading = score_query(build_query(fitted, data.take_steps(leading_steps, bounds)))
        return total - np.where(total > -np.inf, leading, 0.0)
