"""The marginal likelihood by bridge sampling (Meng and Wong 1996), with a normal proposal.

The likelihood has one copy for each equivalent labeling. The bridge integrates over a fundamental
domain of the labelings, which holds exactly one copy even where modes overlap, and the symmetries
then account for the others. The standard error is that of Frühwirth-Schnatter (2004).
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from bayeshmm import parallel
from bayeshmm.emissions import AdditiveEffects, SeparableProcesses, list_exchangeable_dims
from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.inference.objective import Objective
from bayeshmm.model import (
    LabelSymmetries,
    Permutation,
    find_likelihood_symmetries,
    permute_labels,
)
from bayeshmm.parameters import (
    STATE_DIMS,
    Circle,
    Component,
    Draws,
    Parameter,
    Parameters,
    count_draws,
    find_exchangeable_groups,
    match_permutations,
    select_draws,
)
from bayeshmm.types import Booleans, Floats, Integers

_ALIGNMENT_ITERATIONS = 3
_MIN_DRAWS_PER_CHAIN = 8
_MAX_ENUMERATED_ORDERS = math.factorial(7)


class EvidenceEstimate(NamedTuple):
    """The result of bridge sampling."""

    log_evidence: float
    standard_error: float
    # False if there are too many labelings to enumerate, so that only the visited ones count.
    counts_all_permutations: bool


def run_bridge_sampling(
    objective: Objective,
    draws: Draws,
    n_chains: int,
    rng: np.random.Generator,
    advance: Callable[[int], None] = lambda _: None,
) -> EvidenceEstimate:
    """Estimate the log of the posterior mass that `draws` cover, with all of its labelings.

    That is the log evidence if the chains visit every mode, and one mode's share if they stay in
    it. The first half of each chain fits the proposal, and the second half enters the bridge.
    `advance` receives counts of evaluated points, at most 1.5 times the draws in total.
    """
    parameters, n_draws = objective.parameters, count_draws(draws)
    if n_draws < (min_draws := max(4 * parameters.n_free, _MIN_DRAWS_PER_CHAIN * n_chains)):
        raise ValueError(
            f"the evidence needs at least {min_draws} draws here, but there are {n_draws}"
        )
    chain_length = n_draws // n_chains
    in_first_half = np.arange(n_draws) % chain_length < chain_length // 2
    domain, aligned = build_fundamental_domain(objective), draws
    for _ in range(_ALIGNMENT_ITERATIONS):
        reference = select_draws(aligned, in_first_half)
        aligned, visited_orders = domain.project_draws(draws, reference)
    coordinates = parameters.unconstrain_draws(aligned)
    if not np.isfinite(coordinates).all():
        raise ValueError(
            "some draws have a probability or rate of exactly 0, where a density is unbounded; "
            "the evidence needs priors with larger concentrations"
        )
    # Each angle is integrated over the one period that is centered on its draws.
    is_angle, circle = _build_angle_mask(parameters), Circle((), 0.0, 1.0)
    angle_centers = circle.compute_mean(coordinates[:, is_angle])
    coordinates[:, is_angle] = circle.unwrap_draws(coordinates[:, is_angle])
    proposal = _NormalProposal(coordinates[in_first_half])

    def compute_log_ratios(points: Floats) -> Floats:
        log_target = _compute_log_target(objective, domain, visited_orders, points, advance)
        return log_target - proposal.compute_log_density(points)

    points = proposal.sample_points(rng, n_draws)
    in_domain = (abs(points[:, is_angle] - angle_centers) <= np.pi).all(axis=1)
    in_domain &= domain.contains_draws(parameters.constrain_coordinates(points), reference)
    proposal_ratios = np.full(n_draws, -np.inf)
    proposal_ratios[in_domain] = compute_log_ratios(points[in_domain])
    posterior_ratios = compute_log_ratios(coordinates[~in_first_half]).reshape(n_chains, -1)
    log_evidence, standard_error = _solve_bridge_equation(posterior_ratios, proposal_ratios)
    # Labelings with other priors that the chains did not visit are added by importance sampling.
    all_orders = domain.list_distinct_orders()
    if all_orders is not None and len(all_orders) > len(visited_orders):
        second_half = select_draws(aligned, ~in_first_half)
        log_weights = domain.sum_prior_densities(second_half, all_orders)
        log_weights -= domain.sum_prior_densities(second_half, visited_orders)
        weights = np.exp(log_weights - log_weights.max()).reshape(n_chains, -1)
        log_evidence += log_weights.max() + math.log(weights.mean())
        standard_error = math.sqrt(standard_error**2 + _estimate_log_mean_variance(weights))
    log_evidence += domain.log_multiplicity
    return EvidenceEstimate(float(log_evidence), standard_error, all_orders is not None)


def _build_angle_mask(parameters: Parameters) -> Booleans:
    """Return the (n_free,) mask of the coordinates that are angles."""
    is_angle = [isinstance(parameter.constraint, Circle) for parameter in parameters.free]
    return np.repeat(is_angle, [parameter.constraint.size for parameter in parameters.free])


def _compute_log_target(
    objective: Objective,
    domain: FundamentalDomain,
    orders: Integers,
    points: Floats,
    advance: Callable[[int], None],
) -> Floats:
    """Return the unnormalized log posterior at unconstrained `points`, summed over `orders`."""
    with np.errstate(all="ignore"):
        draws = objective.constrain_coordinates(points)
        log_target = domain.sum_prior_densities(draws, orders)
        log_target += objective.parameters.compute_log_jacobian(points)

    def add_log_likelihood(batch: slice) -> Floats:
        with np.errstate(all="ignore"):
            log_likelihood = objective.build_trellis(select_draws(draws, batch)).log_likelihood()
            return np.asarray(log_target[batch] + log_likelihood.sum(axis=1))

    batches = parallel.split_batches(len(points), objective.observations.trellis_size)
    for batch, values in zip(
        batches, parallel.map_parallel(add_log_likelihood, batches), strict=True
    ):
        log_target[batch] = np.where(np.isnan(values), -np.inf, values)
        advance(len(values))
    return log_target


class _NormalProposal:
    """The multivariate normal distribution with the mean and covariance of (B, P) points."""

    def __init__(self, points: Floats) -> None:
        self._mean = points.mean(axis=0)
        self._cholesky = np.linalg.cholesky(np.atleast_2d(np.cov(points.T)))

    def sample_points(self, rng: np.random.Generator, n_points: int) -> Floats:
        noise = rng.standard_normal((n_points, len(self._mean)))
        return np.asarray(self._mean + noise @ self._cholesky.T)

    def compute_log_density(self, points: Floats) -> Floats:
        whitened = np.linalg.solve(self._cholesky, (points - self._mean).T)
        log_normalizer = np.log(np.diag(self._cholesky) * math.sqrt(2 * math.pi)).sum()
        return np.asarray(-0.5 * (whitened**2).sum(axis=0) - log_normalizer)


def _estimate_ess(values: Floats, method: str) -> float:
    """Return the effective sample size of (chain, draw) values."""
    with GLOBAL_STATE_LOCK:
        from arviz_stats.base import array_stats

        return float(array_stats.ess(values, method=method))


def _estimate_log_mean_variance(values: Floats) -> float:
    """Return the Monte Carlo variance of the log of the mean of positive (chain, draw) values."""
    values = values / values.mean()
    return float(values.var() / _estimate_ess(values, "mean"))


def _solve_bridge_equation(
    posterior_ratios: Floats, proposal_ratios: Floats
) -> tuple[float, float]:
    """Return the log normalizer and its standard error, from log(target / proposal) in each sample.

    `posterior_ratios` is (chain, draw), and `proposal_ratios` is a vector of independent draws.
    """
    from scipy.optimize import brentq
    from scipy.special import expit

    finite_ratios = proposal_ratios[np.isfinite(proposal_ratios)]
    if not len(finite_ratios):
        raise ValueError("no proposal draw has positive posterior density; sample more draws")
    ess = min(_estimate_ess(posterior_ratios, "bulk"), posterior_ratios.size)
    log_odds = math.log(ess / len(proposal_ratios))

    def compute_terms(log_z: float) -> tuple[Floats, Floats]:
        return expit(log_z - posterior_ratios - log_odds), expit(proposal_ratios - log_z + log_odds)

    def compute_residual(log_z: float) -> float:
        posterior_terms, proposal_terms = compute_terms(log_z)
        return float(math.exp(log_odds) * posterior_terms.mean() - proposal_terms.mean())

    ratios = np.concatenate([posterior_ratios.ravel(), finite_ratios])
    log_z = brentq(compute_residual, ratios.min() - 50, ratios.max() + 50, xtol=1e-10)
    posterior_terms, proposal_terms = compute_terms(log_z)
    variance = _estimate_log_mean_variance(posterior_terms)
    variance += (proposal_terms / proposal_terms.mean()).var() / len(proposal_terms)
    return float(log_z), math.sqrt(variance)


# Fundamental domains


@dataclass(frozen=True)
class FundamentalDomain(ABC):
    """A region of parameter space that holds one of each set of points with equal likelihood.

    It is defined by parameter values, since state probabilities can tie, as for two empty states.
    Labelings whose priors differ are given as (R, processes, K) *orders* of the states.
    """

    objective: Objective

    @abstractmethod
    def project_draws(self, draws: Draws, reference: Draws) -> tuple[Draws, Integers]:
        """Relabel `draws` into the domain around `reference`. Also return the visited orders."""

    @abstractmethod
    def list_distinct_orders(self) -> Integers | None:
        """Return one order for each distinct prior, or None if they cannot be enumerated."""

    @property
    @abstractmethod
    def log_multiplicity(self) -> float:
        """The log of the number of labelings that each distinct order represents."""

    def contains_draws(self, draws: Draws, reference: Draws) -> Booleans:
        """Return the (B,) mask of the draws that `project_draws` leaves unchanged."""
        projected, n_draws = self.project_draws(draws, reference)[0], count_draws(draws)
        is_equal = [(x == draws[k]).reshape(n_draws, -1).all(axis=1) for k, x in projected.items()]
        return np.asarray(np.all(is_equal, axis=0))

    def sum_prior_densities(self, draws: Draws, orders: Integers) -> Floats:
        """Return the (B,) log of the total prior density of `draws` relabeled by each order."""
        total = np.full(count_draws(draws), -np.inf)
        for order in orders:
            permutation = Permutation.from_states(order[None])
            permuted = permute_labels(self.objective.model, draws, permutation)
            total = np.logaddexp(total, self.objective.parameters.compute_log_prior(permuted))
        return total


def build_fundamental_domain(objective: Objective) -> FundamentalDomain:
    """Return the fundamental domain for the objective's kind of model."""
    emission = objective.model.emission
    if isinstance(emission, AdditiveEffects):
        return _AdditiveDomain(objective, emission)
    if isinstance(emission, SeparableProcesses):
        return _CoupledDomain(objective)
    return _SingleChainDomain(objective)


