"""`MarkovChain`, the public class for chains whose states are observed, and its evidence.

With missing steps, the evidence is the exact marginal likelihood of the counted transitions, times
the mean likelihood of the incomplete segments under the posterior given those counts. That mean is
estimated by adaptive importance sampling. The proposal is a mixture of Dirichlet distributions
around several optima, with precisions that range from that of the counts alone to that of complete
data. One component is the posterior given the counts, which bounds the weights. Bridge sampling is
the fallback.

B is the number of draws, C of mixture components, H of histories and K of states.
"""

from collections.abc import Hashable, Iterable
from concurrent.futures import Executor
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm import parallel
from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.times import Spacing
from bayeshmm.emissions import ObservedStates
from bayeshmm.fit import Fit
from bayeshmm.hmm import HMM
from bayeshmm.inference import Objective, run_bridge_sampling, sample_posterior
from bayeshmm.model import Observations, ObservedChainModel
from bayeshmm.model.observed_chain_counts import (
    TransitionCounts,
    compute_count_log_evidence,
    compute_log_beta,
    compute_log_mean,
    concatenate_segments,
    update_dirichlet_priors,
)
from bayeshmm.model_wrapper import ModelWrapper
from bayeshmm.parameters import (
    Draws,
    Parameters,
    compute_derived,
    count_draws,
    normalize_rows,
    priors,
)
from bayeshmm.transitions import DirichletRows
from bayeshmm.types import Floats, Seed
from bayeshmm.validation import validate_count

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

    from bayeshmm.results.log_evidence import LogEvidence

DEFAULT_EVIDENCE_DRAWS = 2000
# Below this effective sample size, the estimated standard error is itself unreliable.
MIN_EFFECTIVE_SAMPLE_SIZE = 100
_MAX_SAMPLING_ROUNDS = 16

_N_OPTIMA = 6
_MAX_EM_ITERATIONS = 40
_EM_TOLERANCE = 0.03  # in posterior standard errors
_MULTIPLICITY_RADIX = 8
# Each optimum has one component per exponent: 0 for the precision of the counts, 1 of full data.
_PRECISION_EXPONENTS = np.linspace(0, 1, 4)
# The mixture weight reserved for the first component, and again for all components equally.
_DEFENSIVE_WEIGHT = 0.05


