"""The univariate continuous families other than the Normal ones."""

from typing import ClassVar

import numpy as np

from bayeshmm.data import Sequences
from bayeshmm.emissions.default_priors import (
    GAMMA_DEFAULT,
    NORMAL_DEFAULT,
    SCALE_DEFAULT,
    build_diffuse_prior,
    build_location_prior,
    build_mean_prior,
    build_scale_prior,
    estimate_noise_scale,
)
from bayeshmm.emissions.exponential_family import (
    ExponentialFamily,
    ExponentialFamilyData,
    ExponentialFamilyEmission,
    ExponentialForm,
)
from bayeshmm.emissions.family import DefaultPriors, Family, SharedNames, ZeroMassLike
from bayeshmm.emissions.family_emission import FamilyEmission, create_family_emission
from bayeshmm.emissions.interface import Distribution, EncodedData
from bayeshmm.emissions.parameter_block import ParameterValues
from bayeshmm.parameters import Draws, LikelihoodStatistics, Numbers, SettingLike, Tensor, priors
from bayeshmm.types import Booleans, Floats

# Beyond this, Student's t differs from the Normal by less than the rounding error of its log
# gamma functions, which an optimizer would otherwise maximize.
_MAX_DEGREES_OF_FREEDOM = 1e7
# The prior of a direction is nearly uniform on the circle, but has a mode.
_DIRECTION_CONCENTRATION = 0.01


def _winsorize_values(y: Floats) -> Floats:
    """Clip outliers, so that they neither set the scale of a prior nor form a cluster."""
    return np.asarray(np.clip(y, *np.nanquantile(y, [0.005, 0.995])))


class StudentT(Family):
    """Student's t, with `nu` degrees of freedom, location `mu` and scale `sigma` in each state.

    Parameters
    ----------
    nu, mu, sigma : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of each, of shape (state,). The default prior of `nu` is
        Gamma(2, 0.1), and the others are scaled to the data.
    shared : str or list of str, optional
        The parameters that are tied across states. "nu" gives all states the same tails.
    """

    # `mu` is first, so that it orders the states.
    domains: ClassVar = {"mu": "real", "sigma": "positive", "nu": "positive"}
    default_descriptions: ClassVar = {
        "mu": NORMAL_DEFAULT,
        "sigma": SCALE_DEFAULT,
        "nu": "Gamma(alpha=2, beta=0.1)",
    }

    def __init__(
        self,
        nu: SettingLike = None,
        mu: SettingLike = None,
        sigma: SettingLike = None,
        *,
        shared: SharedNames = (),
    ) -> None:
        super().__init__(nu=nu, mu=mu, sigma=sigma, shared=shared)

    def dist(self, nu: Tensor, mu: Tensor, sigma: Tensor) -> Distribution:
        import pymc as pm

        return pm.StudentT.dist(pm.math.minimum(nu, _MAX_DEGREES_OF_FREEDOM), mu=mu, sigma=sigma)

    def default_priors(self, y: Floats) -> DefaultPriors:
        return {
            "mu": build_location_prior(_winsorize_values(y)),
            "sigma": build_scale_prior(estimate_noise_scale(y)),
            "nu": priors.Gamma(np.array(2.0), np.array(0.1)),
        }

    def sample_values(
        self, rng: np.random.Generator, nu: Floats, mu: Floats, sigma: Floats
    ) -> Floats:
        return mu + sigma * rng.standard_t(nu)

    def cumulative(self, y: Floats, nu: Floats, mu: Floats, sigma: Floats) -> Floats:
        from scipy.special import stdtr

        return stdtr(nu, (y - mu) / sigma)


@create_family_emission.register(StudentT)
class _StudentTEmission(FamilyEmission[EncodedData]):
    def compute_features(self, encoded: EncodedData) -> Floats:
        return _winsorize_values(encoded.values)


