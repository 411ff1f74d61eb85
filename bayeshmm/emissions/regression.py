"""A family with parameters that follow formulas: switching regressions and GLM-HMMs."""

from collections.abc import Callable, Collection, Hashable, Mapping
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import Self, cast

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions.family import Family, get_trial_columns, select_response
from bayeshmm.emissions.family_emission import (
    FamilyEmission,
    ParametricEmission,
    compute_family_cdf,
    create_family_emission,
    describe_family,
    find_density_spikes,
    sample_family,
)
from bayeshmm.emissions.interface import CdfPair, Description, EncodedData, ObservedVariable
from bayeshmm.emissions.lags import LaggedFamily
from bayeshmm.emissions.parameter_block import ParameterValues
from bayeshmm.parameters import (
    Axes,
    AxisLabels,
    CovariateReader,
    CustomMaximization,
    Draws,
    Parameter,
    Parameters,
    SufficientStatistics,
    Tensor,
    attach_labels,
    compute_coordinate_derivatives,
    get_axis_labels,
    get_covariate_columns,
    get_optional_covariate_columns,
    is_formula,
    maximize_numerically,
    priors,
    select_free_parameters,
    sum_per_draw,
)
from bayeshmm.regression import (
    LINKS,
    DesignMatrices,
    LinearPredictor,
    Link,
    PredictorDerivatives,
    PriorScales,
    StepMask,
    update_coefficients,
)
from bayeshmm.types import Booleans, Floats, Integers

# As fractions of the prior scale of the intercept: that of a term's effect, that of the variation
# among groups, and the finite-difference step.
_COEFFICIENT_SCALE, _GROUP_SCALE, _DIFFERENCE_STEP = 0.6, 0.4, 1e-4
# The number of terms whose interactions with the residuals are features for initialization.
_MAX_FEATURE_TERMS = 4

type Designs = dict[str, DesignMatrices]


@dataclass(eq=False)
class RegressionData(EncodedData):
    """The response as the family encodes it, and the design of each parameter with a formula."""

    response: EncodedData
    designs: Designs


@dataclass(eq=False)
class RegressionStatistics:
    """The weighted log density of each step, as a function of the family's parameters."""

    designs: Designs
    # Maps values that broadcast to (B, T, U, ...) to the (B, T, U) terms.
    compute_terms: Callable[[ParameterValues], Floats]


def _find_used_steps(encoded: EncodedData) -> StepMask:
    """Return the mask of the steps whose density depends on the family's parameters."""
    if encoded.trials is None:
        return encoded.observed_mask
    return encoded.observed_mask & (encoded.trials > 0)