class MarkovChain(HMM, model_class=ObservedChainModel):
    """A Markov chain whose states are observed, possibly with missing steps.

    It is immutable, and has all the methods of `HMM`. Likelihoods are conditional on the first
    `order` states of each sequence. For complete data, every estimate and the evidence have a
    closed form in the transition counts, and `Fit.method` is "exact". Missing steps are
    marginalized out by the inference methods of `HMM`.

    Parameters
    ----------
    states : int or list of symbols, optional
        By default the labels of `transition`, or otherwise the sorted symbols of the data.
    transition : DirichletRows or array-like, default DirichletRows()
        A prior, or a fixed (K, K) matrix whose rows are "from". Above order 1, an array of shape
        (K^order, K) has one row per history, with the oldest state varying slowest; a (K, K)
        array applies to the last state of each history.
    order : int, default 1
        The number of previous states that the next one depends on; 0 means independent steps. The
        transition array has K^(order + 1) entries, and at most 2^24. Missing steps, decoding and
        simulation need K^order to be at most 1,024.
    initial : {"uniform", "stationary", "estimated"}, (K,) array-like or Dirichlet, optional
        The distribution of a missing leading step, and of the first step of a simulation. By
        default it is uniform. "stationary", "estimated" and a `pm.Dirichlet.dist()` need order 1,
        and make the first states part of the likelihood.
    by, time, spacing
        As for `HMM`.

    See Also
    --------
    identify : Compare several chains on the same data.
    """

    _declared_model: ObservedChainModel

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
        declared_model = ObservedChainModel(
            states,
            transition=transition,
            order=order,
            initial=initial,
            by=by,
            time=time,
            spacing=spacing,
        )
        ModelWrapper.__init__(self, declared_model)

    def __repr__(self) -> str:
        states = f"states {list(self.states)}" if self.states else "the states of the data"
        title = f"MarkovChain of order {self.order} with {states}"
        return "\n  ".join([title, *self._declared_model.format_lines()])

    @property
    def order(self) -> int:
        """The number of previous states that the next one depends on."""
        return self._declared_model.order

    def sample(
        self,
        data: DataLike,
        *,
        method: str = "auto",
        draws: int = 1000,
        tune: int = 1000,
        chains: int = 4,
        seed: Seed = None,
        known_states: DataLike = None,
        n_starts: int | None = None,
        start_from: Fit | None = None,
        cores: int | None = None,
        executor: Executor | None = None,
        progressbar: bool = True,
        **options: object,
    ) -> Fit:
        """Sample from the posterior, exactly if the data is complete.

        Parameters
        ----------
        data : array, Series, DataFrame, str, or a list of them for several sequences
            The states. NaN, None, `pd.NA` and masked entries are missing.
        method : {"auto", "exact", "gibbs", "nuts"}, default "auto"
            "exact" gives independent Dirichlet draws, with `Fit.params` at the exact posterior
            mean. It needs complete data, Dirichlet priors, and an `initial` that is not
            "stationary". "auto" is "exact" where that is possible, otherwise "gibbs" for Dirichlet
            priors, and otherwise "nuts".
        draws, tune, chains, seed, known_states
            As for `HMM.sample`.
        n_starts, start_from, cores, executor, progressbar, **options
            As for `HMM.sample`. They have no effect on "exact".

        Returns
        -------
        Fit
            With `chains * draws` draws.
        """
        return super().sample(
            data,
            method=method,
            draws=draws,
            tune=tune,
            chains=chains,
            seed=seed,
            known_states=known_states,
            n_starts=n_starts,
            start_from=start_from,
            cores=cores,
            executor=executor,
            progressbar=progressbar,
            **options,
        )

    def log_evidence(
        self,
        data: DataLike,
        *,
        given: int | None = None,
        known_states: DataLike = None,
        draws: int = DEFAULT_EVIDENCE_DRAWS,
        seed: Seed = 0,
    ) -> "LogEvidence":
        """Compute log p(data | leading steps), with the parameters integrated over their prior.

        The difference between the values of two chains is their log Bayes factor, provided that
        both condition on the same steps.

        Parameters
        ----------
        data, known_states
            As for `sample`.
        given : int, optional
            The number of leading steps of each sequence that are conditioned on instead of scored.
            By default, `order`. To compare orders, pass the highest order to each chain, or use
            `identify`, which does so.
        draws : int, default 2000
            The number of importance samples in each round, if steps are missing.
        seed : int or numpy.random.Generator, default 0
            For the importance sampling.

        Returns
        -------
        LogEvidence
            Its `value` is -inf if the data is impossible under the chain. Its Monte Carlo standard
            error `se` is 0 where the value has a closed form.
        """
        from bayeshmm.results.log_evidence import LogEvidence

        model, observations = self._declared_model.prepare_fit(data, known_states)
        counts = model.count_transitions(observations, given)
        draws = validate_count("draws", draws, 2)
        value, se = estimate_chain_evidence(model, counts, draws, np.random.default_rng(seed))
        n_observed = int(observations.encoded.observed_mask.sum())
        return LogEvidence.from_estimate(
            value, se, priors_from_data=False, n_draws=draws, n_observed=n_observed
        )


