"""The M step of EM and the parameter step of Gibbs sampling, for any component.

A component provides its expected complete-data log density (`SufficientStatistics`), or delegates
to its children (`CompositeStatistics`). That suffices for a numerical M step. `ConjugateUpdates`
adds closed forms and Gibbs sampling, and the `Custom...` classes replace a whole step.

Priors are read from the argument `parameters`, not from the component, because maximum likelihood
and initialization replace them. B is the number of draws, and S the type of the statistics.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from bayeshmm.parameters.component import Component
from bayeshmm.parameters.draws import Draws, count_draws, merge_draws, select_draws, sum_per_draw
from bayeshmm.parameters.newton import maximize_newton
from bayeshmm.parameters.parameter import Parameter, Parameters
from bayeshmm.parameters.priors import LikelihoodStatistics
from bayeshmm.types import Floats

# The unconstrained coordinate from which a value on the boundary starts.
_BOUNDARY_COORDINATE = 30.0


class ObjectiveBlock(NamedTuple):
    """The terms of an expected log density that depend on the parameters in `names`."""

    names: tuple[str, ...]
    # The number of terms. Each depends only on its own equal slice of those parameters.
    n_densities: int
    # Maps B draws to (B, n_densities), or to (B, any size) if `n_densities` is 1.
    log_density: Callable[[Draws], Floats]


# Optional interfaces


class SufficientStatistics[S](Component):
    """A component whose parameters can be updated from statistics of the data and the states."""

    @abstractmethod
    def compute_expected_log_density(self, draws: Draws, statistics: S) -> Floats:
        """Return the (B,) objective of the M step, up to a constant and without the priors."""


class SeparableStatistics[S](SufficientStatistics[S]):
    """A component whose objective is a sum over U densities, usually one for each state.

    Parameters whose leading dimensions are `density_dims` are optimized and differentiated for all
    densities at once.
    """

    @property
    @abstractmethod
    def density_dims(self) -> tuple[str, ...]:
        """The dimensions that index the densities."""

    @property
    @abstractmethod
    def n_densities(self) -> int:
        """U, the product of the sizes of `density_dims`."""

    @abstractmethod
    def compute_density_terms(self, draws: Draws, statistics: S) -> Floats:
        """Return the (B, U) terms of the expected log density."""

    def compute_expected_log_density(self, draws: Draws, statistics: S) -> Floats:
        return sum_per_draw(self.compute_density_terms(draws, statistics))


class CompositeStatistics[S](Component):
    """A component whose parameters all belong to children, which are updated one at a time."""

    @abstractmethod
    def split_statistics(
        self, statistics: S, rng: np.random.Generator | None = None
    ) -> Sequence[object]:
        """Return each child's statistics, with latent variables sampled by `rng` or averaged."""


class ConjugateUpdates[S](Component):
    """A component in which some parameters have a conjugate conditional likelihood."""

    @abstractmethod
    def get_conjugate_update(
        self, name: str, draws: Draws, statistics: S
    ) -> LikelihoodStatistics | None:
        """Return the likelihood of parameter `name` given the others, or None if not conjugate."""


class DerivedParameters(Component):
    """A component with parameters that are deterministic functions of the others."""

    @abstractmethod
    def compute_derived(self, draws: Draws) -> Draws:
        """Return `draws` with the derived parameters recomputed."""


class CustomMaximization[S](Component):
    """A component with its own M step, which may call `run_default_m_step` for some parameters."""

    @abstractmethod
    def maximize_parameters(self, parameters: Parameters, draws: Draws, statistics: S) -> Draws:
        """Return draws whose objective is no lower than that of `draws`."""


class CustomGibbsStep[S](Component):
    """A component with its own Gibbs step, such as a block update or a Metropolis correction."""

    @abstractmethod
    def resample_parameters(
        self, parameters: Parameters, draws: Draws, statistics: S, rng: np.random.Generator
    ) -> Draws:
        """Return new draws, by a step that leaves the conditional posterior invariant."""


class CustomConjugacyCheck[S](Component):
    """A component whose `CustomGibbsStep` supports other parameters than the conjugate ones."""

    @abstractmethod
    def find_nonconjugate_parameters(
        self, parameters: Parameters, draws: Draws, statistics: S
    ) -> list[Parameter]:
        """Return the free parameters that the Gibbs step cannot sample."""


# Entry points, which accept any component


