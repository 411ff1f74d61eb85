"""Compare spoken digit classification with hmmlearn, on one core.

The features file has the layout that models/spoken_digits.py reads. Each digit has five
left-to-right states with one diagonal Gaussian each, fitted by 20 EM iterations from a uniform
segmentation. hmmlearn cannot constrain the final state, so bayeshmm runs with and without that.
"""

import argparse
import logging
import os
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from hmmlearn.hmm import GaussianHMM

import bayeshmm as bh
from benchmarks.problems import get_parameters
from benchmarks.timing import measure_min_time, print_table, time_call, use_one_core

N_STATES, N_ITERATIONS = 5, 20


class Utterances(NamedTuple):
    sequences: list[np.ndarray]
    digits: np.ndarray


class Measurement(NamedTuple):
    predictions: np.ndarray
    log_likelihood: float
    fit_seconds: float
    predict_seconds: float


def load_utterances(path: Path) -> list[Utterances]:
    """Return the training set and the test set."""
    with np.load(path) as file:
        sequences = np.split(file["X"].astype(float), file["lengths"].cumsum()[:-1])
        subsets = (np.flatnonzero(file["is_test"] == is_test) for is_test in (False, True))
        return [Utterances([sequences[i] for i in rows], file["digit"][rows]) for rows in subsets]


def fit_classifier(training: Utterances, end_in_last_state: bool = False) -> bh.Classifier:
    transition = bh.DirichletRows(allowed="left-to-right")
    hmm = bh.HMM(N_STATES, bh.MvNormal(covariance="diagonal"), transition=transition)
    classifier = bh.Classifier(
        hmm,
        estimate="ml",
        end_in_last_state=end_in_last_state,
        options={"max_iter": N_ITERATIONS, "tol": 0},
    )
    with warnings.catch_warnings(action="ignore", category=bh.FitWarning):  # max_iter is reached
        return classifier.fit(*training)


def build_hmmlearn_model(
    transition: np.ndarray, means: np.ndarray, variances: np.ndarray, **options: object
) -> GaussianHMM:
    model = GaussianHMM(N_STATES, "diag", init_params="", params="tmc", **options)
    model.startprob_, model.transmat_ = np.eye(N_STATES)[0], transition
    model.means_, model.covars_ = means, variances
    return model


def fit_hmmlearn_models(training: Utterances, implementation: str) -> list[GaussianHMM]:
    allowed = np.eye(N_STATES) + np.eye(N_STATES, k=1)
    models = []
    for digit in np.unique(training.digits):
        sequences = [training.sequences[i] for i in np.flatnonzero(training.digits == digit)]
        segments = zip(*(np.array_split(x, N_STATES) for x in sequences), strict=True)
        state_data = [np.vstack(state_segments) for state_segments in segments]
        model = build_hmmlearn_model(
            allowed / allowed.sum(axis=1, keepdims=True),
            np.array([x.mean(axis=0) for x in state_data]),
            np.array([x.var(axis=0) for x in state_data]),
            n_iter=N_ITERATIONS,
            tol=-np.inf,
            implementation=implementation,
        )
        models.append(model.fit(np.vstack(sequences), [len(x) for x in sequences]))
    return models


def score_with_hmmlearn(models: list[GaussianHMM], sequences: list[np.ndarray]) -> np.ndarray:
    return np.array([[model.score(x) for model in models] for x in sequences])


def check_scores(classifier: bh.Classifier, sequences: list[np.ndarray]) -> None:
    """Assert that hmmlearn computes the same log-likelihoods from the same parameters."""
    models = []
    for fit in classifier.fits_.values():
        transition, mu, cov = get_parameters(fit, "transition", "mu", "cov")
        models.append(build_hmmlearn_model(transition, mu, cov.diagonal(0, 1, 2)))
    expected = score_with_hmmlearn(models, sequences)
    np.testing.assert_allclose(classifier.log_likelihoods(sequences), expected, rtol=1e-9)


def measure_bayeshmm(
    training: Utterances, test: Utterances, end_in_last_state: bool
) -> Measurement:
    classifier = fit_classifier(training, end_in_last_state)
    return Measurement(
        classifier.predict(test.sequences),
        sum(fit.search.history[-1] for fit in classifier.fits_.values()),
        measure_min_time(lambda: fit_classifier(training, end_in_last_state)),
        measure_min_time(lambda: classifier.predict(test.sequences)),
    )


def measure_hmmlearn(training: Utterances, test: Utterances, implementation: str) -> Measurement:
    fit_seconds, models = time_call(lambda: fit_hmmlearn_models(training, implementation))
    predict_seconds, scores = time_call(lambda: score_with_hmmlearn(models, test.sequences))
    predictions = np.unique(training.digits)[scores.argmax(axis=1)]
    log_likelihood = sum(model.monitor_.history[-1] for model in models)
    return Measurement(predictions, log_likelihood, fit_seconds, predict_seconds)


def main() -> None:
    directory = Path(os.environ.get("BAYESHMM_DATA", "../shared/data"))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="?", type=Path, default=directory / "fsdd_mfcc.npz")
    path = parser.parse_args().features
    if not path.exists():
        print(f"Skipped: {path} does not exist. Pass a features file, or set BAYESHMM_DATA.")
        return
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)
    training, test = load_utterances(path)
    with use_one_core():
        check_scores(fit_classifier(training), test.sequences)
        results = {
            "bayeshmm": measure_bayeshmm(training, test, end_in_last_state=False),
            "bayeshmm, end_in_last_state": measure_bayeshmm(training, test, end_in_last_state=True),
        }
        for name in ("log", "scaling"):
            try:
                results[f"hmmlearn, {name}"] = measure_hmmlearn(training, test, name)
            except ValueError as error:  # the scaling implementation raises on underflow
                print(f"hmmlearn with implementation={name!r} failed: {error}\n")
    print_table(
        {
            "library": name,
            f"correct, of {len(test.digits)}": int((result.predictions == test.digits).sum()),
            "training log-likelihood": float(result.log_likelihood),
            "fit, s": result.fit_seconds,
            "predict, ms": 1e3 * result.predict_seconds,
        }
        for name, result in results.items()
    )


if __name__ == "__main__":
    main()
