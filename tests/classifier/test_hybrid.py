import pickle

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import bayeshmm as bh
from tests import oracles
from tests.classifier.words import LEFT_TO_RIGHT, WORD_HMM, generate_words, select_draw

X, Y = generate_words(10)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


class RecordingClassifier:
    """A classifier that is not a scikit-learn estimator, and that records its training data."""

    def fit(self, inputs, targets):
        self.inputs, self.targets = inputs, targets
        self.regression = LogisticRegression().fit(inputs, targets)

    def predict_proba(self, inputs):
        return self.regression.predict_proba(inputs)


def build_hybrid(network, hmm=WORD_HMM, **settings):
    return bh.Classifier(hmm, end_in_last_state=True, refinement=bh.Hybrid(network, **settings))


def build_windows(x):
    all_values = np.concatenate(X)
    padded = np.pad(np.nan_to_num((x - all_values.mean()) / all_values.std()), 1, mode="edge")
    return np.lib.stride_tricks.sliding_window_view(padded, 3)


def align_training_data(model):
    """Return the class index and Viterbi path of each training sequence, class after class."""
    pairs = [(class_index, x) for class_index in range(3) for x in X[class_index::3]]
    return [
        (class_index, model.align(x, model.classes_[class_index]).states.values)
        for class_index, x in pairs
    ]


def get_targets(model):
    return np.concatenate(
        [3 * class_index + path for class_index, path in align_training_data(model)]
    )


def test_scores_are_scaled_likelihoods_summed_over_paths():
    model = build_hybrid(RecordingClassifier(), context=1, rounds=1, smoothing=0).fit(X, Y)
    network, generative = (
        model.refinement_.network_,
        bh.Classifier(WORD_HMM, end_in_last_state=True),
    )
    np.testing.assert_array_equal(network.targets, get_targets(generative.fit(X, Y)))
    inputs = np.concatenate(
        [build_windows(x) for class_index in range(3) for x in X[class_index::3]]
    )
    np.testing.assert_allclose(network.inputs, inputs, atol=1e-6)
    counts = np.zeros((3, 3, 3)) + 0.1 * (np.eye(3) + np.eye(3, k=1))
    for class_index, path in align_training_data(generative):
        np.add.at(counts[class_index], (path[:-1], path[1:]), 1)
    held_out = [np.array([-2, -1, 0.5, 2, 1]), np.array([1, np.nan, -1, 1])]
    for x, scores in zip(held_out, model.log_likelihoods(held_out), strict=True):
        ratios = np.log(
            network.predict_proba(build_windows(x)) * len(inputs) / np.bincount(network.targets)
        )
        ratios[np.isnan(x)] = 0
        for class_index, matrix in enumerate(counts / counts.sum(axis=2, keepdims=True)):
            paths, path_scores = oracles.enumerate_paths(
                [1, 0, 0], matrix, ratios[:, 3 * class_index : 3 * class_index + 3]
            )
            assert scores[class_index] == pytest.approx(
                logsumexp(path_scores[paths[:, -1] == 2]), abs=1e-4
            )
    assert select_draw(model.fits_["dip"])["mu"] == pytest.approx(
        select_draw(generative.fits_["dip"])["mu"]
    )


def test_settings_are_scikit_learn_parameters():
    parameters = bh.Hybrid(LogisticRegression(), 3, 5, 0.1).get_params(deep=False)
    assert [parameters[name] for name in ("context", "rounds", "smoothing")] == [3, 5, 0.1]


def test_alignment_and_training_alternate():
    first, second = (
        build_hybrid(RecordingClassifier(), context=1, rounds=n).fit(X, Y) for n in (1, 2)
    )
    earlier, later = (model.refinement_.network_.targets for model in (first, second))
    np.testing.assert_array_equal(later, get_targets(first))
    assert second.refinement_.moved_ == ((earlier != later).mean(),)
    assert (earlier != later).any()


