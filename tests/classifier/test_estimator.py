import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import bayeshmm as bh
from bayeshmm.classifier import class_models
from tests.classifier.words import (
    LEFT_TO_RIGHT,
    WORD_HMM,
    enumerate_joint_scores,
    generate_words,
    select_draw,
)

X, Y = generate_words(12)
SHORT_SEQUENCES = generate_words(2, seed=1, max_dwell=2)[0]
ignore_fit_warnings = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")


@pytest.fixture(scope="module")
def fitted():
    return bh.Classifier(WORD_HMM, end_in_last_state=True).fit(X, Y)


# Scores


@pytest.mark.parametrize("end_in_last_state", [False, True])
@pytest.mark.parametrize(("scoring", "reduce"), [("forward", logsumexp), ("viterbi", np.max)])
def test_scores_match_path_enumeration(scoring, reduce, end_in_last_state):
    classifier = bh.Classifier(
        WORD_HMM,
        scoring=scoring,
        end_in_last_state=end_in_last_state,
        class_prior={"rise": 0.7, "dip": 0.2, "fall": 0.1},
    )
    points = [select_draw(fit) for fit in classifier.fit(X, Y).fits_.values()]
    sequences = [*SHORT_SEQUENCES, np.array([2, np.nan, 0, np.nan])]
    expected = np.array(
        [
            [reduce(enumerate_joint_scores(point, x, end_in_last_state)[1]) for point in points]
            for x in sequences
        ]
    )
    assert_allclose(classifier.log_likelihoods(sequences), expected, rtol=1e-10)
    posterior = softmax(expected + np.log([0.2, 0.1, 0.7]), axis=1)
    assert_allclose(classifier.predict_proba(sequences), posterior, rtol=1e-8)
    assert_array_equal(classifier.predict(sequences), classifier.classes_[posterior.argmax(axis=1)])


@ignore_fit_warnings
def test_posterior_estimate_averages_likelihoods_over_draws():
    options = {"method": "gibbs", "draws": 10, "tune": 10, "chains": 2}
    classifier = bh.Classifier(WORD_HMM, estimate="posterior", options=options).fit(X, Y)
    columns = classifier.log_likelihoods(SHORT_SEQUENCES).T
    for column, fit in zip(columns, classifier.fits_.values(), strict=True):
        points = [select_draw(fit, index) for index in range(20)]
        scores = [
            [logsumexp(enumerate_joint_scores(point, x)[1]) for point in points]
            for x in SHORT_SEQUENCES
        ]
        assert_allclose(column, logsumexp(scores, axis=1) - np.log(20), rtol=1e-10)
    assert classifier.align(X[2]).states[0] == 0


@pytest.mark.parametrize("label", ["dip", None])
def test_align_returns_the_best_path(fitted, label):
    for x in SHORT_SEQUENCES:
        point = select_draw(fitted.fits_[label or fitted.predict([x])[0]])
        paths, scores = enumerate_joint_scores(point, x, end_in_last_state=True)
        path = fitted.align(x, label)
        assert_array_equal(path.states, paths[scores.argmax()])
        assert path.log_prob == pytest.approx(scores.max())


@settings(max_examples=10)
@given(order=st.permutations(range(36)), batch_steps=st.integers(1, 60), cores=st.integers(1, 3))
def test_scores_are_independent_of_order_batches_and_threads(fitted, order, batch_steps, cores):
    expected = fitted.log_likelihoods(X)[order]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(class_models, "BATCH_STEPS", batch_steps)
        patch.setattr(fitted, "cores", cores)
        assert_allclose(fitted.log_likelihoods([X[index] for index in order]), expected, 1e-12)


def test_score_counts_an_unknown_label_as_an_error(fitted):
    assert fitted.score(X[1:3], ["fall", "unknown"]) == 0.5


def test_score_uses_sample_weights(fitted):
    assert fitted.score(X[1:3], ["fall", "unknown"], sample_weight=[3, 1]) == 0.75


@ignore_fit_warnings
def test_new_sequence_does_not_inherit_the_matrix_fitted_at_its_index():
    hmm = bh.HMM(2, bh.Normal(), transition=bh.HierarchicalRows())
    options = {"method": "gibbs", "draws": 10, "tune": 5, "chains": 1, "n_starts": 1}
    classifier = bh.Classifier(hmm, estimate="posterior", options=options).fit(*generate_words(2))
    sequences = [np.array([-2.0, -1, 0.5, 2, 1])]
    expected = [fit.log_score(sequences) for fit in classifier.fits_.values()]
    assert_allclose(classifier.log_likelihoods(sequences)[0], expected)


