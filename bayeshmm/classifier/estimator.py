"""`Classifier`: the scikit-learn estimator interface over one HMM per class."""

from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from types import UnionType
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from bayeshmm import parallel
from bayeshmm.cancellation import recover_discarded_interrupts
from bayeshmm.classifier.class_models import ClassModels, TrainingSet
from bayeshmm.classifier.hybrid import Hybrid
from bayeshmm.classifier.inputs import (
    ClassLabels,
    ClassPriorLike,
    LabelsLike,
    encode_training_labels,
    find_class_indices,
    parse_class_prior,
    read_labels,
    read_sequences,
    select_sequences,
)
from bayeshmm.classifier.mmi import MMI
from bayeshmm.data import DataLike, Sequences
from bayeshmm.data.tables import is_table
from bayeshmm.data.values import Column, format_values, to_scalar
from bayeshmm.executors import map_tasks
from bayeshmm.fit import Fit
from bayeshmm.hmm import HMM
from bayeshmm.inference import InferenceResult, fit_point_estimate, sample_posterior
from bayeshmm.model import DeclaredModel, Observations
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.results import FittedModel, Path, emit_fit_warnings
from bayeshmm.types import Floats, Seed
from bayeshmm.validation import validate_choice

# Classification needs only an approximate optimum, so the tolerance is looser than `fit_map`'s.
_DEFAULT_OPTIMIZER_OPTIONS = {"max_iter": 500, "tol": 1e-3}
_DEFAULT_SAMPLER_OPTIONS = {"method": "nuts"}
_RESERVED_OPTIONS = {"seed", "cores", "start_from", "known_states"}
_SCORING_METHODS = ("forward", "viterbi")


class Classifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of whole sequences, with one HMM per class.

    All classes share one alphabet and one set of default priors, which are derived from all the
    training data. A left-to-right chain is initialized from a uniform segmentation of each
    sequence. In shapes, S is the number of sequences and C of classes.

    Parameters
    ----------
    hmm : HMM
        The model of every class.
    estimate : {"map", "ml", "posterior"}, default "map"
        With "posterior", the likelihood of a sequence is averaged over the draws.
    scoring : {"forward", "viterbi"}, default "forward"
        Score a sequence by its probability summed over all paths, or jointly with the best path.
    end_in_last_state : bool, default False
        Whether paths must end in the last state, in both training and scoring.
    class_prior : {"empirical", "uniform"}, dict or (C,) array-like, default "empirical"
        The prior probability of each class: by label, or in the order of `classes_`.
    refinement : MMI or Hybrid, optional
        Discriminative training, which starts from the generative fits of the classes.
    options : dict, optional
        Keyword arguments of `HMM.fit_map`, `fit_ml` or `sample` for each class, such as `method`,
        `max_iter` and `draws`. Here `tol` defaults to 1e-3, `max_iter` to 500, and `n_starts` to 1
        for a left-to-right chain.
    seed : int or numpy.random.Generator, default 0
    cores : int, optional
        The maximum number of threads. By default, one per core. No result depends on it.

    Attributes
    ----------
    classes_ : (C,) ndarray
        The sorted class labels, which is the column order of every result.
    class_prior_ : (C,) ndarray
        The prior probability of each class.
    fits_ : dict
        The `Fit` of each class, by label. `MMI` replaces these by the refined fits, and `Hybrid`
        leaves them unchanged.
    refinement_ : MMI, Hybrid or None
        A fitted copy of `refinement`.
    """

    def __init__(
        self,
        hmm: HMM,
        *,
        estimate: str = "map",
        scoring: str = "forward",
        end_in_last_state: bool = False,
        class_prior: ClassPriorLike = "empirical",
        refinement: MMI | Hybrid | None = None,
        options: Mapping[str, object] | None = None,
        seed: Seed = 0,
        cores: int | None = None,
    ) -> None:
        self.hmm = hmm
        self.estimate = estimate
        self.scoring = scoring
        self.end_in_last_state = end_in_last_state
        self.class_prior = class_prior
        self.refinement = refinement
        self.options = options
        self.seed = seed
        self.cores = cores

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = tags.input_tags.allow_nan = True
        return tags

    @recover_discarded_interrupts()
    def fit(
        self, sequences: DataLike, labels: LabelsLike, *, executor: Executor | None = None
    ) -> Self:
        """Fit one model per class, and then apply the `refinement`.

        Parameters
        ----------
        sequences : list of arrays, Series, DataFrames or strings
            The lengths may differ. It may also be an array whose first axis indexes the sequences,
            or one DataFrame if the HMM has `by`. Within a sequence the first axis is time, and NaN
            is missing.
        labels : (S,) array-like, Series or dict
            The class of each sequence. If `sequences` is one DataFrame, a Series or dict is matched
            by sequence name, and a list follows the order in which the sequences first appear.
        executor : concurrent.futures.Executor, optional
            Runs the fit of each class as a task.

        Returns
        -------
        Classifier
            This estimator.

        Warns
        -----
        FitWarning
            For each warning of a class's fit, with the class label as a prefix.
        """
        self._validate_settings()
        declared_model = get_declared_model(self.hmm)
        data = read_sequences(declared_model, sequences).copy()
        class_indices, classes = encode_training_labels(self._read_labels(labels, sequences, data))
        class_prior = parse_class_prior(self.class_prior, classes, class_indices)
        model = declared_model.resolve(data)
        self._check_single_chain(model)
        models = ClassModels(model, (), bool(self.end_in_last_state), self.cores)
        models.check_sequence_lengths(data)
        class_observations = tuple(
            models.encode_sequences(select_sequences(data, np.flatnonzero(class_indices == index)))
            for index in range(len(classes))
        )

        *class_rngs, refinement_rng = np.random.default_rng(self.seed).spawn(len(classes) + 1)
        tasks = list(zip(classes.tolist(), class_observations, class_rngs, strict=True))
        workers = parallel.resolve_workers(self.cores, executor)
        results = list(map_tasks(partial(self._fit_class, model), tasks, workers))
        fits = [FittedModel(model, *pair) for pair in zip(results, class_observations, strict=True)]
        for label, fitted in zip(classes.tolist(), fits, strict=True):
            emit_fit_warnings(fitted, f"Class {label!r}: ")
        models = replace(models, class_draws=tuple(fitted.draws for fitted in fits))

        refinement = None if self.refinement is None else clone(self.refinement)
        if refinement is not None:
            training = TrainingSet(
                data, class_indices, class_prior, class_observations, self.estimate
            )
            models, fits = refinement.refine_models(models, fits, training, refinement_rng)
        self._class_models, self._n_columns = models, len(data.columns)
        self.classes_, self.class_prior_, self.refinement_ = classes, class_prior, refinement
        self.fits_ = dict(zip(classes.tolist(), map(Fit, fits), strict=True))
        return self

    def log_likelihoods(self, sequences: DataLike) -> Floats:
        """Compute log p(sequence | class) for each sequence and class.

        The probability is joint with the best path for `scoring="viterbi"`, and with ending in the
        last state for `end_in_last_state=True`. The scores of a `Hybrid` omit a term that is the
        same for every class.

        Parameters
        ----------
        sequences : list of arrays, Series, DataFrames or strings
            As for `fit`.

        Returns
        -------
        (S, C) ndarray
            It is -inf where a sequence is impossible under a class.
        """
        return self._score_sequences(self._read_new_sequences(sequences))

    def predict_log_proba(self, sequences: DataLike) -> Floats:
        """Compute log p(class | sequence) for each sequence and class.

        Parameters
        ----------
        sequences : list of arrays, Series, DataFrames or strings
            As for `fit`.

        Returns
        -------
        (S, C) ndarray

        Raises
        ------
        ValueError
            If a sequence is impossible under every class.
        """
        return self._compute_log_posterior(self._read_new_sequences(sequences))

    def predict_proba(self, sequences: DataLike) -> Floats:
        """Compute p(class | sequence) for each sequence and class.

        Parameters
        ----------
        sequences : list of arrays, Series, DataFrames or strings
            As for `fit`.

        Returns
        -------
        (S, C) ndarray
            Each row sums to 1.
        """
        return np.exp(self.predict_log_proba(sequences))

    def predict(self, sequences: DataLike) -> ClassLabels:
        """Predict the most probable class of each sequence.

        Parameters
        ----------
        sequences : list of arrays, Series, DataFrames or strings
            As for `fit`.

        Returns
        -------
        (S,) ndarray
            Labels from `classes_`.
        """
        class_indices = self.predict_log_proba(sequences).argmax(axis=1)
        return np.asarray(self.classes_[class_indices])

    def score(
        self, sequences: DataLike, labels: LabelsLike, sample_weight: ArrayLike | None = None
    ) -> float:
        """Compute the accuracy of `predict`.

        Parameters
        ----------
        sequences, labels
            As for `fit`. A label that is not in `classes_` counts as an error.
        sample_weight : (S,) array-like, optional
            The weight of each sequence.

        Returns
        -------
        float
            The weighted fraction of the sequences whose label is predicted correctly.
        """
        data = self._read_new_sequences(sequences)
        expected = find_class_indices(self._read_labels(labels, sequences, data), self.classes_)
        is_correct = self._compute_log_posterior(data).argmax(axis=1) == expected
        weights = None if sample_weight is None else np.asarray(sample_weight)
        return float(np.average(is_correct, weights=weights))

    def align(self, sequence: DataLike, label: Hashable = None) -> Path:
        """Find the Viterbi path of one sequence under the model of one class.

        Parameters
        ----------
        sequence : array, Series, DataFrame or str
            A single sequence.
        label : hashable, optional
            One of `classes_`. By default, the predicted class.

        Returns
        -------
        Path
            As from `Fit.viterbi`, with `states`, `segments` and `log_prob`.
        """
        data, classes = self._read_new_sequences([sequence]), self.classes_.tolist()
        if data.n_sequences > 1:
            raise ValueError(f"align takes one sequence, got {data.n_sequences}")
        if label is not None and label not in classes:
            raise ValueError(f"label is {label!r}, but must be one of {format_values(classes)}")
        models = self._class_models
        models.check_sequence_lengths(data)
        if label is None:
            class_index = int(self._compute_log_posterior(data).argmax())
        else:
            class_index = classes.index(label)
        path, log_prob = models.decode_path(class_index, models.encode_sequences(data))
        return Path(log_prob, path, models.model.state_mapping, data)

    def _validate_settings(self) -> None:
        expected_types: dict[str, tuple[type | UnionType, str]] = {
            "hmm": (HMM, "a bh.HMM"),
            "end_in_last_state": (bool | np.bool_, "True or False"),
            "refinement": (MMI | Hybrid | None, "like bh.MMI() or bh.Hybrid(network), or None"),
            "options": (Mapping | None, "a dict or None"),
        }
        for name, (expected_type, description) in expected_types.items():
            if not isinstance(value := getattr(self, name), expected_type):
                raise TypeError(f"{name} must be {description}, got {value!r:.80}")
        validate_choice("estimate", self.estimate, ("map", "ml", "posterior"))
        validate_choice("scoring", self.scoring, _SCORING_METHODS)
        for name in _RESERVED_OPTIONS.intersection(self.options or ()):
            raise ValueError(f"options cannot contain {name!r}, which the classifier sets itself")
        if self.refinement is not None:
            self.refinement.validate_settings(self.estimate)

    def _check_single_chain(self, model: DeclaredModel) -> None:
        """Raise `ValueError` if a setting needs one state per step, and `model` has several."""
        mapping = model.state_mapping
        if mapping.extra_axes and (self.end_in_last_state or isinstance(self.refinement, Hybrid)):
            setting = "end_in_last_state" if self.end_in_last_state else "a Hybrid refinement"
            raise ValueError(
                f"{setting} needs a single chain, but the model has {mapping.n_processes} processes"
            )

    def _fit_class(
        self, model: DeclaredModel, task: tuple[Hashable, Observations, np.random.Generator]
    ) -> InferenceResult:
        label, observations, rng = task
        run_inference: Callable[..., InferenceResult] = sample_posterior
        options: dict[str, object] = dict(_DEFAULT_SAMPLER_OPTIONS)
        if self.estimate != "posterior":
            run_inference = partial(fit_point_estimate, with_priors=self.estimate == "map")
            options = dict(_DEFAULT_OPTIMIZER_OPTIONS)
        options["n_starts"] = 1 if model.chain.is_left_to_right else None
        options.update(self.options or {}, seed=rng, cores=1)
        try:
            return run_inference(model, observations, **options)
        except ValueError as error:
            raise ValueError(f"in class {label!r}, {error}") from None

    def _read_labels(self, labels: LabelsLike, sequences: DataLike, data: Sequences) -> Column:
        return read_labels(labels, data, self.hmm.by is not None and is_table(sequences))

    def _read_new_sequences(self, sequences: DataLike) -> Sequences:
        check_is_fitted(self)
        if isinstance(sequences, np.ndarray) and sequences.ndim == 2 and self._n_columns > 1:
            raise ValueError(
                f"sequences has shape {sequences.shape}, but each sequence has {self._n_columns} "
                "columns; put a single sequence in a list"
            )
        data = read_sequences(self._class_models.model, sequences)
        # An unnamed sequence must not inherit the parameters of the training sequence at its index.
        return replace(data, has_new_sequences=self.hmm.by is None or data.keys is None)

    def _score_sequences(self, data: Sequences) -> Floats:
        # `scoring` and `cores` may have been changed by `set_params` since the fit.
        validate_choice("scoring", self.scoring, _SCORING_METHODS)
        models = replace(self._class_models, cores=self.cores)
        return models.score_sequences(data, use_viterbi=self.scoring == "viterbi")

    def _compute_log_posterior(self, data: Sequences) -> Floats:
        scores = self._score_sequences(data)
        for index in np.flatnonzero(scores.max(axis=1) == -np.inf):
            self._class_models.check_sequence_lengths(select_sequences(data, np.array([index])))
            raise ValueError(
                f"sequence {to_scalar(data.names[index])!r} is impossible under every class; "
                'estimate="map" gives every symbol and allowed transition a positive probability'
            )
        return self._class_models.compute_log_posterior(scores, self.class_prior_)
