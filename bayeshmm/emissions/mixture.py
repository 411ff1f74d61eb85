"""A mixture of M densities of one family inside each state, and the order of its components."""

import math
import weakref
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Self

import numpy as np

from bayeshmm import parallel
from bayeshmm.data import Sequences
from bayeshmm.emissions import kernels
from bayeshmm.emissions.clustering import assign_clusters, fit_cluster_centers
from bayeshmm.emissions.composite import ColumnsData, IndependentColumns, WrapperEmission
from bayeshmm.emissions.default_priors import DIRICHLET_DEFAULT, build_simplex_prior
from bayeshmm.emissions.family import Family, SharedNames, parse_shared
from bayeshmm.emissions.family_emission import ParametricEmission
from bayeshmm.emissions.interface import (
    CdfPair,
    Description,
    Distribution,
    Emission,
    EncodedData,
    LatentStatistics,
)
from bayeshmm.emissions.parameter_block import CategoryCounts, ParameterBlock
from bayeshmm.emissions.zero_mass import ZeroMassEmission, convert_family
from bayeshmm.parameters import (
    Axes,
    Component,
    Draws,
    Parameter,
    SettingLike,
    Tensor,
    convert_setting,
    count_draws,
    find_exchangeable_groups,
    format_call,
    format_setting,
    match_permutations,
    sample_categorical,
    select_draws,
)
from bayeshmm.trellis.batch import log
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_count

# The number of steps that initialization clusters, for each component.
_SAMPLE_SIZE_PER_COMPONENT = 60
# The number of entries of each parameter that are candidates for ordering the components.
_MAX_KEY_ENTRIES = 8
# An entry separates the components if tying it loses this many nats: about four standard errors.
_MIN_SEPARATION = 8.0
# Responsibilities, cached for the lifetime of the log density that they were computed with, so
# that the M step reuses them. An entry references the objects whose ids are its key.
_RESPONSIBILITIES: dict[tuple[int, ...], tuple[Floats, object]] = {}


class ExchangeableAxis(Component):
    """An emission whose likelihood is invariant to permuting one axis within each state."""

    @property
    @abstractmethod
    def exchangeable_dim(self) -> str:
        """The name of that axis in the resolved parameters."""