# Training


@pytest.mark.parametrize("estimate", ["map", "ml"])
def test_each_class_is_fitted_to_its_sequences_under_shared_priors(estimate):
    classifier = bh.Classifier(
        WORD_HMM, estimate=estimate, end_in_last_state=True, options={"tol": 1e-12}
    )
    sequences = X[2::3]
    known_states = [[None] * (len(x) - 1) + [2] for x in sequences]
    expected = getattr(WORD_HMM.resolve(X), f"fit_{estimate}")(sequences, known_states=known_states)
    for name, values in classifier.fit(X, Y).fits_["rise"].draws.items():
        assert_allclose(values, expected.draws[name], atol=1e-4)


@ignore_fit_warnings
@pytest.mark.parametrize("end_in_last_state", [False, True])
def test_training_starts_from_a_uniform_segmentation(end_in_last_state):
    """Clustering the values would assign the first and the last third to the same state."""
    sequences, labels = generate_words(5, noise=0.1, state_means={"a": [5, 0, 5], "b": [0, 5, 0]})
    sequences = [np.repeat(x[[0, np.argmax(abs(x - x[0])), -1]], 4) for x in sequences]
    classifier = bh.Classifier(
        WORD_HMM, end_in_last_state=end_in_last_state, options={"max_iter": 1}
    )
    assert_allclose(classifier.fit(sequences, labels).fits_["a"].params["mu"], [5, 0, 5], atol=0.3)


def test_default_class_prior_is_empirical():
    classifier = bh.Classifier(WORD_HMM).fit(X[:-2], Y[:-2])
    assert_allclose(classifier.class_prior_, np.array([12, 11, 11]) / 34)
    assert_allclose(classifier.predict_proba([[np.nan]])[0], classifier.class_prior_)


def test_uniform_class_prior_ignores_class_sizes():
    classifier = bh.Classifier(WORD_HMM, class_prior="uniform").fit(X[:-2], Y[:-2])
    assert_allclose(classifier.class_prior_, 1 / 3)


def test_executor_gives_the_same_fits(fitted):
    with ThreadPoolExecutor(2) as pool:
        classifier = bh.Classifier(WORD_HMM, end_in_last_state=True).fit(X, Y, executor=pool)
    assert_array_equal(classifier.log_likelihoods(X), fitted.log_likelihoods(X))


SYMBOL_HMM = bh.HMM(2, bh.Categorical(), transition=LEFT_TO_RIGHT)
TEXTS = ["aab", "abb", "ccd", "cdd"]


@ignore_fit_warnings
def test_classes_share_one_alphabet():
    classifier = bh.Classifier(SYMBOL_HMM).fit(TEXTS, [0, 0, 1, 1])
    assert np.isfinite(classifier.log_likelihoods(["abcd"])).all()
    assert list(classifier.predict(["aabbd", "cd"])) == [0, 1]


@ignore_fit_warnings
def test_sequence_that_is_impossible_under_every_class_is_rejected():
    classifier = bh.Classifier(SYMBOL_HMM, estimate="ml").fit(TEXTS, [0, 0, 1, 1])
    assert classifier.predict_proba(["ab"]).tolist() == [[1, 0]]
    with pytest.raises(ValueError, match="sequence 1 is impossible under every class"):
        classifier.predict(["ab", "ad"])


SINGLE_SEQUENCE = np.array([8.0, 8.2, 5.1, 4.9, 8.1, 7.9])


def test_class_may_have_a_single_sequence():
    classifier = bh.Classifier(WORD_HMM).fit([*X, SINGLE_SEQUENCE], [*Y, "rare"])
    assert list(classifier.predict([SINGLE_SEQUENCE[::-1] + 0.3, X[1]])) == ["rare", "fall"]


def test_fit_warnings_name_the_class():
    with pytest.warns(bh.FitWarning) as caught:
        bh.Classifier(WORD_HMM, estimate="ml").fit([*X, SINGLE_SEQUENCE[1:5]], [*Y, "rare"])
    assert any("Class 'rare': The optimum is degenerate" in str(item.message) for item in caught)


