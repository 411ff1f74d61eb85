"""`time=` and `spacing=`: results equal those of sorted rows with NaN at the absent times."""

import dataclasses
import itertools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import bayeshmm as bh
from bayeshmm.fit import get_fitted_model
from bayeshmm.model_wrapper import get_declared_model

TRANSITION, MEANS = np.array([[0.9, 0.1], [0.2, 0.8]]), np.array([0.0, 4.0])
Y = np.array([0.1, -0.3, 4.2, 3.7, 0.5, 4.4, 3.9, 0.2])
DAYS = pd.date_range("2024-01-28", periods=12)
TIME_SPELLINGS = {
    "dates": (DAYS, "D"),
    "zoned": (DAYS.tz_localize("Asia/Tokyo"), "D"),
    "date objects": (pd.Index(DAYS.date), "D"),
    "periods": (pd.period_range("2023-10", periods=12, freq="M"), "M"),
    "durations": (pd.to_timedelta(np.arange(12), "s"), "s"),
    "iso text": (DAYS.strftime("%Y-%m-%d"), "D"),
    "unpadded text": (DAYS.strftime("%Y.%-m.%-d"), "D"),
    "compact text": (DAYS.strftime("%Y%m%d"), "D"),
    "compact integers": (DAYS.strftime("%Y%m%d").astype(int), "D"),
    "month integers": (pd.Index([202310, 202311, 202312, *range(202401, 202410)]), "MS"),
    "week text": (pd.date_range("2023-12-11", periods=12, freq="7D").strftime("%G-W%V"), "W"),
    "years": (pd.Index(np.arange(1990, 2002)), 1),
    "unsigned": (pd.Index(np.arange(0, 60, 5, dtype=np.uint8)), 5),
    "nullable": (pd.Index(np.arange(12), dtype="Int32"), 1),
    "number text": (pd.Index(np.arange(5, 17).astype(str)), 1),
    "rounded seconds": (pd.Index(np.round(np.arange(12) / 30, 3)), 1 / 30),
    "nanoseconds": (pd.Index(2**60 + 1 + np.arange(12)), 1),
}  # fmt: skip
each_spelling = pytest.mark.parametrize(
    ("times", "spacing"), TIME_SPELLINGS.values(), ids=TIME_SPELLINGS
)


def build_known_fit(**options):
    hmm = bh.HMM(2, {"y": bh.Normal()}, **options)
    return hmm.with_parameters(transition=TRANSITION, y_mu=MEANS, y_sigma=1)


def enumerate_log_likelihood(values):
    """Sum over all state paths; NaN is a step without an observation."""
    paths = np.array(list(itertools.product([0, 1], repeat=len(values))))
    densities = np.nan_to_num(norm.pdf(values, MEANS[paths]), nan=1).prod(axis=1)
    return np.log(0.5 * TRANSITION[paths[:, :-1], paths[:, 1:]].prod(axis=1) @ densities)


def insert_missing(values, steps):
    return pd.Series(values, steps).reindex(range(steps[-1] + 1)).to_numpy()


@each_spelling
@pytest.mark.parametrize("in_index", [False, True])
def test_shuffled_rows_are_sorted_by_time_or_refused(times, spacing, in_index):
    frame = pd.DataFrame({"t": times[:8], "y": Y}).sample(frac=1, random_state=0)
    frame = frame.set_index("t") if in_index else frame
    assert_allclose(build_known_fit(time="t").log_likelihood(frame), enumerate_log_likelihood(Y))
    if in_index:
        with pytest.raises(ValueError, match=r"backwards.*time='t'"):
            build_known_fit().log_likelihood(frame)


