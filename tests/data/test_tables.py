"""Every kind of table gives the result of pandas, and ambiguous containers are refused."""

import io

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import bayeshmm as bh
from bayeshmm.model_wrapper import get_declared_model

TRANSITION = [[0.95, 0.05], [0.1, 0.9]]
MEANS = np.array([[0.0, 10.0], [3.0, 14.0]])
TABLE_TYPES = {
    "polars": pl.from_pandas,
    "arrow": lambda frame: pa.Table.from_pandas(frame, preserve_index=False),
    "record batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "arrow dtypes": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
}
each_table_type = pytest.mark.parametrize("convert", TABLE_TYPES.values(), ids=TABLE_TYPES)


def simulate_panel(lengths=(60, 40, 50)):
    truth = bh.HMM(2, bh.MvNormal()).with_parameters(transition=TRANSITION, mu=MEANS, cov=np.eye(2))
    simulated = truth.simulate(list(lengths), seed=0)
    frame = pd.DataFrame(simulated["y"].values, columns=["a", "b"])
    return frame.assign(id=simulated["sequence"].values, t=simulated["time"].values)


PANEL = simulate_panel()


@pytest.fixture(scope="module")
def vector_fit():
    return bh.HMM(2, bh.MvNormal()).fit_ml(PANEL[["a", "b"]])


@pytest.mark.parametrize(
    "convert",
    [*TABLE_TYPES.values(), xr.DataArray, lambda frame: xr.DataArray(frame.T.rename_axis(
        index="feature", columns="time"))],
)  # fmt: skip
def test_vector_columns_are_matched_by_name(vector_fit, convert):
    params = vector_fit.params
    log_forward = np.log([0.5, 0.5])
    for step, row in enumerate(PANEL[["a", "b"]].to_numpy()):
        if step:
            log_forward = logsumexp(log_forward[:, None] + np.log(params["transition"].values), 0)
        pairs = zip(params["mu"].values, params["cov"].values, strict=True)
        log_forward += [multivariate_normal.logpdf(row, mu, cov) for mu, cov in pairs]
    assert_allclose(vector_fit.log_likelihood(convert(PANEL[["b", "a"]])), logsumexp(log_forward))
    with pytest.raises(ValueError, match="no column 'a'"):
        vector_fit.log_likelihood(convert(PANEL[["b", "t"]]))


def test_fit_to_a_labeled_array_matches_columns_by_name(vector_fit):
    fit = bh.HMM(2, bh.MvNormal()).fit_ml(xr.DataArray(PANEL[["a", "b"]]))
    assert_allclose(fit.log_likelihood(PANEL[["b", "a"]]), vector_fit.log_likelihood())


@each_table_type
def test_by_splits_every_table_type(convert):
    hmm, frame = bh.HMM(2, bh.MvNormal(), by="id"), PANEL[["id", "a", "b"]]
    expected, fit = hmm.fit_ml(frame), hmm.fit_ml(convert(frame))
    assert fit.params["feature"].values.tolist() == ["a", "b"]
    xr.testing.assert_allclose(fit.state_probabilities(), expected.state_probabilities())
    groups = [convert(group[["b", "a"]].reset_index(drop=True)) for _, group in frame.groupby("id")]
    assert_allclose(fit.log_likelihood(groups), expected.log_likelihood())


@each_table_type
def test_covariates_known_states_and_parameters_accept_every_table_type(convert):
    frame = PANEL.assign(label=(PANEL["a"] > 1.5).astype(int).where(PANEL["t"] < 5))
    hmm = bh.HMM(2, {"a": bh.Normal(mu="1 + b")})
    expected, fit = (hmm.fit_ml(data, known_states="label") for data in (frame, convert(frame)))
    xr.testing.assert_allclose(fit.params, expected.params)
    future = pd.DataFrame({"other": 0, "b": [9.0, 15.0]})
    ours, theirs = (fit.forecast(steps=2, covariates=c, seed=0) for c in (future, convert(future)))
    xr.testing.assert_equal(ours.mean, theirs.mean)
    assert_allclose(fit.stream().update(convert(frame[:1])), fit.stream().update(frame[:1]))
    model = bh.HMM(2, bh.MvNormal()).resolve(PANEL[["a", "b"]])
    means = convert(pd.DataFrame(MEANS, columns=["a", "b"])[["b", "a"]])
    known = model.with_parameters(transition=TRANSITION, mu=means, cov=np.eye(2))
    assert_array_equal(known.params["mu"], MEANS)


@each_table_type
def test_classifier_accepts_every_table_type(convert):
    frame = simulate_panel([30] * 4)[["id", "a"]]
    frame["a"] += 20 * (frame["id"] % 2)
    classifier = bh.Classifier(bh.HMM(2, bh.Normal(), by="id"))
    classifier.fit(convert(frame), {3: "odd", 2: "even", 1: "odd", 0: "even"})
    assert classifier.predict(convert(frame)).tolist() == ["even", "odd", "even", "odd"]


