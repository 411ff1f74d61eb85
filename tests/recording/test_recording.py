"""The tool that compares the public API's outputs between two versions."""

import inspect

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayeshmm as bh
from tests.recording.cases import MATRIX, Case
from tests.recording.comparison import find_differences
from tests.recording.flattening import flatten_result
from tests.recording.record import build_queries, build_refitting_queries, record_case

Y = np.repeat([0.0, 4.0, 0.0], 6) + np.sin(np.arange(18))
CASE = Case(bh.HMM(2, bh.Normal()), Y)
ARRAY = xr.DataArray([0.25, np.nan], {"state": ["a", "b"]})


def compare_results(base, current):
    return find_differences(*(dict(flatten_result("key", x)) for x in (base, current)))


@pytest.mark.filterwarnings("ignore")
def test_changed_query_is_the_only_reported_difference(monkeypatch):
    base, original = record_case("case", CASE), bh.Fit.dwell_times
    monkeypatch.setattr(bh.Fit, "dwell_times", lambda fit, **kw: original(fit, **kw) * (1 + 1e-5))
    assert set(find_differences(base, record_case("case", CASE))) == {
        "case/fit_map/dwell_times/values",
        "case/sample/dwell_times/values",
    }


@pytest.mark.parametrize(
    ("base", "current"),
    [
        (ARRAY, ARRAY.fillna(0)),
        (ARRAY, ARRAY.assign_coords(state=["b", "a"])),
        (ARRAY, ARRAY.rename(state="regime")),
        (ARRAY, ARRAY.astype("float32")),
        (np.zeros(2), np.zeros((1, 2))),
        (np.array([10**9]), np.array([10**9 + 1])),
        (pd.DataFrame({"a": [1], "b": [2]}), pd.DataFrame({"b": [2], "a": [1]})),
        ({"a": 1.0}, {"a": 1.0, "b": 1.0}),
        ({"a": 1.0, "b": 1.0}, {"a": 1.0}),
        (1.0, "1.0"),
        ("text", "Text"),
    ],
)
def test_change_of_values_labels_or_types_is_reported(base, current):
    assert compare_results(base, current)


def test_rounding_error_is_not_reported():
    assert not compare_results(ARRAY, ARRAY * (1 + 1e-12))


def test_every_public_method_of_fit_is_recorded():
    fit = CASE.model.with_parameters(transition=MATRIX, mu=[0, 4], sigma=1)
    methods = {name for name, _ in inspect.getmembers(bh.Fit, inspect.isfunction) if name[0] != "_"}
    internal = {"pick"}
    assert methods - internal <= {*build_queries(fit, CASE), *build_refitting_queries(fit)}
