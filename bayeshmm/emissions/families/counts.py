"""Families for counts, with or without a known number of trials."""

from collections.abc import Hashable
from typing import ClassVar, Self

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions.default_priors import (
    BETA_DEFAULT,
    DIRICHLET_DEFAULT,
    GAMMA_DEFAULT,
    build_diffuse_prior,
    build_mean_prior,
    build_probability_prior,
    build_simplex_prior,
    estimate_noise_scale,
)
from bayeshmm.emissions.exponential_family import (
    ExponentialFamily,
    ExponentialFamilyData,
    ExponentialFamilyEmission,
    ExponentialForm,
)
from bayeshmm.emissions.family import (
    SUPPORTS,
    DefaultPriors,
    Family,
    SharedNames,
    TrialFamily,
    ZeroMassLike,
    get_trial_columns,
    is_integral,
    select_response,
)
from bayeshmm.emissions.family_emission import create_family_emission
from bayeshmm.emissions.interface import Distribution
from bayeshmm.emissions.parameter_block import ParameterValues
from bayeshmm.parameters import (
    Axes,
    CovariateReader,
    LikelihoodStatistics,
    Numbers,
    SettingLike,
    Tensor,
    priors,
)
from bayeshmm.types import Floats, Integers
from bayeshmm.validation import validate_count


class _PoissonForm(ExponentialForm):
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        return [y, 1.0]

    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        return [np.log(values["mu"]), -values["mu"]]

    def compute_log_base_measure(self, y: Floats, n: Numbers) -> Floats:
        from scipy.special import gammaln

        return -gammaln(y + 1)

    def get_conjugate_update(
        self, name: str, values: ParameterValues, sums: Floats
    ) -> LikelihoodStatistics:
        return LikelihoodStatistics(priors.Gamma, *sums)


class Poisson(ExponentialFamily):
    """Poisson counts, with mean `mu` in each state.

    Parameters
    ----------
    mu : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the mean, of shape (state,). The default prior is a
        Gamma distribution scaled to the data.
    shared : str or list of str, optional
        The parameters that are tied across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        Whether to add extra zeros, or the prior or fixed value of their probability `zero`.
    """

    domains: ClassVar = {"mu": "nonnegative"}
    support = "count"
    default_descriptions: ClassVar = {"mu": GAMMA_DEFAULT}
    exponential_form = _PoissonForm()

    def __init__(
        self, mu: SettingLike = None, *, shared: SharedNames = (), zero_mass: ZeroMassLike = False
    ) -> None:
        super().__init__(mu=mu, shared=shared, zero_mass=zero_mass)

    def dist(self, mu: Tensor) -> Distribution:
        import pymc as pm

        return pm.Poisson.dist(mu)

    def default_priors(self, y: Floats) -> DefaultPriors:
        return {"mu": build_mean_prior(y, minimum=1.0)}

    def sample_values(self, rng: np.random.Generator, mu: Floats) -> Integers:
        return rng.poisson(mu)

    def cumulative(self, y: Floats, mu: Floats) -> Floats:
        from scipy.special import pdtr

        return pdtr(y, mu)


class NegativeBinomial(Family):
    """Overdispersed counts, with mean `mu` and variance mu + mu^2 / `alpha` in each state.

    Parameters
    ----------
    mu, alpha : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of each, of shape (state,). The default priors are Gamma
        distributions scaled to the data.
    shared : str or list of str, optional
        The parameters that are tied across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        Whether to add extra zeros, or the prior or fixed value of their probability `zero`.
    """

    domains: ClassVar = {"mu": "positive", "alpha": "positive"}
    support = "count"
    default_descriptions: ClassVar = dict.fromkeys(domains, GAMMA_DEFAULT)

    def __init__(
        self,
        mu: SettingLike = None,
        alpha: SettingLike = None,
        *,
        shared: SharedNames = (),
        zero_mass: ZeroMassLike = False,
    ) -> None:
        super().__init__(mu=mu, alpha=alpha, shared=shared, zero_mass=zero_mass)

    def dist(self, mu: Tensor, alpha: Tensor) -> Distribution:
        import pymc as pm

        # Beyond this `alpha`, the density differs from the Poisson by less than the rounding error
        # of its log gamma functions, which an optimizer would otherwise maximize.
        return pm.NegativeBinomial.dist(mu=mu, alpha=pm.math.minimum(alpha, 1e7 + 1e4 * mu))

    def default_priors(self, y: Floats) -> DefaultPriors:
        alpha = max(2 / estimate_noise_scale(np.log1p(y)) ** 2, 20.0)
        return {"mu": build_mean_prior(y, minimum=1.0), "alpha": build_diffuse_prior(alpha)}

    def sample_values(self, rng: np.random.Generator, mu: Floats, alpha: Floats) -> Integers:
        return rng.poisson(rng.gamma(alpha, mu / alpha))

    def cumulative(self, y: Floats, mu: Floats, alpha: Floats) -> Floats:
        from scipy.special import betaincc

        return betaincc(y + 1, alpha, mu / (mu + alpha))