@each_spelling
def test_holes_are_refused_or_counted(times, spacing):
    steps = [0, 1, 2, 5, 6, 7, 9, 10]
    frame = pd.DataFrame({"y": Y}, times[steps].rename("t"))
    for time in (None, "t"):
        with pytest.raises(ValueError, match=r'missing timestamp.*spacing="rows".*spacing='):
            build_known_fit(time=time).log_likelihood(frame)
        filled = build_known_fit(time=time, spacing=spacing).log_likelihood(frame)
        assert_allclose(filled, enumerate_log_likelihood(insert_missing(Y, steps)))
        adjacent = build_known_fit(time=time, spacing="rows").log_likelihood(frame)
        assert_allclose(adjacent, enumerate_log_likelihood(Y))


def test_error_for_missing_years_offers_their_common_interval():
    frame = pd.DataFrame({"y": Y[:4]}, pd.Index([1990, 1991, 2010, 2011], name="year"))
    with pytest.raises(ValueError, match=r"'year'.*1991.*2010.*spacing=\"rows\".*spacing=1 "):
        build_known_fit().log_likelihood(frame)


@pytest.mark.parametrize(
    "date_format", [None, "%Y-%m-%d", "%Y%m%d", "%d/%m/%Y", "%m/%d/%y", "%b %d, %Y"]
)
def test_unread_date_column_must_agree_with_the_row_order(date_format):
    def format_dates(dates):
        return dates if date_format is None else dates.strftime(date_format)

    fit, frame = (
        build_known_fit(),
        pd.DataFrame({"born": DAYS[0], "day": format_dates(DAYS[:8]), "y": Y}),
    )
    assert_allclose(fit.log_likelihood(frame), enumerate_log_likelihood(Y))
    for disordered in (frame[::-1], frame.sample(frac=1, random_state=0)):
        for table in (disordered, pl.from_pandas(disordered)):
            with pytest.raises(ValueError, match=r"backwards.*time='day'"):
                fit.log_likelihood(table)
    with pytest.raises(ValueError, match=r"missing timestamps.*time='day'"):
        fit.log_likelihood(frame.drop(3))
    with pytest.raises(ValueError, match="time="):
        build_known_fit(spacing="D").log_likelihood(frame)
    with pytest.raises(ValueError, match="'day' is missing or unreadable at step 8"):
        fit.log_likelihood(pd.concat([frame, pd.DataFrame({"y": [Y.sum()]}, [8])]))
    # An ordered column confirms the rows, whatever another column of dates holds.
    assert fit.log_likelihood(frame.assign(born=DAYS[:8][::-1])) == fit.log_likelihood(frame)


@pytest.mark.parametrize(
    "model", [bh.HMM(2, bh.Poisson()), bh.HMM(2, bh.MvNormal()), bh.MarkovChain()]
)
@pytest.mark.parametrize("days", [DAYS[:8], DAYS[:8].astype(str)])
def test_date_column_given_to_a_single_family_names_time(model, days):
    with pytest.raises(ValueError, match="time="):
        model.fit_ml(pd.DataFrame({"day": days, "y": [0, 1] * 4}))


def test_unnamed_integer_index_and_index_of_sequences_are_row_labels():
    frame = pd.DataFrame({"y": Y}, [7, 3, 90, 1, 1, 5, 2, 0])
    assert_allclose(build_known_fit().log_likelihood(frame), enumerate_log_likelihood(Y))
    frame.index = pd.Index([9] * 4 + [2] * 4, name="id")
    expected = enumerate_log_likelihood(Y[:4]) + enumerate_log_likelihood(Y[4:])
    assert_allclose(build_known_fit(by="id").log_likelihood(frame), expected)


