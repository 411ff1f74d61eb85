"""A point mass at zero: a hurdle for positive families, and zero inflation for counts."""

from collections.abc import Hashable, Mapping
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions.default_priors import BETA_DEFAULT, build_probability_prior
from bayeshmm.emissions.family import (
    DefaultPriors,
    Family,
    SharedNames,
    assign_columns,
    select_response,
)
from bayeshmm.emissions.family_emission import (
    ClosedFormEmission,
    FamilyEmission,
    ParametricEmission,
    create_family_emission,
)
from bayeshmm.emissions.interface import (
    CdfPair,
    CompositeEmission,
    Description,
    Distribution,
    Emission,
    EncodedData,
    LatentStatistics,
    ObservedVariable,
)
from bayeshmm.emissions.parameter_block import MergeableStatistics, ParameterValues
from bayeshmm.emissions.regression import (
    RegressionData,
    RegressionEmission,
    RegressionStatistics,
    create_parametric_emission,
    drop_formula_columns,
)
from bayeshmm.parameters import (
    Axes,
    Draws,
    LikelihoodStatistics,
    Prior,
    Setting,
    SettingLike,
    Tensor,
    compute_weighted_log,
    format_call,
    get_covariate_columns,
    get_optional_covariate_columns,
    get_parameter_names,
    priors,
)
from bayeshmm.trellis.batch import log
from bayeshmm.types import Booleans, Floats, Integers

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable


class ZeroIndicator(Family):
    """The latent indicator that a value comes from the point mass. Its probability is `zero`."""

    domains: ClassVar = {"zero": "unit"}
    default_descriptions: ClassVar = {"zero": BETA_DEFAULT}

    def dist(self, zero: Tensor) -> Distribution:
        import pymc as pm

        return pm.Bernoulli.dist(zero)

    def default_priors(self, y: Floats) -> DefaultPriors:
        return {"zero": build_probability_prior()}

    def sample_values(self, rng: np.random.Generator, zero: Floats) -> Booleans:
        return rng.random(zero.shape) < zero

    def adapt_to_data(self, data: Sequences | None, prefix: str = "") -> Self:
        """Return a copy that reads the response column of `data`, to find the observed steps."""
        return self if data is None else assign_columns(self, data.columns, data.named)


@create_family_emission.register(ZeroIndicator)
class _ZeroIndicatorEmission(ClosedFormEmission):
    """Holds and samples `zero`. Since the indicator is latent, its parent computes statistics."""

    def _compute_default_priors(self, family: Family, data: Sequences | None) -> dict[str, Prior]:
        return {"zero": build_probability_prior()}  # it needs no data


@dataclass(eq=False)
class _IndicatorWeights(MergeableStatistics):
    """The weights of the point mass and of the family: (B, U) sums, or (B, T, U) by step."""

    point_mass: Floats
    family: Floats

    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        zero = values["zero"]
        at_point_mass = compute_weighted_log(self.point_mass, zero)
        return at_point_mass + compute_weighted_log(self.family, 1 - zero)

    def merge_statistics(self, other: Self) -> Self:
        return type(self)(self.point_mass + other.point_mass, self.family + other.family)

    def get_conjugate_update(self, name: str, values: ParameterValues) -> LikelihoodStatistics:
        return LikelihoodStatistics(priors.Beta, self.point_mass, self.family)


@dataclass(eq=False)
class ZeroMassData(EncodedData):
    """The observations, and their encodings for the two children."""

    inner: EncodedData  # under a hurdle, its zeros are missing
    indicator: EncodedData
    zero_steps: Integers