class Mixture(WrapperEmission, ExchangeableAxis):
    """In each state, a mixture of `components` densities of one family.

    The family's parameters gain a `component` dimension after `state`, and a shared parameter is
    tied across both. Exchangeable components are returned in ascending order of the first
    parameter that separates them, and are aligned across posterior draws.

    Parameters
    ----------
    family : Family
        The distribution of each component, such as `bh.Normal()`.
    components : int
        The number of components in each state.
    weights : PyMC distribution or array_like, optional
        The prior or the fixed value of the mixture weights, of shape (state, component). The
        default prior is Dirichlet with concentration 1.1.
    shared : "weights", optional
        Ties the weights across states.
    """

    children: tuple[Emission, ParameterBlock]

    def __init__(
        self,
        family: Family | Emission,
        components: int,
        weights: SettingLike = None,
        *,
        shared: SharedNames = (),
    ) -> None:
        if not isinstance(family, Family | ParametricEmission | ZeroMassEmission):
            raise TypeError(f"family must be one family, like bh.Normal(), got {family!r}")
        self.components = validate_count("components", components)
        if isinstance(weights, str):
            raise TypeError(f"weights must be numbers or a PyMC .dist(), got {weights!r}")
        settings = {"weights": convert_setting("weights", weights)}
        block = ParameterBlock(settings, parse_shared(shared, settings))
        self.children = (convert_family(family), block)

    @property
    def weights_block(self) -> ParameterBlock:
        """The block that holds the parameter `weights`."""
        return self.children[1]

    def _get_options(self) -> dict[str, object]:
        shared = self.weights_block.shared
        return ({"shared": shared} if shared else {}) | {"components": self.components}

    def __repr__(self) -> str:
        groups = {"family": self.inner}, self._get_options(), self.weights_block.settings
        return format_call(type(self).__name__, *groups)

    def describe_variables(self, prefix: str = "") -> list[Description]:
        (inner,), name = self.inner.describe_variables(prefix), f"{prefix}weights"
        options = [f"{key}={value!r}" for key, value in self._get_options().items()]
        line = format_setting(name, self.weights_block.settings["weights"], DIRICHLET_DEFAULT)
        return [inner.wrap_distribution(type(self).__name__, [name, *options], [line])]

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        labels = tuple(range(self.components))
        block = self.weights_block.resolve_priors(
            axes,
            prefix,
            domains={"weights": "simplex"},
            core_axes={"weights": {"component": labels}},
            default_priors={"weights": build_simplex_prior(self.components)},
        )
        inner = self.inner.resolve_priors(data, axes | {f"{prefix}component": labels}, prefix)
        return self._replace_children(inner, block)

    @property
    def exchangeable_dim(self) -> str:
        return f"{self.weights_block.prefix}component"

    # Evaluation

    def _get_weights(self, draws: Draws) -> Floats:
        """Return the (B, K, M) mixture weights."""
        return self.weights_block.get_density_values(draws)["weights"]

    def _evaluate_components(self, draws: Draws, encoded: EncodedData) -> tuple[Floats, Floats]:
        """Return the (B, T, K) log density and the (B, T, K, M) responsibilities."""
        terms = self.inner.compute_log_density(draws, encoded)
        responsibilities = terms.reshape(*terms.shape[:2], -1, self.components)
        shape = responsibilities.shape[:3]
        log_density, sums = np.empty(shape), np.empty(shape)
        log_weights = np.ascontiguousarray(log(self._get_weights(draws)))
        run_kernel = kernels.build_mixture_kernel(self.components)
        run_kernel(responsibilities, log_weights, log_density, sums)
        log_density += np.log(sums, out=sums)
        log_density[:, ~encoded.observed_mask] = 0.0
        return log_density, responsibilities

    def _get_cache_inputs(self, draws: Draws, encoded: EncodedData) -> tuple[object, ...]:
        return (self, encoded, *(draws[name] for name in self.parameters))

    def compute_log_density(self, draws: Draws, encoded: EncodedData) -> Floats:
        log_density, responsibilities = self._evaluate_components(draws, encoded)
        inputs = self._get_cache_inputs(draws, encoded)
        key = tuple(map(id, inputs))
        _RESPONSIBILITIES[key] = responsibilities, inputs
        weakref.finalize(log_density, _RESPONSIBILITIES.pop, key, None)
        return log_density

    def compute_cdf(self, draws: Draws, encoded: EncodedData) -> CdfPair:
        weights = self._get_weights(draws)

        def average_components(cdf: Floats) -> Floats:
            cdf = cdf.reshape(*cdf.shape[:2], *weights.shape[1:], -1)
            return np.asarray(np.einsum("btkmc,bkm->btkc", cdf, weights))

        lower, upper = self.inner.compute_cdf(draws, encoded)
        average = average_components(upper)
        return (average if lower is upper else average_components(lower)), average

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        weights = self.weights_block.get_path_values(draws, states)["weights"]
        densities = states * self.components + sample_categorical(weights, rng)
        return self.inner.sample_observations(draws, densities, data, rng)

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        import pymc as pm

        weights = self.weights_block.get_tensors(tensors, n_states)["weights"]
        (components,) = self.inner.build_distribution(tensors, data, n_states)
        return [pm.Mixture.dist(weights, components)]

    # Inference

    def compute_statistics(
        self, draws: Draws, encoded: EncodedData, weights: Floats
    ) -> LatentStatistics:
        cached = _RESPONSIBILITIES.get(tuple(map(id, self._get_cache_inputs(draws, encoded))))
        responsibilities = cached[0] if cached else self._evaluate_components(draws, encoded)[1]
        if not encoded.observed_mask.all():
            weights = weights * encoded.observed_mask[:, None]
        split = partial(self._split_weights, draws, encoded, weights, responsibilities)
        return LatentStatistics(split)

    def _split_weights(
        self,
        draws: Draws,
        encoded: EncodedData,
        weights: Floats,
        responsibilities: Floats,
        rng: np.random.Generator | None,
    ) -> list[object]:
        """Return the children's statistics, after dividing `weights` among the components."""
        n_draws, n_steps, n_states, n_components = responsibilities.shape
        shape = (n_draws, n_steps, n_states * n_components)
        counts = np.zeros((n_draws, n_states, n_components))
        if rng is None:
            density_weights = np.empty(shape)
            responsibilities = self._break_symmetry(draws, encoded, weights, responsibilities)
            run_kernel = kernels.build_component_weight_kernel(n_components)
            run_kernel(responsibilities, weights, density_weights, counts)
        else:
            density_weights, occupied = np.zeros(shape), np.flatnonzero(weights)
            sampled = sample_categorical(responsibilities.reshape(-1, n_components)[occupied], rng)
            density_weights.ravel()[occupied * n_components + sampled] = 1.0
            counts += (np.ones(n_steps) @ density_weights).reshape(counts.shape)
        inner_statistics = self.inner.compute_statistics(draws, encoded, density_weights)
        return [inner_statistics, CategoryCounts(counts)]

    def _break_symmetry(
        self, draws: Draws, encoded: EncodedData, weights: Floats, responsibilities: Floats
    ) -> Floats:
        """Assign the steps of each state with identical components, a fixed point of EM."""
        is_tied = np.ones((len(weights), responsibilities.shape[2]), dtype=np.bool_)
        for parameter in self.inner.parameters.values():
            if self.exchangeable_dim in parameter.dims:
                value = draws[parameter.name].reshape(*is_tied.shape, self.components, -1)
                is_tied &= (value == value[:, :, :1]).all(axis=(2, 3))
                if self.components == 1 or not is_tied.any():
                    return responsibilities
        result, features = responsibilities.copy(), self.compute_features(encoded)
        for draw, state in np.argwhere(is_tied):
            state_weights = weights[draw, :, state]
            if state_weights.sum() > 1:
                steps = np.flatnonzero(state_weights)
                labels = _assign_components(
                    features[steps], state_weights[steps], self.components, draw
                )
                result[draw, steps, state] = np.eye(self.components)[labels]
        return result