class _SingleChainDomain(FundamentalDomain):
    """The points whose states and mixture components are closest to those of the reference."""

    @cached_property
    def _matcher(self) -> _ParameterMatcher:
        model, parameters = self.objective.model, self.objective.parameters
        known_states = self.objective.observations.known_states
        symmetries = find_likelihood_symmetries(
            model, known_states, parameters, include_rotations=True
        )
        return _ParameterMatcher(model.emission, parameters, symmetries)

    def project_draws(self, draws: Draws, reference: Draws) -> tuple[Draws, Integers]:
        orders = self._matcher.match_states(draws, reference)
        draws = self.objective.parameters.permute_states(draws, orders)
        return self._matcher.align_components(draws, reference), self._invert_distinct(orders)

    def list_distinct_orders(self) -> Integers | None:
        symmetries, (prior_groups,) = (
            self._matcher.symmetries,
            self.objective.symmetries.state_groups,
        )
        (groups,), orders = symmetries.state_groups, []
        members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        for rotation in symmetries.rotations:
            # Only the groups that the priors subdivide need enumerating.
            blocks = [states for states in members if np.ptp(prior_groups[rotation[states]])]
            if math.prod(math.factorial(len(states)) for states in blocks) > _MAX_ENUMERATED_ORDERS:
                return None
            for images in product(*(permutations(rotation[states]) for states in blocks)):
                orders.append(rotation.copy())
                for states, image in zip(blocks, images, strict=True):
                    orders[-1][states] = image
        return self._invert_distinct(np.array(orders))

    @property
    def log_multiplicity(self) -> float:
        state_count = _count_log_permutations(*self.objective.symmetries.state_groups)
        return state_count + self._matcher.log_component_multiplicity

    def _invert_distinct(self, projections: Integers) -> Integers:
        """Return the orders that undo (N, K) `projections`, without those of equal priors."""
        (prior_groups,) = self.objective.symmetries.state_groups
        indices = np.unique(prior_groups[projections], axis=0, return_index=True)[1]
        return np.argsort(projections[indices], axis=1)[:, None]