def estimate_chain_evidence(
    model: ObservedChainModel, counts: TransitionCounts, n_draws: int, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the log marginal likelihood of a resolved `model`, and its standard error.

    Rounds of `n_draws` draws are added, up to a limit, while the effective sample size is too low.
    """
    count_evidence = compute_count_log_evidence(model.parameters, counts)
    if count_evidence == -np.inf or model.has_closed_form(counts):
        return count_evidence, 0.0
    # The prior mean has the support of every draw, so it shows whether the segments are possible.
    segment_score = float(model.score_segments(model.parameters.get_initial_values(), counts)[0])
    if segment_score == -np.inf or not model.parameters.free:
        return count_evidence + segment_score, 0.0
    sampler, log_weights = _ImportanceSampler(model, counts, rng), np.empty(0)
    sampler.sample_log_weights(n_draws // 4 + 1)  # a pilot run, which only adapts the proposal
    for _ in range(_MAX_SAMPLING_ROUNDS):
        log_weights = np.append(log_weights, sampler.sample_log_weights(n_draws))
        with np.errstate(invalid="ignore"):
            weights = np.exp(log_weights - log_weights.max())
        if weights.sum() ** 2 / (weights @ weights) >= MIN_EFFECTIVE_SAMPLE_SIZE:
            log_mean, standard_error = compute_log_mean(log_weights)
            return count_evidence + log_mean, float(standard_error)
    return _estimate_by_bridge_sampling(model, counts, n_draws, rng)


def _estimate_by_bridge_sampling(
    model: ObservedChainModel, counts: TransitionCounts, n_draws: int, rng: np.random.Generator
) -> tuple[float, float]:
    """Return the log marginal likelihood and its standard error, from MCMC draws."""
    starts, ends = counts.bounds[:-1] + counts.n_leading_steps - model.order, counts.bounds[1:]
    codes, bounds = concatenate_segments(counts.codes, starts[starts < ends], ends[starts < ends])
    if model.scores_first_step and not counts.initial.any() and (codes[bounds[:-1]] >= 0).any():
        raise ValueError(
            "too many steps are missing to estimate the evidence conditional on the first steps; "
            "increase draws, or fix initial"
        )
    data = Sequences((codes,), (0,), bounds)
    observations = Observations(data, ObservedStates(codes), model.state_mapping)
    result = sample_posterior(
        model,
        observations,
        method="gibbs" if model.has_conjugate_priors else "nuts",
        draws=max(n_draws, DEFAULT_EVIDENCE_DRAWS),
        tune=500,
        chains=4,
        seed=rng,
    )
    objective = Objective(model, observations, model.parameters)
    estimate = run_bridge_sampling(objective, result.draws, result.n_chains, rng)
    return estimate.log_evidence, estimate.standard_error


def _compute_expected_transitions(
    model: ObservedChainModel, counts: TransitionCounts, draws: Draws
) -> Floats:
    """Return the (B, H, K) expected transition counts within the incomplete segments."""
    total = np.zeros((count_draws(draws), *counts.transitions.shape))
    # Forward-backward sums over unweighted segments, so it runs once per digit of the multiplicity.
    remaining, digit_value = counts.multiplicities.astype(np.int64), 1
    while remaining.any():
        remaining, digits = np.divmod(remaining, _MULTIPLICITY_RADIX)
        if len(segments := np.repeat(counts.segments, digits, axis=0)):
            forward = model.build_segment_trellis(draws, counts.codes, segments).forward()
            total += digit_value * forward.smooth_with_counts()[1][:, 0].reshape(total.shape)
        digit_value *= _MULTIPLICITY_RADIX
    return total


def _build_proposal_concentrations(
    model: ObservedChainModel,
    posterior: Parameters,
    counts: TransitionCounts,
    rng: np.random.Generator,
) -> Floats:
    """Return (C, H, K) concentrations. The first are those of `posterior`, given the counts."""
    matrix = posterior["transition"]
    assert isinstance(matrix.prior, priors.Dirichlet)
    counted = matrix.prior.a.reshape(counts.transitions.shape)
    draws = posterior.smooth_priors().sample_prior(rng, _N_OPTIMA)
    draws["transition"][0] = matrix.value
    for _ in range(_MAX_EM_ITERATIONS):
        expected = _compute_expected_transitions(model, counts, compute_derived(model.chain, draws))
        completed = counted + expected
        previous, mean = draws["transition"].reshape(completed.shape), normalize_rows(completed)
        draws["transition"] = mean.reshape(-1, *matrix.value.shape)
        max_precision = completed.sum(axis=2, keepdims=True)
        if (abs(mean - previous) * np.sqrt(max_precision)).max() < _EM_TOLERANCE:
            break
    min_precision = counted.sum(axis=1, keepdims=True)
    components = [
        mean * min_precision * (max_precision / min_precision) ** exponent
        for exponent in _PRECISION_EXPONENTS
    ]
    floored = np.maximum(np.concatenate(components), np.minimum(counted, 1.0))
    return np.concatenate([counted[None], floored])


class _ImportanceSampler:
    """An adaptive sampler of importance weights for the likelihood of the incomplete segments."""

    def __init__(
        self, model: ObservedChainModel, counts: TransitionCounts, rng: np.random.Generator
    ) -> None:
        self._model, self._counts, self._rng = model, counts, rng
        self._posterior = update_dirichlet_priors(model.parameters, counts)
        self._mixture_weights = np.ones(1)
        if self._posterior["transition"].is_free:
            self._components = _build_proposal_concentrations(model, self._posterior, counts, rng)
            self._log_normalizers = compute_log_beta(self._components).sum(axis=1)
            self._mixture_weights = normalize_rows(np.ones(len(self._components)))

    def sample_log_weights(self, n_draws: int) -> Floats:
        """Return (n_draws,) log weights, and adapt the mixture weights to them."""
        batches = [
            self._sample_batch(batch.stop - batch.start)
            for batch in parallel.split_batches(n_draws, self._counts.transitions.size)
        ]
        log_weights, responsibilities = map(np.concatenate, zip(*batches, strict=True))
        if log_weights.max() > -np.inf:
            adapted = normalize_rows(np.exp(log_weights - log_weights.max()) @ responsibilities)
            uniform_weight = _DEFENSIVE_WEIGHT / len(adapted)
            self._mixture_weights = (1 - 2 * _DEFENSIVE_WEIGHT) * adapted + uniform_weight
            self._mixture_weights[0] += _DEFENSIVE_WEIGHT
        return np.asarray(log_weights)

    def _sample_batch(self, n_draws: int) -> tuple[Floats, Floats]:
        """Return (B,) log weights, and the (B, C) responsibilities of the components."""
        posterior = self._posterior
        initial = self._model.chain.initial.get_parameter(posterior)
        if initial.is_free:
            draws = posterior.sample_prior(self._rng, n_draws)
        else:
            draws = posterior.get_initial_values(n_draws)
        log_ratios = np.zeros((n_draws, 1))
        if posterior["transition"].is_free:
            matrices, log_ratios = self._sample_matrices(n_draws)
            draws["transition"] = matrices.reshape(draws["transition"].shape)
        draws = compute_derived(self._model.chain, draws)
        scores = self._model.score_segments(draws, self._counts)
        # The exact term covers first states only if `initial` is fixed or has a Dirichlet prior.
        if initial.is_derived or not isinstance(initial.prior, priors.Dirichlet | None):
            scores = scores + self._model.score_first_states(draws, self._counts)
        max_ratios = log_ratios.max(axis=1, keepdims=True)
        densities = np.exp(log_ratios - max_ratios) * self._mixture_weights
        log_weights = scores - max_ratios[:, 0] - np.log(densities.sum(axis=1))
        return np.where(np.isnan(log_weights), -np.inf, log_weights), normalize_rows(densities)

    def _sample_matrices(self, n_draws: int) -> tuple[Floats, Floats]:
        """Return (B, H, K) proposals, and (B, C) log density ratios to the first component."""
        rng, components = self._rng, self._components
        concentration = components[rng.choice(len(components), n_draws, p=self._mixture_weights)]
        # Gamma variates of small shape underflow, so they are sampled in log space.
        with np.errstate(divide="ignore"):
            log_matrices = np.log(rng.standard_gamma(concentration + 1))
            exponentials = rng.standard_exponential(concentration.shape)
            log_matrices -= (exponentials + (concentration == 0)) / concentration
        log_matrices -= log_matrices.max(axis=2, keepdims=True)
        log_matrices -= np.log(np.exp(log_matrices).sum(axis=2, keepdims=True))
        exponents = (components - components[0]).reshape(len(components), -1)
        log_ratios = (
            np.where(concentration > 0, log_matrices, 0.0).reshape(n_draws, -1) @ exponents.T
        )
        return np.exp(log_matrices), log_ratios - self._log_normalizers + self._log_normalizers[0]
