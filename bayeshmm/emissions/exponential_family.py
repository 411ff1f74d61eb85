"""Closed forms for families whose log density is linear in F functions of the observation."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions import kernels
from bayeshmm.emissions.family import Family, read_trials
from bayeshmm.emissions.family_emission import ClosedFormEmission, create_family_emission
from bayeshmm.emissions.interface import EncodedData
from bayeshmm.emissions.parameter_block import MergeableStatistics, ParameterValues
from bayeshmm.parameters import Draws, LikelihoodStatistics, Numbers, cache_per_draws, count_draws
from bayeshmm.types import Booleans, Floats, Interface

# Up to this concentration, degeneracy is ruled out without a pass over the data.
_MAX_SAFE_CONCENTRATION = 1e5


class ExponentialForm(Interface):
    """log p(y) = log h(y) + the sum over f of T(y)[f] * eta[f].

    The log normalizer is one of the natural parameters eta, with the statistic T(y) = 1.
    """

    @abstractmethod
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        """Return the F statistics T(y), given the number of trials `n` (by default 1)."""

    @abstractmethod
    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        """Return the F natural parameters, in the shape of scalar `values`."""

    def compute_log_base_measure(self, y: Floats, n: Numbers) -> Numbers:
        """Return log h(y)."""
        return 0.0

    def get_conjugate_update(
        self, name: str, values: ParameterValues, sums: Floats
    ) -> LikelihoodStatistics | None:
        """Return the likelihood of `name` from the (F, B, U) `sums` of T(y), if it is conjugate."""
        return None

    def compute_concentration(self, values: ParameterValues) -> Floats | None:
        """Return a dimensionless (B, U) number that diverges as a density collapses, if known."""
        return None


class ExponentialFamily(Family):
    """A family that has an `exponential_form`."""

    exponential_form: ClassVar[ExponentialForm]


@dataclass(eq=False)
class ExponentialFamilyData(EncodedData):
    """The terms of the log density that depend only on the data. Both are 0 where it is missing."""

    statistics: Floats  # (T, F)
    log_base_measure: Floats  # (T,)


def _stack_natural_parameters(
    form: ExponentialForm, values: ParameterValues, n_draws: int, n_densities: int
) -> Floats:
    """Return the natural parameters as (B, F + 1, U), with a last row of zeros."""
    with np.errstate(all="ignore"):
        natural = form.compute_natural_parameters(values)
    result = np.zeros((n_draws, len(natural) + 1, n_densities))
    for index, parameter in enumerate(natural):
        result[:, index] = parameter
    return result


@dataclass(eq=False)
class _StatisticSums(MergeableStatistics):
    form: ExponentialForm
    sums: Floats  # (B, F, U)

    def compute_expected_log_density(self, values: ParameterValues) -> Floats:
        n_draws, n_densities = next(iter(values.values())).shape[:2]
        natural = _stack_natural_parameters(self.form, values, n_draws, n_densities)[:, :-1]
        return np.asarray((self.sums * np.where(self.sums != 0, natural, 0.0)).sum(axis=1))

    def merge_statistics(self, other: Self) -> Self:
        return type(self)(self.form, self.sums + other.sums)

    def get_conjugate_update(
        self, name: str, values: ParameterValues
    ) -> LikelihoodStatistics | None:
        return self.form.get_conjugate_update(name, values, self.sums.transpose(1, 0, 2))


@create_family_emission.register(ExponentialFamily)
class ExponentialFamilyEmission(ClosedFormEmission[ExponentialFamilyData]):
    """Evaluates an `ExponentialForm` as a matrix product."""

    family: ExponentialFamily

    def encode_data(self, data: Sequences) -> ExponentialFamilyData:
        family, form = self.family, self.family.exponential_form
        values, trials = family.read_values(data), read_trials(family, data)
        observed_mask = EncodedData(values).observed_mask
        steps = slice(None) if observed_mask.all() else observed_mask
        y = values[steps] if family.multivariate else values[steps, 0]
        n = 1.0 if trials is None else trials[steps]
        columns = form.compute_sufficient_statistics(y, n)
        statistics, log_base = np.zeros((data.n_steps, len(columns))), np.zeros(data.n_steps)
        for index, column in enumerate(columns):
            statistics[steps, index] = column
        log_base[steps] = form.compute_log_base_measure(y, n)
        return ExponentialFamilyData(values, statistics, log_base, trials=trials)

    @cache_per_draws
    def _compute_coefficients(self, draws: Draws) -> Floats:
        block, form = self.block, self.family.exponential_form
        values = block.get_density_values(draws)
        return _stack_natural_parameters(form, values, count_draws(draws), block.n_densities)

    def compute_log_density(self, draws: Draws, encoded: ExponentialFamilyData) -> Floats:
        coefficients = self._compute_coefficients(draws)
        n_draws, _, n_densities = coefficients.shape
        result = np.empty((n_draws, len(encoded.values), n_densities))
        run_kernel = kernels.build_linear_density_kernel(n_densities)
        run_kernel(encoded.statistics, encoded.log_base_measure, coefficients, result)
        return result

    def compute_stepwise_log_density(
        self, values: ParameterValues, encoded: ExponentialFamilyData
    ) -> Floats:
        natural = self.family.exponential_form.compute_natural_parameters(values)
        pairs = zip(encoded.statistics.T[..., None], natural, strict=True)
        terms = (np.where(statistic == 0, 0.0, statistic * eta) for statistic, eta in pairs)
        return sum(terms, encoded.log_base_measure[:, None])

    def compute_statistics(
        self, draws: Draws, encoded: ExponentialFamilyData, weights: Floats
    ) -> list[object]:
        n_densities = self.block.n_densities
        sums = np.zeros((len(weights), encoded.statistics.shape[1], n_densities))
        kernels.build_linear_sums_kernel(n_densities)(encoded.statistics, weights, sums)
        return [_StatisticSums(self.family.exponential_form, sums)]

    def find_degenerate_draws(self, draws: Draws, encoded: ExponentialFamilyData) -> Booleans:
        values = self.block.get_density_values(draws)
        with np.errstate(all="ignore"):
            concentration = self.family.exponential_form.compute_concentration(values)
        if concentration is None or (concentration > _MAX_SAFE_CONCENTRATION).any():
            return super().find_degenerate_draws(draws, encoded)
        return np.zeros(len(concentration), dtype=np.bool_)
