"""The stored form of each prior, and of a linear predictor. See `schema` for the rules."""

from collections.abc import Callable

from bayeshmm.parameters import (
    DiagonalInverseGamma,
    InverseWishart,
    Prior,
    SphericalInverseGamma,
    priors,
)
from bayeshmm.regression import LinearPredictor
from bayeshmm.serialization.records import Declaration, Record

PREDICTOR = Record[LinearPredictor](
    {
        "formula": lambda x: x.formula.text,
        "reference": lambda x: x.design and x.design.reference,
        "coding": lambda x: x.design and x.design.coding,
        "constants": lambda x: x.formula.constants,
        "levels": lambda x: x.levels,
        "fixed": lambda x: x.fixed,
        "level": lambda x: x.intercept_prior,
    },
    lambda formula, reference, coding, constants, levels, fixed, level: LinearPredictor(
        formula,
        reference=reference,
        coding=coding,
        constants=constants,
        levels=levels,
        fixed=fixed,
        intercept_prior=level,
    ),
)


def _declare_prior[P: Prior](cls: type[P], **accessors: Callable[[P], object]) -> Declaration[P]:
    """Return the declaration of a prior. `accessors` are in the order of its positional fields."""
    constructor: Callable[..., P] = cls

    def build_prior(from_data: bool, **values: object) -> P:
        return constructor(*(values[key] for key in accessors), from_data=from_data)

    arguments = Record[P]({**accessors, "from_data": lambda x: x.from_data}, build_prior)
    return Declaration((cls,), arguments)


PRIORS: dict[str, Declaration] = {
    "Beta prior": _declare_prior(priors.Beta, alpha=lambda x: x.alpha, beta=lambda x: x.beta),
    "Dirichlet prior": _declare_prior(priors.Dirichlet, a=lambda x: x.a),
    "Gamma prior": _declare_prior(priors.Gamma, alpha=lambda x: x.alpha, beta=lambda x: x.beta),
    "Normal prior": _declare_prior(priors.Normal, mu=lambda x: x.mu, sigma=lambda x: x.sigma),
    "RootInverseGamma prior": _declare_prior(
        priors.RootInverseGamma, alpha=lambda x: x.alpha, beta=lambda x: x.beta
    ),
    "VonMises prior": _declare_prior(priors.VonMises, mu=lambda x: x.mu, kappa=lambda x: x.kappa),
    "InverseWishart prior": _declare_prior(InverseWishart, nu=lambda x: x.nu, psi=lambda x: x.psi),
    "DiagonalInverseGamma prior": _declare_prior(
        DiagonalInverseGamma, alpha=lambda x: x.alpha, beta=lambda x: x.beta
    ),
    "SphericalInverseGamma prior": _declare_prior(
        SphericalInverseGamma, alpha=lambda x: x.alpha, beta=lambda x: x.beta
    ),
}
