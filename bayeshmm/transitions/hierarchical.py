"""A transition matrix for each sequence, with Dirichlet rows centered on a population matrix.

B is the number of parameter draws, G of sequences that have fitted matrices, and K of states.
"""

import math
from copy import replace
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    ArrayModule,
    AxisLabels,
    CustomConjugacyCheck,
    CustomFixedValues,
    CustomGibbsStep,
    CustomMaximization,
    Draws,
    LikelihoodStatistics,
    Parameter,
    Parameters,
    Prior,
    Setting,
    SettingLike,
    Simplex,
    Tensor,
    align_to_axes,
    compute_softmax,
    convert_setting,
    format_call,
    format_numbers,
    get_axis_labels,
    normalize_rows,
    priors,
    to_labeled_array,
)
from bayeshmm.regression import encode_group_labels, generate_group_uniforms
from bayeshmm.transitions.base import ExpectedCounts, ParameterValues, StartConditions
from bayeshmm.transitions.dirichlet import DirichletRows, RowPrior
from bayeshmm.transitions.matrices import format_allowed_lines
from bayeshmm.transitions.time_varying import TimeVaryingTransition
from bayeshmm.trellis.batch import log
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import check_memory, validate_probabilities

if TYPE_CHECKING:
    from pytensor.tensor import TensorVariable

_SEQUENCE_MATRICES = "sequence_transition"
_POPULATION_NAMES = ("transition", "strength")
# Covers a few prior counts, where sequences differ widely, to a few hundred, where they hardly do.
_DEFAULT_STRENGTH = priors.Gamma(np.array(1.5), np.array(0.02))
_N_METROPOLIS_STEPS = 4


def _compute_concentration(parameters: ParameterValues) -> Tensor:
    """Return the (..., 1, K, K) concentration of the rows of every sequence."""
    return (parameters["strength"][..., None] * parameters["transition"])[..., None, :, :]


@dataclass(frozen=True, eq=False)
class _PopulationDirichlet(priors.Dirichlet):
    """The prior of the sequences' rows. `a` holds an initial value and the structural zeros."""

    def condition_on(self, draws: Draws) -> Prior:
        return priors.Dirichlet(_compute_concentration(draws))

    def build_distribution(self, shape: tuple[int, ...], **arguments: Tensor) -> TensorVariable:
        import pymc as pm

        model = pm.modelcontext(None)
        population = {name: model[name] for name in _POPULATION_NAMES}
        return super().build_distribution(shape, a=_compute_concentration(population))

    def __str__(self) -> str:
        return "Dirichlet(a=strength * transition)"


def _sample_new_matrices(draws: Draws, sequences: AxisLabels) -> Floats:
    """Return (B, sequences, K, K) population draws, as a function of each draw's group seed."""
    from scipy.special import gammaincinv

    shape = _compute_concentration(draws)
    uniforms = generate_group_uniforms(draws, _SEQUENCE_MATRICES, sequences, 2 * shape[0].size)
    uniforms = uniforms.reshape(*uniforms.shape[:2], 2, *shape.shape[2:])
    first, second = np.moveaxis(uniforms, 2, 0)
    # Gamma variates of small shape can all underflow, so use log(Gamma(a + 1) * U^(1 / a)).
    with np.errstate(divide="ignore"):
        log_gammas = np.log(gammaincinv(shape + 1, first)) + np.log(second) / shape
    # NaN uniforms select the population mean.
    return compute_softmax(np.where(np.isnan(first), log(shape), log_gammas))


