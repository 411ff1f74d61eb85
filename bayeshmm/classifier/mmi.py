"""Maximum mutual information (MMI): discriminative training of the class models.

C is the number of classes, S of sequences and P of unconstrained coordinates per class.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.optimize import OptimizeResult, minimize
from sklearn.base import BaseEstimator

from bayeshmm import parallel
from bayeshmm.classifier.class_models import ClassModels, TrainingSet
from bayeshmm.classifier.inputs import select_sequences
from bayeshmm.inference import (
    InferenceResult,
    MultiStartResult,
    Objective,
    compute_prior_gradient,
    compute_score,
    unconstrain_finite,
)
from bayeshmm.model import Observations
from bayeshmm.parameters import Draws
from bayeshmm.results import FittedModel
from bayeshmm.types import Floats
from bayeshmm.validation import validate_count, validate_positive

# A competing class with a lower posterior probability is omitted from the gradient.
_MIN_COMPETING_PROBABILITY = 1e-9
# The convergence tolerance: a gain in the objective, in nats per sequence.
_TOLERANCE = 1e-5


class MMI(BaseEstimator):
    """Maximum mutual information training, for the `refinement` of a `Classifier`.

    Starting from the generative fits, it maximizes the sum over the training sequences of::

        log p(class | sequence) / scale + smoothing * log p(sequence | class)

    Here, and in `Classifier.predict_proba`, p(class | sequence) is proportional to
    ``p(class) * p(sequence | class) ** scale``. For MAP estimates, the log priors of the
    parameters are part of the second term. The classifier's `estimate` must be "map" or "ml".

    Parameters
    ----------
    scale : float, default 0.02
        The exponent of the likelihoods. Below 1 it flattens the class posterior, so that sequences
        near the decision boundary contribute to the gradient as well as misclassified ones.
    smoothing : float, default 0.05
        The weight of the generative likelihood, which limits overfitting.
    max_iter : int, default 20
        The maximum number of L-BFGS iterations. Early stopping also limits overfitting.

    Attributes
    ----------
    history_ : tuple of float
        The objective at the start and after each iteration.
    """

    def __init__(self, scale: float = 0.02, smoothing: float = 0.05, max_iter: int = 20) -> None:
        self.scale = scale
        self.smoothing = smoothing
        self.max_iter = max_iter

    def validate_settings(self, estimate: str) -> None:
        """Check the settings against the classifier's `estimate`. `Classifier.fit` calls this."""
        if estimate == "posterior":
            raise ValueError('MMI refines a point estimate, so estimate must be "map" or "ml"')
        validate_positive("scale", self.scale)
        validate_positive("smoothing", self.smoothing, or_zero=True)
        validate_count("max_iter", self.max_iter)

    def refine_models(
        self,
        models: ClassModels,
        fits: list[FittedModel],
        training: TrainingSet,
        rng: np.random.Generator,
    ) -> tuple[ClassModels, list[FittedModel]]:
        """Return the refined class models and fits. `Classifier.fit` calls this."""
        models = replace(models, likelihood_scale=self.scale)
        objective = MMIObjective(models, training, self.smoothing)
        optimum, self.history_ = _maximize_objective(objective, self.max_iter)
        converged = len(self.history_) <= self.max_iter
        search = MultiStartResult(converged, self.history_, n_starts=1, n_collapsed=0)
        refined = objective.build_models(optimum)
        return refined, [
            replace(fitted, result=InferenceResult(draws, "mmi", "gradient", search=search))
            for fitted, draws in zip(fits, refined.class_draws, strict=True)
        ]


