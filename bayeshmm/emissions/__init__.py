"""The distribution of the observations in each state.

A `Family` declares a distribution. `build_emission` turns it into an `Emission` (see `interface`),
which resolves priors, encodes data, evaluates densities and computes statistics:

- `family_emission` does so for any family through PyMC, with the parameters in a `parameter_block`.
  The built-in `families` add closed forms, using `exponential_family`, `lags` and `kernels`.
- `regression` and `zero_mass` implement formulas and `zero_mass=`.
- `mixture`, `composite` and `processes` build emissions from other emissions.
- `traversal` has the functions on a whole tree of emissions.
"""

from bayeshmm.emissions.clustering import assign_clusters, fit_cluster_centers
from bayeshmm.emissions.composite import (
    ColumnsData,
    EmissionLike,
    IndependentColumns,
    OnTransitions,
    build_emission,
    get_lags,
)
from bayeshmm.emissions.families.autoregression import AR, VAR, Autoregression
from bayeshmm.emissions.families.categorical import Categorical, CategoricalAR
from bayeshmm.emissions.families.continuous import (
    Beta,
    Exponential,
    Gamma,
    StudentT,
    VonMises,
    Weibull,
)
from bayeshmm.emissions.families.counts import (
    Bernoulli,
    Binomial,
    Multinomial,
    NegativeBinomial,
    Poisson,
)
from bayeshmm.emissions.families.multivariate_normal import MvNormal
from bayeshmm.emissions.families.normal import (
    LogNormal,
    Normal,
    build_normal_statistics,
    get_normal_moments,
)
from bayeshmm.emissions.family import Family, assign_columns
from bayeshmm.emissions.family_emission import get_declaration
from bayeshmm.emissions.identity import (
    IdentityEmission,
    ObservedStates,
    StateCodes,
    copy_compactly,
    encode_states,
)
from bayeshmm.emissions.interface import Emission, EncodedData, Lags, ObservedVariable
from bayeshmm.emissions.lags import LaggedFamily
from bayeshmm.emissions.mixture import Mixture, align_mixture_components
from bayeshmm.emissions.processes import (
    AdditiveEffects,
    AdditiveEmission,
    PerProcessColumns,
    ProcessEmission,
    SeparableProcesses,
    build_process_emission,
)
from bayeshmm.emissions.traversal import (
    format_emission_lines,
    get_emission_dependencies,
    get_emission_name,
    get_ordering_names,
    get_responses,
    has_cheap_m_step,
    has_sufficient_statistics,
    list_exchangeable_dims,
    merge_statistics,
    validate_covariates,
)
from bayeshmm.emissions.zero_mass import ZeroMassEmission

__all__ = [
    "AR",
    "VAR",
    "AdditiveEffects",
    "AdditiveEmission",
    "Autoregression",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "CategoricalAR",
    "ColumnsData",
    "Emission",
    "EmissionLike",
    "EncodedData",
    "Exponential",
    "Family",
    "Gamma",
    "IdentityEmission",
    "IndependentColumns",
    "LaggedFamily",
    "Lags",
    "LogNormal",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "NegativeBinomial",
    "Normal",
    "ObservedStates",
    "ObservedVariable",
    "OnTransitions",
    "PerProcessColumns",
    "Poisson",
    "ProcessEmission",
    "SeparableProcesses",
    "StateCodes",
    "StudentT",
    "VonMises",
    "Weibull",
    "ZeroMassEmission",
    "align_mixture_components",
    "assign_clusters",
    "assign_columns",
    "build_emission",
    "build_normal_statistics",
    "build_process_emission",
    "copy_compactly",
    "encode_states",
    "fit_cluster_centers",
    "format_emission_lines",
    "get_declaration",
    "get_emission_dependencies",
    "get_emission_name",
    "get_lags",
    "get_normal_moments",
    "get_ordering_names",
    "get_responses",
    "has_cheap_m_step",
    "has_sufficient_statistics",
    "list_exchangeable_dims",
    "merge_statistics",
    "validate_covariates",
]
