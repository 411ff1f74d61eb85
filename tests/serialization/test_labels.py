"""Offsets, time zones and dtypes come back exactly from a saved file."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import bayeshmm as bh
from bayeshmm.data.values import to_array
from bayeshmm.fit import get_fitted_model
from bayeshmm.serialization.values import Codec
from tests.results.helpers import KNOWN_FIT
from tests.serialization.storage_cases import LABELS, OFFSETS, ROW_COUNT, VALUES, ZONES

pytestmark = pytest.mark.filterwarnings("ignore::bayeshmm.FitWarning")

START = pd.Timestamp("2021-03-22").as_unit("ns")


def round_trip_value(value):
    codec = Codec()
    return codec.decode(json.loads(json.dumps(codec.encode(value), allow_nan=False)))


def fit_model(data, emission=None, **options):
    hmm = bh.HMM(2, emission or bh.Normal(), **options)
    return hmm.fit_map(data, n_starts=1, max_iter=2, seed=0)


def check_round_trip(fit, directory):
    fit.save(directory / "fit.nc")
    loaded = bh.load(directory / "fit.nc")
    assert repr(loaded.model) == repr(fit.model)
    xr.testing.assert_identical(loaded.params, fit.params)
    xr.testing.assert_identical(loaded.state_probabilities(), fit.state_probabilities())
    actual, expected = (f.forecast(steps=8, draws=1, seed=0).draws for f in (loaded, fit))
    xr.testing.assert_identical(actual, expected)
    return loaded


def select_cases(cases, quick_names):
    """Return the names of `cases` as parameters, all but `quick_names` marked as slow."""
    return [pytest.param(n, marks=() if n in quick_names else pytest.mark.slow) for n in cases]


@pytest.mark.parametrize("name", OFFSETS)
def test_offset_keeps_its_parameters_and_dates(name):
    offset = OFFSETS[name]
    decoded = round_trip_value(offset)
    assert (type(decoded), decoded) == (type(offset), offset)
    # Equality of offsets ignores their calendars.
    assert [START + n * decoded for n in range(1, 15)] == [START + n * offset for n in range(1, 15)]


@pytest.mark.parametrize("as_spacing", [False, True])
@pytest.mark.parametrize("name", select_cases(OFFSETS, {"CustomBusinessDay-calendar"}))
def test_fit_with_an_offset_round_trips(name, as_spacing, tmp_path):
    series = pd.Series(VALUES, pd.date_range(START, periods=ROW_COUNT, freq=OFFSETS[name]))
    if as_spacing:
        series = series.drop(series.index[3])
    fit = fit_model(series, spacing=OFFSETS[name] if as_spacing else None)
    loaded = check_round_trip(fit, tmp_path)
    assert (
        get_fitted_model(loaded).observations.data.index.freq
        == get_fitted_model(fit).observations.data.index.freq
    )
    assert loaded.log_likelihood(series) == fit.log_likelihood()


def test_index_whose_freq_pandas_rejects_round_trips(tmp_path):
    index = pd.date_range("2021-01-31", periods=2 * ROW_COUNT, freq=pd.DateOffset(months=1))[::2]
    with pytest.raises(ValueError, match="does not conform"):
        pd.DatetimeIndex(index.to_numpy(), freq=index.freq)
    check_round_trip(fit_model(pd.Series(VALUES, index)), tmp_path)


def test_offset_subclass_with_the_name_of_a_pandas_class_is_refused(tmp_path):
    class BusinessDay(pd.offsets.BusinessDay):
        pass

    fit = fit_model(pd.Series(VALUES, pd.bdate_range(START, periods=ROW_COUNT)))
    data = replace(get_fitted_model(fit).observations.data, frequency=BusinessDay())
    with pytest.raises(TypeError, match="not one of pandas' own"):
        bh.Fit(
            replace(
                get_fitted_model(fit),
                observations=replace(get_fitted_model(fit).observations, data=data),
            )
        ).save(tmp_path / "fit.nc")


@pytest.mark.parametrize("name", ZONES)
def test_time_zone_keeps_its_type_and_name(name):
    index = pd.date_range(START, periods=ROW_COUNT, tz=ZONES[name])
    decoded = round_trip_value(index)
    pd.testing.assert_index_equal(decoded, index, exact=True)
    assert (repr(decoded.tz), decoded.freq) == (repr(index.tz), index.freq)


@pytest.mark.parametrize("name", LABELS)
def test_dtype_is_kept_in_an_index_a_level_and_a_column(name):
    index = pd.Index(LABELS[name], name=("a", 1))
    for expected in (index, pd.MultiIndex.from_arrays([np.arange(ROW_COUNT) // 4, index])):
        decoded = round_trip_value(expected)
        pd.testing.assert_index_equal(decoded, expected, exact=True)
        assert repr(list(decoded)) == repr(list(expected))
    column = pd.Series(index).reindex([1, 0, -1, 1])  # with a missing value
    # Reading converts an Arrow dictionary to a categorical, but version-1 files can hold one.
    decoded = round_trip_value(column.array if name == "arrow-dictionary" else to_array(column))
    pd.testing.assert_series_equal(
        pd.Series(decoded, column.index, decoded.dtype, column.name), column
    )


@pytest.mark.parametrize("role", ["index", "symbols", "states"])
@pytest.mark.parametrize("name", select_cases(LABELS, {"categorical-ordered", "arrow-decimal"}))
def test_fit_with_labels_round_trips(name, role, tmp_path):
    labels = LABELS[name]
    if role == "index":
        fit = fit_model(pd.Series(VALUES, labels), spacing="rows")
    elif role == "symbols":
        fit = fit_model(pd.Series(labels[np.arange(ROW_COUNT) // 4]), bh.Categorical())
    else:
        fit = fit_model(VALUES).rename_states(list(labels[:2]))
    check_round_trip(fit, tmp_path)


@pytest.mark.parametrize("missing", [None, np.nan])
def test_missing_value_of_a_numpy_string_array_stays_missing(missing, tmp_path):
    symbols = np.array(["a", missing, "b"] * 4, np.dtypes.StringDType(na_object=missing))
    check_round_trip(fit_model(symbols, bh.Categorical()), tmp_path)


@pytest.mark.parametrize("kind", ["factorial", "coupled", "known"])
def test_process_view_survives_pickling_and_loading_with_a_model(kind, tmp_path):
    data, hmm = VALUES, bh.HMM(2, bh.Normal(), transition=bh.Factorial(2))
    if kind == "coupled":
        data = pd.DataFrame({"a": VALUES, "b": VALUES[::-1]})
        hmm = bh.HMM(2, {"a": bh.Normal(), "b": bh.Normal()}, transition=bh.Coupled())
    if kind == "known":
        matrices = [KNOWN_FIT.draws["transition"][0]] * 2
        fit = hmm.with_parameters(mu=0, sigma=1, effect=[1, 4], transition=matrices)
    else:
        fit = hmm.fit_map(data, n_starts=1, max_iter=2, seed=0)
    view = fit.process("b" if kind == "coupled" else 1).rename_states(["off", "on"])
    view.save(path := tmp_path / "fit.nc")
    for copy in (bh.load(path), bh.load(path, model=hmm), pickle.loads(pickle.dumps(view))):
        xr.testing.assert_identical(copy.state_probabilities(data), view.state_probabilities(data))
