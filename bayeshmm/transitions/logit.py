"""Transition probabilities that depend on covariates, through a multinomial logit on each row."""

from collections.abc import Callable
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from bayeshmm.data import Sequences
from bayeshmm.parameters import (
    STATE_NODE,
    ArrayModule,
    AxisLabels,
    CustomMaximization,
    DependencyEdge,
    DependencyNode,
    Draws,
    NutsSettings,
    NutsTuning,
    Parameters,
    Tensor,
    compute_softmax,
    format_call,
)
from bayeshmm.regression import (
    DesignMatrices,
    LinearPredictor,
    PredictorDerivatives,
    PriorScales,
    update_coefficients,
)
from bayeshmm.transitions.base import (
    CovariatePriors,
    ExpectedCounts,
    ParameterValues,
    StartConditions,
    TransitionValues,
)
from bayeshmm.transitions.matrices import align_to_states, format_allowed_lines, parse_allowed
from bayeshmm.transitions.time_varying import TimeVaryingTransition
from bayeshmm.types import Booleans, Floats, Integers
from bayeshmm.validation import check_memory

# A priori, leaving a state is less probable than staying, plausibly by a factor of 1,000.
_INTERCEPT_MEAN, _INTERCEPT_SCALE = -2.0, 2.5
_COEFFICIENT_SCALE, _GROUP_SCALE = 1.5, 1.0
# Short data has few state changes, which gives the coefficients heavy-tailed posteriors.
_MAX_SHORT_DATA_STEPS = 1000
_SHORT_DATA_NUTS_SETTINGS = NutsSettings(target_accept=0.9, thinning=2)


def _find_transition_steps(data: Sequences) -> Booleans:
    """Return the mask of the steps that follow another step of their sequence."""
    step_mask = np.ones(data.n_steps, dtype=np.bool_)
    step_mask[data.bounds[:-1]] = False
    return step_mask