class ZeroMassEmission(CompositeEmission[ZeroMassData]):
    """0 with probability `zero`, and otherwise a value from the emission `inner`."""

    children: tuple[ParametricEmission, ParametricEmission]

    def __init__(self, family: Family, zero: SettingLike = None, shared: SharedNames = ()) -> None:
        self._is_hurdle = family.support != "count"
        response = family.response._replace(zeros_are_missing=self._is_hurdle)
        self.children = (
            create_parametric_emission(replace(family, response=response)),
            create_parametric_emission(ZeroIndicator(zero=zero, shared=shared)),
        )

    @classmethod
    def from_family(cls, family: Family) -> Self:
        """Return the emission of a family that was declared with `zero_mass`."""
        inner_shared = tuple(name for name in family.shared if name != "zero")
        return cls(
            replace(family, zero_mass=False, shared=inner_shared),
            zero=None if isinstance(family.zero_mass, bool) else family.zero_mass,
            shared="zero" if "zero" in family.shared else (),
        )

    @property
    def inner(self) -> ParametricEmission:
        """The emission of the values that do not come from the point mass."""
        return self.children[0]

    @property
    def indicator(self) -> ParametricEmission:
        """The emission of the `ZeroIndicator`."""
        return self.children[1]

    @property
    def zero(self) -> Setting:
        """The prior, fixed value or formula of the probability of the point mass."""
        return self.indicator._declaration.settings["zero"]

    @property
    def variables(self) -> list[ObservedVariable]:
        return self.inner.variables

    def describe_variables(self, prefix: str = "") -> list[Description]:
        (inner,), (indicator,) = (child.describe_variables(prefix) for child in self.children)
        options = [f"{key}={value!r}" for key, value in self.indicator.family.get_options().items()]
        arguments = get_parameter_names(self.indicator, prefix) + options
        return [inner.wrap_distribution("ZeroMass", arguments, indicator.parameter_lines)]

    def __repr__(self) -> str:
        options = self.indicator.family.get_options()
        return format_call("ZeroMass", {"family": self.inner}, options, {"zero": self.zero})

    # Data

    def _select_child_columns(self, data: Sequences, child: Emission) -> Sequences:
        """Return `data` without the covariates that only the other child reads."""
        return data.drop_columns(_get_possible_covariates(self) - _get_possible_covariates(child))

    def _select_response(self, inner: ParametricEmission, data: Sequences) -> Sequences:
        data = drop_formula_columns(inner, self._select_child_columns(data, inner))
        return select_response(inner.family, data)

    def _select_indicator_columns(self, data: Sequences, response: Sequences) -> Sequences:
        names = {*response.columns, *_get_possible_covariates(self.indicator)}
        return data.select_columns(name for name in data.columns if name in names)

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        if data is None:
            children = (child.resolve_priors(None, axes, prefix) for child in self.children)
            return self._replace_children(*children)
        inner_data = self._select_child_columns(data, self.inner)
        inner = self.inner.resolve_priors(inner_data, axes, prefix)
        response = self._replace_children(inner, self.indicator)._select_response(inner, data)
        indicator_data = self._select_indicator_columns(data, response)
        return self._replace_children(
            inner, self.indicator.resolve_priors(indicator_data, axes, prefix)
        )

    def encode_data(self, data: Sequences) -> ZeroMassData:
        inner = self.inner.encode_data(self._select_child_columns(data, self.inner))
        response = self._select_response(self.inner, data)
        values = response.to_numbers()
        indicator = self.indicator.encode_data(self._select_indicator_columns(data, response))
        return ZeroMassData(values, inner, indicator, np.flatnonzero(values == 0))

    # Evaluation

    def _compute_zero_probability(
        self, draws: Draws, encoded: ZeroMassData
    ) -> tuple[Floats, Floats]:
        """Return `zero` as (B, T or 1, U or 1), and the same for only the steps that are 0."""
        if isinstance(self.indicator, RegressionEmission):
            assert isinstance(encoded.indicator, RegressionData)
            zero = self.indicator.compute_step_values(draws, encoded.indicator.designs)["zero"]
        else:
            assert isinstance(self.indicator, FamilyEmission)
            zero = self.indicator.block.get_step_values(draws)["zero"]
        return zero, zero if zero.shape[1] == 1 else zero[:, encoded.zero_steps]

    def _compute_log_probability_of_zero(self, zero: Floats, inner_log_density: Floats) -> Floats:
        if self._is_hurdle:
            return log(zero)
        return np.logaddexp(log(zero), log(1 - zero) + inner_log_density)

    def compute_log_density(self, draws: Draws, encoded: ZeroMassData) -> Floats:
        zero, zero_at_zeros = self._compute_zero_probability(draws, encoded)
        result, steps = self.inner.compute_log_density(draws, encoded.inner), encoded.zero_steps
        at_zeros = self._compute_log_probability_of_zero(zero_at_zeros, result[:, steps])
        np.add(result, log(1 - zero), out=result, where=encoded.observed_mask[:, None])
        result[:, steps] = at_zeros
        return result

    def compute_cdf(self, draws: Draws, encoded: ZeroMassData) -> CdfPair:
        zero, zero_at_zeros = (x[..., None] for x in self._compute_zero_probability(draws, encoded))
        lower, upper = (zero + (1 - zero) * p for p in self.inner.compute_cdf(draws, encoded.inner))
        lower[:, encoded.zero_steps] = 0.0
        if self._is_hurdle:
            upper[:, encoded.zero_steps] = zero_at_zeros
        return lower, upper

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        is_zero, values = (
            child.sample_observations(draws, states, self._select_child_columns(data, child), rng)
            for child in (self.indicator, self.inner)
        )
        return values * (1 - is_zero)

    def build_distribution(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> list[Distribution]:
        arguments, indicator_arguments = (
            child.build_arguments(tensors, self._select_child_columns(data, child), n_states)
            for child in self.children
        )
        zero = indicator_arguments["zero"]
        return [_build_zero_mass_distribution(self.inner.family, arguments, zero, self._is_hurdle)]

    # Inference

    def compute_features(self, encoded: ZeroMassData) -> Floats:
        features = np.array(self.inner.compute_features(encoded.inner))
        if self._is_hurdle:
            features[encoded.zero_steps] = np.fmin.reduce(features, initial=np.nan)
        return features

    def find_degenerate_draws(self, draws: Draws, encoded: ZeroMassData) -> Booleans:
        return self.inner.find_degenerate_draws(draws, encoded.inner)

    def compute_statistics(
        self, draws: Draws, encoded: ZeroMassData, weights: Floats
    ) -> LatentStatistics:
        return LatentStatistics(partial(self._split_weights, draws, encoded, weights))

    def _split_weights(
        self, draws: Draws, encoded: ZeroMassData, weights: Floats, rng: np.random.Generator | None
    ) -> list[object]:
        """Return the children's statistics, after attributing each 0 to one of them."""
        weights, steps = weights * encoded.observed_mask[:, None], encoded.zero_steps
        mass_weights = weights[:, steps]
        if not self._is_hurdle:
            zero = self._compute_zero_probability(draws, encoded)[1]
            log_density = self.inner.compute_log_density(draws, encoded.inner)[:, steps]
            with np.errstate(invalid="ignore"):
                log_total = self._compute_log_probability_of_zero(zero, log_density)
                posterior = np.nan_to_num(np.exp(log(zero) - log_total))
            mass_weights *= posterior if rng is None else rng.random(posterior.shape) < posterior
        weights[:, steps] -= mass_weights
        inner_statistics = self.inner.compute_statistics(draws, encoded.inner, weights)
        if not isinstance(encoded.indicator, RegressionData):
            sums = (np.ones(x.shape[1]) @ x for x in (mass_weights, weights))
            return [inner_statistics, [_IndicatorWeights(*sums)]]
        by_step = _IndicatorWeights(np.zeros_like(weights), weights)
        by_step.point_mass[:, steps] = mass_weights
        compute_terms = by_step.compute_expected_log_density
        return [inner_statistics, RegressionStatistics(encoded.indicator.designs, compute_terms)]


def _get_possible_covariates(emission: Emission) -> set[Hashable]:
    return {*get_covariate_columns(emission), *get_optional_covariate_columns(emission)}


def _build_zero_mass_distribution(
    family: Family, arguments: Mapping[str, Tensor], zero: Tensor, is_hurdle: bool
) -> Distribution:
    """Return the PyMC distribution `family.dist(**arguments)` with a point mass `zero` at 0."""
    import pymc as pm
    import pytensor.tensor as pt

    from bayeshmm.pymc_backend.pymc_internals import rv_size_is_none

    def build_inner(*values: "TensorVariable") -> Distribution:
        return family.dist(**dict(zip(arguments, values, strict=True)))

    def build_sampler(*inputs: "TensorVariable") -> Distribution:
        *parameters, size = inputs
        parameters = pt.broadcast_arrays(*parameters)
        if not rv_size_is_none(size):
            parameters = [pt.broadcast_to(value, size) for value in parameters]
        return build_inner(*parameters[1:]) * (1 - pm.Bernoulli.dist(parameters[0]))

    def build_log_density(
        y: "TensorVariable", zero: "TensorVariable", *values: "TensorVariable"
    ) -> "TensorVariable":
        is_zero = pt.eq(y, 0)
        # A hurdle evaluates the family at 1 instead, since a discarded -inf has a NaN gradient.
        log_density = pm.logp(build_inner(*values), pt.switch(is_zero, 1.0, y) if is_hurdle else y)
        mass = zero if is_hurdle else zero + (1 - zero) * pt.exp(log_density)
        return pt.switch(
            is_zero,
            pt.log(pt.switch(is_zero, mass, 1.0)),
            pt.log1p(-pt.switch(is_zero, 0.0, zero)) + log_density,
        )

    return pm.CustomDist.dist(
        zero, *arguments.values(), dist=build_sampler, logp=build_log_density, class_name="ZeroMass"
    )


def convert_family(declaration: Family | Emission) -> Emission:
    """Return the emission of a family, with its formulas and zero mass. Emissions are unchanged."""
    if isinstance(declaration, Emission):
        return declaration
    if declaration.zero_mass is False:
        return create_parametric_emission(declaration)
    return ZeroMassEmission.from_family(declaration)
