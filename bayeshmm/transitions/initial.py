"""The distribution of the first state of each sequence."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    MIN_INTERIOR_CONCENTRATION,
    ArrayModule,
    Axes,
    Component,
    ConjugateUpdates,
    CustomGibbsStep,
    CustomMaximization,
    DerivedParameters,
    Draws,
    FormulaSetting,
    LikelihoodStatistics,
    Parameter,
    Parameters,
    SettingLike,
    SufficientStatistics,
    Tensor,
    compute_weighted_log,
    convert_setting,
    count_draws,
    priors,
    sum_per_draw,
)
from bayeshmm.transitions.base import (
    ExpectedCounts,
    InitialSetting,
    ParameterValues,
    StartConditions,
    StationaryStart,
    Transition,
    TransitionValues,
)
from bayeshmm.transitions.stationary import solve_stationary_or_nan
from bayeshmm.transitions.time_varying import TimeVaryingTransition
from bayeshmm.types import Floats
from bayeshmm.validation import validate_choice, validate_probabilities

INITIAL_NAME = "initial"
_KEYWORDS = ("uniform", "stationary", "estimated")


class InitialDistribution(Component):
    """The distribution of the first state.

    Its statistics are `ExpectedCounts` whose field `initial` is summed to the declared states.

    Attributes
    ----------
    parameter_name : str
        The name of its parameter, which is also the key of its probabilities in draws.
    declaration : InitialSetting
        The argument `initial` of the model.
    """

    parameter_name: ClassVar[str] = INITIAL_NAME

    def __init__(self, declaration: InitialSetting) -> None:
        self.declaration = declaration
        # A string in `settings` would be a formula.
        self.settings = {INITIAL_NAME: None if isinstance(declaration, str) else declaration}

    @abstractmethod
    def resolve_priors(self, data: Sequences | None, axes: Axes, transition: Transition) -> Self:
        """Return a copy with `parameters`. `axes` ends in "state", and `transition` is resolved."""

    @abstractmethod
    def compute_probabilities(
        self,
        parameters: ParameterValues,
        data: Sequences,
        transition_values: TransitionValues,
        xp: ArrayModule,
    ) -> Tensor:
        """Return probabilities of the declared states, optionally with an axis for sequences."""

    def get_parameter(self, parameters: Parameters) -> Parameter:
        """Return its entry in a model's `parameters`. The transition must be time-homogeneous."""
        return parameters[INITIAL_NAME]

    def get_probabilities(self, draws: Draws) -> Floats:
        """Return its (B, ..., K) entry in `draws`. The transition must be time-homogeneous."""
        return draws[INITIAL_NAME]

    def replace_probabilities(self, draws: Draws, probabilities: Floats) -> Draws:
        """Return `draws` with the (K,) `probabilities` as the initial distribution of each draw."""
        return draws | {INITIAL_NAME: np.tile(probabilities, (count_draws(draws), 1))}

    def format_lines(self) -> list[str]:
        """Return a line with the prior or the value of each resolved parameter."""
        return list(map(str, self.parameters.values()))


class CategoricalInitial(
    InitialDistribution, SufficientStatistics[ExpectedCounts], ConjugateUpdates[ExpectedCounts]
):
    """One probability vector for all sequences, which is fixed or has a prior."""

    def resolve_priors(self, data: Sequences | None, axes: Axes, transition: Transition) -> Self:
        setting, n_states = self.declaration, len(axes["state"])
        if setting is None:
            setting = transition.structure.default_initial
        if isinstance(setting, str):
            setting = None if setting == "estimated" else np.full(n_states, 1 / n_states)
        if isinstance(setting, np.ndarray) and len(axes) == 1 and setting.shape != (n_states,):
            raise ValueError(f"initial has shape {setting.shape}, but there are {n_states} states")
        default = None
        if not isinstance(setting, np.ndarray):
            default = priors.Dirichlet(np.full(n_states, MIN_INTERIOR_CONCENTRATION))
        parameter = Parameter.from_setting(INITIAL_NAME, "simplex", axes, setting, default)
        parameters = Parameters.from_parameters(parameter)
        aligned = type(self)(parameters.align_setting(INITIAL_NAME, self.declaration))
        return aligned._replace(parameters=parameters)

    def compute_probabilities(
        self,
        parameters: ParameterValues,
        data: Sequences,
        transition_values: TransitionValues,
        xp: ArrayModule,
    ) -> Tensor:
        return parameters[INITIAL_NAME]

    def compute_expected_log_density(self, draws: Draws, statistics: ExpectedCounts) -> Floats:
        counts = statistics.initial.sum(axis=1)
        return sum_per_draw(compute_weighted_log(counts, draws[INITIAL_NAME]))

    def get_conjugate_update(
        self, name: str, draws: Draws, statistics: ExpectedCounts
    ) -> LikelihoodStatistics:
        return LikelihoodStatistics(priors.Dirichlet, statistics.initial.sum(axis=1))