def test_fit_errors_name_the_class():
    with pytest.raises(ValueError, match="in class 'rare', the data has 2 observed steps"):
        bh.Classifier(WORD_HMM).fit([*X, SINGLE_SEQUENCE[:2]], [*Y, "rare"])


# The scikit-learn interface


def test_scikit_learn_recognizes_a_classifier(fitted):
    assert is_classifier(fitted)


def test_clone_is_unfitted_and_refits_identically(fitted):
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    assert_array_equal(clone(fitted).fit(X, Y).predict_proba(X), fitted.predict_proba(X))


def test_pickling_preserves_predictions(fitted):
    restored = pickle.loads(pickle.dumps(fitted))
    assert_array_equal(restored.predict_proba(X), fitted.predict_proba(X))


def test_cross_validation_in_a_pipeline_is_scale_invariant(fitted):
    rescale = FunctionTransformer(lambda sequences: [1e4 * x for x in sequences])
    scores = cross_val_score(make_pipeline(rescale, fitted), X, Y, cv=3, error_score="raise")
    assert scores.mean() > 0.8  # chance is 1/3
    assert list(scores) == list(cross_val_score(fitted, X, Y, cv=3))


def test_cross_val_predict_returns_probabilities(fitted):
    assert cross_val_predict(fitted, X, Y, cv=2, method="predict_proba").shape == (36, 3)


def test_grid_search_selects_among_hmms(fitted):
    search = GridSearchCV(fitted, {"hmm": [bh.HMM(1, bh.Normal()), WORD_HMM]}, cv=2).fit(X, Y)
    assert search.best_params_["hmm"] is WORD_HMM


def test_importing_bayeshmm_does_not_import_scikit_learn():
    code = "import sys, bayeshmm; assert 'sklearn' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


# Input formats


@pytest.mark.parametrize(
    "sequences",
    [np.array(X, dtype=object), pd.Series(X), [list(x) for x in X], [pd.Series(x) for x in X]],
    ids=["object array", "Series of arrays", "lists", "list of Series"],
)
@pytest.mark.parametrize(
    "labels", [pd.Series(Y, dtype="category"), np.array(Y)[:, None]], ids=["categorical", "column"]
)
def test_input_formats_give_the_same_probabilities(fitted, sequences, labels):
    classifier = clone(fitted).fit(sequences, labels)
    assert_allclose(classifier.predict_proba(sequences), fitted.predict_proba(X), rtol=1e-9)


def test_first_axis_of_an_array_indexes_sequences(fitted):
    matrix = np.array([x[:3] for x in X])
    for array in (matrix, matrix[..., None]):
        assert_array_equal(fitted.predict_proba(array), fitted.predict_proba(list(matrix)))


def test_interleaved_frame_is_matched_to_labels_by_name(fitted):
    parts = [pd.DataFrame({"id": f"s{index}", "y": x}) for index, x in enumerate(X)]
    frame = pd.concat(parts).sort_index(kind="stable").reset_index(drop=True)
    labels = pd.Series(Y, [f"s{index}" for index in range(36)])[::-1]
    hmm = bh.HMM(3, bh.Normal(), transition=LEFT_TO_RIGHT, by="id")
    classifier = bh.Classifier(hmm, end_in_last_state=True).fit(frame, labels)
    assert_allclose(classifier.predict_proba(frame), fitted.predict_proba(X), rtol=1e-9)
    assert classifier.score(frame, labels.to_dict()) == fitted.score(X, Y)
    assert_array_equal(classifier.align(parts[0]).states, fitted.align(X[0]).states)
    with pytest.raises(ValueError, match="index of labels"):
        classifier.fit(frame, labels[1:])


@pytest.mark.parametrize("labels", [[3, 1], [True, False], ["b", "a"], [2.0, 1.0]])
def test_predictions_preserve_the_label_values(labels):
    sequences = [x for x, label in zip(X, Y, strict=True) if label != "dip"]
    classifier = bh.Classifier(WORD_HMM).fit(sequences, labels * 12)
    assert list(classifier.classes_) == labels[::-1]
    assert list(classifier.predict(sequences[:2])) == labels


# Invalid input

WITH_SHORT_SEQUENCE = [*X[:5], X[5][:2], *X[6:]]