class _GammaForm(ExponentialForm):
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        return [np.log(y), y, 1.0]

    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        from scipy.special import gammaln

        shape, rate = self.compute_concentration(values), values["mu"] / values["sigma"] ** 2
        return [shape - 1, -rate, shape * np.log(rate) - gammaln(shape)]

    def compute_concentration(self, values: ParameterValues) -> Floats:
        return (values["mu"] / values["sigma"]) ** 2


class Gamma(ExponentialFamily):
    """Gamma values, with mean `mu` and standard deviation `sigma` in each state.

    Parameters
    ----------
    mu, sigma : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of each, of shape (state,). The default priors are scaled
        to the data.
    shared : str or list of str, optional
        The parameters that are tied across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        Whether to allow exact zeros, or the prior or fixed value of their probability `zero`.
    """

    domains: ClassVar = {"mu": "positive", "sigma": "positive"}
    support = "positive"
    default_descriptions: ClassVar = {"mu": GAMMA_DEFAULT, "sigma": SCALE_DEFAULT}
    exponential_form = _GammaForm()

    def __init__(
        self,
        mu: SettingLike = None,
        sigma: SettingLike = None,
        *,
        shared: SharedNames = (),
        zero_mass: ZeroMassLike = False,
    ) -> None:
        super().__init__(mu=mu, sigma=sigma, shared=shared, zero_mass=zero_mass)

    def dist(self, mu: Tensor, sigma: Tensor) -> Distribution:
        import pymc as pm

        return pm.Gamma.dist(mu=mu, sigma=sigma)

    def default_priors(self, y: Floats) -> DefaultPriors:
        # The standard deviation grows with the mean, so its prior is scaled to the lowest values.
        noise = estimate_noise_scale(y)
        low_noise = estimate_noise_scale(np.log(y / y[0])) * np.quantile(y, 0.05)
        sigma = build_scale_prior(np.clip(low_noise, noise / 100, noise))
        return {"mu": build_mean_prior(y), "sigma": sigma}

    def sample_values(self, rng: np.random.Generator, mu: Floats, sigma: Floats) -> Floats:
        return np.maximum(rng.gamma((mu / sigma) ** 2, sigma**2 / mu), np.finfo(float).tiny)

    def cumulative(self, y: Floats, mu: Floats, sigma: Floats) -> Floats:
        from scipy.special import gammainc

        return gammainc((mu / sigma) ** 2, y * mu / sigma**2)


class _RateForm(ExponentialForm):
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        return [1.0, y]

    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        return [np.log(values["lam"]), -values["lam"]]

    def get_conjugate_update(
        self, name: str, values: ParameterValues, sums: Floats
    ) -> LikelihoodStatistics:
        # A state with only zeros gets a finite rate, which is then detected as degenerate.
        return LikelihoodStatistics(priors.Gamma, sums[0], np.maximum(sums[1], 1e-200 * sums[0]))


class Exponential(ExponentialFamily):
    """Exponential waiting times, with rate `lam` in each state.

    Parameters
    ----------
    lam : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of the rate, of shape (state,). The default prior is a
        Gamma distribution scaled to the data.
    shared : "lam", optional
        Ties the rate across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        Whether to add a point mass at 0, or the prior or fixed value of its probability `zero`.
    """

    domains: ClassVar = {"lam": "positive"}
    support = "nonnegative"
    default_descriptions: ClassVar = {"lam": GAMMA_DEFAULT}
    exponential_form = _RateForm()

    def __init__(
        self, lam: SettingLike = None, *, shared: SharedNames = (), zero_mass: ZeroMassLike = False
    ) -> None:
        super().__init__(lam=lam, shared=shared, zero_mass=zero_mass)

    def dist(self, lam: Tensor) -> Distribution:
        import pymc as pm

        return pm.Exponential.dist(lam)

    def default_priors(self, y: Floats) -> DefaultPriors:
        # Worth one short waiting time, so that it does not shrink a high rate.
        return {"lam": build_diffuse_prior(1 / np.quantile(y[y > 0], 0.1) if y.any() else 1.0)}

    def sample_values(self, rng: np.random.Generator, lam: Floats) -> Floats:
        return rng.exponential(1 / lam)

    def cumulative(self, y: Floats, lam: Floats) -> Floats:
        return -np.expm1(-lam * y)


