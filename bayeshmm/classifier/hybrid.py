"""The hybrid of HMM and neural network, in which a per-step classifier supplies the emissions.

C is the number of classes, T of steps, K of states and F of features per step.
"""

from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, clone
from sklearn.preprocessing import StandardScaler

from bayeshmm.classifier.class_models import ClassModels, TrainingSet
from bayeshmm.data import Sequences
from bayeshmm.emissions import ObservedVariable
from bayeshmm.model import DeclaredModel, Observations
from bayeshmm.parameters import Draws, maximize_parameters
from bayeshmm.results import FittedModel
from bayeshmm.trellis.batch import log
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import (
    check_elements,
    check_memory,
    to_float_array,
    validate_count,
    validate_positive,
)


class ProbabilisticClassifier(Protocol):
    """The part of the scikit-learn classifier interface that `Hybrid` needs."""

    def fit(self, inputs: NDArray[np.float32], targets: Integers, /) -> object: ...

    def predict_proba(self, inputs: NDArray[np.float32], /) -> ArrayLike: ...


class Hybrid(BaseEstimator):
    """A network's outputs as the emissions, for the `refinement` of a `Classifier`.

    The network learns p(class, state | the steps around t) from Viterbi alignments of the training
    data. Dividing by the frequency of each state in those alignments gives a scaled likelihood,
    whose unknown factor is the same for all states. Each round aligns the data, trains a new copy
    of the network, and re-estimates the transitions. The classifier's `estimate` must be "map" or
    "ml".

    Parameters
    ----------
    network : classifier
        Any object with scikit-learn's `fit` and `predict_proba`, such as an `MLPClassifier`. Its
        inputs are standardized, with symbols one-hot encoded and missing values imputed by the
        mean. A `random_state` of None is derived from the classifier's `seed`.
    context : int, default 4
        The number of neighboring steps on each side that are part of the input. The first and last
        steps of a sequence are repeated as padding.
    rounds : int, default 2
        The number of times that alignment and training alternate.
    smoothing : float, default 1e-3
        The weight of the state frequencies in a mixture with the network's output. Decision trees
        and nearest neighbors output probabilities of exactly 0, and without smoothing a single
        such step makes a path impossible.

    Attributes
    ----------
    network_ : classifier
        The trained copy of `network`.
    moved_ : tuple of float
        For each round after the first, the fraction of steps whose aligned state changed.
    """

    def __init__(
        self,
        network: ProbabilisticClassifier,
        context: int = 4,
        rounds: int = 2,
        smoothing: float = 1e-3,
    ) -> None:
        self.network = network
        self.context = context
        self.rounds = rounds
        self.smoothing = smoothing

    def validate_settings(self, estimate: str) -> None:
        """Check the settings against the classifier's `estimate`. `Classifier.fit` calls this."""
        has_methods = all(hasattr(self.network, name) for name in ("fit", "predict_proba"))
        if isinstance(self.network, type) or not has_methods:
            raise TypeError(
                "network must have fit and predict_proba, like MLPClassifier(), got "
                f"{self.network!r:.80}"
            )
        if estimate == "posterior":
            raise ValueError('Hybrid refines a point estimate, so estimate must be "map" or "ml"')
        validate_count("context", self.context, minimum=0)
        validate_count("rounds", self.rounds)
        if validate_positive("smoothing", self.smoothing, or_zero=True) >= 1:
            raise ValueError(f"smoothing is {self.smoothing}, but must be below 1")

    def refine_models(
        self,
        models: ClassModels,
        fits: list[FittedModel],
        training: TrainingSet,
        rng: np.random.Generator,
    ) -> tuple[ClassModels, list[FittedModel]]:
        """Return class models that use the network, and `fits`. `Classifier.fit` calls this."""
        model, by_class = models.model, training.class_observations
        features = _WindowFeatures.from_observations(by_class, model.variables, self.context)
        input_size = training.data.n_steps * features.n_features
        check_memory("the network's inputs", 1.5 * input_size, "use less context or less data")
        inputs = np.concatenate(
            [features.build_inputs(part)[part.encoded.observed_mask] for part in by_class]
        )
        shape, alignments = (len(by_class), len(model.states)), []
        for _ in range(self.rounds):
            paths = [models.decode_path(index, part)[0] for index, part in enumerate(by_class)]
            alignments.append(_flatten_alignments(model, paths, by_class))
            aligned_states, targets, counts = np.unique(
                alignments[-1], return_inverse=True, return_counts=True
            )
            self.network_ = _clone_network(self.network, rng)
            self.network_.fit(inputs, targets)
            scorer = _ScaledLikelihoods(
                self.network_,
                features,
                shape,
                aligned_states,
                counts / counts.sum(),
                self.smoothing,
            )
            class_draws = tuple(
                _refit_chain(model, draws, part.data, path)
                for draws, part, path in zip(models.class_draws, by_class, paths, strict=True)
            )
            models = replace(models, class_draws=class_draws, emission_scorer=scorer)
        self.moved_ = tuple((np.diff(alignments, axis=0) != 0).mean(axis=1).tolist())
        return models, fits


