"""The separation of families from emissions, and the functions on trees of emissions."""

import copy
import inspect

import numpy as np
import pandas as pd
import pytest

import bayeshmm as bh
from bayeshmm.emissions import (
    Emission,
    Lags,
    build_emission,
    get_emission_dependencies,
    get_lags,
    has_sufficient_statistics,
    merge_statistics,
)
from bayeshmm.parameters import STATE_NODE, iterate_components, maximize_parameters
from tests.emissions import lag_cases
from tests.emissions.cases import CASES, simulate_case
from tests.emissions.objectives import build_objective

MAX_PUBLIC_MEMBERS = 21
FRAME = pd.DataFrame({"a": np.arange(12) % 5, "b": np.arange(12) % 3})


def iterate_objectives():
    for name, case in CASES.items():
        yield build_objective(case.hmm, case.to_data(simulate_case(name)[1]))
    for case in lag_cases.CASES.values():
        yield build_objective(case.hmm, case.simulate_data(40))
    yield build_objective(bh.HMM(2, bh.Poisson("b")), FRAME)
    yield build_objective(bh.HMM(2, bh.Normal(), transition=bh.Factorial(2)), FRAME["a"])
    columns = dict.fromkeys(FRAME, bh.Poisson())
    yield build_objective(bh.HMM(2, columns, transition=bh.Coupled()), FRAME)


def test_families_and_emissions_have_small_interfaces():
    sizes = {}
    for objective in iterate_objectives():
        for component, _ in iterate_components(objective.model.emission):
            if isinstance(component, Emission):
                for instance in (component, getattr(component, "family", component)):
                    names = [name for name in dir(instance) if not name.startswith("_")]
                    sizes[type(instance).__name__] = len(names)
    assert len(sizes) > 30
    assert {name: size for name, size in sizes.items() if size > MAX_PUBLIC_MEMBERS} == {}


def test_constructor_with_zero_mass_returns_the_family():
    family = bh.Gamma(zero_mass=True)
    assert type(family) is bh.Gamma
    assert repr(family) == "Gamma(zero_mass=True)"


def test_copy_of_a_family_keeps_its_zero_mass():
    hmm = bh.HMM(2, copy.deepcopy(bh.Poisson(zero_mass=0.25)))
    assert "y | state ~ ZeroMass(Poisson(mu), zero)" in repr(hmm)
    assert "zero = 0.25" in repr(hmm)


class PoissonWithoutArgument(bh.Poisson):
    def __init__(self, mu=None):
        super().__init__(mu)


class PoissonWithoutForwarding(bh.Poisson):
    def __init__(self, mu=None, *, shared=(), zero_mass=False):
        super().__init__(mu, shared=shared)


@pytest.mark.parametrize("family_class", [PoissonWithoutArgument, PoissonWithoutForwarding])
def test_zero_mass_applies_to_a_subclass_that_defines_its_constructor(family_class):
    hmm = bh.HMM(1, family_class(2.0, zero_mass=True, shared="zero"))
    fit = hmm.with_parameters(transition=[[1]], zero=0.25)
    assert fit.params.zero.dims == ()
    assert fit.log_likelihood([0]) == pytest.approx(np.log(0.25 + 0.75 * np.exp(-2)))


def test_signature_of_a_family_is_that_of_its_constructor():
    assert list(inspect.signature(bh.Poisson).parameters) == ["mu", "shared", "zero_mass"]


def test_zero_can_be_shared_only_with_zero_mass():
    with pytest.raises(ValueError, match="shared must be one of"):
        bh.Poisson(shared="zero")


def test_resolving_leaves_the_declaration_unchanged():
    family = bh.Categorical()
    assert bh.HMM(2, family).resolve(list("abca")).emission.symbols == ("a", "b", "c")
    assert family.symbols is None
    assert family.settings == {"p": None}


def test_subclass_of_a_built_in_family_overrides_its_default_priors():
    class NarrowNormal(bh.Normal):
        def default_priors(self, y):
            import pymc as pm

            return {**super().default_priors(y), "mu": pm.Normal.dist(7.0, 1e-4)}

    fit = bh.HMM(1, NarrowNormal()).fit_map(FRAME["a"])
    assert fit.method == "em"
    assert fit.params.mu.item() == pytest.approx(7.0, abs=1e-4)


def test_lags_are_the_maximum_over_columns():
    emission = build_emission({"a": bh.AR(3), "b": bh.OnTransitions(bh.Poisson())})
    assert get_lags(emission) == Lags(value_lags=3, state_lags=1, needs_silent_start=True)


def test_dependencies_keep_a_name_that_resembles_printed_text():
    name = "a | state ~ b"
    (edge,) = get_emission_dependencies(build_emission({name: bh.Normal()}), (STATE_NODE,))
    assert edge.target.name == name


@pytest.mark.parametrize(
    "name", ["normal", "gamma_hurdle", "poisson_inflated", "full", "spherical", "columns"]
)
def test_merged_statistics_give_the_m_step_of_all_data(name):
    case, values = CASES[name], simulate_case(name)[1]
    model = build_objective(case.hmm, case.to_data(values)).model
    emission, draws = model.emission, case.true_fit.draws
    weights = np.random.default_rng(0).dirichlet([1, 1], (1, len(values)))

    def compute_statistics(steps):
        encoded = model.encode_data(case.to_data(values[steps])).encoded
        return emission.compute_statistics(draws, encoded, weights[:, steps].copy())

    first, second = (compute_statistics(steps) for steps in (slice(100), slice(100, None)))
    merged = merge_statistics(emission, [merge_statistics(emission, [first]), second])
    actual, expected, partial = (
        maximize_parameters(emission, model.parameters, draws, statistics)
        for statistics in (merged, compute_statistics(slice(None)), first)
    )
    assert has_sufficient_statistics(emission)
    for key in emission.parameters:
        np.testing.assert_allclose(actual[key], expected[key], rtol=1e-6, atol=1e-9)
        assert not np.allclose(partial[key], expected[key], rtol=1e-6)


@pytest.mark.parametrize("family", [bh.StudentT(), bh.Normal("b"), bh.Poisson(zero_mass="b")])
def test_emission_whose_statistics_hold_data_cannot_be_merged(family):
    objective = build_objective(bh.HMM(2, {"a": family}), FRAME)
    emission, draws = objective.model.emission, objective.parameters.get_initial_values()
    weights = np.full((1, len(FRAME), 2), 0.5)
    statistics = emission.compute_statistics(draws, objective.observations.encoded, weights)
    assert not has_sufficient_statistics(emission)
    with pytest.raises(ValueError, match="no sufficient statistics"):
        merge_statistics(emission, [statistics])