class LogitRows(
    TimeVaryingTransition, CovariatePriors, NutsTuning, CustomMaximization[ExpectedCounts]
):
    """Transitions whose log odds against staying are linear in covariates.

    The covariates in row t determine the transition into step t, so those in a sequence's first
    row may be missing unless the start is stationary or silent. `Fit.params` has `transition_coef`
    (from_state, to_state, transition_term) in the units of the covariates, with zeros on the
    diagonal. For a state without a self-transition, the first allowed transition is the baseline.

    Parameters
    ----------
    formula : str
        Such as "x + bs(z, df=4) + (1 | id)". A random effect adds the parameters
        `transition_id_sd` and `transition_id_z`, whose product is the effect of each group.
    allowed : (K, K) array_like of bool or "left-to-right", optional
        The transitions that can have positive probability.
    """

    def __init__(self, formula: str | LinearPredictor, allowed: ArrayLike | None = None) -> None:
        self.allowed = parse_allowed(allowed)
        predictor = formula if isinstance(formula, LinearPredictor) else LinearPredictor(formula)
        self.settings = {"transition": predictor}

    @property
    def predictor(self) -> LinearPredictor:
        """The predictor of the log odds."""
        return cast(LinearPredictor, self.settings["transition"])

    def __repr__(self) -> str:
        call = format_call("LogitRows", {"formula": self.predictor, "allowed": self.allowed})
        return call.replace("formula=", "", 1)

    def format_lines(self) -> list[str]:
        link = "log odds of a transition against staying"
        lines = self.predictor.format_lines("transition", link, "Normal")
        return [*lines, *format_allowed_lines(self.allowed)]

    def get_dependencies(self) -> list[DependencyEdge]:
        covariates = (DependencyNode(str(c), "covariate") for c in self.predictor.covariate_columns)
        return [*super().get_dependencies(), *(DependencyEdge(n, STATE_NODE) for n in covariates)]

    def get_nuts_settings(self, n_steps: int) -> NutsSettings:
        design = self.predictor.design
        if design and design.reference and n_steps <= _MAX_SHORT_DATA_STEPS:
            return _SHORT_DATA_NUTS_SETTINGS
        return NutsSettings()

    def resolve_structure(self, states: AxisLabels, start: StartConditions) -> Self:
        return self._set_structure(self.allowed, states, start)

    def resolve_priors(
        self, data: Sequences | None, states: AxisLabels, start: StartConditions
    ) -> Self:
        resolved, predictor = self.resolve_structure(states, start), self.predictor
        support, identity = resolved.structure.support, np.eye(len(states), dtype=np.bool_)
        is_baseline = identity[np.argmax(support * (1 + identity), axis=1)]
        # The mean of a baseline is unused, but distinguishes it from a forbidden transition.
        mean = np.where(is_baseline, 1.0, _INTERCEPT_MEAN * np.diag(support)[:, None] * support)
        if data is not None:
            uses_first_rows = start.is_silent or start.is_stationary
            predictor = predictor.freeze_design(
                data, _find_transition_steps(data) | uses_first_rows
            )
        predictor = predictor.resolve_priors(
            data,
            "transition",
            {"from_state": states, "to_state": states},
            support & ~is_baseline,
            PriorScales(mean, _INTERCEPT_SCALE, _COEFFICIENT_SCALE, _GROUP_SCALE),
        )
        return resolved._replace(
            allowed=align_to_states("allowed", self.allowed, states),
            settings={"transition": predictor},
            parameters=predictor.parameters,
        )

    def _build_design(self, data: Sequences) -> tuple[DesignMatrices, str | None]:
        """Return the design, and the error message if a sequence's first row is invalid."""
        try:
            return self.predictor.build_rows(data, np.ones(data.n_steps, dtype=np.bool_)), None
        except ValueError as error:
            if self._is_stationary:
                raise
            message = str(error)
        # Only queries that make a transition into a first step need its row, and they raise then.
        return self.predictor.build_rows(data, _find_transition_steps(data)), message

    def _get_design(self, data: Sequences) -> tuple[DesignMatrices, str | None]:
        """Return the result of `_build_design`, which is cached for each data set."""
        key = (self.predictor.design, self._is_stationary, *self.predictor.levels.values())
        return data.get_cached(key, lambda: self._build_design(data))

    def _get_unique_rows(self, data: Sequences) -> DesignMatrices:
        return self._get_design(data)[0].unique_rows[0]

    def _get_matrix_index(self, data: Sequences) -> Integers:
        return self._get_design(data)[0].unique_rows[1]

    def _apply_softmax(self, logits: Tensor, xp: ArrayModule = np) -> Tensor:
        """Convert the values of the predictor to (..., M, K, K) matrices."""
        support = self.structure.support
        if xp is np:
            logits = logits.reshape(len(logits), -1, *support.shape)
        if not support.all():
            logits = logits + np.where(support, 0.0, -np.inf)
        return compute_softmax(logits, xp)

    def _compute_matrices(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> Tensor:
        rows = self._get_unique_rows(data)
        if xp is np:
            n_matrices = len(parameters["transition_coef"]) * len(rows.common)
            n_values = 3 * n_matrices * self.structure.support.size
            check_memory("a matrix for each step", n_values, "use fewer steps or states")
        return self._apply_softmax(self.predictor.compute_values(parameters, rows, xp), xp)

    def compute_transition_values(
        self, parameters: ParameterValues, data: Sequences, xp: ArrayModule
    ) -> TransitionValues:
        values = super().compute_transition_values(parameters, data, xp)
        return values._replace(entry_error=self._get_design(data)[1])

    def maximize_parameters(
        self, parameters: Parameters, draws: Draws, statistics: ExpectedCounts
    ) -> Draws:
        def evaluate_objective(logits: Floats) -> tuple[Floats, Callable[[], PredictorDerivatives]]:
            matrices = self._apply_softmax(logits)

            def compute_derivatives() -> PredictorDerivatives:
                counts = self._compute_effective_counts(matrices, statistics)
                expected = (counts @ np.ones((matrices.shape[-1], 1))) * matrices
                gradient, curvature = counts - expected, expected * (1 - matrices)
                shape = (*matrices.shape[:2], -1)
                return PredictorDerivatives(
                    gradient.reshape(shape), curvature.reshape(shape), matrices
                )

            return self._compute_objective(matrices, statistics), compute_derivatives

        rows = self._get_unique_rows(statistics.data)
        return update_coefficients(self.predictor, parameters, draws, rows, evaluate_objective)
