"""The registry of inference methods, and the two entry points that select from it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from bayeshmm import parallel
from bayeshmm.inference.em import BaumWelch, ViterbiTraining
from bayeshmm.inference.exact import ExactOptimizer, ExactSampler, has_closed_form
from bayeshmm.inference.gibbs import GibbsSampler, is_conjugate
from bayeshmm.inference.gradient import LBFGS
from bayeshmm.inference.initialization import InitialValues
from bayeshmm.inference.method import (
    DEFAULT_MAX_ITER,
    DEFAULT_TOLERANCE,
    FitOptions,
    InferenceMethod,
    OptimizerOptions,
    SamplerOptions,
)
from bayeshmm.inference.nuts import NutsSampler
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.partitions import DataPartitions
from bayeshmm.inference.result import InferenceResult
from bayeshmm.model import ConjugateModel, DeclaredModel, Observations, SelfCheckingModel
from bayeshmm.types import Seed
from bayeshmm.validation import validate_choice


@dataclass(frozen=True)
class MethodRegistry:
    """The inference methods by the value of `method=`."""

    optimizers: dict[str, InferenceMethod[OptimizerOptions]]  # for `fit_ml` and `fit_map`
    samplers: dict[str, InferenceMethod[SamplerOptions]]  # for `sample`


METHODS = MethodRegistry(
    optimizers={
        "exact": ExactOptimizer(),
        "em": BaumWelch(),
        "viterbi": ViterbiTraining(),
        "gradient": LBFGS(),
    },
    samplers={
        "exact": ExactSampler(),
        "nuts": NutsSampler(),
        "gibbs": GibbsSampler(),
    },
)


def fit_point_estimate(
    model: DeclaredModel,
    observations: Observations,
    *,
    with_priors: bool,
    method: str = "auto",
    n_starts: int | None = None,
    start_from: InitialValues | None = None,
    max_iter: int = DEFAULT_MAX_ITER,
    tol: float = DEFAULT_TOLERANCE,
    seed: Seed = 0,
    cores: parallel.Workers = None,
    partitions: DataPartitions | None = None,
) -> InferenceResult:
    """Return the MAP estimate, or without priors the ML estimate.

    With `partitions`, `observations` is a subsample of the data.
    """
    parameters = model.parameters if with_priors else model.parameters.drop_priors()
    objective = Objective(model, observations, parameters)
    validate_choice("method", method, ("auto", *_list_method_names(METHODS.optimizers, model)))
    if method == "auto":
        method = "em" if objective.prefers_em else "gradient"
        if partitions is None and has_closed_form(objective):
            method = "exact"
    options = OptimizerOptions(
        method=method,
        seed=seed,
        cores=cores,
        n_starts=n_starts,
        start_from=start_from,
        with_priors=with_priors,
        max_iter=max_iter,
        tol=tol,
        partitions=partitions,
    )
    if partitions is not None:
        return _run_method(METHODS.optimizers[method], objective, options)
    return _run_with_model_checks(METHODS.optimizers[method], objective, options)


def sample_posterior(
    model: DeclaredModel,
    observations: Observations,
    *,
    method: str | None = None,
    draws: int = 1000,
    tune: int = 1000,
    chains: int = 4,
    seed: Seed = None,
    cores: parallel.Workers = None,
    progressbar: bool = False,
    n_starts: int | None = None,
    start_from: InitialValues | None = None,
    keep_partial_draws: bool = False,
    **method_options: object,
) -> InferenceResult:
    """Return posterior draws. `method` defaults to "nuts", or "auto" for a `ConjugateModel`.

    An interrupt propagates, unless `keep_partial_draws` is set and there are draws to return.
    """
    objective = Objective(model, observations, model.parameters)
    names = _list_method_names(METHODS.samplers, model)
    if isinstance(model, ConjugateModel):
        names = ("auto", *names)
        if method is None or method == "auto":
            method = "gibbs" if model.has_conjugate_priors else "nuts"
            if has_closed_form(objective):
                method = "exact"
    elif method is None:
        method = "nuts"
    validate_choice("method", method, names)
    options = SamplerOptions(
        method=method,
        seed=seed,
        cores=cores,
        n_starts=n_starts,
        start_from=start_from,
        draws=draws,
        tune=tune,
        chains=chains,
        progressbar=progressbar,
        keep_partial_draws=keep_partial_draws,
        method_options=method_options,
    )
    return _run_with_model_checks(METHODS.samplers[method], objective, options)


def select_fastest_sampler(objective: Objective) -> str:
    """Return "gibbs" if every prior is conjugate, and otherwise "nuts"."""
    return "gibbs" if is_conjugate(objective) else "nuts"


def _list_method_names[O: FitOptions](
    methods: Mapping[str, InferenceMethod[O]], model: DeclaredModel
) -> tuple[str, ...]:
    return tuple(name for name, method in methods.items() if isinstance(model, method.model_type))


def _run_method[O: FitOptions](
    method: InferenceMethod[O], objective: Objective, options: O
) -> InferenceResult:
    method.check_model(objective)
    return method.fit_model(objective, options)


def _run_with_model_checks[O: FitOptions](
    method: InferenceMethod[O], objective: Objective, options: O
) -> InferenceResult:
    """Run `method`, with the additional checks and warnings of a `SelfCheckingModel`."""
    model, observations = objective.model, objective.observations
    if not isinstance(model, SelfCheckingModel):
        return _run_method(method, objective, options)
    model.check_observations(observations)
    result = _run_method(method, objective, options)
    warnings = model.get_fit_warnings(
        result.draws,
        observations,
        with_priors=result.estimate != "ml",
        is_exact=options.method == "exact",
    )
    return replace(result, warnings=result.warnings + warnings)