class _CoupledDomain(FundamentalDomain):
    """The product of the single-chain domains of the processes' own columns."""

    @cached_property
    def _matchers(self) -> list[_ParameterMatcher]:
        symmetries, columns = self.objective.symmetries, self.objective.model.emission.children
        return [
            _ParameterMatcher(column, column.parameters, symmetries.select_process(index))
            for index, column in enumerate(columns)
        ]

    def project_draws(self, draws: Draws, reference: Draws) -> tuple[Draws, Integers]:
        orders = np.stack([m.match_states(draws, reference) for m in self._matchers], axis=1)
        draws = permute_labels(self.objective.model, draws, Permutation.from_states(orders))
        for matcher in self._matchers:
            draws = matcher.align_components(draws, reference)
        return draws, self.objective.symmetries.identity.states

    def list_distinct_orders(self) -> Integers | None:
        symmetries = self.objective.symmetries
        return None if symmetries.has_nonexchangeable_states else symmetries.identity.states

    @property
    def log_multiplicity(self) -> float:
        state_count = _count_log_permutations(*self.objective.symmetries.state_groups)
        return state_count + sum(matcher.log_component_multiplicity for matcher in self._matchers)


@dataclass(frozen=True)
class _AdditiveDomain(FundamentalDomain):
    """The points whose additive effects are in ascending order."""

    emission: AdditiveEffects

    @property
    def _priors_depend_on_baseline(self) -> bool:
        """Whether the priors of exchangeable states change with the choice of the first one."""
        return bool(self.emission.symmetric_parameters)

    def project_draws(self, draws: Draws, reference: Draws) -> tuple[Draws, Integers]:
        model, symmetries = self.objective.model, self.objective.symmetries
        permutation = symmetries.sort_by_effects(self.emission.get_effects(draws))
        return permute_labels(model, draws, permutation), symmetries.identity.states

    def list_distinct_orders(self) -> Integers | None:
        symmetries = self.objective.symmetries
        if symmetries.has_nonexchangeable_states or symmetries.process_groups.any():
            return None
        if not self._priors_depend_on_baseline:
            return symmetries.identity.states
        n_processes, n_states = symmetries.state_groups.shape
        if math.factorial(n_states) ** n_processes > _MAX_ENUMERATED_ORDERS:
            return None
        return np.array(list(product(permutations(range(n_states)), repeat=n_processes)))

    @property
    def log_multiplicity(self) -> float:
        symmetries = self.objective.symmetries
        if self._priors_depend_on_baseline and self.list_distinct_orders() is not None:
            return _count_log_permutations(symmetries.process_groups)
        return _count_log_permutations(symmetries.process_groups, *symmetries.state_groups)


