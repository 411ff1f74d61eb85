"""Time indexes, against the regular ranges that pandas generates."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from bayeshmm.data import read
from bayeshmm.data.alignment import encode_per_step

# Those with a time zone cross a clock change.
RANGES = {
    **{
        f"{freq} {zone}": (pd.date_range(start, periods=16, freq=freq, tz=zone), freq)
        for freq in ["15min", "h", "D", "3D", "B", "W-TUE", "MS", "ME", "BME", "QS-FEB", "YE"]
        for zone, start in [(None, "2021-03-03"), ("Europe/Oslo", "2021-10-30 23:00")]
    },
    "spring": (pd.date_range("2021-03-22", periods=16, tz="Europe/Oslo"), "D"),
    "mondays": (pd.date_range("2021-03-01", periods=16, freq="W-MON"), "W"),
    "office hours": (pd.date_range("2021-03-04 09:00", periods=16, freq="bh"), "bh"),
    "durations": (pd.timedelta_range(0, periods=16, freq="250ms"), "250ms"),
    **{f"period {f}": (pd.period_range("2001", periods=16, freq=f), f) for f in "hDWMQY"},
}
DAYS = pd.date_range("2001-03-01", periods=9)


def build_series(index):
    if not isinstance(index, pd.PeriodIndex):
        index = pd.Index(list(index))  # as if read from a file, with no frequency attached
    return pd.Series(np.arange(len(index), dtype=float), index)


@pytest.mark.parametrize("name", RANGES)
def test_regular_indexes_pass_and_continue(name):
    index, _ = RANGES[name]
    assert list(read(build_series(index[:13])).build_future_labels(3)[0]) == list(index[13:])


@pytest.mark.parametrize("name", RANGES)
def test_missing_timestamps_are_rejected_or_filled(name):
    index, frequency = RANGES[name]
    kept = np.delete(np.arange(13), [4, 5, 9])
    incomplete = build_series(index[kept])
    with pytest.raises(ValueError, match=r'missing timestamp.* step 4 .*spacing="rows".*frequency'):
        read(incomplete)
    assert read(incomplete, spacing="rows").n_steps == 10
    data = read(incomplete, spacing=frequency)
    assert list(data.step_times) == list(index[:13])
    assert_array_equal(data.rows, kept)
    assert_array_equal(data.to_numbers()[:, 0], incomplete.reindex(index[:13]))
    assert list(data.build_future_labels(3)[0]) == list(index[13:])
    assert list(data.label_array(np.arange(13), ("time",)).get_index("time")) == list(
        incomplete.index
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda days: days,
        lambda days: pd.Index(days.date),
        lambda days: pd.Index(days.date, dtype="date32[pyarrow]"),
        pd.CategoricalIndex,
        lambda days: days.to_period("D"),
        lambda days: pd.MultiIndex.from_arrays([days, [0] * len(days)]),
    ],
)
def test_every_kind_of_date_is_checked(convert):
    def read_days(*days, **options):
        return read(pd.Series(1, convert(DAYS.insert(9, pd.NaT)[list(days)])), **options)

    assert read_days(0, 1, 3, spacing="D").encode_symbols()[0].tolist() == [0, 0, -1, 0]
    for last, fault in [(4, "missing timestamp"), (2, "repeats"), (0, "backwards"), (9, "NaT")]:
        with pytest.raises(ValueError, match=f"{fault}.* step 2 "):
            read_days(1, 2, last)


def test_interleaved_groups_fill_missing_timestamps():
    frame = pd.DataFrame({"id": list("abba"), "y": [1, 2, 3, 4]}, DAYS[[0, 5, 6, 2]])
    data = read(frame, by="id", spacing="D")
    assert_array_equal(data.to_numbers()[:, 0], [1, np.nan, 4, 2, 3])
    assert encode_per_step(data, "k", [[0, 1], None], (0, 1)).tolist() == [0, -1, 1, -1, -1]
    assert data.describe_step(2) == "step 2 (2001-03-03, row 3) of sequence 'a'"
    assert [list(future) for future in data.build_future_labels(1)] == [[DAYS[3]], [DAYS[7]]]
    part = data.take_steps([0, 1, 3], [0, 2, 3])
    assert_array_equal(part.to_numbers()[:, 0], [1, np.nan, 2])
    assert [list(future) for future in part.build_future_labels(1)] == [[DAYS[2]], [DAYS[6]]]
    with pytest.raises(ValueError, match=r"missing timestamp.*row 3"):
        read(frame, by="id")


@pytest.mark.parametrize(
    "other", [np.ones(2), build_series(DAYS[:2]), build_series(DAYS[:2].tz_localize("UTC"))]
)
def test_each_sequence_of_a_list_is_checked(other):
    both = [other, build_series(DAYS[[0, 1, 3]])]
    with pytest.raises(ValueError, match=r"missing timestamp.*sequence 1"):
        read(both)
    data = read(both, spacing="D")
    assert np.isnan(data.to_numbers()[:, 0]).tolist() == [0, 0, 0, 0, 1, 0]
    assert data.label_array(np.arange(6), ("time",)).values.tolist() == [0, 1, 2, 3, 5]
    assert [len(future) for future in data.build_future_labels(2)] == [2, 2]


def test_frequency_is_inferred_across_a_daylight_saving_change():
    for index in (
        pd.date_range("2021-03-25", periods=9, tz="UTC").tz_convert("Europe/Oslo"),
        pd.date_range("2021-03-27", periods=9, freq="6h").tz_localize("Europe/Oslo"),
    ):
        assert list(read(build_series(index[:7])).build_future_labels(2)[0]) == list(index[7:])


def test_mid_month_dates_are_monthly():
    index = pd.date_range("2001-01-15", periods=6, freq=pd.DateOffset(months=1))
    assert list(read(build_series(index[:4])).build_future_labels(2)[0]) == list(index[4:])


@pytest.mark.parametrize(
    ("index", "spacing", "message"),
    [
        (DAYS[[0, 2, 3]], "2D", r"step 2 \(2001-03-04\).*off the grid"),
        (DAYS[:4], "B", r"step 2 \(2001-03-03\).*off the grid"),
        (DAYS[:3], "MS", "step 1 .*off the grid"),
        (DAYS[:3], "ns", "limit of 100,000,000"),
        (pd.period_range("2001", periods=3, freq="M"), "D", "finer"),
        (DAYS.strftime("%d.%m.%Y"), "D", "needs dates in the index"),
    ],
)
def test_incompatible_spacing_is_rejected(index, spacing, message):
    with pytest.raises(ValueError, match=message):
        read(build_series(index), spacing=spacing)


def test_other_indexes_are_only_labels():
    def get_future_labels(index):
        return list(read(pd.Series(1, index)).build_future_labels(2)[0])

    assert get_future_labels([1990, 2000, 2010]) == [2020, 2030]
    assert (
        get_future_labels([5, 1, 1])
        == get_future_labels(list("abc"))
        == get_future_labels([1, 2, 4])
        == [1, 2]
    )
    frame = pd.DataFrame({"id": list("abab"), "y": 1})
    assert [list(own) for own in read(frame, by="id", spacing="D").build_future_labels(1)] == [
        [2],
        [2],
    ]


@pytest.mark.parametrize(
    "labels",
    [
        ["2020-01-01", "2020-01-02", " 2020-01-03", "2020-01-04"],
        ["2020/01/01", "2020/01/02", "2020/01/03", "2020/01/04"],
        ["1948-11", "1948-12", "1949-01", "1949-02"],
        ["1959Q3", "1959Q4", "1960Q1", "1960Q2"],
        [
            f"2020-03-29T{hour}"
            for hour in ("01:00+01:00", "03:00+02:00", "04:00+02:00", "05:00+02:00")
        ],
    ],
)
def test_dates_left_as_text_are_checked_like_dates(labels):
    series = pd.Series([1.0, 2.0, 3.0, 4.0], labels)
    data = read(series)
    assert (
        data.label_array(data.to_numbers()[:, 0], ("time",))["time"].to_numpy().tolist() == labels
    )
    with pytest.raises(ValueError, match="backwards"):
        read(series[::-1])
    with pytest.raises(ValueError, match="spacing="):
        read(series.drop(labels[2]))
    with pytest.raises(ValueError, match="step 4"):
        read(pd.concat([series, pd.Series({"Total": 10.0})]))


@pytest.mark.parametrize("first", ["01/02/2024", "1.2.24", "01-Feb-2024"])
def test_ambiguous_text_dates_are_rejected(first):
    series = pd.Series([1.0, 2.0], [first, "02/02/2024"])
    with pytest.raises(ValueError, match="dates as text"):
        read(series)
    assert read(series, spacing="rows").n_steps == 2
