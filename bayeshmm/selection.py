"""Selection of the number of states by information criteria, cross-validation and the evidence."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from bayeshmm import parallel
from bayeshmm.cancellation import recover_discarded_interrupts
from bayeshmm.data import DataLike
from bayeshmm.executors import map_tasks
from bayeshmm.fit import fit_declared_model, get_fitted_model
from bayeshmm.hmm import HMM
from bayeshmm.inference import Objective, select_fastest_sampler
from bayeshmm.model_wrapper import get_declared_model
from bayeshmm.results import (
    DATA_DEPENDENT_PRIORS_WARNING,
    compute_loo,
    emit_fit_warning,
    estimate_log_evidence,
)
from bayeshmm.types import Floats, Seed
from bayeshmm.validation import validate_count, validate_labels

# The attributes of the given `HMM` that are passed to the constructor of every candidate.
_COPIED_ARGUMENTS = ("emission", "transition", "initial", "order_by", "by", "time", "spacing")


class _CandidateScores(NamedTuple):
    """The scores of one number of states."""

    row: dict[str, float]
    pointwise_loo: Floats
    is_loo_unreliable: bool
    has_data_dependent_priors: bool


@recover_discarded_interrupts()
def select_states(
    model: HMM | Callable[[int], HMM],
    data: DataLike,
    states: Iterable[int] = range(1, 6),
    *,
    seed: Seed = None,
    executor: Executor | None = None,
    progressbar: bool = True,
    **options: object,
) -> pd.DataFrame:
    """Fit each number of states by maximum likelihood and by sampling, and score the fits.

    Parameters
    ----------
    model : HMM, or function from a number of states to an HMM
        An HMM keeps everything but its states, so the default priors are the same for each number.
        A model with per-state arrays needs the function.
    data : array, Series, DataFrame or list of them
        As for `HMM.sample`.
    states : iterable of int
        The numbers of states to compare.
    seed : int or Generator, optional
        The same seed gives the same table, with or without `executor`.
    executor : concurrent.futures.Executor, optional
        Runs each number of states as a task.
    progressbar : bool
        Whether to show a progress bar.
    **options
        For `HMM.sample`. The default method is Gibbs sampling if the model is conjugate, and
        otherwise NUTS.

    Returns
    -------
    DataFrame
        One row for each number of states. The columns are ``n_parameters``; the maximum
        ``log_likelihood`` and ``bic`` (lower is better); ``loo`` with ``loo_se`` and
        ``loo_diff_se``, the standard error of its difference from the best; the log ``evidence``
        with ``evidence_se``; the largest ``pareto_k`` and ``r_hat``; and whether both fits
        ``converged``.
    """
    counts = [validate_count("states", n) for n in validate_labels("states", states)]
    objectives = [_prepare_candidate(model, n_states, data) for n_states in counts]
    jobs = list(zip(objectives, np.random.default_rng(seed).spawn(len(counts)), strict=True))
    results = map_tasks(
        partial(_score_candidate, options), jobs, parallel.resolve_workers(1, executor)
    )
    scores: dict[int, _CandidateScores] = {}
    with parallel.show_progress(
        "Fitting each number of states", sum(counts), progressbar
    ) as advance:
        for n_states, result in zip(counts, results, strict=True):
            scores[n_states] = result
            advance(n_states)
    if unreliable := [n_states for n_states, x in scores.items() if x.is_loo_unreliable]:
        emit_fit_warning(
            f"With {unreliable} states, some steps are too influential to be left out by "
            "importance sampling (see pareto_k), so loo is likely too high there."
        )
    if any(x.has_data_dependent_priors for x in scores.values()):
        emit_fit_warning(DATA_DEPENDENT_PRIORS_WARNING)
    return _build_score_table(scores)


def _prepare_candidate(
    model: HMM | Callable[[int], HMM], n_states: int, data: DataLike
) -> Objective:
    """Return the model with `n_states` states, resolved against `data`."""
    if isinstance(model, HMM):
        try:
            arguments = {name: getattr(model, name) for name in _COPIED_ARGUMENTS}
            silent_start = get_declared_model(model).silent_start
            candidate = type(model)(n_states, **arguments, silent_start=silent_start)
            resolved, observations = get_declared_model(candidate).prepare_fit(data)
        except ValueError as error:
            get_declared_model(model).prepare_fit(data)  # raises if the data is at fault
            raise ValueError(
                f"this model cannot have {n_states} states ({error}); pass a function from the "
                "number of states to a model"
            ) from None
    else:
        candidate = model(n_states) if callable(model) else model
        if not isinstance(candidate, HMM):
            raise TypeError(
                f"model must be an HMM or a function that returns one, got {candidate!r:.80}"
            )
        if len(candidate.states) != n_states:
            raise ValueError(f"model({n_states}) has {len(candidate.states)} states")
        resolved, observations = get_declared_model(candidate).prepare_fit(data)
    return Objective(resolved, observations, resolved.parameters)


def _score_candidate(
    options: Mapping[str, object], job: tuple[Objective, np.random.Generator]
) -> _CandidateScores:
    """Fit and score one candidate. Surplus states always cause warnings, so none is emitted."""
    objective, rng = job
    model, data = objective.model, objective.observations.data
    options = {"method": select_fastest_sampler(objective), **options}
    ml_fit = fit_declared_model(model, "ml", data, seed=rng, cores=options.get("cores"))
    posterior = get_fitted_model(fit_declared_model(model, "posterior", data, seed=rng, **options))
    loo = compute_loo(posterior)
    evidence = estimate_log_evidence(posterior, rng, progressbar=False)
    row = {
        "n_parameters": objective.parameters.n_free,
        "log_likelihood": ml_fit.log_likelihood(),
        "bic": ml_fit.bic,
        "loo": loo.elpd,
        "loo_se": loo.se,
        "evidence": evidence.value,
        "evidence_se": evidence.se,
        "pareto_k": float(loo.pareto_k.values.max()),
        "r_hat": posterior.diagnostics["r_hat"].max(),
        "converged": ml_fit.converged and posterior.converged,
    }
    return _CandidateScores(row, loo.elpd_i.values, loo.warning, evidence.priors_from_data)


def _build_score_table(scores: Mapping[int, _CandidateScores]) -> pd.DataFrame:
    table = pd.DataFrame([x.row for x in scores.values()], pd.Index(list(scores), name="states"))
    best = max(scores.values(), key=lambda x: x.row["loo"]).pointwise_loo
    errors = [np.sqrt(len(best) * np.var(x.pointwise_loo - best)) for x in scores.values()]
    table.insert(list(table.columns).index("loo_se") + 1, "loo_diff_se", errors)
    return table
