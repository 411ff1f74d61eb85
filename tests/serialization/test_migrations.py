"""Version-1 files, written by the first commit with that format and by the release.

The archive has a directory for each commit, and in `expected.json` the results that the commit
itself computed before it saved each fit. Never regenerate it with a later version.
"""

import json
import tarfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from tests.serialization.storage_cases import OFFSETS

ARCHIVE = Path(__file__).with_name("version_1_fits.tar.xz")
with tarfile.open(ARCHIVE) as archive:
    EXPECTED = json.load(archive.extractfile("expected.json"))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("version_1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(directory, filter="data")
    return directory


def check_results(fit, expected):
    assert repr(fit.states) == expected["states"]
    assert_allclose(fit.log_likelihood(), expected["log_likelihood"], rtol=1e-10)
    assert_allclose(
        get_fitted_model(fit).model.parameters.compute_log_prior(fit.draws),
        expected["log_prior"],
        rtol=1e-10,
    )
    probabilities = fit.state_probabilities().mean("time")
    assert_allclose(probabilities, expected["mean_state_probabilities"], rtol=1e-10)
    assert set(fit.params) == set(expected["parameters"])
    for name, values in expected["parameters"].items():
        assert_allclose(fit.params[name], values, rtol=1e-10)


@pytest.mark.parametrize("name", EXPECTED)
def test_version_1_file_gives_the_results_of_the_commit_that_wrote_it(name, directory):
    check_results(bh.load(directory / name), EXPECTED[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_version_1_file_can_be_saved_in_the_current_format(name, directory, tmp_path):
    bh.load(directory / name).save(tmp_path / "fit.nc")
    check_results(bh.load(tmp_path / "fit.nc"), EXPECTED[name])


def load_labels(directory, name):
    return bh.load(directory / "884e891" / "labels" / f"{name}.nc")


@pytest.mark.parametrize(
    "name",
    [
        "spacing_CustomBusinessDay-calendar-holidays",
        "freq_CustomBusinessMonthEnd-calendar",
    ],
)
def test_weekmask_is_inferred_from_the_saved_dates(name, directory):
    offset, fit = OFFSETS[name.partition("_")[2]], load_labels(directory, name)
    calendar = get_fitted_model(fit).observations.data.frequency.calendar
    np.testing.assert_array_equal(calendar.weekmask, offset.calendar.weekmask)
    np.testing.assert_array_equal(calendar.holidays, offset.calendar.holidays)


@pytest.mark.parametrize(
    ("name", "symbols"),
    [
        ("symbol_sparse", (0, 1, 2)),
        ("symbol_arrow-binary", tuple(f"é{letter}".encode() for letter in "abc")),
        ("symbol_arrow-dictionary", ("éa", "éb", "éc")),
        ("symbol_numpy-string", ("a", "b")),
    ],
)
def test_column_that_the_release_could_not_load_is_restored(name, symbols, directory):
    fit = load_labels(directory, name)
    assert fit.model.emission.symbols == symbols
    assert np.isnan(get_fitted_model(fit).observations.encoded.values).any()


def test_labels_that_the_release_could_not_load_are_restored(directory):
    sparse, strided, decimal = (
        get_fitted_model(load_labels(directory, name)).observations.data
        for name in ("index_sparse", "index_strided", "by_arrow-decimal")
    )
    assert list(sparse.index) == list(range(12))
    assert list(strided.index[:3].strftime("%F")) == ["2021-01-31", "2021-03-28", "2021-05-28"]
    assert list(decimal.keys) == [Decimal(0), Decimal(1), Decimal(2)]