class StationaryInitial(
    InitialDistribution,
    DerivedParameters,
    CustomMaximization[ExpectedCounts],
    CustomGibbsStep[ExpectedCounts],
):
    """The stationary distribution of the transition, whose updates account for the first states.

    It is a derived parameter, or a fixed one if the transition is fixed. For a time-varying
    transition it differs between sequences, and is not a parameter.
    """

    _transition: StationaryStart

    def resolve_priors(self, data: Sequences | None, axes: Axes, transition: Transition) -> Self:
        if isinstance(transition, TimeVaryingTransition):
            return self
        if not isinstance(transition, StationaryStart):
            raise ValueError(
                f'{type(transition).__name__} does not support initial="stationary"; use '
                '"uniform", "estimated" or a vector'
            )
        n_states, values = len(axes["state"]), transition.parameters.get_initial_values()
        uniform = np.full(n_states, 1 / n_states)
        parameter = replace(
            Parameter.from_setting(INITIAL_NAME, "simplex", axes, uniform, None),
            value=transition.compute_stationary_distribution(values, np)[0],
            is_derived=bool(transition.parameters.free),
        )
        parameters = Parameters.from_parameters(parameter)
        return self._replace(parameters=parameters, _transition=transition)

    @property
    def is_fixed(self) -> bool:
        """Whether it is a parameter with a constant value."""
        return any(not parameter.is_derived for parameter in self.parameters.values())

    def compute_probabilities(
        self,
        parameters: ParameterValues,
        data: Sequences,
        transition_values: TransitionValues,
        xp: ArrayModule,
    ) -> Tensor:
        if (matrix_index := transition_values.matrix_index) is not None:
            first_matrices = transition_values.weights[..., matrix_index[data.bounds[:-1]], :, :]
            return solve_stationary_or_nan(first_matrices, xp)
        if INITIAL_NAME in parameters:  # draws hold derived parameters, but tensors do not
            return parameters[INITIAL_NAME]
        return self._transition.compute_stationary_distribution(parameters, xp)

    def compute_derived(self, draws: Draws) -> Draws:
        if not self.parameters or self.is_fixed:
            return draws
        return draws | {INITIAL_NAME: self._transition.compute_stationary_distribution(draws, np)}

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: ExpectedCounts
    ) -> Draws:
        return self.compute_derived(draws)

    def resample_parameters(
        self,
        parameters: Parameters,
        draws: Draws,
        statistics: ExpectedCounts,
        rng: np.random.Generator,
    ) -> Draws:
        return self.compute_derived(draws)

    def format_lines(self) -> list[str]:
        if self.is_fixed:
            return super().format_lines()
        suffix = "" if self.parameters else " of each sequence's first matrix"
        return [f"initial = the stationary distribution{suffix}"]


def parse_initial(initial: SettingLike) -> InitialSetting:
    """Validate the argument `initial` of a model."""
    if isinstance(initial, str):
        validate_choice("initial, unless it is a vector,", initial, _KEYWORDS)
    setting = convert_setting(INITIAL_NAME, initial)
    if isinstance(setting, FormulaSetting):
        raise TypeError(f"initial must be a vector, a prior or a keyword, got {initial!r}")
    if isinstance(setting, np.ndarray):
        validate_probabilities(INITIAL_NAME, setting)
    return setting


def build_initial_distribution(
    declaration: InitialSetting, default: InitialSetting = None
) -> InitialDistribution:
    """Return the component for `declaration`, which stands for `default` if it is None."""
    is_stationary = StartConditions(default if declaration is None else declaration).is_stationary
    return StationaryInitial(declaration) if is_stationary else CategoricalInitial(declaration)