@pytest.mark.parametrize(
    ("times", "options", "message"),
    [
        ([1, 2, 2], {}, r"'t' repeats.*duplicate rows.*by="),
        ([1, None, 2], {}, r"'t' is missing.*row 1"),
        ([1, np.inf, 2], {}, r"'t' is missing.*row 1"),
        (["1", "2", "Total"], {}, r"'t' is missing or unreadable.*step 2"),
        ([None, "2024-01-02", "2024-01-01"], {}, "'t' is missing"),
        (["a", "b", "c"], {}, "time='t' must hold dates or numbers, got 'a'"),
        ([True, False, True], {}, "must hold dates or numbers"),
        (["01/02/2024", "02/02/2024", "03/02/2024"], {}, "dates as text.*pd.to_datetime"),
        ([0, 2, 5], {"spacing": 2}, r"step 2 \(5\).*off the grid"),
        ([0.0, 0.5, 0.75], {"spacing": 0.5}, "off the grid"),
        ([0, 1, 10**12], {"spacing": 1}, "limit of 100,000,000"),
        ([0, 1, 5], {"spacing": "D"}, "needs dates.*pass a number"),
        (DAYS[:3], {"spacing": 1}, "is a number.*holds dates"),
        ([0, 1, 2], {"time": "T"}, "time='T' is no column.*'t', 'y'"),
        ([0, 1, 5], {"time": None, "spacing": 1}, "needs the time of each row.*time="),
        ([0, 1, 2], {"by": "t"}, "different columns"),
        *(([0, 1, 2], {"spacing": bad}, "spacing must be") for bad in (0, -1, np.nan, True)),
    ],
)
def test_invalid_times_are_refused(times, options, message):
    with pytest.raises(ValueError, match=message):
        build_known_fit(**{"time": "t"} | options).log_likelihood(
            pd.DataFrame({"t": times, "y": Y[:3]})
        )


def test_series_without_the_time_level_is_refused():
    hmm = bh.HMM(2, bh.Normal(), time="t")
    with pytest.raises(ValueError, match="time='t' is no column or index level"):
        hmm.fit_ml(pd.Series(Y))
    fit = hmm.with_parameters(transition=TRANSITION, mu=MEANS, sigma=1)
    reversed_array = xr.DataArray(Y[::-1], {"t": ("row", np.arange(8)[::-1])}, "row")
    for data in (Y, pd.Series(Y, DAYS[:8])[::-1], reversed_array):
        assert_allclose(fit.log_likelihood(data), enumerate_log_likelihood(Y))
    halves = [pd.Series(Y, DAYS[:8])[::-1]] * 2
    assert list(fit.forecast(halves, steps=1).mean.get_index("time")) == [DAYS[8]] * 2


@given(st.permutations(range(8)), st.sets(st.integers(0, 7), max_size=3))
def test_results_follow_the_callers_rows_in_any_order(order, dropped):
    frame = pd.DataFrame({"id": list("aaaabbbb"), "t": [3, 4, 5, 6, 0, 1, 2, 3], "y": Y})
    frame = frame.drop(list(dropped))
    shuffled = frame.loc[[row for row in order if row not in dropped]]
    result = build_known_fit(by="id", time="t", spacing=1).state_probabilities(shuffled)
    assert_array_equal(result["time"], shuffled["t"])
    assert_array_equal(result["sequence"], shuffled["id"])
    for name, group in frame.groupby("id"):
        steps = (group["t"] - group["t"].min()).to_numpy()
        filled = pd.DataFrame({"y": insert_missing(group["y"].to_numpy(), steps)})
        expected = build_known_fit().state_probabilities(filled)[steps]
        assert_allclose(result[result["sequence"] == name].sortby("time"), expected)


@pytest.fixture(scope="module")
def panel():
    simulated = build_known_fit().simulate([40, 40], seed=0)
    return pd.DataFrame(
        {
            "id": simulated["sequence"].values,
            "t": simulated["time"].values,
            "y": simulated["y"].values,
            "x": np.random.default_rng(0).normal(size=80),
            "label": pd.Series(simulated["states"].values).where(lambda s: s.index % 3 == 0),
        }
    )


def shuffle_within_sequences(frame):
    shuffled = frame.sample(frac=1, random_state=1)
    return pd.concat([shuffled[shuffled["id"] == 0][:1], shuffled]).drop_duplicates(["id", "t"])