@create_family_emission.register(Exponential)
class _RateEmission(ExponentialFamilyEmission):
    def find_degenerate_draws(self, draws: Draws, encoded: ExponentialFamilyData) -> Booleans:
        max_rate = 1e15 * self.parameters[f"{self.block.prefix}lam"].default_initial_value.max()
        return np.asarray((self.block.get_density_values(draws)["lam"] > max_rate).any(axis=1))


class Weibull(Family):
    """Weibull values, with shape `alpha` and scale `beta` in each state.

    Parameters
    ----------
    alpha, beta : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of each, of shape (state,). The default priors are Gamma
        distributions scaled to the data.
    shared : str or list of str, optional
        The parameters that are tied across states.
    zero_mass : bool, PyMC distribution or array_like, default False
        Whether to allow exact zeros, or the prior or fixed value of their probability `zero`.
    """

    domains: ClassVar = {"alpha": "positive", "beta": "positive"}
    support = "positive"
    default_descriptions: ClassVar = dict.fromkeys(domains, GAMMA_DEFAULT)

    def __init__(
        self,
        alpha: SettingLike = None,
        beta: SettingLike = None,
        *,
        shared: SharedNames = (),
        zero_mass: ZeroMassLike = False,
    ) -> None:
        super().__init__(alpha=alpha, beta=beta, shared=shared, zero_mass=zero_mass)

    def dist(self, alpha: Tensor, beta: Tensor) -> Distribution:
        import pymc as pm

        return pm.Weibull.dist(alpha, beta)

    def default_priors(self, y: Floats) -> DefaultPriors:
        # log(y) has standard deviation 1.28 / alpha.
        shape = max(1.28 / estimate_noise_scale(np.log(y / y[0])), 1.0)
        return {"alpha": build_diffuse_prior(2 * shape), "beta": build_diffuse_prior(y.max())}

    def sample_values(self, rng: np.random.Generator, alpha: Floats, beta: Floats) -> Floats:
        return beta * rng.weibull(alpha)

    def cumulative(self, y: Floats, alpha: Floats, beta: Floats) -> Floats:
        return -np.expm1(-((y / beta) ** alpha))


class _BetaForm(ExponentialForm):
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        return [np.log(y), np.log1p(-y), 1.0]

    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        from scipy.special import betaln

        alpha, beta = values["alpha"], values["beta"]
        return [alpha - 1, beta - 1, -betaln(alpha, beta)]

    def compute_concentration(self, values: ParameterValues) -> Floats:
        return np.minimum(values["alpha"], values["beta"])


class Beta(ExponentialFamily):
    """Proportions strictly between 0 and 1, with shapes `alpha` and `beta` in each state.

    Parameters
    ----------
    alpha, beta : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of each, of shape (state,). The default priors are Gamma
        distributions scaled to the data.
    shared : str or list of str, optional
        The parameters that are tied across states.
    """

    domains: ClassVar = {"alpha": "positive", "beta": "positive"}
    support = "unit"
    default_descriptions: ClassVar = dict.fromkeys(domains, GAMMA_DEFAULT)
    exponential_form = _BetaForm()

    def __init__(
        self, alpha: SettingLike = None, beta: SettingLike = None, *, shared: SharedNames = ()
    ) -> None:
        super().__init__(alpha=alpha, beta=beta, shared=shared)

    def dist(self, alpha: Tensor, beta: Tensor) -> Distribution:
        import pymc as pm

        return pm.Beta.dist(alpha, beta)

    def default_priors(self, y: Floats) -> DefaultPriors:
        # The log odds have a variance of about 1 / alpha + 1 / beta.
        precision = max(estimate_noise_scale(np.log(y / (1 - y))) ** -2, 1.0)
        lower_quartile, upper_quartile = np.quantile(y, [0.25, 0.75])
        return {
            "alpha": build_diffuse_prior(2 * precision / (1 - upper_quartile)),
            "beta": build_diffuse_prior(2 * precision / lower_quartile),
        }

    def sample_values(self, rng: np.random.Generator, alpha: Floats, beta: Floats) -> Floats:
        # Rounding can give 0 or 1, which are outside the support.
        return np.clip(rng.beta(alpha, beta), np.finfo(float).tiny, np.nextafter(1.0, 0.0))

    def cumulative(self, y: Floats, alpha: Floats, beta: Floats) -> Floats:
        from scipy.special import betainc

        return betainc(alpha, beta, y)


