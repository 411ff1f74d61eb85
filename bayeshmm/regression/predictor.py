"""The linear predictor of emissions and transitions, and its link functions.

B is the number of parameter draws, M of design rows, U of outputs, P of terms and G of groups.
"""

import math
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    ArrayModule,
    Axes,
    FormulaSetting,
    Parameter,
    Parameters,
    Tensor,
    as_model_data,
    broadcast_to_axes,
    compute_sigmoid,
    compute_softmax,
    to_labeled_array,
)
from bayeshmm.parameters.priors import Normal, Numbers
from bayeshmm.regression.coefficients import (
    CoefficientConstraint,
    GroupScaleConstraint,
    HalfNormal,
    StandardizedNormal,
)
from bayeshmm.regression.covariates import (
    Labels,
    StepMask,
    check_formula_columns,
    encode_group_labels,
    generate_group_uniforms,
)
from bayeshmm.regression.design import Design, DesignMatrices, SerializedCoding
from bayeshmm.regression.factors import CovariateValues
from bayeshmm.regression.formula import parse_formula
from bayeshmm.types import Booleans, Floats


class Link(NamedTuple):
    """The map from a constrained parameter to a linear predictor, and its inverse."""

    template: str  # the text of the predictor, with {} for the parameter's name
    forward: Callable[[Floats], Floats]
    inverse: Callable[[Tensor, ArrayModule], Tensor]
    # The prior standard deviation of the intercept, or None if it has the units of the data.
    prior_scale: float | None


_LOG_LINK = Link("log({})", np.log, lambda x, xp: xp.exp(x), 2.5)
# By the kind of constraint.
LINKS = {
    "real": Link("{}", np.asarray, lambda x, xp: x, None),
    "circle": Link("{}", np.asarray, lambda x, xp: x, 2.5),
    "positive": _LOG_LINK,
    "nonnegative": _LOG_LINK,
    "unit": Link("logit({})", lambda p: np.log(p / (1 - p)), compute_sigmoid, 2.5),
    "simplex": Link(
        "log odds of {} against its first entry",
        lambda p: np.log(p / p[..., :1]),
        compute_softmax,
        2.5,
    ),
}


class PriorScales(NamedTuple):
    """The prior of a predictor, on the link scale. Each entry broadcasts against the outputs."""

    intercept_mean: Numbers  # of the predictor at the mean covariates
    intercept_scale: Numbers  # its standard deviation
    coefficient_scale: Numbers  # that of the effect of one standard deviation of a term
    group_scale: Numbers  # that of the half-normal prior of the random effects' scales
    from_data: bool = False


def _get_group_prefix(name: str, grouping: str) -> str:
    return f"{name}_{grouping}".replace("/", "_")


def _get_effect_names(name: str, grouping: str) -> tuple[str, str]:
    prefix = _get_group_prefix(name, grouping)
    return f"{prefix}_sd", f"{prefix}_z"