def _assign_components(features: Floats, weights: Floats, n_components: int, draw: int) -> Integers:
    """Return a component for each step: by k-means or, in every fourth draw, by radius."""
    # The seed depends on the initial states, so that starts differ, but not on the data's units.
    rng = np.random.default_rng([draw, len(weights)])
    sample_size = _SAMPLE_SIZE_PER_COMPONENT * n_components
    selected = rng.choice(len(weights), sample_size, p=weights / weights.sum())
    sample = features[selected]
    sample[:, np.isnan(sample).all(axis=0)] = 0.0  # NumPy warns about an all-NaN column
    is_varying = np.nanmax(sample, axis=0) > np.nanmin(sample, axis=0)
    scale = np.where(is_varying, np.nanstd(sample, axis=0), np.inf)
    points = np.nan_to_num((features - np.nanmean(sample, axis=0)) / scale)
    points += 1e-6 * rng.standard_normal(len(points))[:, None]  # breaks ties
    if draw % 4 == 3:
        radii = (points**2).sum(axis=1)
        quantiles = np.quantile(radii[selected], np.arange(1, n_components) / n_components)
        return np.searchsorted(quantiles, radii)
    return assign_clusters(points, fit_cluster_centers(points[selected], n_components, rng))


# Label switching


def align_mixture_components(
    emission: Emission, draws: Draws, reference: Draws | None, encoded: EncodedData
) -> Draws:
    """Permute the components of every mixture to match one `reference` draw, or else to ascend."""
    if isinstance(emission, Mixture):
        return _ComponentAligner(emission, encoded).align_draws(draws, reference)
    if isinstance(emission, WrapperEmission):
        return align_mixture_components(emission.inner, draws, reference, encoded)
    if isinstance(emission, IndependentColumns):
        assert isinstance(encoded, ColumnsData)
        for child, part in zip(emission.children, encoded.parts, strict=True):
            draws = align_mixture_components(child, draws, reference, part)
    return draws


