"""A fit keeps no value of the caller's table that its model does not read."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayeshmm as bh

SECRET_NUMBER = 987654321.125
SECRETS = [b"secret", b"salary", b"987654321"]
SECRETS += [np.float64(SECRET_NUMBER).tobytes(), np.int64(987654321).tobytes()]
Y = np.random.default_rng(0).normal(np.tile(np.repeat([0, 6], 10), 3))
TABLE = pd.DataFrame(
    {
        "y": Y,
        "id": np.repeat(["a", "b", "secret"], 20),
        "t": np.tile(np.arange(20), 3),
        "patient": [f"secret {row}" for row in range(60)],
        "salary": SECRET_NUMBER,
        "number": 987654321 + np.arange(60),
    }
)
# Filtering leaves the third sequence in categories, index levels and Arrow buffers.
FORMS = {
    "columns": lambda: TABLE[:40],
    "polars": lambda: pl.from_pandas(TABLE).head(40),
    "categories": lambda: TABLE.astype({"id": "category"})[:40],
    "index levels": lambda: TABLE.set_index(["patient", "id", "t"])[:40],
    "categorical level": lambda: TABLE.astype({"id": "category"}).set_index(["id", "t"])[:40],
    "list": lambda: [TABLE[:20], TABLE[20:40]],
}


def assert_holds_no_secret(fit, path):
    fit.save(path)
    for content in (pickle.dumps(fit), path.read_bytes()):
        assert [secret for secret in SECRETS if secret in content] == []
    assert_allclose(bh.load(path).log_likelihood(), fit.log_likelihood())


@pytest.mark.parametrize("time", [None, "t"])
@pytest.mark.parametrize("form", FORMS)
def test_fit_keeps_only_what_its_model_reads(form, time, tmp_path):
    fit = bh.HMM(2, {"y": bh.Normal()}, by="id", time=time).fit_ml(FORMS[form]())
    assert_holds_no_secret(fit, tmp_path / "fit.nc")


@pytest.mark.parametrize("index", ["patient", "number"])
def test_index_that_time_replaces_is_not_kept(index, tmp_path):
    table = TABLE[:20].set_index(index)
    fit = bh.HMM(2, {"y": bh.Normal()}, time="t").fit_ml(table)
    assert_holds_no_secret(fit, tmp_path / "fit.nc")
    with pytest.raises(ValueError, match="does not match"):
        fit.viterbi(known_states=table["t"] % 2)


def test_unused_categories_of_a_modeled_column_are_not_kept(tmp_path):
    table = TABLE.astype({"id": "category"})[:40]
    fit = bh.HMM(2, {"y": bh.Normal(mu="1 + id")}).fit_map(table.reset_index(drop=True))
    assert_holds_no_secret(fit, tmp_path / "fit.nc")
    assert_holds_no_secret(bh.MarkovChain().fit_map(table["id"]), tmp_path / "chain.nc")


def test_other_results_keep_only_what_the_model_reads():
    hmm = bh.HMM(2, {"y": bh.Normal()}, by="id")
    table = TABLE.astype({"id": "category"})[:40]
    results = [
        bh.Classifier(hmm).fit(table, {"a": 0, "b": 1}),
        hmm.fit_each(table, progressbar=False),
        hmm.fit_ml(TABLE[:40]).viterbi(TABLE[:40]),
    ]
    for result in results:
        assert [secret for secret in SECRETS if secret in pickle.dumps(result)] == []


@pytest.mark.parametrize("levels", [None, ["patient", "id", "t"]])
def test_loaded_fit_matches_known_states_to_shuffled_rows(levels, tmp_path):
    table = TABLE[:40].sample(frac=1, random_state=0)
    table = table.reset_index(drop=True) if levels is None else table.set_index(levels)
    bh.HMM(2, {"y": bh.Normal()}, by="id", time="t", spacing=1).fit_ml(table).save(tmp_path / "f")
    known = (table["y"] > 3).astype(int)
    path = bh.load(tmp_path / "f").viterbi(known_states=known[::-1])
    assert path.states.values.tolist() == known.tolist()


def test_loading_and_saving_removes_unread_columns_from_a_version_1_file(tmp_path):
    """The file is of `{"y": Normal()}` with by="id", fitted to `FORMS["index levels"]()`."""
    old = Path(__file__).with_name("version_1_unread_columns.nc")
    assert all(secret in old.read_bytes() for secret in SECRETS[:3])
    fit = bh.load(old)
    assert_allclose(fit.log_likelihood(), fit.log_likelihood(TABLE[:40]))
    assert_holds_no_secret(fit, tmp_path / "fit.nc")


def test_named_numeric_index_of_a_version_1_file_is_time():
    fit = bh.load(Path(__file__).with_name("version_1_unread_columns.nc"))
    with pytest.raises(ValueError, match="overlap"):
        fit.log_likelihood(FORMS["index levels"]()[15:20], continues=True)


def test_version_1_fit_to_a_column_of_another_name_loads():
    """The file is of `Normal()`, resolved on a column "other" and then fitted to `TABLE[["y"]]`."""
    fit = bh.load(Path(__file__).with_name("version_1_renamed_column.nc"))
    assert_allclose(fit.log_likelihood(), fit.log_likelihood(Y))