@pytest.mark.parametrize(
    ("family", "transition"),
    [(bh.AR(), bh.DirichletRows()), (bh.Normal(mu="1 + t"), bh.LogitRows("1 + x"))],
)
def test_fit_and_queries_do_not_depend_on_the_row_order(panel, family, transition):
    options = {"emission": {"y": family}, "transition": transition, "by": "id"}
    expected = bh.HMM(2, **options).fit_map(panel)
    shuffled = shuffle_within_sequences(panel)
    fit = bh.HMM(2, **options, time="t").fit_map(shuffled)
    xr.testing.assert_allclose(fit.params, expected.params)
    assert_allclose(fit.residuals(seed=0), expected.residuals(seed=0)[shuffled.index])
    assert_array_equal(fit.idata["observed_data"]["y"], shuffled["y"])
    assert_array_equal(fit.viterbi().segments["length"], expected.viterbi().segments["length"])
    assert_allclose(*(f.check_dynamics(draws=20, seed=0) for f in (fit, expected)))
    lines = (bh.plot_states(f, sequence=1)[0].lines[0].get_ydata() for f in (fit, expected))
    assert_array_equal(*lines)


@pytest.mark.parametrize(
    "select",
    [
        lambda frame: "label",
        lambda frame: frame["label"],
        lambda frame: frame["label"].sort_index(),
        lambda frame: frame["label"].to_numpy(),
        lambda frame: [group.to_numpy() for _, group in frame.groupby("id")["label"]],
        lambda frame: [group.sort_index() for _, group in frame.groupby("id")["label"]],
        lambda frame: [group["label"][::-1] for _, group in frame.set_index("t").groupby("id")],
    ],
)
def test_known_states_follow_their_rows(panel, select):
    expected = build_known_fit(by="id").log_likelihood(panel, known_states="label")
    fit, shuffled = build_known_fit(by="id", time="t"), shuffle_within_sequences(panel)
    for frame in (shuffled, shuffled.reset_index(drop=True)):
        assert_allclose(fit.log_likelihood(frame, known_states=select(frame)), expected)


def test_row_labels_are_not_confused_with_integer_times():
    frame = pd.DataFrame({"t": [2, 0, 1], "y": Y[:3], "label": [1, 0, 0]})
    path = build_known_fit(time="t").viterbi(frame, known_states=frame["label"])
    assert path.states.values.tolist() == [1, 0, 0]


def test_chain_functions_take_time():
    frame = pd.DataFrame({"t": range(6), "state": list("abcabc")}).sample(frac=1, random_state=0)
    chain = bh.MarkovChain(time="t")
    assert_array_equal(chain.fit_ml(frame).params["transition"], np.roll(np.eye(3), 1, axis=1))
    assert list(bh.cyclic_periods(frame, list("abc"), time="t")) == [3]
    expected = bh.identify("abcabc", {"chain": bh.MarkovChain()})
    pd.testing.assert_frame_equal(bh.identify(frame, {"chain": chain}), expected)


# New data, forecasts and streams


def build_fit_with_data(data, **options):
    """Return the known parameters as a fit that holds `data`."""
    known = build_known_fit(**options)
    return bh.Fit(
        dataclasses.replace(
            get_fitted_model(known),
            observations=get_declared_model(known.model).prepare_fit(data)[1],
        )
    )


@each_spelling
@pytest.mark.parametrize("steps", [[4, 5, 6, 7], [7, 8, 10, 11]])
def test_continued_data_counts_the_gap(times, spacing, steps):
    past, new = (
        pd.DataFrame({"t": times[s], "y": y}) for s, y in (([0, 1, 2, 3], Y[:4]), (steps, Y[4:]))
    )
    fit = build_fit_with_data(past, time="t", spacing=spacing)
    whole = enumerate_log_likelihood(insert_missing(Y, [0, 1, 2, 3, *steps]))
    expected = whole - enumerate_log_likelihood(Y[:4])
    assert_allclose(fit.log_likelihood(new[::-1], continues=True), expected)
    stream = fit.stream(continues=True)
    filtered = [stream.update(row) for row in new.to_dict("records")]
    assert_allclose(stream.log_score, expected)
    assert_allclose(filtered, fit.state_probabilities(new, kind="filtered", continues=True))