def test_sequence_too_short_to_reach_the_last_state_is_rejected(fitted):
    with pytest.raises(ValueError, match=r"sequence 5 has 2 steps.*at least 3"):
        clone(fitted).fit(WITH_SHORT_SEQUENCE, Y)
    with pytest.raises(ValueError, match=r"sequence 5 has 2 steps.*end_in_last_state"):
        fitted.predict(WITH_SHORT_SEQUENCE)
    with pytest.raises(ValueError, match="has 2 steps"):
        fitted.align(WITH_SHORT_SEQUENCE[5], "dip")


def test_short_sequence_is_impossible_only_with_end_in_last_state(fitted):
    assert (fitted.log_likelihoods(WITH_SHORT_SEQUENCE)[5] == -np.inf).all()
    unconstrained = bh.Classifier(WORD_HMM).fit(WITH_SHORT_SEQUENCE, Y)
    assert np.isfinite(unconstrained.log_likelihoods(WITH_SHORT_SEQUENCE)).all()


def test_wrong_number_of_columns_is_rejected():
    hmm = bh.HMM(3, bh.MvNormal(covariance="diagonal"), transition=LEFT_TO_RIGHT)
    sequences = [np.column_stack([x, x[::-1]]) for x in X]
    classifier = bh.Classifier(hmm).fit(sequences, Y)
    with pytest.raises(ValueError, match="models 2 columns, but the data has 3"):
        classifier.predict([np.ones((5, 3))])
    with pytest.raises(ValueError, match="sequence 1 has columns"):
        classifier.fit([sequences[0], np.ones((5, 3))], [0, 1])
    with pytest.raises(ValueError, match="put a single sequence in a list"):
        classifier.predict(sequences[0])


@pytest.mark.parametrize(
    ("sequences", "labels", "message"),
    [
        (X, Y[:-1], "36 sequences, but 35 labels"),
        (X, np.eye(36), r"labels of shape \(36, 36\)"),
        (X, [*Y[:-1], None], r"labels\[35\] is missing"),
        (X, [*Y[:-1], "Rise "], r"labels\[35\].*only by case"),
        (X, np.linspace(0, 1, 36), r"labels\[1\].*whole number"),
        (X, ["a"] * 36, "at least two classes"),
        (X, "rise", "labels must be a list"),
        ([], [], "sequences is empty"),
        (X[0], Y, "put a single sequence in a list"),
        (pd.DataFrame({"y": X[0]}), Y, "by="),
        ([*X[:-1], np.array([1, np.inf, 2])], Y, "step 1 of sequence 35"),
    ],
)
def test_invalid_training_data_is_rejected(sequences, labels, message):
    with pytest.raises((ValueError, TypeError), match=message):
        bh.Classifier(WORD_HMM).fit(sequences, labels)


@pytest.mark.parametrize(
    "setting",
    [
        {"hmm": 3},
        {"estimate": "mle"},
        {"scoring": "best"},
        {"end_in_last_state": "no"},
        {"class_prior": [0.5, 0.5]},
        {"class_prior": [0.5, 0.5, 0]},
        {"class_prior": {"dip": 0.5, "fall": 0.5}},
        {"refinement": "mmi"},
        {"options": {"seed": 1}},
    ],
)
def test_invalid_setting_is_named_in_the_error(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        bh.Classifier(WORD_HMM).set_params(**setting).fit(X, Y)


def test_align_rejects_an_unknown_label(fitted):
    with pytest.raises(ValueError, match="label is 'up'"):
        fitted.align(X[0], "up")


@pytest.mark.parametrize(
    ("sequences", "labels", "message"),
    [
        (X, Y[:3], "36 sequences, but 3 labels"),
        (X[:1], ["DIP"], "'DIP', which differs from the class 'dip'"),
    ],
)
def test_score_rejects_invalid_labels(fitted, sequences, labels, message):
    with pytest.raises(ValueError, match=message):
        fitted.score(sequences, labels)


@pytest.mark.parametrize(
    "setting", [{"end_in_last_state": True}, {"refinement": bh.Hybrid(LogisticRegression())}]
)
def test_single_chain_settings_reject_a_factorial_model(setting):
    hmm = bh.HMM(2, bh.Normal(), transition=bh.Factorial(2))
    with pytest.raises(ValueError, match="needs a single chain, but the model has 2 processes"):
        bh.Classifier(hmm, **setting).fit(*generate_words(2))