class RegressionEmission(
    ParametricEmission[RegressionData],
    SufficientStatistics[RegressionStatistics],
    CustomMaximization[RegressionStatistics],
    CovariateReader,
):
    """A family in whose `settings` some parameters are a `LinearPredictor`."""

    # Set by `resolve_priors`: the family without formulas, which encodes and scores the response.
    # Its parameters that have a formula are placeholders.
    _base: FamilyEmission

    def __init__(self, family: Family) -> None:
        for name, setting in family.settings.items():
            has_link = family.domains[name] in LINKS and not isinstance(family, LaggedFamily)
            if is_formula(setting) and not has_link:
                raise TypeError(f"{name} of {type(family).__name__} cannot take a formula")
        self.family = family
        self.settings = {
            name: LinearPredictor(setting) if isinstance(setting, str) else setting
            for name, setting in family.settings.items()
        }

    @property
    def _declaration(self) -> Family:
        return replace(self.family, settings=self.settings)

    @property
    def _predictors(self) -> dict[str, LinearPredictor]:
        return {name: x for name, x in self.settings.items() if isinstance(x, LinearPredictor)}

    @property
    def covariate_columns(self) -> tuple[Hashable, ...]:
        return get_trial_columns(self.family)

    @property
    def variables(self) -> list[ObservedVariable]:
        return self._base.variables

    def _get_link(self, name: str) -> Link:
        return LINKS[self.family.domains[name]]

    def describe_variables(self, prefix: str = "") -> list[Description]:
        description, lines = describe_family(self._declaration, prefix), []
        for name, line in zip(self.settings, description.parameter_lines, strict=True):
            if predictor := self._predictors.get(name):
                link = self._get_link(name).template.format(prefix + name)
                lines += predictor.format_lines(prefix + name, link, "Normal, scaled to the data,")
            else:
                lines.append(line)
        return [description._replace(parameter_lines=lines)]

    # Priors

    def resolve_priors(self, data: Sequences | None, axes: Axes, prefix: str = "") -> Self:
        predictors = self._predictors
        if data is None:
            placeholders = {name: self._build_placeholder(name, prefix) for name in predictors}
            base = self._build_base(placeholders).resolve_priors(None, axes, prefix)
        else:
            self._check_columns(data)
            remaining = set(data.columns) - set(get_covariate_columns(self))
            if remaining and remaining <= set(get_optional_covariate_columns(self)):
                return exclude_responses(self, remaining).resolve_priors(data, axes, prefix)
            response = drop_formula_columns(self, data)
            base = self._build_base(dict.fromkeys(predictors))
            base = base.resolve_priors(response, axes, prefix)
            step_mask = _find_used_steps(base.encode_data(response))
            predictors = {name: x.freeze_design(data, step_mask) for name, x in predictors.items()}
        parameters: list[Parameter] = []
        for name, parameter in zip(self.settings, base.parameters.values(), strict=True):
            if name in predictors:
                predictors[name] = self._resolve_predictor(name, predictors[name], parameter, data)
                parameters += predictors[name].parameters.values()
            else:
                parameters.append(parameter)
        return self._replace(
            family=base.family,
            settings={**base.block.settings, **predictors},
            parameters=Parameters.from_parameters(*parameters),
            _base=base,
        )

    def _build_base(self, placeholders: Mapping[str, Floats | None]) -> FamilyEmission:
        settings = {**self.settings, **placeholders}
        return create_family_emission(replace(self.family, settings=settings))

    def _build_placeholder(self, name: str, prefix: str) -> Floats:
        """Return a valid value of parameter `name`, for use without data and so without a prior."""
        shape: tuple[int, ...] = ()
        labels: list[AxisLabels] = []
        if self.family.multivariate or self.family.domains[name] == "simplex":
            fixed = self._predictors[name].fixed.get(f"{prefix}{name}_coef")
            if fixed is not None and fixed.ndim > 1:
                shape, labels = fixed.shape[-2:-1], [*get_axis_labels(fixed).values()][-2:-1]
            else:
                family = self._build_base(dict.fromkeys(self._predictors)).family
                shape = _get_core_shape(family.adapt_to_data(None), name)
        # The family reads its symbols or columns from the labels.
        value = np.asarray(self._get_link(name).inverse(np.zeros(shape), np))
        return attach_labels(value, dict(enumerate(labels)))

    def _resolve_predictor(
        self, name: str, predictor: LinearPredictor, replaced: Parameter, data: Sequences | None
    ) -> LinearPredictor:
        """Return `predictor`, centered on the default prior of the parameter that it replaces."""
        link, intercept, default = self._get_link(name), predictor.intercept_prior, replaced.prior
        if intercept is None and default is not None:
            # The scale of a link stays a Python float, which is how saved files store it.
            sigma = cast(Floats, link.prior_scale or np.asarray(default.get_scale()))
            center = link.forward(default.get_center())
            intercept = priors.Normal(center, sigma, from_data=default.from_data)
        elif intercept is None and f"{replaced.name}_coef" not in predictor.fixed:
            raise ValueError(f"{replaced.name}_coef needs a value: its prior comes from data")
        mean, scale = (0.0, 1.0) if intercept is None else (intercept.mu, intercept.sigma)
        from_data = intercept is not None and intercept.from_data
        scales = PriorScales(
            mean, scale, _COEFFICIENT_SCALE * scale, _GROUP_SCALE * scale, from_data
        )
        is_free = np.ones(replaced.value.shape, dtype=np.bool_)
        if self.family.domains[name] == "simplex":
            is_free[..., 0] = False  # the reference category
        predictor = replace(predictor, intercept_prior=intercept)
        return predictor.resolve_priors(data, replaced.name, replaced.axes, is_free, scales)

    # Data

    def _check_columns(self, data: Sequences) -> None:
        for predictor in self._predictors.values():
            predictor.check_columns(data)

    def encode_data(self, data: Sequences) -> RegressionData:
        self._check_columns(data)
        response = self._base.encode_data(drop_formula_columns(self, data))
        designs = build_designs(self, data, _find_used_steps(response))
        return RegressionData(response.values, response, designs, trials=response.trials)

    def _build_simulation_designs(self, data: Sequences) -> Designs:
        """Return the designs at every step or, if a covariate is invalid, at the observed steps.

        Replicates of data are kept only where it was observed. Callers that keep every step call
        `validate_covariates` first.
        """
        try:
            return build_designs(self, data)
        except ValueError:
            response = drop_formula_columns(self, data)
        if self.family.response.zeros_are_missing:  # the replicate of a zero can be positive
            step_mask = ~np.isnan(select_response(self.family, response).to_numbers()[:, 0])
        else:
            step_mask = _find_used_steps(self._base.encode_data(response))
        return build_designs(self, data, step_mask)

    # Evaluation

    def _apply_inverse_link(self, name: str, predicted: Floats) -> Floats:
        """Return parameter `name` as (B, T, U or 1, ...), from the values of its predictor."""
        shape = (*predicted.shape[:2], -1, *_get_core_shape(self.family, name))
        with np.errstate(over="ignore"):
            return np.asarray(self._get_link(name).inverse(predicted.reshape(shape), np))

    def _get_constant_values(self, draws: Draws) -> ParameterValues:
        placeholders = self._base.parameters.get_initial_values()
        return self._base.block.get_step_values(placeholders | draws)

    def compute_step_values(self, draws: Draws, designs: Designs) -> ParameterValues:
        """Return each of the family's parameters, in a shape that broadcasts to (B, T, U, ...)."""
        varying = {
            name: self._apply_inverse_link(name, predictor.compute_values(draws, designs[name]))
            for name, predictor in self._predictors.items()
        }
        return self._get_constant_values(draws) | varying

    def _expand_densities(self, array: Floats) -> Floats:
        """Return `array` with U entries on axis 2, which has one if all parameters are shared."""
        n_densities = self._base.block.n_densities
        return array if array.shape[2] == n_densities else np.repeat(array, n_densities, axis=2)

    def compute_log_density(self, draws: Draws, encoded: RegressionData) -> Floats:
        with np.errstate(all="ignore"):
            values = self.compute_step_values(draws, encoded.designs)
            log_density = self._base.compute_stepwise_log_density(values, encoded.response)
        log_density[:, ~encoded.observed_mask] = 0.0
        return np.ascontiguousarray(self._expand_densities(log_density))

    def compute_cdf(self, draws: Draws, encoded: RegressionData) -> CdfPair:
        values = self.compute_step_values(draws, encoded.designs)
        lower, upper = compute_family_cdf(self.family, values, encoded.response)
        expanded = self._expand_densities(upper)
        return expanded if lower is upper else self._expand_densities(lower), expanded

    def sample_observations(
        self, draws: Draws, states: Integers, data: Sequences, rng: np.random.Generator
    ) -> Floats:
        step_values = self.compute_step_values(draws, self._build_simulation_designs(data))
        shape = (*states.shape, self._base.block.n_densities)
        path = (*np.indices(states.shape, sparse=True), states)
        values = {
            name: np.broadcast_to(value, (*shape, *value.shape[3:]))[path]
            for name, value in step_values.items()
        }
        response = drop_formula_columns(self, data)
        return sample_family(self.family, values, states.shape, response, rng)

    def build_arguments(
        self, tensors: Mapping[str, Tensor], data: Sequences, n_states: int | None = None
    ) -> dict[str, Tensor]:
        import pytensor.tensor as pt

        base, response = self._base, drop_formula_columns(self, data)
        placeholders = {name: pt.constant(p.value) for name, p in base.parameters.items()}
        arguments = base.build_arguments({**placeholders, **tensors}, response, n_states)
        batch_shape, designs = base.block.get_batch_shape(n_states), self.encode_data(data).designs
        for name, predictor in self._predictors.items():
            predicted = predictor.compute_values(tensors, designs[name], pt)
            value = self._get_link(name).inverse(predicted, pt)
            core_shape = _get_core_shape(self.family, name)
            if name in self.family.shared:
                expanded = pt.expand_dims(value, tuple(range(1, 1 + len(batch_shape))))
                value = pt.broadcast_to(expanded, (value.shape[0], *batch_shape, *core_shape))
            elif predictor.shape != (*batch_shape, *core_shape):
                own_shape = base.block.get_batch_shape()
                by_state = value.reshape((-1, *own_shape, *core_shape))
                value = by_state[:, np.arange(batch_shape[0]) % own_shape[0]]
            arguments[name] = value
        return arguments

    # Inference

    def compute_features(self, encoded: RegressionData) -> Floats:
        """Return the residuals of one regression for all states, and their products with terms."""
        features = self._base.compute_features(encoded.response)
        name, predictor = next(iter(self._predictors.items()))
        basis = predictor.standardize_design(encoded.designs[name])
        is_complete = ~np.isnan(features).any(axis=1)
        coefficients = np.linalg.lstsq(basis[is_complete], features[is_complete])[0]
        residuals = features - basis @ coefficients
        return np.hstack([residuals, residuals[:, :1] * basis[:, 1 : 1 + _MAX_FEATURE_TERMS]])

    def find_degenerate_draws(self, draws: Draws, encoded: RegressionData) -> Booleans:
        compute_log_density = partial(self.compute_log_density, encoded=encoded)
        return find_density_spikes(self.family, draws, encoded, compute_log_density)

    def compute_statistics(
        self, draws: Draws, encoded: RegressionData, weights: Floats
    ) -> RegressionStatistics:
        weights = weights * encoded.observed_mask[:, None]
        compute_terms = partial(self._compute_weighted_terms, encoded.response, weights)
        return RegressionStatistics(encoded.designs, compute_terms)

    def _compute_weighted_terms(
        self, response: EncodedData, weights: Floats, values: ParameterValues
    ) -> Floats:
        with np.errstate(all="ignore"):
            log_density = self._base.compute_stepwise_log_density(values, response)
            return np.where(weights > 0, weights * log_density, 0.0)

    def compute_expected_log_density(
        self, draws: Draws, statistics: RegressionStatistics
    ) -> Floats:
        values = self.compute_step_values(draws, statistics.designs)
        return sum_per_draw(statistics.compute_terms(values))

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: RegressionStatistics
    ) -> Draws:
        """Take Newton steps on each predictor, and then optimize the constant parameters."""
        predictors, designs, block = self._predictors, statistics.designs, self._base.block
        for name, predictor in predictors.items():
            values = self.compute_step_values(draws, designs)
            objective = partial(self._evaluate_predictor, name, statistics, values)
            draws = update_coefficients(predictor, parameters, draws, designs[name], objective)
        constants = select_free_parameters(self, parameters, block.parameters)
        if not constants:
            return draws
        values = self.compute_step_values(draws, designs)
        varying = {name: values[name] for name in predictors}
        is_separable = all(parameter.dims == block.density_dims for parameter in constants)

        def compute_objective(trial: Draws) -> Floats:
            terms = statistics.compute_terms(self._get_constant_values(trial) | varying)
            return np.ones(terms.shape[1]) @ terms if is_separable else sum_per_draw(terms)

        free = Parameters.from_parameters(*constants)
        n_problems = block.n_densities if is_separable else 1
        return maximize_numerically(free, draws, compute_objective, n_problems)

    def _evaluate_predictor(
        self,
        name: str,
        statistics: RegressionStatistics,
        values: ParameterValues,
        predicted: Floats,
    ) -> tuple[Floats, Callable[[], PredictorDerivatives]]:
        """Return the (B,) objective if the predictor of `name` is `predicted`, and a callback."""

        def compute_terms(point: Floats) -> Floats:
            terms = statistics.compute_terms(values | {name: self._apply_inverse_link(name, point)})
            return terms.sum(axis=2, keepdims=True) if name in self.family.shared else terms

        center = compute_terms(predicted)

        def compute_derivatives() -> PredictorDerivatives:
            intercept = self._predictors[name].intercept_prior
            assert intercept is not None  # only fixed coefficients lack a prior
            point, steps = predicted.reshape(*center.shape, -1), _DIFFERENCE_STEP * intercept.sigma
            gradient, curvature = compute_coordinate_derivatives(
                compute_terms, point, steps, center
            )
            is_softmax = self.family.domains[name] == "simplex"
            return PredictorDerivatives(
                gradient.reshape(predicted.shape),
                np.maximum(curvature, 0).reshape(predicted.shape),
                self._apply_inverse_link(name, predicted) if is_softmax else None,
            )

        return sum_per_draw(center), compute_derivatives


