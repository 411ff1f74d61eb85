"""The label symmetries of models, and the order in which methods return the states."""

import math

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.inference import Objective, relabel_states
from bayeshmm.inference.bridge_sampling import build_fundamental_domain
from bayeshmm.model import LabelSymmetries, Permutation, find_symmetries, permute_labels
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.parameters import select_draws
from tests.oracles import STEPS, Y

pytestmark = pytest.mark.filterwarnings("error::bayeshmm.FitWarning")
CYCLE = bh.DirichletRows(
    allowed=np.eye(3, dtype=bool) | np.eye(3, k=1, dtype=bool) | np.eye(3, k=-2, dtype=bool)
)
CYCLIC_DATA = np.tile(np.repeat([8.0, 4.0, 0.0], 10), 8) + np.random.default_rng(0).normal(size=240)


@pytest.mark.parametrize("seed", range(4))
def test_cycle_starts_at_its_lowest_state_for_every_method(seed):
    hmm = bh.HMM(3, bh.Normal(), transition=CYCLE)
    posterior = hmm.sample(CYCLIC_DATA, method="gibbs", tune=20, seed=seed, progressbar=False)
    for fit in hmm.fit_ml(CYCLIC_DATA, seed=seed), hmm.fit_map(CYCLIC_DATA, seed=seed), posterior:
        assert_allclose(fit.params["mu"], [0, 8, 4], atol=0.4)


def test_matching_rotates_a_cycle_and_never_reflects_it():
    rotations = np.array([[0, 1, 2], [1, 2, 0], [2, 0, 1]])
    symmetries = LabelSymmetries.from_groups(np.arange(3), rotations)
    agreement = np.array([np.eye(3)[[2, 0, 1]], np.eye(3)[[0, 2, 1]] * [1, 2, 1]])
    assert_array_equal(symmetries.match_states(agreement), [[2, 0, 1], [2, 0, 1]])


def test_cycle_does_not_identify_named_states():
    with pytest.raises(ValueError, match="states 'a' and 'b' are exchangeable"):
        bh.HMM(list("abc"), bh.Normal(), transition=CYCLE).fit_ml(CYCLIC_DATA)


def test_order_by_selects_the_rotation_of_a_cycle():
    fit = bh.HMM(list("abc"), bh.Normal(), transition=CYCLE, order_by="mu").fit_ml(-CYCLIC_DATA)
    assert_allclose(fit.params["mu"], [-8, -4, 0], atol=0.4)


@pytest.mark.parametrize("prior_means", [[5, 0], [0, 5]])
def test_ml_states_follow_the_order_of_the_priors(prior_means):
    hmm = bh.HMM(2, bh.Normal(mu=pm.Normal.dist(prior_means, 1)))
    for seed in range(4):
        assert_allclose(hmm.fit_ml(Y, seed=seed).params["mu"], prior_means, atol=0.2)


def test_ml_is_ordered_outside_the_support_of_the_prior():
    hmm = bh.HMM(2, bh.Normal(mu=pm.Uniform.dist(1, 4)))
    y = Y[:60] * np.repeat([1, 1, 1.5], 20)
    assert_allclose(hmm.fit_ml(y).params["mu"], [0, 5], atol=0.2)


def test_unattainable_order_by_emits_a_warning():
    rows = bh.DirichletRows(allowed="left-to-right")
    hmm = bh.HMM(["low", "high"], bh.Normal(), transition=rows, order_by="mu")
    assert not hmm.fit_ml(Y[:40]).warnings
    with pytest.warns(bh.FitWarning, match="'low' lies above 'high'"):
        hmm.fit_ml(-Y[:40])


def build_objective(hmm, data, known_states=None):
    model, observations = get_declared_model(hmm).prepare_fit(data, known_states)
    return Objective(model, observations, model.parameters)


TWO_COLUMNS = pd.DataFrame({"a": Y, "b": np.roll(Y, 7)})
COUPLED = bh.HMM(2, {"a": bh.Normal(), "b": bh.Normal(sigma=[1, 2])}, transition=bh.Coupled())


@pytest.mark.parametrize(
    ("hmm", "data", "state_groups", "process_groups", "n_rotations"),
    [
        (bh.HMM(3, bh.Normal()), Y, [[0, 0, 0]], [0], 1),
        (bh.HMM(3, bh.Normal(sigma=[1, 2, 1])), Y, [[0, 1, 0]], [0], 1),
        (bh.HMM(3, bh.Normal(), transition=CYCLE), Y, [[0, 1, 2]], [0], 3),
        (bh.HMM(2, bh.Normal(), transition=bh.Factorial(2)), Y, [[0, 0], [0, 0]], [0, 0], 1),
        (COUPLED, TWO_COLUMNS, [[0, 0], [0, 1]], [0, 1], 1),
    ],
    ids=["exchangeable", "fixed values", "cycle", "factorial", "coupled"],
)
def test_symmetries_follow_from_the_declaration(
    hmm, data, state_groups, process_groups, n_rotations
):
    symmetries = find_symmetries(get_declared_model(hmm.resolve(data)))
    assert_array_equal(symmetries.state_groups, state_groups)
    assert_array_equal(symmetries.process_groups, process_groups)
    assert len(symmetries.rotations) == n_rotations


def test_known_state_is_not_exchangeable():
    objective = build_objective(bh.HMM(3, bh.Normal()), Y, [1] + [None] * 79)
    assert_array_equal(objective.symmetries.state_groups, [[0, 1, 0]])


def test_relabeling_restores_shuffled_states():
    y = np.concatenate([Y, 12 + np.sin(STEPS)])
    hmm = bh.HMM(3, bh.Normal(), initial="estimated")
    fitted = get_fitted_model(hmm.sample(y, method="gibbs", seed=1, progressbar=False))
    orders = np.random.default_rng(0).permuted(np.tile([0, 1, 2], (4000, 1)), axis=1)
    shuffled = permute_labels(fitted.model, fitted.draws, Permutation.from_states(orders[:, None]))
    assert np.ptp(shuffled["mu"].mean(axis=0)) < 1
    objective = Objective(fitted.model, fitted.observations, fitted.model.parameters)
    for name, values in relabel_states(objective, shuffled, select_draws(shuffled, [0])).items():
        assert_array_equal(values, fitted.draws[name])


@pytest.mark.parametrize(
    ("family", "n_labelings"),
    [(bh.Normal(mu="1 + (1 | component)"), 2), (bh.Mixture(bh.Normal(), 3), 2 * 6 * 6)],
)
def test_grouping_column_named_component_is_not_counted_as_a_mixture(family, n_labelings):
    data = pd.DataFrame({"y": np.sin(np.arange(40)), "component": np.arange(40) % 4})
    domain = build_fundamental_domain(build_objective(bh.HMM(2, {"y": family}), data))
    assert domain.log_multiplicity == pytest.approx(math.log(n_labelings))