def test_network_learns_a_dependence_that_the_emissions_omit():
    """Both classes have the same marginal distribution, but one repeats each value twice."""

    def generate_data(seed):
        rng = np.random.default_rng(seed)
        return [np.repeat(rng.normal(size=24), 1 + i % 2)[:24] for i in range(80)], [0, 1] * 40

    hmm, network = bh.HMM(1, bh.Normal()), MLPClassifier(32, learning_rate_init=0.02, max_iter=40)
    assert bh.Classifier(hmm).fit(*generate_data(0)).score(*generate_data(1)) < 0.7
    model = build_hybrid(network, hmm, context=1, rounds=1).fit(*generate_data(0))
    assert model.score(*generate_data(1)) > 0.9
    refitted = pickle.loads(pickle.dumps(model)).fit(*generate_data(0))
    np.testing.assert_array_equal(refitted.predict_proba(X), model.predict_proba(X))
    assert not hasattr(network, "coefs_")


def test_smoothing_keeps_sequences_possible_despite_zero_probabilities():
    held_out, labels = generate_words(10, seed=1)
    assert build_hybrid(DecisionTreeClassifier()).fit(X, Y).score(held_out, labels) > 0.7
    with pytest.raises(ValueError, match="impossible under every class"):
        build_hybrid(DecisionTreeClassifier(), smoothing=0).fit(X, Y).predict(held_out)


def test_symbols_are_one_hot_encoded():
    hmm = bh.HMM(2, bh.Categorical(), transition=LEFT_TO_RIGHT)
    model = build_hybrid(RecordingClassifier(), hmm, context=0).fit(
        ["aabb", "abbb", "ccaa", "ccca"], [0, 0, 1, 1]
    )
    assert model.refinement_.network_.inputs.shape == (16, 3)
    assert list(model.predict(["ab", "ca", ["c", None, "a"]])) == [0, 1, 1]


@pytest.mark.parametrize(
    "setting",
    [
        {"network": LinearSVC()},
        {"network": RecordingClassifier},
        {"context": -1},
        {"rounds": 0},
        {"smoothing": 1},
    ],
)
def test_invalid_setting_is_named_in_the_error(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        build_hybrid(**{"network": RecordingClassifier()} | setting).fit(X, Y)


def test_nan_output_of_the_network_is_rejected():
    class NaNClassifier(RecordingClassifier):
        def predict_proba(self, inputs):
            return np.nan * super().predict_proba(inputs)

    with pytest.raises(ValueError, match=r"network's output\[0, 0\] is nan"):
        build_hybrid(NaNClassifier()).fit(X, Y)


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("family", [bh.Normal(), bh.OnTransitions(bh.Normal())], ids=repr)
def test_transition_out_of_a_silent_start_is_counted(family):
    """State 0 occurs only as the silent start, so only those transitions inform its row."""
    chain = bh.DirichletRows(allowed=[[0, 1, 1], [0, 1, 1], [0, 1, 1]])
    hmm = bh.HMM(3, family, transition=chain, initial=[1, 0, 0], silent_start=True)
    generative = bh.Classifier(hmm, options={"n_starts": 1}).fit(X, Y)
    model = bh.Classifier(**generative.get_params(deep=False))
    model.set_params(refinement=bh.Hybrid(RecordingClassifier(), context=0, rounds=1)).fit(X, Y)
    for class_index, draws in enumerate(model._class_models.class_draws):
        first_states = [
            path[0] for label, path in align_training_data(generative) if label == class_index
        ]
        counts = np.bincount(first_states, minlength=3) + np.array([0, 0.1, 0.1])
        np.testing.assert_allclose(draws["transition"][0, 0], counts / counts.sum())


def test_semi_markov_chain_with_state_lags_is_supported():
    chain = bh.SemiMarkov("free", max_dwell=2)
    hmm = bh.HMM(2, bh.AR(1, switching="mean"), transition=chain)
    refinement = bh.Hybrid(RecordingClassifier(), context=2, rounds=1)
    model = bh.Classifier(hmm, refinement=refinement, options={"n_starts": 1}).fit(X, Y)
    assert model.score(X, Y) > 0.6
