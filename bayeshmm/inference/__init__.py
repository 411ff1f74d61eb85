"""Inference methods: a resolved model and its encoded data in, parameter draws out.

`fit_point_estimate` and `sample_posterior` select an `InferenceMethod` from `registry.METHODS`. A
new method subclasses `Optimizer` or `Sampler`, and adds one entry there. Those base classes run
the multi-start search (`multistart`, `initialization`), resolve label switching
(`label_switching`) and collect warnings. Methods see the model only through `Objective`.

`dask_data` imports Dask, so import it inside functions.
"""

from bayeshmm.inference.bridge_sampling import EvidenceEstimate, run_bridge_sampling
from bayeshmm.inference.em import run_baum_welch_step
from bayeshmm.inference.gradient import unconstrain_finite
from bayeshmm.inference.initial_paths import label_final_steps
from bayeshmm.inference.initialization import InitialValues
from bayeshmm.inference.label_switching import align_to_reference, relabel_states
from bayeshmm.inference.mdi import fit_mdi, read_moments
from bayeshmm.inference.method import (
    DEFAULT_MAX_ITER,
    DEFAULT_TOLERANCE,
    InferenceMethod,
    Optimizer,
    OptimizerOptions,
    SamplerOptions,
)
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.registry import (
    METHODS,
    fit_point_estimate,
    sample_posterior,
    select_fastest_sampler,
)
from bayeshmm.inference.result import InferenceResult, MCMCChain, MultiStartResult, OptimizationRun
from bayeshmm.inference.sampler import Sampler, find_posterior_modes, initialize_support_points
from bayeshmm.inference.score import compute_prior_gradient, compute_score

__all__ = [
    "DEFAULT_MAX_ITER",
    "DEFAULT_TOLERANCE",
    "METHODS",
    "EvidenceEstimate",
    "InferenceMethod",
    "InferenceResult",
    "InitialValues",
    "MCMCChain",
    "MultiStartResult",
    "Objective",
    "OptimizationRun",
    "Optimizer",
    "OptimizerOptions",
    "Sampler",
    "SamplerOptions",
    "align_to_reference",
    "compute_prior_gradient",
    "compute_score",
    "find_posterior_modes",
    "fit_mdi",
    "fit_point_estimate",
    "initialize_support_points",
    "label_final_steps",
    "read_moments",
    "relabel_states",
    "run_baum_welch_step",
    "run_bridge_sampling",
    "sample_posterior",
    "select_fastest_sampler",
    "unconstrain_finite",
]
