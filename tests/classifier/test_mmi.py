from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax, logsumexp
from sklearn.model_selection import GridSearchCV

import bayeshmm as bh
from bayeshmm.classifier.class_models import TrainingSet
from bayeshmm.classifier.mmi import MMIObjective
from bayeshmm.fit import get_fitted_model
from bayeshmm.model_wrapper import get_declared_model
from tests.classifier.words import (
    LEFT_TO_RIGHT,
    WORD_HMM,
    enumerate_joint_scores,
    generate_words,
    select_draw,
)
from tests.oracles import compute_numerical_gradient

X, Y = generate_words(5, noise=2.0, max_dwell=2)
PAIRS = [np.column_stack([x, x[::-1] ** 2]) for x in X]
PAIRS[0][1, 0] = PAIRS[1][0] = np.nan
COUNTS = [np.round(abs(x)) for x in X]

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

CASES = {
    "normal": (WORD_HMM, X),
    "shared, stationary": (bh.HMM(2, bh.Normal(shared="sigma"), initial="stationary"), X),
    "diagonal mixture": (
        bh.HMM(2, bh.Mixture(bh.MvNormal(covariance="diagonal"), 2), transition=LEFT_TO_RIGHT),
        PAIRS,
    ),
    "full": (bh.HMM(2, bh.MvNormal(), transition=LEFT_TO_RIGHT), PAIRS),
    "symbols": (bh.HMM(2, bh.Categorical(), initial="estimated"), COUNTS),
    "columns": (
        bh.HMM(2, {0: bh.Poisson(), 1: bh.Gamma(zero_mass=True)}, transition=LEFT_TO_RIGHT),
        [np.column_stack([n, abs(x) * (n > 0)]) for n, x in zip(COUNTS, X, strict=True)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_gradient_matches_finite_differences(case):
    hmm, sequences = CASES[case]
    options = {"n_starts": 1, "max_iter": 3}
    model = bh.Classifier(hmm, end_in_last_state=True, options=options, cores=1).fit(sequences, Y)
    by_class = tuple(get_fitted_model(fit).observations for fit in model.fits_.values())
    class_indices = np.searchsorted(model.classes_, Y)
    data = get_declared_model(hmm).read_data(sequences)
    training = TrainingSet(data, class_indices, np.array([0.5, 0.3, 0.2]), by_class, "map")
    objective = MMIObjective(replace(model._class_models, likelihood_scale=0.4), training, 0.3)
    rng = np.random.default_rng(0)
    start = objective.initial_coordinates
    point = start + 0.1 * rng.standard_normal(start.shape)
    directions = rng.standard_normal((4, *point.shape))

    def compute_value(step):
        return objective.compute_value_and_gradient(point + np.tensordot(step, directions, 1))[0]

    expected = compute_numerical_gradient(compute_value, np.zeros(4))
    gradient = objective.compute_value_and_gradient(point)[1]
    np.testing.assert_allclose(np.tensordot(directions, gradient), expected, 1e-5)


def compute_reference_objective(points, scale, smoothing):
    scores = np.array(
        [[logsumexp(enumerate_joint_scores(p, x, True)[1]) for p in points] for x in X]
    )
    true_class = np.arange(15), np.arange(15) % 3
    log_posterior = log_softmax(scale * scores, axis=1)
    return log_posterior[true_class].sum() / scale + smoothing * scores[true_class].sum()


def test_training_maximizes_the_enumerated_objective_from_the_generative_fit():
    hmm = bh.HMM(
        3,
        bh.Normal(sigma=2.0),
        transition=[[0.4, 0.6, 0], [0, 0.4, 0.6], [0, 0, 1]],
        initial=[1, 0, 0],
    )
    model = bh.Classifier(hmm, estimate="ml", end_in_last_state=True)
    before = [select_draw(fit) for fit in model.fit(X, Y).fits_.values()]
    model.set_params(refinement=bh.MMI(scale=0.5, smoothing=0.2, max_iter=200)).fit(X, Y)
    after, history = [select_draw(fit) for fit in model.fits_.values()], model.refinement_.history_
    assert history[0] == pytest.approx(compute_reference_objective(before, 0.5, 0.2))
    assert history[-1] == pytest.approx(compute_reference_objective(after, 0.5, 0.2))
    assert (np.diff(history) > 0).all()
    assert not hasattr(model.refinement, "history_")

    def compute_max_gradient(points):
        def compute_at_means(mu):
            return compute_reference_objective(
                [p | {"mu": m} for p, m in zip(points, mu, strict=True)], 0.5, 0.2
            )

        return abs(compute_numerical_gradient(compute_at_means, [p["mu"] for p in points])).max()

    assert compute_max_gradient(after) < 0.02 * compute_max_gradient(before)
    np.testing.assert_allclose(
        model.predict_log_proba(X), log_softmax(0.5 * model.log_likelihoods(X), axis=1), atol=1e-12
    )


def test_training_improves_a_misspecified_model():
    """The second feature is informative only through a correlation that the model omits."""

    def generate_data(n, seed):
        rng, labels = np.random.default_rng(seed), np.arange(n) % 2
        shared = 2 * rng.standard_normal((n, 1, 1))
        signal = labels[:, None, None] * np.array([1.0, 0.0])
        return shared + signal + 0.5 * rng.standard_normal((n, 6, 2)), labels

    model = bh.Classifier(
        bh.HMM(2, bh.MvNormal(covariance="diagonal", shared="cov"), transition=LEFT_TO_RIGHT)
    )
    generative_accuracy = model.fit(*generate_data(200, 0)).score(*generate_data(500, 1))
    model.set_params(refinement=bh.MMI(scale=0.2, smoothing=0.01, max_iter=40))
    assert (
        model.fit(*generate_data(200, 0)).score(*generate_data(500, 1)) > generative_accuracy + 0.15
    )


@pytest.fixture(scope="module")
def refined_fit():
    model = bh.Classifier(WORD_HMM, refinement=bh.MMI(max_iter=2))
    search = GridSearchCV(model, {"refinement__scale": [0.1, 1]}, cv=2, error_score="raise")
    return search.fit(X, Y).best_estimator_.fits_["dip"]


def test_refined_fit_reports_its_estimate(refined_fit):
    assert (refined_fit.estimate, refined_fit.converged) == ("mmi", False)
    assert "Maximum mutual information" in repr(refined_fit)
    assert "neither the likelihood" in refined_fit.summary().attrs["no_errors"]


def test_refined_fit_can_be_saved(refined_fit, tmp_path):
    refined_fit.save(tmp_path / "dip.nc")
    assert bh.load(tmp_path / "dip.nc").log_likelihood(X) == refined_fit.log_likelihood(X)


def test_refined_fit_cannot_be_refitted(refined_fit):
    with pytest.raises(ValueError, match="MMI estimate cannot be refitted"):
        refined_fit.lfo()


@pytest.mark.parametrize("setting", [{"scale": 0}, {"smoothing": -1}, {"max_iter": 0.5}])
def test_invalid_setting_is_named_in_the_error(setting):
    with pytest.raises((ValueError, TypeError), match=next(iter(setting))):
        bh.Classifier(WORD_HMM, refinement=bh.MMI(**setting)).fit(X, Y)


def test_posterior_cannot_be_refined():
    with pytest.raises(ValueError, match="estimate must be"):
        bh.Classifier(WORD_HMM, estimate="posterior", refinement=bh.MMI()).fit(X, Y)
