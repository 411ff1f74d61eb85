"""The stored form of each emission. See `schema` for the rules."""

from collections.abc import Callable

from bayeshmm.emissions import (
    AR,
    VAR,
    AdditiveEmission,
    Autoregression,
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    CategoricalAR,
    Emission,
    Exponential,
    Family,
    Gamma,
    IndependentColumns,
    LaggedFamily,
    LogNormal,
    Mixture,
    Multinomial,
    MvNormal,
    NegativeBinomial,
    Normal,
    OnTransitions,
    PerProcessColumns,
    Poisson,
    StudentT,
    VonMises,
    Weibull,
    ZeroMassEmission,
    assign_columns,
    get_declaration,
)
from bayeshmm.serialization.records import (
    OMITTED,
    Accessors,
    Declaration,
    Record,
    Supplement,
    omit_none,
)


def get_declared_form(value: object) -> object:
    """Return the stored form of `value`: an emission that is one family is stored as the family."""
    if isinstance(value, Family) and value.zero_mass is not False:
        return ZeroMassEmission.from_family(value)
    return get_declaration(value) if isinstance(value, Emission) else value


def _build_accessor(name: str) -> Callable[[Family], object]:
    return lambda family: family.settings.get(name, OMITTED)


_COLUMNS = Supplement[Family](
    Record(
        {"names": lambda x: x.response.columns, "by_name": lambda x: x.response.by_name},
        lambda family, names, by_name: assign_columns(family, names, by_name),
    ),
    is_present=lambda x: x.response.columns is not None,
)


def _declare_family[F: Family](
    cls: type[F],
    parameters: str,
    before_shared: Accessors[F] | None = None,
    after_shared: Accessors[F] | None = None,
    **defaults: object,
) -> Declaration[F]:
    """Return the declaration of a public family. `parameters` are separated by spaces."""
    accessors: Accessors[F] = {
        **{name: _build_accessor(name) for name in parameters.split()},
        **(before_shared or {}),
        "shared": lambda x: x.shared or OMITTED,
        **(after_shared or {}),
    }
    arguments = Record(accessors, cls, {"shared": (), **defaults})
    return Declaration((cls,), arguments, {"columns": _COLUMNS})


def _get_gaps(family: LaggedFamily) -> object:
    return OMITTED if family.gaps == "raise" else family.gaps


def _describe_autoregression[F: Autoregression](cls: type[F], noise: str) -> Declaration[F]:
    return _declare_family(
        cls,
        f"intercept mu rho {noise}",
        {"order": lambda x: x.order},
        {"gaps": _get_gaps, "switching": lambda x: "mean" if x.switching == "mean" else OMITTED},
        intercept=None,
        mu=None,
        gaps="raise",
        switching="intercept",
    )


def _describe_columns[C: IndependentColumns](cls: type[C]) -> Declaration[C]:
    accessors: Accessors[C] = {"families": lambda x: dict(zip(x.keys, x.children, strict=True))}
    return Declaration((cls,), Record(accessors, lambda families: cls(families)))


EMISSIONS: dict[str, Declaration] = {
    "Bernoulli": _declare_family(Bernoulli, "p"),
    "Beta": _declare_family(Beta, "alpha beta"),
    "Binomial": _declare_family(Binomial, "p", {"n": lambda x: x.n}),
    "Categorical": _declare_family(
        Categorical, "p", after_shared={"symbols": lambda x: x.symbols or OMITTED}, symbols=None
    ),
    "Exponential": _declare_family(Exponential, "lam"),
    "Gamma": _declare_family(Gamma, "mu sigma"),
    "LogNormal": _declare_family(LogNormal, "mu sigma"),
    "Multinomial": _declare_family(
        Multinomial, "p", after_shared={"n": lambda x: omit_none(x.n)}, n=None
    ),
    "MvNormal": _declare_family(
        MvNormal,
        "mu cov",
        after_shared={"covariance": lambda x: OMITTED if x.covariance == "full" else x.covariance},
        covariance="full",
    ),
    "NegativeBinomial": _declare_family(NegativeBinomial, "mu alpha"),
    "Normal": _declare_family(Normal, "mu sigma"),
    "Poisson": _declare_family(Poisson, "mu"),
    "StudentT": _declare_family(StudentT, "mu sigma nu"),
    "VonMises": _declare_family(VonMises, "mu kappa"),
    "Weibull": _declare_family(Weibull, "alpha beta"),
    "AR": _describe_autoregression(AR, "sigma"),
    "VAR": _describe_autoregression(VAR, "cov"),
    "CategoricalAR": _declare_family(
        CategoricalAR,
        "p",
        {"order": lambda x: x.order},
        {"symbols": lambda x: x.symbols or OMITTED, "gaps": _get_gaps},
        symbols=None,
        gaps="raise",
    ),
    "Mixture": Declaration[Mixture](
        (Mixture,),
        Record(
            {
                "weights": lambda x: x.weights_block.settings["weights"],
                "family": lambda x: x.inner,
                "shared": lambda x: x.weights_block.shared or OMITTED,
                "components": lambda x: x.components,
            },
            Mixture,
            {"shared": ()},
        ),
    ),
    "ZeroMass": Declaration[ZeroMassEmission](
        (ZeroMassEmission,),
        Record(
            {
                "zero": lambda x: x.zero,
                "family": lambda x: x.inner,
                "shared": lambda x: x.indicator.family.shared or OMITTED,
            },
            lambda zero, family, shared: ZeroMassEmission(family, zero, shared),
            {"shared": ()},
        ),
    ),
    "OnTransitions": Declaration[OnTransitions](
        (OnTransitions,), Record({"family": lambda x: x.inner}, OnTransitions)
    ),
    "Additive": Declaration[AdditiveEmission](
        (AdditiveEmission,),
        Record(
            {
                "family": lambda x: x.family,
                "processes": lambda x: x.processes,
                "effect": lambda x: x.children[0].settings["effect"],
            },
            lambda family, processes, effect: AdditiveEmission(family, processes, effect),
        ),
    ),
    "Columns": _describe_columns(IndependentColumns),
    "ByProcess": _describe_columns(PerProcessColumns),
}
