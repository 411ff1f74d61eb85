"""Bayesian hidden Markov models on PyMC."""

from importlib import import_module
from typing import TYPE_CHECKING

from bayeshmm import trellis
from bayeshmm.chain_facts import ChainFacts
from bayeshmm.comparison import compare_estimates
from bayeshmm.emissions import (
    AR,
    VAR,
    Bernoulli,
    Beta,
    Binomial,
    Categorical,
    CategoricalAR,
    Exponential,
    Family,
    Gamma,
    LogNormal,
    Mixture,
    Multinomial,
    MvNormal,
    NegativeBinomial,
    Normal,
    OnTransitions,
    Poisson,
    StudentT,
    VonMises,
    Weibull,
)
from bayeshmm.fit import Fit
from bayeshmm.hmm import HMM
from bayeshmm.identification import identify
from bayeshmm.loading import load
from bayeshmm.markov_chain import MarkovChain
from bayeshmm.parameters import InverseWishart
from bayeshmm.results import FitWarning, autocorrelation, run_length
from bayeshmm.selection import select_states
from bayeshmm.transitions import (
    Coupled,
    DirichletRows,
    Factorial,
    HierarchicalRows,
    LogitRows,
    SemiMarkov,
    cyclic_periods,
    patterns,
)

if TYPE_CHECKING:
    from bayeshmm.classifier import MMI, Classifier, Hybrid
    from bayeshmm.plots import (
        plot_emissions,
        plot_estimates,
        plot_forecast,
        plot_influence,
        plot_residuals,
        plot_state_diagram,
        plot_states,
        plot_transition,
        plot_transition_curves,
        plot_trellis,
    )
    from bayeshmm.pymc_backend import HiddenMarkov

__version__ = "0.1.0"

# Names whose modules load a heavy library, and so are imported on first use.
_LAZY_MODULES = {
    "Classifier": "bayeshmm.classifier",
    "Hybrid": "bayeshmm.classifier",
    "MMI": "bayeshmm.classifier",
    "HiddenMarkov": "bayeshmm.pymc_backend",
    "plot_states": "bayeshmm.plots",
    "plot_emissions": "bayeshmm.plots",
    "plot_transition": "bayeshmm.plots",
    "plot_transition_curves": "bayeshmm.plots",
    "plot_state_diagram": "bayeshmm.plots",
    "plot_trellis": "bayeshmm.plots",
    "plot_forecast": "bayeshmm.plots",
    "plot_residuals": "bayeshmm.plots",
    "plot_estimates": "bayeshmm.plots",
    "plot_influence": "bayeshmm.plots",
}

__all__ = [
    "AR",
    "HMM",
    "MMI",
    "VAR",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "CategoricalAR",
    "ChainFacts",
    "Classifier",
    "Coupled",
    "DirichletRows",
    "Exponential",
    "Factorial",
    "Family",
    "Fit",
    "FitWarning",
    "Gamma",
    "HiddenMarkov",
    "HierarchicalRows",
    "Hybrid",
    "InverseWishart",
    "LogNormal",
    "LogitRows",
    "MarkovChain",
    "Mixture",
    "Multinomial",
    "MvNormal",
    "NegativeBinomial",
    "Normal",
    "OnTransitions",
    "Poisson",
    "SemiMarkov",
    "StudentT",
    "VonMises",
    "Weibull",
    "autocorrelation",
    "compare_estimates",
    "cyclic_periods",
    "identify",
    "load",
    "patterns",
    "plot_emissions",
    "plot_estimates",
    "plot_forecast",
    "plot_influence",
    "plot_residuals",
    "plot_state_diagram",
    "plot_states",
    "plot_transition",
    "plot_transition_curves",
    "plot_trellis",
    "run_length",
    "select_states",
    "trellis",
]


def __getattr__(name: str) -> object:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'bayeshmm' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY_MODULES})
