"""`FittedModel`, and the functions that compute results from it.

Each method of `Fit` calls one function here, with a `FittedModel` as its first argument. Functions
that evaluate data build a `Query`. In shapes, B is the number of parameter draws, T of steps, K of
states and C of data columns.
"""

from bayeshmm.results.checking import (
    DEFAULT_RESIDUAL_DRAWS,
    autocorrelation,
    check_dynamics,
    compute_residuals,
    run_length,
)
from bayeshmm.results.covariates import get_varying_chain
from bayeshmm.results.cross_validation import (
    MAX_PARETO_SHAPE,
    compute_lfo,
    compute_loo,
    warn_about_loo,
)
from bayeshmm.results.decoding import (
    Path,
    compute_log_likelihood,
    compute_log_score,
    compute_state_probabilities,
    decode_best_path,
    decode_best_paths,
    sample_state_paths,
)
from bayeshmm.results.display import format_fit, render_fit, render_model
from bayeshmm.results.dynamics import (
    compute_dwell_times,
    compute_predictive_transition,
    compute_stationary,
    compute_transition_curves,
    compute_transition_intervals,
    get_reference_covariates,
)
from bayeshmm.results.evidence import (
    DATA_DEPENDENT_PRIORS_WARNING,
    estimate_log_evidence,
    warn_about_evidence,
)
from bayeshmm.results.fitted_model import FittedModel
from bayeshmm.results.fitting import (
    FitWarning,
    emit_fit_warning,
    emit_fit_warnings,
    fit_model,
    fix_model,
    get_initial_values,
)
from bayeshmm.results.forecasting import Forecast, compute_forecast
from bayeshmm.results.labeling import (
    DEFAULT_INTERVAL,
    build_row_index,
    build_row_mask,
    flatten_draws,
    get_reported_parameters,
    get_tail_probabilities,
)
from bayeshmm.results.query import Query, build_query
from bayeshmm.results.simulation import (
    DEFAULT_N_REPLICATES,
    sample_posterior_predictive,
    sample_prior_predictive,
    simulate_sequences,
)
from bayeshmm.results.streaming import Stream, start_stream
from bayeshmm.results.summary import build_summary, compute_information_criteria

__all__ = [
    "DATA_DEPENDENT_PRIORS_WARNING",
    "DEFAULT_INTERVAL",
    "DEFAULT_N_REPLICATES",
    "DEFAULT_RESIDUAL_DRAWS",
    "MAX_PARETO_SHAPE",
    "FitWarning",
    "FittedModel",
    "Forecast",
    "Path",
    "Query",
    "Stream",
    "autocorrelation",
    "build_query",
    "build_row_index",
    "build_row_mask",
    "build_summary",
    "check_dynamics",
    "compute_dwell_times",
    "compute_forecast",
    "compute_information_criteria",
    "compute_lfo",
    "compute_log_likelihood",
    "compute_log_score",
    "compute_loo",
    "compute_predictive_transition",
    "compute_residuals",
    "compute_state_probabilities",
    "compute_stationary",
    "compute_transition_curves",
    "compute_transition_intervals",
    "decode_best_path",
    "decode_best_paths",
    "emit_fit_warning",
    "emit_fit_warnings",
    "estimate_log_evidence",
    "fit_model",
    "fix_model",
    "flatten_draws",
    "format_fit",
    "get_initial_values",
    "get_reference_covariates",
    "get_reported_parameters",
    "get_tail_probabilities",
    "get_varying_chain",
    "render_fit",
    "render_model",
    "run_length",
    "sample_posterior_predictive",
    "sample_prior_predictive",
    "sample_state_paths",
    "simulate_sequences",
    "start_stream",
    "warn_about_evidence",
    "warn_about_loo",
]