@pytest.mark.parametrize("spacing", [None, "D", "rows"])
@pytest.mark.parametrize("start", [0, 3])
def test_continued_data_must_not_overlap(spacing, start):
    frame = pd.DataFrame({"y": Y}, DAYS[:8])
    fit = build_fit_with_data(frame[:4], spacing=spacing)
    with pytest.raises(ValueError, match=r"starts at 2024-01-.*ends at 2024-01-31.*overlap"):
        fit.log_likelihood(frame[start:], continues=True)


def test_gap_before_continued_data_needs_spacing():
    frame = pd.DataFrame({"y": Y}, DAYS[[0, 1, 2, 3, 6, 7, 8, 9]])
    with pytest.raises(ValueError, match=r"missing timestamp.*in the new data.*spacing="):
        build_fit_with_data(frame[:4]).log_likelihood(frame[4:], continues=True)
    expected = enumerate_log_likelihood(Y) - enumerate_log_likelihood(Y[:4])
    fit = build_fit_with_data(frame[:4], spacing="rows")
    assert_allclose(fit.log_likelihood(frame[4:], continues=True), expected)
    with pytest.raises(ValueError, match="cannot be compared"):
        fit.log_likelihood(frame[4:].tz_localize("UTC"), continues=True)


def test_declared_holiday_calendar_continues():
    days = pd.date_range(DAYS[1], periods=8, freq=pd.offsets.CDay(holidays=[DAYS[3], DAYS[9]]))
    frame = pd.DataFrame({"y": Y}, days)
    expected = enumerate_log_likelihood(Y) - enumerate_log_likelihood(Y[:4])
    fit = build_fit_with_data(frame[:4])
    assert_allclose(fit.log_likelihood(frame[4:], continues=True), expected)


@pytest.mark.parametrize("as_spacing", [False, True])
def test_pickled_fit_keeps_its_business_day_calendar(as_spacing):
    offset = pd.offsets.CustomBusinessDay(calendar=np.busdaycalendar(weekmask="1111001"))
    days = pd.date_range(DAYS[0], periods=14, freq=offset)
    fit = build_fit_with_data(
        pd.DataFrame({"y": Y}, days[:8]), spacing=offset if as_spacing else None
    )
    fit = pickle.loads(pickle.dumps(fit))
    assert list(fit.forecast(steps=6, draws=2).summary().index) == list(days[8:])
    new = pd.DataFrame({"y": Y[:6]}, days[8:])
    assert fit.log_likelihood(new, continues=True) == fit.log_likelihood(
        new.reset_index(drop=True), continues=True
    )


def test_each_continued_sequence_has_its_own_gap_and_known_states():
    frame = pd.DataFrame({"id": list("ababbaba"), "t": [0, 5, 1, 6, 7, 4, 9, 5], "y": Y})
    frame["label"] = [None] * 4 + [1, None, None, 0]
    fit = build_fit_with_data(frame[:4], by="id", time="t", spacing=1)
    expected = fit.log_likelihood(frame, known_states="label") - fit.log_likelihood()
    assert_allclose(fit.log_likelihood(frame[4:], known_states="label", continues=True), expected)


@pytest.mark.parametrize("order", [1, 2])
def test_continued_markov_chain_counts_the_gap(order):
    series = pd.Series(list("aabbabaa"), DAYS[[0, 1, 2, 3, 4, 7, 8, 9]])
    fit = bh.MarkovChain(order=order, spacing="D").fit_map(series[:5])
    expected = fit.log_likelihood(series) - fit.log_likelihood()
    assert_allclose(fit.log_likelihood(series[5:], continues=True), expected)