def _count_log_permutations(*all_groups: Integers) -> float:
    """Return the log of the number of permutations within each of several sets of groups."""
    return sum(math.lgamma(size + 1) for groups in all_groups for size in np.bincount(groups))


def _embed_values(parameter: Parameter, draws: Draws) -> Floats:
    """Return the values with a new last axis: of size 1, or the cosine and sine of an angle."""
    values = draws[parameter.name]
    if isinstance(parameter.constraint, Circle):
        return np.stack([np.cos(values), np.sin(values)], axis=-1)
    return values[..., None]


def _compute_agreement(features: Floats, reference: Floats) -> Floats:
    """Return (B, k, j) scores of label j of `features` (B, n, F) under label k of `reference`.

    They are normal log densities, up to terms that no permutation changes.
    """
    mean, variance = reference.mean(axis=0), reference.var(axis=0)
    precision = 1 / np.where(variance > 0, variance, np.inf)
    features, mean = features - mean.mean(axis=0), mean - mean.mean(axis=0)
    return np.asarray((2 * features @ (mean * precision).T - features**2 @ precision.T).mT)


@dataclass(frozen=True)
class _MixtureComponents:
    """The components along `dim` of one state's mixture, or with `state` None of a tied one."""

    parameters: Parameters
    dim: str
    state: int | None

    @cached_property
    def groups(self) -> Integers:
        n_components = len(self.parameters.coords[self.dim])
        return find_exchangeable_groups(self.parameters, n_components, (), (self.dim,), self.state)

    def get_views(self, draws: Draws) -> list[Floats]:
        """Return a (B, component, ...) view of each parameter's entries for these components."""
        views = [
            np.moveaxis(draws[k], 1 + p.dims.index(self.dim), 1) for k, p in self.parameters.items()
        ]
        return views if self.state is None else [view[:, :, self.state] for view in views]

    def compute_features(self, draws: Draws) -> Floats:
        views = self.get_views({k: _embed_values(p, draws) for k, p in self.parameters.items()})
        return np.concatenate([view.reshape(*view.shape[:2], -1) for view in views], axis=2)


