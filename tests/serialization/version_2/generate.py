"""Write `fits.tar.xz`. Run it as a module, with commit 4dc73da first on the import path.

The archive pins format version 2, so never regenerate it with a later commit.
"""

import datetime as dt
import json
import tarfile
import tempfile
import warnings
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pymc as pm

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from tests.recording.cases import MATRIX, build_cases, build_table
from tests.serialization.storage_cases import LABELS, OFFSETS, ROW_COUNT, VALUES

ARCHIVE = Path(__file__).with_name("fits.tar.xz")
QUICK = {"n_starts": 1, "max_iter": 2, "seed": 0}
SHORT_RUN = {"draws": 5, "tune": 5, "chains": 2, "seed": 0, "progressbar": False}
SCALAR_LABELS = (
    *(np.int8(1), np.inf, b"a", Decimal("1.5"), Fraction(1, 3), 1j, UUID(int=1), frozenset([1])),
    *(pd.Timestamp("2021", tz="Europe/Oslo"), pd.Timedelta("1h"), pd.Period("2021Q1")),
    *(dt.datetime(2021, 1, 2), dt.timedelta(1), dt.date(2021, 1, 2), dt.time(3)),
    *(pd.Interval(0, 1), pd.NA, pd.NaT),
)
INDEX_NAMES = ("Int8", "ambiguous-hour", "period-2M", "interval", "string-pyarrow", "arrow-int")


def compute_results(fit):
    """Return numbers that depend on the model, its priors, the data and the draws of `fit`."""
    results = {name: values.tolist() for name, values in fit.draws.items()}
    results["log prior"] = (
        get_fitted_model(fit).model.parameters.compute_log_prior(fit.draws).tolist()
    )
    if fit.estimate != "known":
        results["log-likelihood"] = float(fit.log_likelihood())
    return results


def build_model_fits():
    for name, case in build_cases().items():
        if not case.has_mode:
            yield name, case.model.sample(case.data, method=case.sampler, **SHORT_RUN)
        elif not case.has_custom_code:
            yield name, case.model.fit_map(case.data, **case.fit_options, **QUICK)
    table = build_table()
    emission = {
        "count": bh.Poisson(zero_mass=True, shared="zero"),
        "z": bh.Mixture(bh.Normal(), 2, shared="weights"),
        "symbol": bh.CategoricalAR(shared="p"),
    }
    yield "shared_wrappers", bh.HMM(2, emission).fit_map(table, **QUICK)
    hmm = bh.HMM(2, bh.Normal(pm.Truncated.dist(pm.Gamma.dist(3, 2), upper=9)))
    yield "truncated_gamma", hmm.fit_map(VALUES, **QUICK)
    hmm = bh.HMM(2, bh.Normal())
    yield "gibbs", hmm.sample(VALUES, method="gibbs", **SHORT_RUN)
    yield "known", hmm.with_parameters(transition=MATRIX, mu=[0, 5], sigma=1)
    hmm = bh.HMM(2, bh.Normal(), transition=bh.HierarchicalRows()).resolve([VALUES, VALUES])
    values = {"transition": MATRIX, "sequence_transition": [MATRIX] * 2, "strength": 9}
    yield "known_hierarchical", hmm.with_parameters(**values, mu=[0, 5], sigma=1)
    hmm = bh.HMM(2, bh.Normal(), transition=bh.Factorial(["a", "b"]), order_by="effect")
    yield "process", hmm.fit_map(VALUES, **QUICK).process("b")


def build_label_fits():
    hmm = bh.HMM(2, bh.Normal(), spacing="rows")
    yield "scalar_labels", hmm.fit_map(VALUES, **QUICK).rename_states([SCALAR_LABELS, "b"])
    for name in (*INDEX_NAMES, "sparse", "categorical-ordered"):
        yield f"index_{name}", hmm.fit_map(pd.Series(VALUES, LABELS[name]), **QUICK)
    for name in ("CustomBusinessDay-calendar-holidays", "DateOffset-weekday"):
        dates = pd.date_range("2021-03-22", periods=ROW_COUNT, freq=OFFSETS[name])
        yield name, bh.HMM(2, bh.Normal()).fit_map(pd.Series(VALUES, dates), **QUICK)


if __name__ == "__main__":
    warnings.simplefilter("ignore", bh.FitWarning)
    with tempfile.TemporaryDirectory() as name, tarfile.open(ARCHIVE, "w:xz") as archive:
        directory, expected = Path(name), {}
        for name, fit in (*build_model_fits(), *build_label_fits()):
            fit.save(directory / f"{name}.nc")
            expected[name] = compute_results(fit)
        (directory / "expected.json").write_text(json.dumps(expected))
        for path in sorted(directory.iterdir()):
            archive.add(path, path.name)