class _ComponentAligner:
    """Finds permutations of the exchangeable components of one mixture, given its data."""

    def __init__(self, mixture: Mixture, encoded: EncodedData) -> None:
        self.mixture, self.dim = mixture, mixture.exchangeable_dim
        self.evaluate_components = partial(mixture._evaluate_components, encoded=encoded)
        self.observed_mask = encoded.observed_mask
        self.parameters = [p for p in mixture.parameters.values() if self.dim in p.dims]
        self.groups = find_exchangeable_groups(
            mixture.parameters, mixture.components, dims=(self.dim,)
        )

    def align_draws(self, draws: Draws, reference: Draws | None) -> Draws:
        """Return `draws`, matched to `reference` or, if it is None, in ascending order."""
        if reference is None:
            order = self._find_ascending_order(draws)
        else:
            order = self._match_reference(draws, reference)
        result = dict(draws)
        for parameter in self.parameters:
            value, axis = draws[parameter.name], 1 + parameter.dims.index(self.dim)
            n_states = math.prod(value.shape[1:axis])
            by_state = value.reshape(len(value), n_states, self.mixture.components, -1)
            permuted = np.take_along_axis(by_state, order[:, :n_states, :, None], 2)
            result[parameter.name] = permuted.reshape(value.shape)
        return result

    def _estimate_occupancy(self, log_density: Floats) -> Floats:
        """Return each state's (T, K) density relative to the highest, a proxy for decoding."""
        relative = np.exp(log_density - log_density.max(axis=1, keepdims=True))
        return np.asarray(relative * self.observed_mask[:, None])

    def _match_reference(self, draws: Draws, reference: Draws) -> Integers:
        """Return the (B, K, M) orders under which responsibilities agree with the reference's."""
        log_density, responsibilities = (x[0] for x in self.evaluate_components(reference))
        occupancy = self._estimate_occupancy(log_density)
        target = (responsibilities * occupancy[..., None]).transpose(1, 2, 0)

        def match_batch(batch: slice) -> Integers:
            candidates = self.evaluate_components(select_draws(draws, batch))[1]
            agreement = target @ candidates.transpose(0, 2, 1, 3)
            if self.mixture.weights_block.shared:
                agreement = agreement.sum(axis=1, keepdims=True)
            order = match_permutations(agreement.reshape(-1, *agreement.shape[2:]), self.groups)
            return order.reshape(agreement.shape[:3])

        batches = parallel.split_batches(count_draws(draws), responsibilities.size)
        return np.concatenate([match_batch(batch) for batch in batches])

    def _iterate_sort_keys(self, point: Draws) -> Iterator[tuple[Floats, Floats]]:
        """Yield (K or 1, M) entries of parameters, and the (K,) nats that tying each one loses."""
        log_density = self.evaluate_components(point)[0][0]
        occupancy = self._estimate_occupancy(log_density)
        n_states, n_components = self.mixture.weights_block.n_densities, self.mixture.components

        def compute_loss(parameter: Parameter, entries: Floats, entry: int, source: int) -> Floats:
            tied = entries.copy()
            tied[..., entry] = entries[:, source, entry, None]
            shape = point[parameter.name].shape
            trial = {parameter.name: parameter.constraint.unstandardize_value(tied.reshape(shape))}
            loss = log_density - self.evaluate_components(point | trial)[0][0]
            return np.asarray(np.where(occupancy > 1e-9, occupancy * loss, 0.0).sum(axis=0))

        for parameter in (p for p in self.parameters if p.is_free):
            shape = (1 if parameter.dims[0] == self.dim else n_states, n_components, -1)
            entries = parameter.constraint.standardize_value(point[parameter.name]).reshape(shape)
            for entry in range(min(entries.shape[2], _MAX_KEY_ENTRIES)):
                losses = [compute_loss(parameter, entries, entry, m) for m in range(n_components)]
                yield entries[..., entry], np.min(losses, axis=0)

    def _find_ascending_order(self, draws: Draws) -> Integers:
        """Return one (1, K, M) order for all draws, by the first separating entry."""
        block = self.mixture.weights_block
        keys = np.zeros((block.n_densities, self.mixture.components))
        is_pending = np.ones(block.n_densities, dtype=np.bool_)
        with np.errstate(all="ignore"):
            candidates = self._iterate_sort_keys(self.mixture.parameters.compute_mean(draws))
            for index, (candidate, loss) in enumerate(candidates):
                is_separated = is_pending & ~(loss < _MIN_SEPARATION)
                keys = np.where((is_separated | (index == 0))[:, None], candidate, keys)
                is_pending &= ~is_separated
                if not is_pending.any():
                    break
        keys = keys[:1] if block.shared else keys
        order = np.empty(keys.shape, dtype=np.int64)
        positions = np.argsort(self.groups, kind="stable")
        order[:, positions] = np.lexsort((keys, self.groups + 0 * keys))
        return order[None]
