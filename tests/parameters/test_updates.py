"""The generic M step and Gibbs step, on Poisson rates whose posterior is known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from bayeshmm.parameters import (
    Component,
    CompositeStatistics,
    ConjugateUpdates,
    CustomMaximization,
    LikelihoodStatistics,
    Parameter,
    Parameters,
    SeparableStatistics,
    SufficientStatistics,
    compute_expected_log_density,
    find_nonconjugate_parameters,
    get_objective_blocks,
    maximize_parameters,
    priors,
    resample_parameters,
    sum_per_draw,
)

# The total count and the number of steps in each of two states.
STATISTICS = COUNTS, EXPOSURES = np.array([[12.0, 70.0]]), np.array([[10.0, 5.0]])
PRIOR = priors.Gamma(np.array(3.0), np.array(2.0))
POSTERIOR_MODE = (COUNTS + 2) / (EXPOSURES + 2)


class Rates(Component):
    def __init__(self, name="rate"):
        rate = Parameter.from_setting(name, "positive", {"state": (0, 1)}, None, PRIOR)
        self.name, self.parameters = name, Parameters.from_parameters(rate)

    def compute_density_terms(self, draws, statistics):
        return statistics[0] * np.log(draws[self.name]) - statistics[1] * draws[self.name]


class JointRates(Rates, SufficientStatistics):
    def compute_expected_log_density(self, draws, statistics):
        return sum_per_draw(self.compute_density_terms(draws, statistics))


class SeparableRates(Rates, SeparableStatistics):
    density_dims, n_densities = ("state",), 2


class ConjugateRates(SeparableRates, ConjugateUpdates):
    def get_conjugate_update(self, name, draws, statistics):
        shape = draws[name].shape
        return LikelihoodStatistics(priors.Gamma, *(np.broadcast_to(x, shape) for x in statistics))


class ConstantRates(JointRates, CustomMaximization):
    def maximize_parameters(self, parameters, draws, statistics):
        return draws | {self.name: np.full((1, 2), 7.0)}


class Pair(CompositeStatistics):
    def __init__(self, first, second):
        self.children = first, second
        self.parameters = Parameters(first.parameters | second.parameters)

    def split_statistics(self, statistics, rng=None):
        return statistics


def run_m_step(component, statistics=STATISTICS, parameters=None):
    parameters = parameters or component.parameters
    return maximize_parameters(component, parameters, parameters.get_initial_values(), statistics)


@pytest.mark.parametrize("component_class", [JointRates, SeparableRates, ConjugateRates])
def test_m_step_finds_the_posterior_mode(component_class):
    assert_allclose(run_m_step(component_class())["rate"], POSTERIOR_MODE, rtol=1e-4)


@pytest.mark.parametrize("component_class", [JointRates, SeparableRates, ConjugateRates])
def test_m_step_reads_priors_from_its_argument(component_class):
    component = component_class()
    draws = run_m_step(component, parameters=component.parameters.drop_priors())
    assert_allclose(draws["rate"], COUNTS / EXPOSURES, rtol=1e-4)


def test_composite_m_step_dispatches_on_each_child():
    draws = run_m_step(Pair(ConjugateRates("a"), ConstantRates("b")), [STATISTICS] * 2)
    assert_allclose(draws["a"], POSTERIOR_MODE)
    assert_allclose(draws["b"], [[7, 7]])


def test_composite_log_density_is_the_sum_over_its_children():
    pair = Pair(JointRates("a"), SeparableRates("b"))
    draws = {"a": np.ones((1, 2)), "b": np.full((1, 2), np.e)}
    actual = compute_expected_log_density(pair, draws, [STATISTICS] * 2)
    assert_allclose(actual, [-15 + 82 - 15 * np.e])


def test_objective_blocks_are_separable_only_where_declared():
    blocks = get_objective_blocks(Pair(JointRates("a"), SeparableRates("b")), [STATISTICS] * 2)
    assert [(block.names, block.n_densities) for block in blocks] == [(("a",), 1), (("b",), 2)]
    draws = {"a": np.ones((3, 2)), "b": np.ones((3, 2))}
    assert_allclose(blocks[0].log_density(draws), np.full((3, 1), -15))
    assert_allclose(blocks[1].log_density(draws), np.tile(-EXPOSURES, (3, 1)))


def test_m_step_without_statistics_interface_raises():
    with pytest.raises(TypeError, match="Rates has free parameters, but implements neither"):
        run_m_step(Rates())


def test_gibbs_step_samples_the_conjugate_posterior():
    component, rng = ConjugateRates(), np.random.default_rng(0)
    parameters = component.parameters
    start = parameters.get_initial_values(4000)
    rates = resample_parameters(component, parameters, start, STATISTICS, rng)["rate"][:, 0]
    assert stats.kstest(rates, stats.gamma(12 + 3, scale=1 / (10 + 2)).cdf).pvalue > 0.001
    assert stats.kstest(rates, stats.gamma(12 + 1, scale=1 / 10).cdf).pvalue < 0.001


def test_nonconjugate_parameters_are_found_in_children():
    pair = Pair(ConjugateRates("a"), SeparableRates("b"))
    draws = pair.parameters.get_initial_values()
    nonconjugate = find_nonconjugate_parameters(pair, pair.parameters, draws, [STATISTICS] * 2)
    assert [parameter.name for parameter in nonconjugate] == ["b"]


def test_gibbs_step_on_a_nonconjugate_parameter_raises():
    component, rng = SeparableRates(), np.random.default_rng(0)
    draws = component.parameters.get_initial_values()
    with pytest.raises(ValueError, match="rate has no conjugate update"):
        resample_parameters(component, component.parameters, draws, STATISTICS, rng)