def test_stream_refuses_an_earlier_time_and_keeps_its_state():
    stream = build_known_fit(time="t", spacing=1).stream()
    stream.update({"t": 0, "y": Y[0]})
    stream.update(None)
    for row, message in [({"t": 1, "y": 0}, "overlap"), ({"t": 9, "y": "x"}, "must be a number")]:
        with pytest.raises(ValueError, match=message):
            stream.update(row)
    stream.update({"t": 3, "y": Y[1]})
    assert_allclose(stream.log_score, enumerate_log_likelihood(insert_missing(Y[:2], [0, 3])))


def build_regression_fit(frame, **options):
    hmm = bh.HMM(1, {"y": bh.Normal(mu="1 + x", sigma=1e-6)}, **options)
    return hmm.fit_ml(frame.assign(x=Y, y=Y))


@pytest.mark.parametrize("time", [None, "t"])
@pytest.mark.parametrize(
    "times", [DAYS, pd.Index(np.arange(1990, 2002)), pd.Index(np.arange(12) / 10)]
)
def test_forecast_covariates_must_have_the_future_times(times, time):
    fit = build_regression_fit(pd.DataFrame(index=times[:8].rename("t")), time=time)
    future = pd.DataFrame({"x": [1.0, 2.0]}, times[8:10].rename("t"))
    given_rows = future if time is None else future[::-1].reset_index()
    forecast = fit.forecast(steps=2, covariates=given_rows, draws=2, seed=0)
    assert_allclose(forecast.mean["y"], [1, 2], atol=1e-3)
    for start in (6, 9):
        with pytest.raises(
            ValueError, match=r"covariates has the time .* for the forecast's step 0"
        ):
            fit.forecast(steps=2, covariates=future.set_axis(times[start : start + 2].rename("t")))


def test_date_column_of_forecast_covariates_is_checked():
    fit = build_regression_fit(pd.DataFrame(index=DAYS[:8]))
    future = pl.DataFrame({"day": DAYS[10:12], "x": [1.0, 2.0]})
    with pytest.raises(ValueError, match="covariates has the time 2024-02-07"):
        fit.forecast(steps=2, covariates=future)


def test_dated_covariates_of_several_sequences_go_sequence_after_sequence():
    frame = pd.DataFrame({"id": list("aaaabbbb")}, DAYS[[0, 1, 2, 3] * 2])
    future = pd.DataFrame({"x": [1.0, 2.0, 3.0, 4.0]}, DAYS[[4, 5] * 2])
    forecast = build_regression_fit(frame, by="id").forecast(steps=2, covariates=future, draws=2)
    assert_allclose(forecast.mean["y"], [1, 2, 3, 4], atol=1e-3)


def test_simulation_follows_the_rows_of_shuffled_covariates():
    fit = build_regression_fit(pd.DataFrame({"t": range(8)}), time="t")
    covariates = pd.DataFrame({"t": [2, 0, 1], "x": [1.0, 2.0, 3.0]})
    for length in (None, 3):
        simulated = fit.simulate(length, covariates=covariates, seed=0)
        assert simulated["time"].values.tolist() == [2, 0, 1]
        assert_allclose(simulated["y"], [1, 2, 3], atol=1e-3)


def test_forecast_after_irregular_times_is_labeled_in_steps_ahead():
    fit = build_regression_fit(pd.DataFrame(index=DAYS[[0, 1, 2, 4, 5, 7, 8, 9]]), spacing="rows")
    summary = fit.forecast(steps=2, covariates={"x": 0}, draws=2).summary()
    pd.testing.assert_index_equal(summary.index, pd.Index([1, 2], name="steps ahead"), exact=False)
    axes = bh.plot_forecast(fit, steps=2, covariates={"x": 0})
    assert axes[-1].get_xlabel() == "steps ahead"
    future = pd.DataFrame({"x": 0}, DAYS[[10, 11]])
    assert list(fit.forecast(steps=2, covariates=future, draws=2).summary().index) == [*DAYS[10:]]
    with pytest.raises(ValueError, match="covariates must start after"):
        fit.forecast(steps=2, covariates=future.set_axis(DAYS[[9, 10]]))