def _get_core_shape(family: Family, name: str) -> tuple[int, ...]:
    return tuple(map(len, family.get_core_axes(name).values()))


def create_parametric_emission(family: Family) -> FamilyEmission | RegressionEmission:
    """Return the emission of `family`, with or without formulas. `zero_mass` is ignored."""
    if any(map(is_formula, family.settings.values())):
        return RegressionEmission(family)
    return create_family_emission(family)


def build_designs(
    emission: RegressionEmission, data: Sequences, step_mask: StepMask | None = None
) -> Designs:
    """Return the cached design of each predictor. By default, every step must be valid."""
    if step_mask is None:
        step_mask = np.ones(data.n_steps, dtype=np.bool_)
    mask_key = np.packbits(step_mask).tobytes()
    return {
        name: data.get_cached(
            (predictor.design, mask_key, *predictor.levels.values()),
            partial(predictor.build_rows, data, step_mask),
        )
        for name, predictor in emission._predictors.items()
    }


def drop_formula_columns(emission: ParametricEmission, data: Sequences) -> Sequences:
    """Return `data` without the columns that only the formulas of `emission` read."""
    columns = {*get_covariate_columns(emission), *get_optional_covariate_columns(emission)}
    return data.drop_columns(columns - set(get_trial_columns(emission.family)))


def exclude_responses[E: RegressionEmission](emission: E, responses: Collection[Hashable]) -> E:
    """Return a copy in whose formulas `pi` is the constant if it is the name of a response."""
    predictors = {name: x.exclude_responses(responses) for name, x in emission._predictors.items()}
    return emission._replace(settings={**emission.settings, **predictors})