def test_nulls_are_missing_and_do_not_round_integers():
    symbols = [2**60, 2**60 + 1]
    fit = bh.MarkovChain().fit_map(pl.Series([*symbols, None, *symbols]))
    assert fit.states == tuple(symbols)


@pytest.mark.parametrize("convert", [lambda f: pl.from_pandas(f).lazy(), dd.from_pandas])
def test_lazy_table_is_scored_only_with_time(convert):
    values = {"transition": TRANSITION, "a_mu": [0, 3], "a_sigma": 1}
    timed = bh.HMM(2, {"a": bh.Normal()}, by="id", time="t").with_parameters(**values)
    untimed = bh.HMM(2, {"a": bh.Normal()}, by="id").with_parameters(**values)
    assert_allclose(timed.log_likelihood(convert(PANEL[::-1])), untimed.log_likelihood(PANEL))
    with pytest.raises(ValueError, match="time="):
        untimed.log_likelihood(convert(PANEL))


def test_dask_frame_sorted_by_sequence_needs_time():
    frame = simulate_panel([200] * 12).sample(frac=1, random_state=0)[["id", "t", "a"]]
    partitioned = dd.from_pandas(frame, npartitions=3).set_index("id")
    fit = bh.HMM(2, bh.Normal(), by="id", time="t").fit_ml(partitioned)
    ordered = frame.sort_index()[["id", "a"]]
    expected = bh.HMM(2, bh.Normal(), by="id").fit_ml(ordered)
    xr.testing.assert_allclose(fit.params, expected.params, atol=1e-4)
    with pytest.raises(ValueError, match=r"cannot be verified.*time="):
        bh.HMM(2, bh.Normal(), by="id").fit_ml(partitioned[["a"]])


def test_dask_partitions_must_share_one_spacing():
    frame = PANEL.assign(t=PANEL["t"] * (1 + PANEL["id"]))[["id", "t", "a"]].set_index("id")
    with pytest.raises(ValueError, match="irregular interval"):
        bh.HMM(2, bh.Normal(), by="id", time="t").fit_ml(dd.from_pandas(frame, npartitions=3))


@pytest.mark.parametrize(
    "data",
    [
        PANEL["a"],
        pl.Series(PANEL["a"]),
        xr.DataArray(PANEL["a"].to_numpy()),
        PANEL.rename(columns={"id": "ID"}).set_index(["ID", "t"])["a"],
    ],
)
def test_by_that_names_nothing_is_refused(data):
    with pytest.raises(ValueError, match="by='id' is no column or index level"):
        bh.HMM(2, bh.Normal(), by="id").fit_ml(data)


def test_series_in_a_list_is_not_matched_to_the_fitted_sequence_at_its_position():
    hmm = bh.HMM(2, bh.Normal(mu="1 + (1 | id)"), by="id").resolve(PANEL[["id", "a"]])
    assert get_declared_model(hmm).read_data([PANEL["a"]]).keys is None
    fit = bh.HMM(2, bh.Normal(), by="id").fit_ml(PANEL[["id", "a"]][:60].assign(id="north"))
    new = PANEL["a"][60:]
    expected = fit.log_likelihood(new.to_numpy(), continues=True)
    assert fit.log_likelihood([new], continues=True) == expected


@pytest.mark.parametrize(
    ("hmm", "others"),
    [
        (bh.HMM(2, bh.Normal(mu="1 + b")), ["b"]),
        (bh.HMM(2, bh.Normal(), transition=bh.LogitRows("1 + b")), ["b"]),
        (bh.HMM(2, bh.Mixture(bh.Normal(), 2), by="id"), ["id"]),
        (bh.HMM(2, bh.AR()), []),
    ],
)
def test_absent_response_is_an_error_that_names_it(hmm, others):
    frame = PANEL.rename(columns={"a": "y"}).assign(row_id=np.arange(len(PANEL)))
    fit = hmm.fit_map(frame[["y", *others]])
    with pytest.raises(ValueError, match="no column 'y'; it has 'row_id'"):
        fit.log_likelihood(frame[["row_id", *others]])
    assert fit.log_likelihood(frame[["row_id", "y", *others]]) == fit.log_likelihood()


def test_simulated_variable_is_scored_whatever_the_fitted_column_was_named():
    fit = bh.HMM(2, bh.Normal()).fit_ml(PANEL[["a"]])
    simulated = fit.simulate(20, seed=0)
    assert fit.log_likelihood(simulated[["y"]]) == fit.log_likelihood(simulated["y"].values)


@pytest.mark.parametrize(
    ("family", "columns", "convert"),
    [
        (bh.MvNormal(), ["a", "b"], np.ndarray.tolist),
        (bh.Mixture(bh.MvNormal(), 2), ["a", "b"], np.ndarray.tolist),
        (bh.VAR(), ["a", "b"], list),
        (bh.Normal(), ["a"], np.ndarray.tolist),
    ],
)
def test_list_of_rows_is_refused_with_both_spellings(family, columns, convert):
    rows, hmm = convert(PANEL[columns].to_numpy()), bh.HMM(2, family)
    with pytest.raises(ValueError, match=r"np.array\(data\)\..*list\(np.array\(data\)\[..., None"):
        hmm.fit_ml(rows)
    assert get_declared_model(hmm).read_data(np.array(rows)).lengths.tolist() == [150]
    assert (
        get_declared_model(hmm).read_data(list(np.array(rows)[..., None])).lengths.tolist()
        == [len(columns)] * 150
    )


