"""Record seeded calls of the public API, with whichever `bayeshmm` is first on the import path.

Usage: python -m tests.recording.record OUTPUT_PATH CASE_PATTERN
"""

import json
import pickle
import re
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pymc as pm
import xarray as xr

import bayeshmm as bh
from tests.recording.cases import MATRIX, Case, build_cases, build_table
from tests.recording.flattening import Output, flatten_result

type Calls = dict[str, Callable[[], object]]

OPTIMIZER_OPTIONS = {"n_starts": 2, "max_iter": 20, "seed": 0, "cores": 1}
SAMPLER_OPTIONS = {"draws": 20, "tune": 20, "chains": 2, "n_starts": 2, "cores": 1}
SEEDED = {"seed": 0, "progressbar": False}
PROPERTIES = (
    *("params", "draws", "n_draws", "states", "converged", "warnings", "estimate", "method"),
    *("n_parameters", "aic", "bic", "idata", "diagnostics"),
)
# The cases whose posterior also gets the queries that refit the model or need many draws.
REFITTED_CASES = ("normal", "sequences", "chain_order_1")


def get_attributes(result: object, names: str) -> dict[str, object]:
    return {name: getattr(result, name) for name in names.split()}


def describe_path(path: object) -> dict[str, object]:
    return get_attributes(path, "states segments log_prob")


def round_trip_fit(fit: bh.Fit, case: Case) -> dict[str, object]:
    """Return the stored description of `fit`, and results of the fit that `bh.load` returns."""
    with tempfile.TemporaryDirectory() as directory:
        fit.save(path := Path(directory) / "fit.nc")
        group = xr.load_dataset(path, group="bayeshmm", engine="h5netcdf")
        loaded = bh.load(path, case.model if case.has_custom_code else None)
    return {
        "description": json.loads(group.attrs.pop("description")),
        "arrays": group,
        "model": repr(loaded.model),
        "draws": loaded.draws,
        "log_score": loaded.log_score(case.data),
    }


def update_stream(fit: bh.Fit, case: Case) -> list[object]:
    stream = fit.stream()
    rows = case.data.iloc if hasattr(case.data, "iloc") else case.data
    return [*(stream.update(rows[index]) for index in range(1, 4)), stream.log_score]


def build_queries(fit: bh.Fit, case: Case) -> Calls:
    """Return a call of each property and query of `fit`, except those that refit the model."""
    future = {"covariates": case.covariates}
    fixed = {"covariates": None if case.covariates is None else case.covariates.iloc[:1]}
    return {name: partial(getattr, fit, name) for name in PROPERTIES} | {
        "repr": lambda: [repr(fit), fit._repr_html_(), repr(fit.model)],
        "search": lambda: fit.search and get_attributes(fit.search, "history n_collapsed rivals"),
        "summary": fit.summary,
        "log_likelihood": fit.log_likelihood,
        "new_data": lambda: [fit.log_likelihood(case.data), fit.state_probabilities(case.data)],
        "log_score": fit.log_score,
        "continues": lambda: fit.log_score(case.data[-6:], continues=True),
        "state_probabilities": lambda: [
            fit.state_probabilities(kind=kind) for kind in ("smoothed", "filtered", "predicted")
        ],
        "viterbi": lambda: describe_path(fit.viterbi()),
        "best_paths": lambda: [describe_path(path) for path in fit.best_paths(n=2)],
        "sample_paths": lambda: fit.sample_paths(draws=3, seed=0),
        "stream": lambda: update_stream(fit, case),
        "forecast": lambda: get_attributes(
            fit.forecast(steps=3, draws=5, seed=0, **future),
            "state_probabilities draws mean lower upper",
        ),
        "simulate": lambda: fit.simulate(
            None if case.covariates is not None else 9, seed=0, **future
        ),
        "stationary": lambda: fit.stationary(**fixed),
        "dwell_times": lambda: fit.dwell_times(**fixed),
        "predictive_transition": lambda: fit.predictive_transition(2, **fixed),
        "transition_curves": lambda: fit.transition_curves("x", [-1, 1]),
        "sample_predictive": lambda: fit.sample_predictive(draws=3, seed=0),
        "check_dynamics": lambda: fit.check_dynamics(lags=(1,), draws=5, seed=0),
        "residuals": lambda: fit.residuals(draws=5, seed=0),
        "loo": lambda: get_attributes(fit.loo(), "elpd se elpd_i"),
        "loo_by_sequence": lambda: get_attributes(fit.loo(by="sequence"), "elpd se elpd_i"),
        "process": lambda: fit.process(case.process).state_probabilities(),
        "rename_states": lambda: fit.rename_states({fit.states[0]: "first"}).params,
        "save": lambda: round_trip_fit(fit, case),
    }