def test_forecast_continues_numeric_times_by_their_spacing():
    fit = build_fit_with_data(pd.DataFrame({"t": [0, 1.5, 2], "y": Y[:3]}), time="t", spacing=0.5)
    assert_allclose(fit.forecast(steps=2, draws=2).summary().index, [2.5, 3])


# Other places where tables hold their times

SHUFFLED = pd.DataFrame({"day": DAYS[:8], "y": Y}).sample(frac=1, random_state=0)


@pytest.mark.parametrize(
    "data",
    [
        SHUFFLED.reset_index(drop=True).rename_axis("row"),
        SHUFFLED.assign(day=SHUFFLED["day"].dt.strftime("%Y%m%d").astype(int)),
        [SHUFFLED.sort_index().set_axis(DAYS[:8]), SHUFFLED],
        xr.Dataset({"y": ("row", SHUFFLED["y"])}, {"day": ("row", SHUFFLED["day"])}),
        SHUFFLED.assign(day=SHUFFLED.index, site="a").set_index(["day", "site"]),
    ],
)
def test_shuffled_times_are_found_wherever_the_table_holds_them(data):
    with pytest.raises(ValueError, match=r"backwards.*time='day'"):
        build_known_fit().log_likelihood(data)


@pytest.mark.parametrize(
    "codes",
    [
        ["200101", "190212", "200003"],
        [200101, 190212, 200003],
        ["2020-01-02", "2020-01-01", "x"],
        ["0000Q1", "0001Q1", "0000Q2"],
        [None] * 3,
    ],
)
def test_unread_codes_are_not_taken_for_dates(codes):
    frame = pd.DataFrame({"code": codes, "y": Y[:3]})
    assert_allclose(build_known_fit().log_likelihood(frame), enumerate_log_likelihood(Y[:3]))


def test_misspelled_names_are_refused_in_lists_and_series():
    frame = pd.DataFrame({"subject": list("aaaabbbb"), "y": Y})
    with pytest.raises(ValueError, match=r"by='Subjct' is no column.*sequence 0"):
        build_known_fit(by="Subjct").log_likelihood([frame, frame])
    with pytest.raises(ValueError, match="time='dya' is no column"):
        bh.HMM(2, bh.Normal(), time="dya").fit_ml(SHUFFLED.set_index("day")["y"])


@pytest.mark.parametrize(
    ("options", "name"), [({"spacing": 1}, None), ({"time": "t", "spacing": "D"}, "t")]
)
def test_spacing_is_never_ignored_for_spread_labels(options, name):
    with pytest.raises(ValueError, match="needs"):
        bh.HMM(2, bh.Normal(), **options).fit_ml(
            pd.Series(Y, pd.Index(np.arange(8) * 7, name=name))
        )


def test_monthly_decimal_years_may_be_rounded():
    frame = pd.DataFrame({"t": np.round(2000 + np.arange(8) / 12, 2), "y": Y})
    for spacing in (None, 1 / 12):
        score = build_known_fit(time="t", spacing=spacing).log_likelihood(frame)
        assert_allclose(score, enumerate_log_likelihood(Y))


def test_simulations_and_steps_ahead_continue_any_data():
    fit = build_fit_with_data(pd.DataFrame({"y": Y}, DAYS.delete(3)[:8]), spacing="rows")
    for new in (fit.simulate(3, seed=0), fit.forecast(steps=3, draws=1).draws.isel(draw=0)):
        expected = fit.log_likelihood(pd.DataFrame({"y": new["y"].values}), continues=True)
        assert fit.log_likelihood(new[["y"]], continues=True) == expected