# Known numbers of trials


def _compute_binomial_cdf(y: Floats, n: Numbers, p: Floats) -> Floats:
    from scipy.special import betaincc

    return np.where(y >= n, 1.0, betaincc(y + 1, np.maximum(n - y, 1), p))


class _BernoulliForm(ExponentialForm):
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        return [y, n - y]

    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        return [np.log(values["p"]), np.log1p(-values["p"])]

    def get_conjugate_update(
        self, name: str, values: ParameterValues, sums: Floats
    ) -> LikelihoodStatistics:
        return LikelihoodStatistics(priors.Beta, *sums)


class Bernoulli(ExponentialFamily):
    """Values 0 and 1 (or False and True), with probability `p` of a 1 in each state.

    Parameters
    ----------
    p : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the probability, of shape (state,). The default prior
        is Beta(1.1, 1.1).
    shared : "p", optional
        Ties the probability across states.
    """

    domains: ClassVar = {"p": "unit"}
    support = "binary"
    default_descriptions: ClassVar = {"p": BETA_DEFAULT}
    exponential_form = _BernoulliForm()

    def __init__(self, p: SettingLike = None, *, shared: SharedNames = ()) -> None:
        super().__init__(p=p, shared=shared)

    def dist(self, p: Tensor) -> Distribution:
        import pymc as pm

        return pm.Bernoulli.dist(p)

    def default_priors(self, y: Floats) -> DefaultPriors:
        return {"p": build_probability_prior()}

    def sample_values(self, rng: np.random.Generator, p: Floats, n: Numbers = 1) -> Integers:
        return rng.binomial(np.asarray(n, dtype=np.int64), p)

    def cumulative(self, y: Floats, p: Floats, n: Numbers = 1) -> Floats:
        return _compute_binomial_cdf(y, n, p)


class _BinomialForm(_BernoulliForm):
    def compute_log_base_measure(self, y: Floats, n: Numbers) -> Floats:
        from scipy.special import betaln

        return -np.log1p(n) - betaln(y + 1, n - y + 1)


class Binomial(Bernoulli, TrialFamily):
    """Successes in `n` trials, each with probability `p` in each state.

    Parameters
    ----------
    n : int or str
        The number of trials, or the name of the column that holds it for each step.
    p : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the probability, of shape (state,). The default prior
        is Beta(1.1, 1.1).
    shared : str or list of str, optional
        The parameters that are tied across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        Whether to add extra zeros, or the prior or fixed value of their probability `zero`.
    """

    support = "count"
    exponential_form = _BinomialForm()

    def __init__(
        self,
        n: int | str,
        p: SettingLike = None,
        *,
        shared: SharedNames = (),
        zero_mass: ZeroMassLike = False,
    ) -> None:
        Family.__init__(self, p=p, shared=shared, zero_mass=zero_mass)
        self.n = n if isinstance(n, str) else validate_count("n, unless it names a column,", n)

    def dist(self, p: Tensor, n: Tensor | None = None) -> Distribution:
        import pymc as pm

        return pm.Binomial.dist(n if self.trial_columns else self.n, p)

    def get_options(self) -> dict[str, object]:
        return {"n": self.n, **super().get_options()}

    @property
    def trial_columns(self) -> tuple[Hashable, ...]:
        return (self.n,) if isinstance(self.n, str) else ()

    def read_trials(self, data: Sequences) -> Floats:
        if not isinstance(self.n, str):
            return np.full(data.n_steps, float(self.n))
        column = data.select_columns(self.trial_columns)
        n = column.to_numbers()
        is_valid = np.isnan(n) | ((n >= 0) & is_integral(n))
        column.check_values(n, is_valid, SUPPORTS["count"].description)
        # `n` may be missing only where the outcome is, so any number can replace it.
        return np.nan_to_num(n[:, 0], nan=np.fmax.reduce(n[:, 0], initial=0.0))

    def read_values(self, data: Sequences) -> Floats:
        y, n = super().read_values(data), self.read_trials(data)[:, None]
        if self.trial_columns:
            column = data.select_columns(self.trial_columns)
            trials = column.to_numbers()
            is_valid = np.isnan(y) | ~np.isnan(trials)
            column.check_values(trials, is_valid, "known where the outcome is")
        expected = f"at most the number of trials, n={self.n!r}"
        select_response(self, data).check_values(y, ~(y > n), expected)
        return y