def build_refitting_queries(fit: bh.Fit) -> Calls:
    return {
        "lfo": lambda: get_attributes(fit.lfo(min_observations=14, **SEEDED), "elpd elpd_i"),
        "log_evidence": lambda: get_attributes(fit.log_evidence(**SEEDED), "elpd se"),
    }


def record_call(outputs: dict[str, Output], key: str, call: Callable[[], object]) -> object:
    """Add the result of `call` to `outputs` and return it. A rejected call records its error."""
    try:
        result = call()
    except (ValueError, TypeError, NotImplementedError) as error:
        outputs[f"{key}/error"], outputs[f"{key}/message"] = type(error).__name__, str(error)
        return None
    if not isinstance(result, bh.Fit):
        outputs.update(flatten_result(key, result))
    return result


def record_case(name: str, case: Case) -> dict[str, Output]:
    """Return the outputs of every inference method and query for one model."""
    outputs: dict[str, Output] = {f"{name}/repr": repr(case.model)}
    model, options = case.model, case.fit_options
    sampler = {"method": case.sampler, **SAMPLER_OPTIONS, **SEEDED}
    methods: Calls = {
        "fit_ml": lambda: model.fit_ml(case.data, **options, **OPTIMIZER_OPTIONS),
        "fit_map": lambda: model.fit_map(case.data, **options, **OPTIMIZER_OPTIONS),
        "sample": lambda: model.sample(case.data, **options, **sampler),
        "prior": lambda: model.sample_prior_predictive(case.data, draws=3, seed=0),
    }
    for method, call in methods.items():
        fit = record_call(outputs, f"{name}/{method}", call)
        if not isinstance(fit, bh.Fit):
            continue
        queries = build_queries(fit, case)
        if method == "fit_ml":  # the other queries run the same code as for `fit_map`
            queries = {key: queries[key] for key in (*PROPERTIES, "repr", "search", "summary")}
        if method == "sample" and name in REFITTED_CASES:
            queries |= build_refitting_queries(fit)
        for query, run_query in queries.items():
            record_call(outputs, f"{name}/{method}/{query}", run_query)
    return outputs


def record_workflows() -> dict[str, Output]:
    """Return the outputs of the other ways to obtain a fit, and of other entry points."""
    table, hmm, outputs = build_table(), bh.HMM(2, bh.Normal()), {}
    y = table["y"].to_numpy()
    sequences = np.split(y, 4)

    with pm.Model() as model:
        emission = pm.Normal.dist(pm.Normal("mu", shape=2))
        bh.HiddenMarkov("y", np.array(MATRIX), emission, observed=y)
    draws = np.random.default_rng(0).normal([0, 4], 0.1, (2, 10, 2))
    posterior = xr.Dataset({"mu": (("chain", "draw", "k"), draws)})
    known = hmm.with_parameters(transition=MATRIX, mu=[0, 4], sigma=1)
    fits = {
        "from_pymc": bh.Fit.from_pymc(posterior, model),
        "with_parameters": known,
        "fit_mdi": hmm.fit_mdi(y, np.full_like(y, 0.1), start_from=known, max_iter=5),
    }
    for name, fit in fits.items():
        case = Case(model, y, has_custom_code=True) if name == "from_pymc" else Case(hmm, y)
        for query, call in build_queries(fit, case).items():
            record_call(outputs, f"workflows/{name}/{query}", call)
    classifier = bh.Classifier(hmm, options={"n_starts": 2, "max_iter": 5}, cores=1)
    calls: Calls = {
        "classifier": lambda: classifier.fit(sequences, list("abab")).predict_log_proba(sequences),
        "compare_estimates": lambda: bh.compare_estimates(hmm.fit_map(y, seed=0), known),
        "to_pymc": lambda: hmm.to_pymc(y).point_logps(round_vals=12),
    }
    for name, call in calls.items():
        record_call(outputs, f"workflows/{name}", call)
    return outputs


if __name__ == "__main__":
    output_path, pattern = sys.argv[1:]
    warnings.simplefilter("ignore")  # `Fit.warnings` is recorded
    recording: dict[str, Output] = {}
    for case_name, selected_case in build_cases().items():
        if re.search(pattern, case_name):
            recording |= record_case(case_name, selected_case)
    if re.search(pattern, "workflows"):
        recording |= record_workflows()
    Path(output_path).write_bytes(pickle.dumps((bh.__file__, recording)))