def _split_by_child[S](
    component: CompositeStatistics[S], statistics: S, rng: np.random.Generator | None = None
) -> Iterator[tuple[Component, object]]:
    return zip(component.children, component.split_statistics(statistics, rng), strict=True)


def compute_derived(component: Component, draws: Draws) -> Draws:
    """Recompute the derived parameters: the component's own, or else those of its children."""
    if isinstance(component, DerivedParameters):
        return component.compute_derived(draws)
    for child in component.children:
        draws = compute_derived(child, draws)
    return draws


def compute_expected_log_density(component: Component, draws: Draws, statistics: object) -> Floats:
    """Return the (B,) objective of the M step, up to a constant and without the priors."""
    if isinstance(component, SufficientStatistics):
        return component.compute_expected_log_density(draws, statistics)
    total = np.zeros(count_draws(draws))
    if isinstance(component, CompositeStatistics):
        for child, child_statistics in _split_by_child(component, statistics):
            total = total + compute_expected_log_density(child, draws, child_statistics)
    elif component.parameters.free:
        raise TypeError(
            f"{type(component).__name__} has free parameters, but implements neither "
            "SufficientStatistics nor CompositeStatistics"
        )
    return total


def get_objective_blocks(component: Component, statistics: object) -> list[ObjectiveBlock]:
    """Split the expected log density into blocks that take any draws. `statistics` has B = 1."""
    if isinstance(component, CompositeStatistics):
        pairs = _split_by_child(component, statistics)
        return [block for pair in pairs for block in get_objective_blocks(*pair)]
    if isinstance(component, SeparableStatistics):
        compute_terms = partial(component.compute_density_terms, statistics=statistics)
        dims, n_densities = component.density_dims, component.n_densities
        return [
            ObjectiveBlock(
                (name,), n_densities if p.dims[: len(dims)] == dims else 1, compute_terms
            )
            for name, p in component.parameters.items()
        ]

    def compute_log_density(draws: Draws) -> Floats:
        singles = (select_draws(draws, [index]) for index in range(count_draws(draws)))
        completed = (compute_derived(component, single) for single in singles)
        return np.array([compute_expected_log_density(component, x, statistics) for x in completed])

    return [ObjectiveBlock(tuple(component.parameters), 1, compute_log_density)]


def maximize_parameters(
    component: Component, parameters: Parameters, draws: Draws, statistics: object
) -> Draws:
    """Return `draws` after an M step on the component's free parameters."""
    if isinstance(component, CustomMaximization):
        return component.maximize_parameters(parameters, draws, statistics)
    if isinstance(component, CompositeStatistics):
        for child, child_statistics in _split_by_child(component, statistics):
            draws = maximize_parameters(child, parameters, draws, child_statistics)
        return draws
    return run_default_m_step(component, parameters, draws, statistics)


def resample_parameters(
    component: Component,
    parameters: Parameters,
    draws: Draws,
    statistics: object,
    rng: np.random.Generator,
) -> Draws:
    """Return `draws` after a Gibbs step, given the `statistics` of a sampled state path."""
    if isinstance(component, CustomGibbsStep):
        return component.resample_parameters(parameters, draws, statistics, rng)
    if isinstance(component, CompositeStatistics):
        for child, child_statistics in _split_by_child(component, statistics, rng):
            draws = resample_parameters(child, parameters, draws, child_statistics, rng)
        return draws
    return run_default_gibbs_step(component, parameters, draws, statistics, rng)


def find_nonconjugate_parameters(
    component: Component, parameters: Parameters, draws: Draws, statistics: object
) -> list[Parameter]:
    """Return the free parameters that `resample_parameters` cannot sample."""
    if isinstance(component, CustomConjugacyCheck):
        return component.find_nonconjugate_parameters(parameters, draws, statistics)
    if isinstance(component, CompositeStatistics):
        return [
            parameter
            for child, child_statistics in _split_by_child(component, statistics)
            for parameter in find_nonconjugate_parameters(
                child, parameters, draws, child_statistics
            )
        ]
    return run_default_conjugacy_check(component, parameters, draws, statistics)


# Default steps, which custom ones reuse. `names` restricts a step to some parameters.


def select_free_parameters(
    component: Component, parameters: Parameters, names: Collection[str] | None = None
) -> list[Parameter]:
    """Return the entries of `parameters` for the component's free parameters."""
    free = component.parameters.free
    return [parameters[p.name] for p in free if names is None or p.name in names]


