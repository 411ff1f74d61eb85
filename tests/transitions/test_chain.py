"""The interfaces of transitions, initial distributions and state mappings."""

import numpy as np
import pytest

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.state_mapping import ProcessMapping, StateMapping
from tests.oracles import Y

MAX_PUBLIC_MEMBERS = 20


@pytest.mark.parametrize(
    "transition",
    [
        bh.DirichletRows(),
        bh.DirichletRows(order=2),
        bh.LogitRows("1"),
        bh.HierarchicalRows(),
        bh.SemiMarkov(),
        bh.Factorial(2),
        bh.Coupled(),
    ],
    ids=lambda transition: type(transition).__name__,
)
def test_transition_has_a_small_interface(transition):
    emission = {0: bh.Normal()} if isinstance(transition, bh.Coupled) else bh.Normal()
    resolved = bh.HMM(2, emission, transition=transition).resolve(Y).transition
    members = [name for name in dir(resolved) if not name.startswith("_")]
    assert len(members) <= MAX_PUBLIC_MEMBERS, members


@pytest.mark.parametrize("initial", [None, "estimated", "stationary", [0.3, 0.7]])
def test_initial_parameter_lies_between_transition_and_emission(initial):
    model = get_declared_model(bh.HMM(2, bh.Normal(), initial=initial).resolve(Y))
    assert list(model.parameters) == ["transition", "initial", "mu", "sigma"]
    assert list(model.chain.initial.parameters) == ["initial"]
    assert list(model.chain.transition.parameters) == ["transition"]


def test_fixed_initial_replaces_a_stationary_start():
    hmm = bh.HMM(2, bh.Normal([0, 5], 1), initial="stationary")
    matrix = [[0.9, 0.1], [0.2, 0.8]]
    stationary = hmm.with_parameters(transition=matrix)
    fixed = hmm.with_parameters(transition=matrix, initial=[0.1, 0.9])
    np.testing.assert_allclose(stationary.params["initial"], [2 / 3, 1 / 3])
    np.testing.assert_allclose(fixed.params["initial"], [0.1, 0.9])


def test_initial_distribution_is_placed_on_the_start_states():
    mapping = StateMapping(("a", "b"), np.array([0, 1, 0, 1]), start_indices=np.array([0, 3]))
    expanded = mapping.expand_initial(np.array([[0.3, 0.7]]))
    np.testing.assert_array_equal(expanded, [[0.3, 0, 0, 0.7]])


def test_processes_start_independently():
    mapping = ProcessMapping.from_processes(("off", "on"), ("p", "q"))
    marginals = np.array([[0.3, 0.7], [0.1, 0.9]])
    joint = mapping.expand_initial(marginals)
    np.testing.assert_allclose(joint, np.kron(*marginals))
    np.testing.assert_allclose(mapping.sum_by_state(joint), marginals)


@pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")
@pytest.mark.parametrize("method", ["em", "gibbs"])
def test_first_state_at_order_0_follows_the_updated_probabilities(method):
    hmm, y = bh.HMM(2, bh.Normal(), transition=bh.DirichletRows(order=0)), Y[:50]
    if method == "em":
        fit = hmm.fit_map(y, method=method, seed=0)
    else:
        fit = hmm.sample(y, method=method, draws=20, tune=5, chains=1, seed=0, progressbar=False)
    draws = get_fitted_model(fit).draws
    np.testing.assert_array_equal(draws["initial"], draws["transition"])


class CustomRows(bh.DirichletRows):
    """A user's subclass."""


@pytest.mark.parametrize("order", [0, 1, 2])
def test_subclass_of_dirichlet_rows_fits_the_declared_order(order):
    actual, expected = (
        bh.HMM(2, bh.Normal(), transition=rows_class(order=order)).fit_map(Y, seed=0)
        for rows_class in (CustomRows, bh.DirichletRows)
    )
    assert actual.params["transition"].shape == (2,) * (order + 1)
    np.testing.assert_array_equal(actual.params["transition"], expected.params["transition"])


@pytest.mark.parametrize("rows_class", [bh.DirichletRows, CustomRows])
def test_order_does_not_change_the_class_of_the_transition(rows_class):
    assert type(rows_class(order=2)) is rows_class
    transition = bh.MarkovChain(2, transition=rows_class(), order=2).transition
    assert type(transition) is rows_class
    assert transition.order == 2