def draw_strings(alphabet, count, length):
    rng = np.random.default_rng(0)
    return ["".join(rng.choice(list(alphabet), length)) for _ in range(count)]


@pytest.mark.parametrize("model", [bh.HMM(2, bh.Categorical()), bh.MarkovChain()])
@pytest.mark.parametrize(
    "strings",
    [
        draw_strings("ACGT", 10, 30),
        pd.Series(draw_strings("ACGT", 10, 30)),
        draw_strings("ACGT", 2, 30) * 20,
        draw_strings("ACGT", 1, 30),
        draw_strings("ACDEFGHIKLMNPQRSTVWY", 10, 15),
    ],
)
def test_list_of_strings_is_refused_with_both_spellings(model, strings):
    with pytest.raises(ValueError, match=r"\[list\(text\) for text in data\].*=sorted\(set\(data"):
        model.fit_ml(strings)
    assert get_declared_model(model).read_data([list(text) for text in strings]).n_sequences == len(
        strings
    )


@pytest.mark.parametrize(
    "symbols",
    [["sun", "rain", "fog"], ["state_1", "state_2"] * 3, draw_strings("ACGT", 200, 3), ["0", "1"]],
)
def test_list_of_names_is_one_sequence(symbols):
    assert bh.MarkovChain().resolve(symbols).states == tuple(sorted(set(symbols)))


def test_strings_of_a_known_alphabet_get_the_spelling_for_sequences():
    with pytest.raises(ValueError, match=r"\[list\(text\) for text in data\]"):
        bh.MarkovChain(list("ACGT")).fit_ml(draw_strings("ACGT", 10, 30))


LEVELS = ["none", "some", "severe"]
PAIN = pd.Series(
    pd.Categorical.from_codes([0, 0, 1, 2, 2, 1] * 10, [*LEVELS, "unused"], ordered=True)
)


@pytest.mark.parametrize(
    "data",
    [
        PAIN,
        PAIN.array,
        [PAIN[:30], PAIN[30:]],
        TABLE_TYPES["arrow"](PAIN.to_frame("pain")),
        TABLE_TYPES["arrow dtypes"](PAIN.to_frame("pain")),
        pl.Series(PAIN.tolist(), dtype=pl.Enum(LEVELS)),
    ],
)  # fmt: skip
def test_ordered_categories_keep_their_order(data):
    chain = bh.MarkovChain().fit_ml(data)
    assert chain.states == tuple(LEVELS)
    assert chain.params["transition"].sel(from_state="none", to_state="severe") == 0
    assert bh.HMM(2, bh.Categorical()).resolve(data).emission.symbols == tuple(LEVELS)


def test_tables_and_plots_show_ordered_categories_in_order():
    fit = bh.HMM(2, bh.Categorical()).fit_map(PAIN)
    assert [row for row in fit.summary().index if row.startswith("p[0")] == [
        f"p[0, {level}]" for level in LEVELS
    ]
    axes = np.ravel(bh.plot_states(fit))[0]
    axes.figure.savefig(io.BytesIO())
    assert [label.get_text() for label in axes.get_yticklabels() if label.get_text()] == LEVELS


def test_class_labels_stay_sorted_as_scikit_learn_expects():
    sequences = [PANEL["a"].to_numpy() + offset for offset in (0, 20, 40)]
    labels = pd.Categorical(LEVELS, LEVELS, ordered=True)
    classifier = bh.Classifier(bh.HMM(2, bh.Normal())).fit(sequences, labels)
    assert classifier.classes_.tolist() == sorted(LEVELS)


@pytest.mark.parametrize(
    "select_row", [lambda f: xr.DataArray(f)[0], lambda f: next(f.itertuples(index=False))]
)
def test_stream_matches_the_columns_of_a_row_by_name(vector_fit, select_row):
    stream = vector_fit.stream()
    stream.update(select_row(PANEL[["b", "a"]]))
    assert_allclose(stream.log_score, vector_fit.log_likelihood(PANEL[["a", "b"]][:1]))


@each_table_type
def test_fit_each_splits_every_table_type(convert):
    hmm, frame = bh.HMM(2, bh.Normal(), by="id", time="t"), PANEL[["id", "t", "a"]]
    fits = hmm.fit_each(convert(frame[::-1].reset_index(drop=True)), progressbar=False)
    series = {name: group.set_index("t")["a"] for name, group in frame.groupby("id")}
    expected = hmm.fit_each(series, progressbar=False)
    xr.testing.assert_allclose(fits.params.sortby("sequence"), expected.params, atol=1e-3)
    with pytest.raises(ValueError, match="by='id' is no column"):
        hmm.fit_each(convert(frame[["t", "a"]]))