class _ParameterMatcher:
    """Matches one chain's states and mixture components to reference draws, by their values."""

    def __init__(
        self, emission: Component, parameters: Parameters, symmetries: LabelSymmetries
    ) -> None:
        self.symmetries, self._parameters = symmetries, parameters
        self._n_states = symmetries.state_groups.shape[1]
        self._component_dims = list_exchangeable_dims(emission)
        self._mixtures: list[_MixtureComponents] = []
        for dim in self._component_dims:
            members = Parameters.from_parameters(*(p for p in parameters.values() if dim in p.dims))
            is_tied = any(parameter.dims[0] != "state" for parameter in members.values())
            states = [None] if is_tied else range(self._n_states)
            self._mixtures += [_MixtureComponents(members, dim, state) for state in states]

    @property
    def log_component_multiplicity(self) -> float:
        """The log of the number of equivalent orders of the mixture components."""
        return _count_log_permutations(*(mixture.groups for mixture in self._mixtures))

    def match_states(self, draws: Draws, reference: Draws) -> Integers:
        """Return the (B, K) orders that bring the states closest to those of `reference`."""
        features = (self._compute_state_features(x) for x in (draws, reference))
        return self.symmetries.match_states(_compute_agreement(*features))

    def align_components(self, draws: Draws, reference: Draws) -> Draws:
        """Return a copy of `draws` with each mixture's components closest to `reference`."""
        draws = {name: values.copy() for name, values in draws.items()}
        for mixture in self._mixtures:
            agreement = _compute_agreement(*map(mixture.compute_features, (draws, reference)))
            orders = match_permutations(agreement, mixture.groups)
            for view in mixture.get_views(draws):
                view[...] = view[np.arange(len(orders))[:, None], orders]
        return draws

    def _compute_state_features(self, draws: Draws) -> Floats:
        """Return (B, K, F) features that no relabeling of other states or components changes."""
        blocks = [np.zeros((count_draws(draws), self._n_states, 1))]
        for parameter in self._parameters.free:
            values, dims = _embed_values(parameter, draws), parameter.dims
            if "from_state" in dims and "to_state" in dims:
                rows = np.moveaxis(values, [1 + dims.index(dim) for dim in STATE_DIMS[1:]], [1, 2])
                values = np.stack([np.einsum("bkk...->bk...", rows), rows.min(axis=2)], axis=2)
            elif "state" in dims:
                for axis, dim in enumerate(dims, start=1):
                    if dim in self._component_dims:
                        values = np.sort(values, axis=axis)
                values = np.moveaxis(values, 1 + dims.index("state"), 1)
            else:
                continue
            blocks.append(values.reshape(*values.shape[:2], -1))
        return np.concatenate(blocks, axis=2)