class _VonMisesForm(ExponentialForm):
    def compute_sufficient_statistics(self, y: Floats, n: Numbers) -> list[Numbers]:
        return [np.cos(y), np.sin(y), 1.0]

    def compute_natural_parameters(self, values: ParameterValues) -> list[Floats]:
        from scipy.special import i0e

        mu, kappa = values["mu"], values["kappa"]
        return [kappa * np.cos(mu), kappa * np.sin(mu), -kappa - np.log(2 * np.pi * i0e(kappa))]

    def get_conjugate_update(
        self, name: str, values: ParameterValues, sums: Floats
    ) -> LikelihoodStatistics | None:
        if name != "mu":
            return None
        return LikelihoodStatistics(priors.VonMises, *(values["kappa"] * sums[:2]))

    def compute_concentration(self, values: ParameterValues) -> Floats:
        return values["kappa"]


class VonMises(ExponentialFamily):
    """Angles in radians, with mean direction `mu` and concentration `kappa` in each state.

    Angles, including `mu`, are reported between -pi and pi, and are averaged on the circle.

    Parameters
    ----------
    mu, kappa : PyMC distribution, array_like or str, optional
        The prior, fixed value or formula of each, of shape (state,). The default prior of `mu` is
        nearly uniform, and that of `kappa` is scaled to the data.
    shared : str or list of str, optional
        The parameters that are tied across states.
    """

    domains: ClassVar = {"mu": "circle", "kappa": "positive"}
    support = "angle"
    default_descriptions: ClassVar = {"mu": "VonMises, nearly uniform", "kappa": GAMMA_DEFAULT}
    exponential_form = _VonMisesForm()

    def __init__(
        self, mu: SettingLike = None, kappa: SettingLike = None, *, shared: SharedNames = ()
    ) -> None:
        super().__init__(mu=mu, kappa=kappa, shared=shared)

    def dist(self, mu: Tensor, kappa: Tensor) -> Distribution:
        import pymc as pm

        return pm.VonMises.dist(mu, kappa)

    def default_priors(self, y: Floats) -> DefaultPriors:
        direction = np.angle(np.exp(1j * y).sum())
        noise = estimate_noise_scale(np.unwrap(y - y[0]))
        return {
            "mu": priors.VonMises(direction, np.array(_DIRECTION_CONCENTRATION), from_data=True),
            "kappa": build_diffuse_prior(max(4 / noise**2, 10.0)),
        }

    def read_values(self, data: Sequences) -> Floats:
        y = super().read_values(data)
        return np.where(abs(y) > np.pi, y - 2 * np.pi * np.sign(y), y)

    def sample_values(self, rng: np.random.Generator, mu: Floats, kappa: Floats) -> Floats:
        return rng.vonmises(mu, kappa)

    def cumulative(self, y: Floats, mu: Floats, kappa: Floats) -> Floats:
        """Return the probability of the arc from -pi to `y`."""
        from scipy.stats import vonmises

        return np.clip(vonmises.cdf(y - mu, kappa) - vonmises.cdf(-np.pi - mu, kappa), 0.0, 1.0)