def _clone_network(
    network: ProbabilisticClassifier, rng: np.random.Generator
) -> ProbabilisticClassifier:
    """Return an untrained copy of `network`, with each unset `random_state` drawn from `rng`."""
    untrained = clone(network, safe=False)
    for name, value in getattr(untrained, "get_params", dict)().items():
        if name.endswith("random_state") and value is None:
            untrained.set_params(**{name: int(rng.integers(2**31))})
    return untrained


def _flatten_alignments(
    model: DeclaredModel, paths: list[Integers], by_class: tuple[Observations, ...]
) -> Integers:
    """Return the flat index into a (C, K) array of each observed step, class after class."""
    return np.concatenate(
        [
            index * len(model.states)
            + model.state_mapping.map_paths(path)[observations.encoded.observed_mask]
            for index, (path, observations) in enumerate(zip(paths, by_class, strict=True))
        ]
    )


def _refit_chain(model: DeclaredModel, draws: Draws, data: Sequences, path: Integers) -> Draws:
    """Return `draws` with the parameters of the chain estimated from the (T,) alignment `path`."""
    occupancy, counts = model.build_chain_arrays(draws, data).count_transitions(path[None])
    statistics = model.chain.compute_statistics(draws, data, occupancy, counts)
    # Priors apply even to ML, or a transition that one alignment omits would stay at 0 forever.
    return maximize_parameters(model.chain, model.parameters.smooth_priors(), draws, statistics)


def _compute_step_features(observations: Observations, variables: list[ObservedVariable]) -> Floats:
    """Return (T, F) features: one-hot symbols, cosines and sines of angles, NaN where missing."""
    features = []
    for variable in variables:
        values = observations.encoded.values[:, variable.columns]
        if variable.kind == "symbol":
            one_hot = values == np.arange(len(variable.symbols))
            features.append(np.where(np.isnan(values), np.nan, one_hot))
        elif variable.circular:
            features += [np.cos(values), np.sin(values)]
        else:
            features.append(values)
    return np.hstack(features)


@dataclass(frozen=True, eq=False)
class _WindowFeatures:
    """The network's input at each step: the standardized features of a window around it."""

    variables: list[ObservedVariable]
    scaler: StandardScaler
    context: int

    @classmethod
    def from_observations(
        cls, by_class: tuple[Observations, ...], variables: list[ObservedVariable], context: int
    ) -> Self:
        features = np.concatenate([_compute_step_features(part, variables) for part in by_class])
        return cls(variables, StandardScaler().fit(features), context)

    @property
    def n_features(self) -> int:
        return int(self.scaler.n_features_in_ * (2 * self.context + 1))

    def build_inputs(self, observations: Observations) -> NDArray[np.float32]:
        """Return the (T, `n_features`) inputs. No window extends into another sequence."""
        data = observations.data
        features = self.scaler.transform(_compute_step_features(observations, self.variables))
        first_steps = np.repeat(data.bounds[:-1], data.lengths)[:, None]
        last_steps = np.repeat(data.bounds[1:] - 1, data.lengths)[:, None]
        windows = np.arange(data.n_steps)[:, None] + np.arange(-self.context, self.context + 1)
        # Networks train twice as fast in single precision.
        imputed = np.nan_to_num(features).astype(np.float32)
        return imputed[np.clip(windows, first_steps, last_steps)].reshape(data.n_steps, -1)


@dataclass(frozen=True, eq=False)
class _ScaledLikelihoods:
    """Computes log p(state | window) - log p(state) as a (C, T, K) array, 0 at missing steps."""

    network: ProbabilisticClassifier
    features: _WindowFeatures
    shape: tuple[int, int]  # (C, K)
    aligned_states: Integers  # the flat index into `shape` of each output of the network
    frequencies: Floats  # the fraction of the training steps aligned to each output
    smoothing: float

    def __call__(self, observations: Observations) -> Floats:
        output = self.network.predict_proba(self.features.build_inputs(observations))
        posterior = to_float_array("the network's output", output)
        n_steps, n_outputs = observations.data.n_steps, len(self.aligned_states)
        if posterior.shape != (n_steps, n_outputs):
            raise ValueError(
                f"the network's output has shape {posterior.shape}, but there are {n_steps} steps "
                f"and {n_outputs} aligned states"
            )
        check_elements("the network's output", posterior, posterior >= 0, "a probability")
        ratios = np.full((n_steps, self.shape[0] * self.shape[1]), float(self.smoothing))
        ratios[:, self.aligned_states] += posterior * ((1 - self.smoothing) / self.frequencies)
        ratios[~observations.encoded.observed_mask] = 1.0
        return log(ratios).reshape(n_steps, *self.shape).transpose(1, 0, 2)