class LinearPredictor(FormulaSetting):
    """A formula's coefficients and random effects, for an array of outputs.

    For the quantity `name`, the parameters are `name_coef`, and `name_g_sd` and `name_g_z` for each
    grouping `g`. The effects of a group are sd * z.

    To use one, call `freeze_design` if there is data, then `resolve_priors`, then `build_rows` for
    each data set and `compute_values` for each batch of draws.

    Parameters
    ----------
    formula : str
        The right-hand side of a formula, such as "x + (1 | id)".
    reference, coding, constants : optional
        The state of a saved design: see `Design` and `Formula`.
    levels : mapping, optional
        For each grouping, the labels of the groups that have fitted effects.
    fixed : mapping, optional
        The values of fixed parameters, by name.
    intercept_prior : Normal, optional
        The prior of the intercept, if it was derived from a family's default prior.
    """

    # Set by `resolve_priors`.
    name: str
    shape: tuple[int, ...]  # of the outputs
    parameters = Parameters()

    def __init__(
        self,
        formula: str,
        *,
        reference: CovariateValues | None = None,
        coding: SerializedCoding | None = None,
        constants: Collection[str] = (),
        levels: Mapping[str, Labels] | None = None,
        fixed: Mapping[str, Floats] | None = None,
        intercept_prior: Normal | None = None,
    ) -> None:
        if not isinstance(formula, str):
            raise TypeError(f'formula must be text such as "x + (1 | id)", got {formula!r:.80}')
        parsed = parse_formula(formula)
        if reference is not None or constants:
            parsed = parsed.bind_names(reference or ())
        is_frozen = reference is not None or coding is not None
        self.formula = parsed
        self.design = Design(parsed, reference, coding) if is_frozen else None
        self.levels, self.fixed = dict(levels or {}), dict(fixed or {})
        self.intercept_prior = intercept_prior

    def __repr__(self) -> str:
        return repr(self.formula.text)

    # Declaration

    @property
    def covariate_columns(self) -> tuple[Hashable, ...]:
        return self.formula.columns

    @property
    def optional_covariate_columns(self) -> tuple[Hashable, ...]:
        return self.formula.optional_covariates

    def get_parameter_names(self, name: str) -> list[str]:
        effects = (_get_effect_names(name, grouping) for grouping in self.formula.groupings)
        return [f"{name}_coef", *(effect_name for pair in effects for effect_name in pair)]

    def fix_parameters(self, values: Mapping[str, ArrayLike], name: str) -> Self:
        keys = (key for key in self.get_parameter_names(name) if key in values)
        return self._replace(fixed=self.fixed | {k: to_labeled_array(k, values[k]) for k in keys})

    def reset_default_priors(self) -> Self:
        """Return a copy without a prior from observations. The design stays frozen."""
        is_from_data = self.intercept_prior and self.intercept_prior.from_data
        return self._replace(intercept_prior=None) if is_from_data else self

    def exclude_responses(self, responses: Collection[Hashable]) -> Self:
        """Return a copy in which a name such as `pi` is the constant if it is in `responses`."""
        if set(responses).isdisjoint(self.formula.optional_covariates):
            return self
        return self._replace(formula=self.formula.bind_names(()))

    def format_lines(self, name: str, link: str, default: str) -> list[str]:
        """Return a line for the formula and each parameter. `default` names an unresolved prior."""
        header = f"{link}: linear in {self}"
        if self.parameters:
            return [header, *map(str, self.parameters.values())]
        effects = ["HalfNormal, scaled like the coefficients", "Normal(mu=0, sigma=1)"]
        priors = [f"{default} for standardized terms", *effects * len(self.formula.groupings)]
        pairs = zip(self.get_parameter_names(name), priors, strict=True)
        return [header, *(f"{key} ~ {prior}" for key, prior in pairs)]

    # Resolution

    def check_columns(self, data: Sequences) -> None:
        """Raise a ValueError unless `data` has every column of the formula."""
        check_formula_columns(self.formula, data)

    def freeze_design(self, data: Sequences, step_mask: StepMask) -> Self:
        """Return a copy whose design is frozen to the steps of `data` in `step_mask`.

        A design that is frozen already, or whose coefficients are fixed, is unchanged.
        """
        if self.design is not None and (self.design.reference is not None or self.fixed):
            return self
        # If no step is used, only the priors remain, and any step serves to scale them.
        step_mask = step_mask if step_mask.any() else ~step_mask
        design = Design.from_data(self.formula, data, step_mask)
        return self._replace(formula=design.formula, design=design)

    def resolve_priors(
        self, data: Sequences | None, name: str, axes: Axes, free: Booleans, scales: PriorScales
    ) -> Self:
        """Return a copy with `parameters`, for outputs along `axes` that are 0 unless `free`."""
        design = self.design or Design(self.formula, None)
        levels = {group: self._find_fitted_groups(data, name, group) for group in design.grouped}
        parameters = [_build_coefficients(name, design, axes, free, scales)]
        for grouping, labels in levels.items():
            parameters += _build_effects(name, design, grouping, labels, axes, free, scales)
        resolved = Parameters.from_parameters(*map(self._apply_fixed_value, parameters))
        fixed = {key: resolved.align_setting(key, value) for key, value in self.fixed.items()}
        return self._replace(
            design=design,
            levels=levels,
            name=name,
            shape=free.shape,
            parameters=resolved,
            fixed=fixed,
        )

    def _find_fitted_groups(self, data: Sequences | None, name: str, grouping: str) -> Labels:
        """Return the groups that get their own effects. A fixed model may have none."""
        labels, z_name = self.levels.get(grouping, ()), _get_effect_names(name, grouping)[1]
        if z_name in self.fixed:
            if not labels:
                raise ValueError(f"{z_name} needs groups; call resolve(data) first")
            return labels
        if data is None:
            return () if f"{name}_coef" in self.fixed else labels
        self.check_columns(data)
        return labels + encode_group_labels(data, grouping, labels)[1]

    def _apply_fixed_value(self, parameter: Parameter) -> Parameter:
        if (fixed := self.fixed.get(parameter.name)) is None:
            return parameter
        value = broadcast_to_axes(parameter.name, fixed, parameter.axes)
        if fixed.ndim <= 1:  # a single row applies only to the rows that are not structural zeros
            value *= parameter.constraint.nonzero_mask
        parameter.constraint.check_value(parameter.name, value)
        return replace(parameter, value=value, prior=None)

    # Evaluation

    def get_effect_names(self, grouping: str) -> tuple[str, str]:
        """Return the names of the scale and of the non-centered effects of `grouping`."""
        return _get_effect_names(self.name, grouping)

    def build_rows(self, data: Sequences, step_mask: StepMask) -> DesignMatrices:
        """Return the design at each step. Only the covariates in `step_mask` are read."""
        assert self.design is not None
        return self.design.build_rows(data, self.levels, step_mask)

    def standardize_design(self, rows: DesignMatrices) -> Floats:
        """Return (M, P) columns that are uncorrelated with mean square 1 in the reference data."""
        assert self.design is not None
        return rows.common @ self.design.common.inverse

    def compute_values(
        self, values: Mapping[str, Tensor], rows: DesignMatrices, xp: ArrayModule = np
    ) -> Tensor:
        """Return the predictor at `rows`.

        With NumPy, `values` are draws and the result is (B, M, U). With PyTensor, they are tensors
        of the current PyMC model, to which `rows` are added as data, and it is (M, *shape).
        """
        coefficients = values[f"{self.name}_coef"]
        leading = (*((len(coefficients),) if xp is np else ()), math.prod(self.shape))
        coefficients = coefficients.reshape((*leading, rows.common.shape[1]))
        result = as_model_data(f"{self.name}_design", rows.common, xp) @ coefficients.mT
        for grouping, (matrix, codes, new_labels) in rows.grouped.items():
            effects = self._compute_effects(values, grouping, new_labels, leading, matrix.shape[1])
            prefix = _get_group_prefix(self.name, grouping)
            design = as_model_data(f"{prefix}_design", matrix, xp)
            indices = as_model_data(f"{prefix}_codes", codes, xp)
            for term in range(matrix.shape[1]):
                result += xp.take(effects[..., term].mT, indices, axis=-2) * design[:, term, None]
        if xp is np:
            return result
        return xp.specify_shape(result.reshape((-1, *self.shape)), (None, *self.shape))

    def _compute_effects(
        self,
        values: Mapping[str, Tensor],
        grouping: str,
        new_labels: Labels,
        leading: tuple[int, ...],
        n_terms: int,
    ) -> Tensor:
        """Return the (*leading, G, n_terms) effects of the fitted groups, then of the new ones."""
        sd_name, z_name = self.get_effect_names(grouping)
        parts = [values[z_name].reshape((*leading, -1, n_terms))] if z_name in values else []
        if new_labels:  # never in a PyMC model, where every group is fitted
            from scipy.special import ndtri

            n_draws, n_outputs = leading
            uniforms = generate_group_uniforms(
                dict(values), z_name, new_labels, n_outputs * n_terms
            )
            normals = np.nan_to_num(ndtri(uniforms)).reshape(n_draws, -1, n_outputs, n_terms)
            parts.append(normals.swapaxes(1, 2))
        z = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-2)
        return z * values[sd_name].reshape((*leading, 1, n_terms))