class HierarchicalRows(
    TimeVaryingTransition,
    CustomFixedValues,
    CustomMaximization[ExpectedCounts],
    CustomGibbsStep[ExpectedCounts],
    CustomConjugacyCheck[ExpectedCounts],
):
    """A transition matrix for each sequence, with Dirichlet rows centered on a population matrix.

    `Fit.params` has the population matrix `transition`, the `strength` (state) of each of its rows,
    and `sequence_transition` (sequence, from_state, to_state). A sequence that was not in the
    fitted data gets a matrix sampled from the population.

    Parameters
    ----------
    concentration, sticky, allowed
        As for `DirichletRows`, for the population matrix.
    strength : float, (K,) array_like or PyMC distribution, optional
        The number of prior counts that a population row contributes to each sequence's row: fixed
        values, or a prior made with `.dist()`. The default prior is Gamma(1.5, rate 0.02).
    """

    def __init__(
        self,
        concentration: ArrayLike = 1.1,
        sticky: ArrayLike = 0.0,
        allowed: ArrayLike | None = None,
        *,
        strength: SettingLike = None,
    ) -> None:
        self._population_rows = DirichletRows(concentration, sticky, allowed)
        self.settings = {
            "transition": None,
            "strength": convert_setting("strength", strength),
            _SEQUENCE_MATRICES: None,
        }
        self.sequences: AxisLabels = ()  # those that have fitted matrices

    @property
    def rows(self) -> RowPrior:
        """The prior of the population matrix."""
        return self._population_rows.rows

    @property
    def _population(self) -> DirichletRows:
        return replace(self._population_rows, settings={"transition": self.settings["transition"]})

    def __repr__(self) -> str:
        if isinstance(matrix := self.settings["transition"], np.ndarray):
            return format_numbers(matrix)
        return format_call("HierarchicalRows", vars(self.rows))

    def format_lines(self) -> list[str]:
        return [
            *(str(self.parameters[name]) for name in _POPULATION_NAMES),
            f"{_SEQUENCE_MATRICES} ~ {_PopulationDirichlet(np.ones(1))}",
            *format_allowed_lines(self.rows.allowed),
        ]

    def convert_fixed_value(self, name: str, value: ArrayLike) -> Setting:
        if name == "transition":
            return self._population_rows.convert_fixed_value(name, value)
        if name == "strength":
            return convert_setting(name, value)
        validate_probabilities(name, value)
        return to_labeled_array(name, value)

    def _find_fitted_sequences(self, data: Sequences | None, is_fixed: bool) -> AxisLabels:
        """Return the sequences that get matrices. A fixed population needs none."""
        if isinstance(matrices := self.settings[_SEQUENCE_MATRICES], np.ndarray):
            labels = self.sequences or get_axis_labels(matrices).get("sequence")
            return labels or tuple(range(len(matrices)))
        if data is not None:
            return self.sequences + encode_group_labels(data, data.key_name, self.sequences)[1]
        return () if is_fixed else self.sequences

    def _build_sequence_parameter(
        self, sequences: AxisLabels, mean: Parameter, strength: Parameter, support: Booleans
    ) -> Parameter:
        name, setting = _SEQUENCE_MATRICES, self.settings[_SEQUENCE_MATRICES]
        shape, axes = (len(sequences), *support.shape), {"sequence": sequences} | mean.axes
        check_memory("a matrix for each sequence", 8 * math.prod(shape), "use fewer states")
        constraint = Simplex(shape, np.broadcast_to(support, shape), pin_diagonal=True)
        if not isinstance(setting, np.ndarray):
            initial_value = np.tile(mean.value, (len(sequences), 1, 1))
            prior = _PopulationDirichlet(strength.value[:, None] * mean.value)
            return Parameter(name, axes, constraint, initial_value, prior, is_group_scale=True)
        value = align_to_axes(name, setting, axes)
        if value.shape != shape:
            raise ValueError(f"{name} has shape {value.shape}, but must have {shape}")
        constraint.check_value(name, value)
        return Parameter(name, axes, constraint, value, is_group_scale=True)

    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        population = self._population.resolve_priors(None, states, StartConditions())
        mean, support = population.parameters["transition"], population.structure.support
        strength = Parameter.from_setting(
            "strength", "positive", {"state": states}, self.settings["strength"], _DEFAULT_STRENGTH
        )
        members = [mean, replace(strength, is_group_scale=True)]
        sequences = self._find_fitted_sequences(data, not (mean.is_free or strength.is_free))
        if sequences:
            members.append(self._build_sequence_parameter(sequences, mean, strength, support))
        parameters = Parameters.from_parameters(*members)
        settings = {**self.settings, **population.settings}
        return self._set_structure(population.rows.allowed, states, start)._replace(
            _population_rows=population,
            sequences=sequences,
            settings={name: parameters.align_setting(name, x) for name, x in settings.items()},
            parameters=parameters,
        )

    def _encode_sequences(self, data: Sequences) -> tuple[Integers, AxisLabels]:
        """Return the matrix index of each step, and the sequences that have no fitted matrix."""
        return data.get_cached(
            (type(self), self.sequences),
            lambda: encode_group_labels(data, data.key_name, self.sequences),
        )

    def _get_matrix_index(self, data: Sequences) -> Integers:
        return self._encode_sequences(data)[0]

    def _compute_matrices(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> Tensor:
        # A PyMC model is built on the fitted data only, so it has no new sequences.
        if not (new_sequences := self._encode_sequences(data)[1]):
            return parameters[_SEQUENCE_MATRICES]
        fitted = [parameters[_SEQUENCE_MATRICES]] if self.sequences else []
        return np.concatenate([*fitted, _sample_new_matrices(dict(parameters), new_sequences)], 1)

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: ExpectedCounts
    ) -> Draws:
        """Return conditional means with `strength` unchanged, which serve as initial values.

        The posterior has no mode, so this is not a true M step.
        """
        if not parameters[_SEQUENCE_MATRICES].is_free:
            return draws
        counts = statistics.transitions.reshape(draws[_SEQUENCE_MATRICES].shape)
        if (mean := parameters["transition"]).is_free:
            pooled = LikelihoodStatistics(priors.Dirichlet, counts.sum(axis=1))
            draws = draws | {"transition": mean.compute_posterior_mode(pooled, draws["transition"])}
        return draws | {_SEQUENCE_MATRICES: normalize_rows(counts + _compute_concentration(draws))}

    def find_nonconjugate_parameters(
        self, parameters: Parameters, draws: Draws, statistics: ExpectedCounts
    ) -> list[Parameter]:
        return [parameters[_SEQUENCE_MATRICES]] if self._is_stationary else []

    def _compute_collapsed_density(
        self, parameters: Parameters, draws: Draws, counts: Floats
    ) -> Floats:
        """Return the (B, K) log posterior of the logarithms of each population row and strength.

        The rows of the sequences are integrated out, which gives a Dirichlet-multinomial.
        """
        from scipy.special import gammaln

        concentration = _compute_concentration(draws) + ~self.structure.support
        strength = draws["strength"][:, None]
        terms = (gammaln(concentration + counts) - gammaln(concentration)).sum(axis=3)
        total = (terms + gammaln(strength) - gammaln(strength + counts.sum(axis=3))).sum(axis=1)
        for name in _POPULATION_NAMES:
            if (prior := parameters[name].prior) is not None:
                values = draws[name].reshape(*total.shape, -1)
                log_jacobian = np.log(values + (values == 0)).sum(axis=2)
                total += prior.compute_log_terms(draws[name]) + log_jacobian
        return np.asarray(total)

    @np.errstate(all="ignore")
    def _resample_population(
        self, parameters: Parameters, draws: Draws, counts: Floats, rng: np.random.Generator
    ) -> Draws:
        """Run random-walk Metropolis steps on the logarithms of the population parameters."""
        free_names = [name for name in _POPULATION_NAMES if parameters[name].is_free]
        log_density = self._compute_collapsed_density(parameters, draws, counts)
        for name in free_names * _N_METROPOLIS_STEPS:
            # A random scale needs no tuning, and keeps the proposal symmetric.
            row_shape = (*log_density.shape, 1)[: draws[name].ndim]
            scale = np.exp(rng.uniform(-2, 1.5, row_shape)) / np.sqrt(len(self.sequences))
            scale *= 1 if name == "transition" else 3
            proposal = draws[name] * np.exp(scale * rng.standard_normal(draws[name].shape))
            proposal = normalize_rows(proposal) if name == "transition" else proposal
            trial = self._compute_collapsed_density(parameters, draws | {name: proposal}, counts)
            is_accepted = trial > log_density - rng.standard_exponential(log_density.shape)
            draws = draws | {name: np.where(is_accepted.reshape(row_shape), proposal, draws[name])}
            log_density = np.where(is_accepted, trial, log_density)
        return draws

    def resample_parameters(
        self,
        parameters: Parameters,
        draws: Draws,
        statistics: ExpectedCounts,
        rng: np.random.Generator,
    ) -> Draws:
        """Sample the population with the sequences' matrices integrated out, and then those."""
        counts = statistics.transitions.reshape(draws[_SEQUENCE_MATRICES].shape)
        draws = self._resample_population(parameters, draws, counts, rng)
        if not parameters[_SEQUENCE_MATRICES].is_free:
            return draws
        exponents = counts + _compute_concentration(draws) - 1
        return draws | {_SEQUENCE_MATRICES: priors.Dirichlet.sample_natural(rng, exponents)}