class _MultinomialForm(ExponentialForm):
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        return list(y.T)

    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        return list(np.moveaxis(np.log(values["p"]), -1, 0))

    def compute_log_base_measure(self, y: Floats, n: Numbers) -> Floats:
        from scipy.special import gammaln

        return gammaln(n + 1) - gammaln(y + 1).sum(axis=1)

    def get_conjugate_update(
        self, name: str, values: ParameterValues, sums: Floats
    ) -> LikelihoodStatistics:
        counts = np.ascontiguousarray(np.moveaxis(sums, 0, -1))
        return LikelihoodStatistics(priors.Dirichlet, counts)


class Multinomial(ExponentialFamily, TrialFamily):
    """A row of counts with one column for each category, and probabilities `p` in each state.

    The number of trials is each row's total, and is not modeled. A row is either complete or
    entirely missing.

    Parameters
    ----------
    p : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the probabilities, of shape (state, feature). The
        default prior is Dirichlet with concentration 1.1.
    n : int, optional
        The total to simulate at steps without a row. By default, the median of the fitted totals.
    shared : "p", optional
        Ties the probabilities across states.
    """

    domains: ClassVar = {"p": "simplex"}
    support = "count"
    multivariate = True
    default_descriptions: ClassVar = {"p": DIRICHLET_DEFAULT}
    exponential_form = _MultinomialForm()
    _allows_zero_mass = False

    def __init__(
        self, p: SettingLike = None, *, n: int | None = None, shared: SharedNames = ()
    ) -> None:
        super().__init__(p=p, shared=shared)
        self.n = None if n is None else validate_count("n", n)

    def dist(self, p: Tensor, n: Tensor) -> Distribution:
        import pymc as pm

        return pm.Multinomial.dist(n, p)

    def default_priors(self, y: Floats) -> DefaultPriors:
        return {"p": build_simplex_prior(y.shape[1])}

    def sample_values(self, rng: np.random.Generator, p: Floats, n: Floats) -> Integers:
        return rng.multinomial(n.astype(np.int64), p / p.sum(axis=-1, keepdims=True))

    def cumulative(self, y: Floats, p: Floats, n: Floats) -> Floats:
        return _compute_binomial_cdf(y, n, p)

    def get_options(self) -> dict[str, object]:
        return super().get_options() | ({} if self.n is None else {"n": self.n})

    def get_core_axes(self, name: str) -> Axes:
        return {"feature": self.response.columns or ()}

    def adapt_to_data(self, data: Sequences | None, prefix: str = "") -> Self:
        family = super().adapt_to_data(data, prefix)
        if data is None or self.n is not None:
            return family
        totals = family.read_values(data).sum(axis=1)
        return family._replace(n=int(np.median(totals[totals > 0])) if (totals > 0).any() else 1)

    def read_values(self, data: Sequences) -> Floats:
        y = super().read_values(data)
        is_valid = ~np.isnan(y) | np.isnan(y).all(axis=1, keepdims=True)
        expected = "a count, unless its whole row is missing"
        select_response(self, data).check_values(y, is_valid, expected)
        return y

    @property
    def trial_columns(self) -> tuple[Hashable, ...]:
        return ()

    def read_trials(self, data: Sequences) -> Floats:
        if data.columns:
            return np.nan_to_num(self.read_values(data).sum(axis=1), nan=self.n or 0)
        if self.n is None:
            raise ValueError("simulating needs the total of a row; give Multinomial(n=...)")
        return np.full(data.n_steps, float(self.n))


@create_family_emission.register(Binomial)
@create_family_emission.register(Multinomial)
class _TrialEmission(ExponentialFamilyEmission, CovariateReader):
    @property
    def covariate_columns(self) -> tuple[Hashable, ...]:
        return get_trial_columns(self.family)

    def compute_features(self, encoded: ExponentialFamilyData) -> Floats:
        """Return the arcsine transform of the proportions, whose variance does not depend on p."""
        assert encoded.trials is not None
        with np.errstate(invalid="ignore"):
            return np.asarray(np.arcsin(np.sqrt(encoded.values / encoded.trials[:, None])))
