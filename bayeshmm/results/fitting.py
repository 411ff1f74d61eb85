"""Construction of a `FittedModel` from a declared model, and the warnings about it."""

import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from pathlib import Path

from bayeshmm import parallel
from bayeshmm.data import DataLike
from bayeshmm.global_state import GLOBAL_STATE_LOCK
from bayeshmm.inference import InferenceResult, InitialValues, fit_point_estimate, sample_posterior
from bayeshmm.model import DeclaredModel
from bayeshmm.results.fitted_model import FittedModel

_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class FitWarning(UserWarning):
    """A warning that a fit or a result computed from it may be unreliable.

    `Fit.warnings` holds the messages that were emitted during fitting.
    """


def emit_fit_warning(message: str) -> None:
    """Emit a `FitWarning` that is attributed to the first caller outside this package."""
    with GLOBAL_STATE_LOCK:  # a library on another thread may be suppressing all warnings
        warnings.warn(message, FitWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


def emit_fit_warnings(fitted: FittedModel, prefix: str = "") -> None:
    """Emit each message in `fitted.warnings`, preceded by `prefix`."""
    for message in fitted.warnings:
        emit_fit_warning(prefix + message)


def get_initial_values(start_from: FittedModel | None) -> InitialValues | None:
    """Return the point estimate of `start_from` as the initial values of an optimization."""
    if start_from is None:
        return None
    return InitialValues(start_from.point, start_from.model.parameters)


def fit_model(
    model: DeclaredModel,
    estimate: str,
    data: DataLike,
    *,
    known_states: DataLike = None,
    start_from: FittedModel | None = None,
    cores: int | None = None,
    executor: Executor | None = None,
    **options: object,
) -> FittedModel:
    """Compute the "posterior", "map" or "ml" `estimate`, without emitting its warnings."""
    options["start_from"] = get_initial_values(start_from)
    options["cores"] = parallel.resolve_workers(cores, executor)
    run_inference: Callable[..., InferenceResult] = sample_posterior
    if estimate != "posterior":
        run_inference, options["with_priors"] = fit_point_estimate, estimate == "map"
    is_dask = type(data).__module__.startswith("dask")  # isinstance would have to import Dask
    if not is_dask:
        model, observations = model.prepare_fit(data, known_states)
        return FittedModel(model, run_inference(model, observations, **options), observations)
    if estimate == "posterior":
        raise TypeError("only fit_ml and fit_map take Dask data; call .compute() on it")
    from bayeshmm.inference.dask_data import prepare_dask_data

    model, subsample, partitions = prepare_dask_data(model, data, known_states)
    return FittedModel(model, run_inference(model, subsample, partitions=partitions, **options))


def fix_model(model: DeclaredModel, values: Mapping[str, object]) -> FittedModel:
    """Return a fit without data whose parameters are fixed at `values`."""
    model = model.fix_parameters(values).resolve()
    if missing := [parameter.name for parameter in model.parameters.free]:
        raise ValueError(f"with_parameters needs a value for {', '.join(missing)}")
    draws = model.parameters.get_initial_values()
    return FittedModel(model, InferenceResult(draws, "known", "with_parameters"))