def _build_coefficients(
    name: str, design: Design, axes: Axes, free: Booleans, scales: PriorScales
) -> Parameter:
    """Return the parameter `name_coef`, whose prior is on the standardized terms."""
    terms = design.common
    shape = (*free.shape, len(terms.names))
    # The projection of a constant on each standardized term: (1, 0, ...) if there is an intercept.
    constant = terms.means @ terms.inverse
    mean, intercept_scale, coefficient_scale, unit = (
        np.asarray(x, dtype=np.float64)[..., None] for x in scales[:4]
    )
    mu = np.broadcast_to(mean * constant, shape).copy()
    variance = coefficient_scale**2 + (intercept_scale**2 - coefficient_scale**2) * constant**2
    sigma = np.sqrt(variance) * free[..., None]
    prior = StandardizedNormal(mu, sigma, terms.root, from_data=scales.from_data)
    origin, scale = mu * free[..., None], np.broadcast_to(unit, shape).copy()
    constraint = CoefficientConstraint(
        shape, free, terms.root, terms.inverse, origin, scale, terms.means
    )
    axes = axes | {f"{name}_term": terms.names}
    return Parameter(f"{name}_coef", axes, constraint, prior.get_center(), prior)


def _build_effects(
    name: str,
    design: Design,
    grouping: str,
    labels: Labels,
    axes: Axes,
    free: Booleans,
    scales: PriorScales,
) -> list[Parameter]:
    """Return the scale of a grouping's effects and, if it has `labels`, the non-centered ones."""
    terms, prefix = design.grouped[grouping], _get_group_prefix(name, grouping)
    sd_name, z_name = _get_effect_names(name, grouping)
    n_terms, term_axis = len(terms.names), {f"{prefix}_term": terms.names}
    unit = np.broadcast_to(scales.group_scale, free.shape)[..., None] / np.diag(terms.root)
    sd_prior = HalfNormal(unit * free[..., None])
    sd_constraint = GroupScaleConstraint((*free.shape, n_terms), free, unit)
    sd_axes, sd_value = axes | term_axis, sd_prior.get_center()
    sd = Parameter(sd_name, sd_axes, sd_constraint, sd_value, sd_prior, is_group_scale=True)
    if not labels:
        return [sd]
    allowed = np.repeat(free[..., None], len(labels), axis=-1)
    zeros, identity = np.zeros((*allowed.shape, n_terms)), np.eye(n_terms)
    z_constraint = CoefficientConstraint(
        zeros.shape, allowed, identity, identity, zeros, zeros + 1, identity[0]
    )
    z_prior = StandardizedNormal(zeros, zeros + allowed[..., None], identity)
    z_axes = axes | {prefix: labels} | term_axis
    return [sd, Parameter(z_name, z_axes, z_constraint, zeros, z_prior, scale_name=sd_name)]