class MMIObjective:
    """The MMI objective as a function of the (C, P) unconstrained coordinates of all classes."""

    def __init__(self, models: ClassModels, training: TrainingSet, smoothing: float) -> None:
        self.models, self.training, self.smoothing = models, training, smoothing
        parameters = models.model.parameters
        self._parameters = parameters.drop_priors() if training.estimate == "ml" else parameters
        self._class_objectives = [
            Objective(models.model, observations, self._parameters)
            for observations in training.class_observations
        ]
        self.initial_coordinates = np.concatenate(
            [
                unconstrain_finite(objective, draws)
                for objective, draws in zip(self._class_objectives, models.class_draws, strict=True)
            ]
        )

    @cached_property
    def _batches(self) -> list[Observations]:
        batches = self.models.split_batches(self.training.data)
        return [self.models.encode_sequences(batch) for batch in batches]

    def build_models(self, coordinates: Floats) -> ClassModels:
        """Return the class models at the (C, P) `coordinates`."""
        constrain = self._class_objectives[0].constrain_coordinates
        return replace(self.models, class_draws=tuple(constrain(row[None]) for row in coordinates))

    def compute_step_scales(self) -> Floats:
        """Return a (C, P) diagonal preconditioner of about one standard error per coordinate."""
        curvatures = []
        for objective, point in zip(self._class_objectives, self.initial_coordinates, strict=True):
            weights = np.ones(objective.observations.data.n_sequences)
            draws = objective.constrain_coordinates(point[None])
            curvatures.append(_differentiate_likelihood(objective, point, draws, weights)[1])
        return np.asarray(1 / np.sqrt(np.fmax(abs(np.array(curvatures)), 1.0)))

    def compute_value_and_gradient(self, coordinates: Floats) -> tuple[float, Floats]:
        """Return the objective, and its (C, P) gradient from weighted expected counts."""
        training, models = self.training, self.build_models(coordinates)
        is_member = np.arange(len(coordinates)) == training.class_indices[:, None]  # (S, C)
        with np.errstate(all="ignore"):
            batch_scores = parallel.map_parallel(models.score_batch, self._batches, models.cores)
            scores = np.concatenate(list(batch_scores))
            log_posterior = models.compute_log_posterior(scores, training.class_prior)
            log_prior = sum(
                self._parameters.compute_log_prior(draws)[0] for draws in models.class_draws
            )
            value = log_posterior[is_member].sum() / models.likelihood_scale
            value += self.smoothing * (scores[is_member].sum() + log_prior)
        if not np.isfinite(value):
            return -np.inf, np.zeros_like(coordinates)
        posterior = np.exp(log_posterior)

        def compute_class_gradient(index: int) -> Floats:
            objective, draws = self._class_objectives[index], models.class_draws[index]
            point, probabilities = coordinates[index], posterior[:, index]
            weights = 1 + self.smoothing - probabilities[is_member[:, index]]
            gradient = _differentiate_likelihood(objective, point, draws, weights)[0]
            gradient += self.smoothing * compute_prior_gradient(self._parameters, point)
            # Sufficient statistics need non-negative weights, so other classes get a separate pass.
            competes = ~is_member[:, index] & (probabilities > _MIN_COMPETING_PROBABILITY)
            if competes.any():
                data = select_sequences(training.data, np.flatnonzero(competes))
                competing = replace(objective, observations=models.encode_sequences(data))
                weights = probabilities[competes]
                gradient -= _differentiate_likelihood(competing, point, draws, weights)[0]
            return np.asarray(gradient)

        class_indices = range(len(coordinates))
        gradients = parallel.map_parallel(compute_class_gradient, class_indices, models.cores)
        return float(value), np.array(list(gradients))


def _differentiate_likelihood(
    objective: Objective, point: Floats, draws: Draws, sequence_weights: Floats
) -> Floats:
    """Return the (2, P) gradient and diagonal curvature of a weighted sum of log-likelihoods."""
    # The trellis is kept alive because the statistics of a mixture reuse its cached densities.
    trellis = objective.build_trellis(draws)
    occupancy, counts = trellis.forward().smooth_with_counts(sequence_weights[None])
    return compute_score(objective, point, objective.compute_statistics(draws, occupancy, counts))


def _maximize_objective(objective: MMIObjective, max_iter: int) -> tuple[Floats, tuple[float, ...]]:
    """Run preconditioned L-BFGS, and return the last coordinates and the objective's history."""
    origin, scales = objective.initial_coordinates, objective.compute_step_scales()
    optimum = origin
    history: list[float] = []

    def compute_loss(step: Floats) -> tuple[float, Floats]:
        coordinates = origin + scales * step.reshape(origin.shape)
        value, gradient = objective.compute_value_and_gradient(coordinates)
        if not history:
            history.append(value)
        if not np.isfinite(value + gradient.sum()):
            return 1.0, np.zeros_like(step)  # worse than the origin, so the line search backtracks
        return history[0] - value, -(gradient * scales).ravel()

    # SciPy passes an `OptimizeResult` only to a parameter with this name.
    def record_iteration(intermediate_result: OptimizeResult) -> None:
        nonlocal optimum
        optimum = origin + scales * intermediate_result.x.reshape(origin.shape)
        history.append(history[0] - intermediate_result.fun)
        if history[-1] - history[-2] <= _TOLERANCE * objective.training.data.n_sequences:
            raise StopIteration

    minimize(
        compute_loss,
        np.zeros(origin.size),
        jac=True,
        method="L-BFGS-B",
        callback=record_iteration,
        options={"maxiter": max_iter, "ftol": 0},
    )
    return optimum, tuple(map(float, history))
