"""The "exact" method: closed-form estimates and independent draws for a `ConjugateModel`."""

import numpy as np

from bayeshmm.inference.method import (
    FitOptions,
    InferenceMethod,
    OptimizerOptions,
    SamplerOptions,
    reject_method_options,
)
from bayeshmm.inference.objective import Objective
from bayeshmm.inference.result import InferenceResult
from bayeshmm.model import ConjugateModel
from bayeshmm.validation import check_memory, validate_count


def has_closed_form(objective: Objective) -> bool:
    """Return whether the "exact" method applies to the objective's model and data."""
    model = objective.model
    return isinstance(model, ConjugateModel) and model.is_conjugate(objective.observations)


class _ExactMethod[Options: FitOptions](InferenceMethod[Options]):
    """A method that needs no search or relabeling, and ignores the options for those."""

    model_type = ConjugateModel

    def check_model(self, objective: Objective) -> None:
        if not has_closed_form(objective):
            raise ValueError(
                'method="exact" needs data without missing values, Dirichlet priors, and an '
                'initial that is not "stationary"; omit method'
            )


class ExactOptimizer(_ExactMethod[OptimizerOptions]):
    """The mode of the closed-form posterior, or of the likelihood."""

    def fit_model(self, objective: Objective, options: OptimizerOptions) -> InferenceResult:
        model = objective.model
        assert isinstance(model, ConjugateModel)
        point = model.compute_posterior_mode(objective.observations, options.with_priors)
        return InferenceResult(point, "map" if options.with_priors else "ml", options.method)


class ExactSampler(_ExactMethod[SamplerOptions]):
    """Independent draws from the closed-form posterior, grouped into chains as ArviZ expects."""

    def fit_model(self, objective: Objective, options: SamplerOptions) -> InferenceResult:
        model = objective.model
        assert isinstance(model, ConjugateModel)
        reject_method_options(options)
        n_chains = validate_count("chains", options.chains)
        n_draws = validate_count("draws", options.draws) * n_chains
        draw_size = max(parameter.value.size for parameter in objective.parameters.values())
        check_memory("keeping the draws", 3 * n_draws * draw_size, "reduce draws or chains")
        posterior = model.compute_posterior_parameters(objective.observations)
        draws = posterior.sample_prior(np.random.default_rng(options.seed), n_draws)
        return InferenceResult(
            objective.compute_derived(draws), "posterior", options.method, n_chains
        )