def _get_conjugate_update(
    component: Component, parameter: Parameter, draws: Draws, statistics: object
) -> LikelihoodStatistics | None:
    """Return the likelihood of `parameter` if its prior is conjugate to it, and otherwise None."""
    if not isinstance(component, ConjugateUpdates):
        return None
    likelihood = component.get_conjugate_update(parameter.name, draws, statistics)
    return likelihood if parameter.is_conjugate_to(likelihood) else None


def maximize_conjugate(
    component: Component, free: Sequence[Parameter], draws: Draws, statistics: object
) -> tuple[Draws, Parameters]:
    """Set each conjugate parameter in `free` to its conditional mode. Also return the others."""
    draws, remaining = dict(draws), Parameters()
    for parameter in free:
        likelihood = _get_conjugate_update(component, parameter, draws, statistics)
        if likelihood is None:
            remaining[parameter.name] = parameter
        else:
            previous = draws[parameter.name]
            draws[parameter.name] = parameter.compute_posterior_mode(likelihood, previous)
    return draws, remaining


def run_default_m_step(
    component: Component,
    parameters: Parameters,
    draws: Draws,
    statistics: object,
    names: Collection[str] | None = None,
) -> Draws:
    """Update each conjugate parameter in closed form, and then the others jointly."""
    if not (free := select_free_parameters(component, parameters, names)):
        return draws
    draws, remaining = maximize_conjugate(component, free, draws, statistics)
    if not remaining:
        return draws
    if isinstance(component, SeparableStatistics) and all(
        parameter.dims == component.density_dims for parameter in remaining.values()
    ):
        compute_terms = partial(component.compute_density_terms, statistics=statistics)
        return maximize_numerically(remaining, draws, compute_terms, component.n_densities)
    compute_total = partial(compute_expected_log_density, component, statistics=statistics)
    return maximize_numerically(remaining, draws, compute_total)


def run_default_gibbs_step(
    component: Component,
    parameters: Parameters,
    draws: Draws,
    statistics: object,
    rng: np.random.Generator,
    names: Collection[str] | None = None,
) -> Draws:
    """Sample each free parameter from its conjugate full conditional."""
    draws = dict(draws)
    for parameter in select_free_parameters(component, parameters, names):
        likelihood = _get_conjugate_update(component, parameter, draws, statistics)
        if likelihood is None:
            raise ValueError(f"{parameter.name} has no conjugate update for a Gibbs step")
        posterior = parameter.compute_posterior(likelihood)
        draws[parameter.name] = likelihood.conjugate.sample_natural(rng, *posterior)
    return draws


def run_default_conjugacy_check(
    component: Component,
    parameters: Parameters,
    draws: Draws,
    statistics: object,
    names: Collection[str] | None = None,
) -> list[Parameter]:
    """Return the free parameters that `run_default_gibbs_step` cannot sample."""
    free = select_free_parameters(component, parameters, names)
    return [p for p in free if _get_conjugate_update(component, p, draws, statistics) is None]


def maximize_numerically(
    parameters: Parameters,
    draws: Draws,
    log_density: Callable[[Draws], Floats],
    n_densities: int = 1,
) -> Draws:
    """Increase `log_density` plus the log prior over `parameters`, separately for each draw.

    `log_density` returns (B,). If every parameter has one scalar for each of `n_densities`
    independent densities, it returns (B, `n_densities`), and each density is optimized separately.
    """
    n_draws = count_draws(draws)
    priors = parameters.active_priors

    def build_draws(points: Floats) -> Draws:
        coordinates = points.reshape(n_draws, n_densities, -1).mT.reshape(n_draws, -1)
        return draws | parameters.constrain_coordinates(coordinates)

    def compute_objective(trial: Draws) -> Floats:
        if n_densities == 1:
            return log_density(trial).ravel() + parameters.compute_log_prior(trial)
        terms = (prior.compute_log_terms(trial[name]).ravel() for name, prior in priors.items())
        return sum(terms, log_density(trial).ravel())

    with np.errstate(all="ignore"):
        coordinates = np.nan_to_num(
            parameters.unconstrain_draws(draws),
            posinf=_BOUNDARY_COORDINATE,
            neginf=-_BOUNDARY_COORDINATE,
        )
        start = coordinates.reshape(n_draws, -1, n_densities).mT.reshape(n_draws * n_densities, -1)
        best = build_draws(maximize_newton(lambda x: compute_objective(build_draws(x)), start))
        gains = (compute_objective(best) - compute_objective(draws)).reshape(n_draws, -1)
        return merge_draws(np.nansum(gains, axis=1) > 0, best, draws)