def test_simulation_counts_the_gaps_between_its_covariates():
    hmm = bh.HMM(2, bh.Binomial(n="n"), time="t", spacing=1)
    fit = hmm.with_parameters(transition=[[0, 1], [1, 0]], initial=[1, 0], p=[0.1, 0.9])
    simulated = fit.simulate(covariates=pd.DataFrame({"t": [0, 2, 3, 7], "n": 5}), seed=0)
    assert simulated["states"].values.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("select_row", [lambda frame: frame, lambda frame: frame.iloc[0]])
def test_stream_reads_the_time_in_the_index_of_a_row(select_row):
    fit = build_fit_with_data(pd.DataFrame({"y": Y[:4]}, DAYS[:4]), spacing="D")
    late, stream = pd.DataFrame({"y": [4.0]}, DAYS[[8]]), fit.stream(continues=True)
    stream.update(select_row(late))
    assert_allclose(stream.log_score, fit.log_likelihood(late, continues=True))
    with pytest.raises(ValueError, match="overlap"):
        stream.update(select_row(late))


def test_stream_refuses_a_row_of_another_sequence():
    fit = build_fit_with_data(pd.DataFrame({"id": list("aaaabbbb"), "y": Y}), by="id")
    with pytest.raises(ValueError, match="id='a', but the stream continues sequence 'b'"):
        fit.stream(continues=True, sequence="b").update({"id": "a", "y": 0})


@pytest.mark.parametrize(
    "build",
    [
        lambda days: {"x": xr.DataArray([1.0, 2.0], {"time": days})},
        lambda days: xr.Dataset({"x": ("time", [1.0, 2.0])}, {"time": days}),
        lambda days: pd.DataFrame({"issued": DAYS[0], "day": days, "x": [1.0, 2.0]}),
        lambda days: pd.DataFrame({"paid": DAYS[:2], "day": days, "x": [1.0, 2.0]}),
    ],
)
def test_dates_of_forecast_covariates_are_checked_in_any_form(build):
    fit = build_regression_fit(pd.DataFrame(index=DAYS[:8]))
    forecast = fit.forecast(steps=2, covariates=build(DAYS[8:10]), draws=2)
    assert_allclose(forecast.mean["y"], [1, 2], atol=1e-3)
    with pytest.raises(ValueError, match="covariates has the time"):
        fit.forecast(steps=2, covariates=build(DAYS[10:12]))


def test_covariate_column_named_like_the_time_index_is_checked():
    fit = build_regression_fit(pd.DataFrame(index=pd.Index(range(1990, 1998), name="year")))
    with pytest.raises(ValueError, match="covariates has the time 2005"):
        fit.forecast(steps=2, covariates=pd.DataFrame({"x": 0, "year": [2005, 2006]}))


def test_lfo_orders_the_observations_of_a_panel_by_their_numeric_times(panel):
    staggered = panel.assign(t=panel["t"] + 100 * (1 - panel["id"]))
    fit = bh.HMM(2, {"y": bh.Normal()}, by="id", time="t").fit_map(staggered)
    result = fit.lfo(min_observations=77, progressbar=False, n_starts=1)
    assert result.elpd_i["time"].values.tolist() == [137, 138, 139]


def test_date_coordinate_of_a_single_row_is_its_time():
    fit = build_fit_with_data(pd.DataFrame({"y": Y[:4]}, DAYS[:4]), spacing="D")
    row = xr.Dataset({"y": ("row", Y[4:5])}, {"day": ("row", DAYS[6:7])})
    whole = enumerate_log_likelihood(insert_missing(Y[:5], [0, 1, 2, 3, 6]))
    assert_allclose(
        fit.log_likelihood(row, continues=True), whole - enumerate_log_likelihood(Y[:4])
    )
