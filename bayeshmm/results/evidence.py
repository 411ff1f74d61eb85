"""The marginal likelihood of a fitted model."""

from typing import TYPE_CHECKING

import numpy as np

from bayeshmm import parallel
from bayeshmm.inference import Objective, run_bridge_sampling
from bayeshmm.model import ConjugateModel, select_process_index
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.fitting import emit_fit_warning
from bayeshmm.types import Seed

if TYPE_CHECKING:
    from bayeshmm.results.log_evidence import LogEvidence

DATA_DEPENDENT_PRIORS_WARNING = (
    "The default priors were scaled to this data, and the evidence depends on the priors at any "
    "sample size. Treat it as approximate; for a Bayes factor, specify the priors."
)


def estimate_log_evidence(fitted: FittedModel, seed: Seed, progressbar: bool) -> "LogEvidence":
    """Return the evidence, without the warnings of `warn_about_evidence`."""
    from bayeshmm.results.log_evidence import LogEvidence

    observations = fitted.require_observations("log_evidence")
    model = fitted.require_declared_model("log_evidence")
    value, standard_error = None, 0.0
    if isinstance(model, ConjugateModel):
        value = model.compute_exact_log_evidence(observations)
    if value is None:
        if fitted.estimate != "posterior":
            raise ValueError(
                "the evidence averages over the parameters, so it needs a posterior from sample; "
                "a point estimate has bic"
            )
        model = select_process_index(model, None)
        objective = Objective(model, observations, model.parameters)
        rng, n_evaluations = np.random.default_rng(seed), 3 * fitted.n_draws // 2
        with parallel.show_progress("Bridge sampling", n_evaluations, progressbar) as advance:
            value, standard_error, counts_all_permutations = run_bridge_sampling(
                objective, fitted.draws, fitted.result.n_chains, rng, advance
            )
        if not counts_all_permutations:
            emit_fit_warning(
                "The states differ only in their priors, and have too many permutations to "
                "enumerate. The evidence counts the permutations that the chains visited, so it "
                "is too low if others are plausible under the priors."
            )
    from_data = any(p.prior is not None and p.prior.from_data for p in model.parameters.free)
    n_observed = int(observations.encoded.observed_mask.sum())
    return LogEvidence.from_estimate(
        float(value), standard_error, from_data, fitted.n_draws, n_observed
    )


def warn_about_evidence(fitted: FittedModel, evidence: "LogEvidence") -> None:
    """Emit a `FitWarning` for priors that depend on the data, and for unconverged chains."""
    if evidence.priors_from_data:
        emit_fit_warning(DATA_DEPENDENT_PRIORS_WARNING)
    if evidence.se and not fitted.converged:
        emit_fit_warning(
            "The chains have not converged, so the error of the evidence may exceed its se."
        )
