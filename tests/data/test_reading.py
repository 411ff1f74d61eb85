"""Every form of the same data reads alike, and malformed data is refused by name."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from bayeshmm.data import Sequences, read
from bayeshmm.data.alignment import encode_per_step

Y = np.array([3.0, 1.0, 2.0, 5.0])
FRAME = pd.DataFrame({"id": list("baba"), "y": Y, "z": -Y}, index=[10, 11, 12, 13])


@pytest.mark.parametrize(
    "form",
    [np.array, list, tuple, pd.Series, pd.DataFrame, pd.Index, pd.Categorical, pd.array,
     np.ma.array, xr.DataArray, lambda y: y[:, None], lambda y: xr.Dataset({"y": ("time", y)}),
     lambda y: xr.DataArray(y[None], dims=("feature", "time"))],
)  # fmt: skip
def test_each_container_reads_as_one_sequence(form):
    data = read(form(Y))
    assert_array_equal(data.to_numbers(), Y[:, None], strict=True)
    assert data.bounds.tolist() == [0, 4]
    assert data.rows is None
    assert read(data) is data
    mixed = read([form(Y[:1]), list(Y[1:])])
    assert_array_equal(mixed.to_numbers(), Y[:, None])
    assert mixed.lengths.tolist() == [1, 3]


def test_a_list_of_lists_is_several_sequences_even_when_square():
    assert read([[1, 2], [3, 4]]).lengths.tolist() == [2, 2]
    assert read([[[1, 2], [3, 4]], [[5, 6]]]).to_numbers().tolist() == [[1, 2], [3, 4], [5, 6]]
    assert read([range(2), range(3)]).lengths.tolist() == [2, 3]
    assert read(["ab", "c"]).n_sequences == 1


def test_frames_in_a_list_are_matched_by_name():
    data = read([FRAME[["y", "z"]], FRAME[["z", "y"]]], by="id")
    assert (data.columns, data.named) == (("y", "z"), True)
    assert_array_equal(data.to_numbers()[:, 0], np.tile(Y, 2))


def test_by_splits_each_frame_in_a_list():
    data = read([FRAME, FRAME.assign(id="c")], by="id")
    assert list(data.names) == ["b", "a", "c"]
    assert data.to_numbers()[:, 0].tolist() == [3, 2, 1, 5, *Y]


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=20))
@settings(derandomize=True, deadline=None, max_examples=40)
def test_interleaved_groups_match_groupby_and_keep_row_order(ids):
    frame = pd.DataFrame({"id": ids, "y": np.arange(len(ids)) ** 2})
    data = read(frame, by="id")
    groups = dict(list(frame.groupby("id", sort=False)))
    assert list(data.names) == list(groups)
    assert data.lengths.tolist() == [len(group) for group in groups.values()]
    assert_array_equal(data.to_numbers()[:, 0], pd.concat(groups.values()).y)
    result = data.label_array(data.to_numbers()[:, 0], ("time",))
    assert_array_equal(result, frame.y)
    assert result.sequence.values.tolist() == ids
    assert_array_equal(read(result).to_numbers(), data.to_numbers())
    assert_array_equal(read(result.to_dataset(name="y"), by="id").bounds, data.bounds)


@pytest.mark.parametrize("levels", [["id", "t"], ["t", "id"]])
def test_by_may_be_an_index_level(levels):
    frame = FRAME.assign(t=[1990, 1990, 1991, 1991]).set_index(levels)
    for data in read(frame, by="id"), read(frame.y, by="id"):
        assert list(data.names) == ["b", "a"]
        assert list(data.step_times) == [1990, 1991] * 2
        assert encode_per_step(data, "k", frame.y[::-1], [1, 2, 3, 5]).tolist() == [2, 1, 0, 3]


def test_dates_may_name_the_sequences():
    days = pd.DatetimeIndex(["2001-01-01"] * 2 + ["2001-01-05"] * 2, name="day")
    assert read(pd.Series(Y, days), by="day").lengths.tolist() == [2, 2]


def test_array_or_item_of_a_list_is_one_sequence_whatever_by_is():
    assert read(Y, by="id").n_sequences == read([FRAME.y], by="id").n_sequences == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "empty"),
        ("", {}, "empty"),
        (FRAME[:0], {"by": "id"}, "empty"),
        ([Y, Y[:0]], {}, "sequence 1 .* empty"),
        ([[1], []], {}, "sequence 1 .* empty"),
        (np.zeros((2, 2, 2)), {}, r"shape \(2, 2, 2\)"),
        ([np.zeros((2, 2, 2))], {}, r"shape \(2, 2, 2\)"),
        ([1, [2, 3]], {}, "mixes"),
        ([[2, 3], 1], {}, "mixes"),
        ([np.zeros((2, 2)), np.zeros((2, 3))], {}, "sequence 1 has columns"),
        ([FRAME[["y"]], FRAME[["z"]]], {}, "sequence 1 has columns 'z'"),
        (FRAME[["y", "y"]], {}, "duplicate column names: 'y'"),
        (FRAME, {"by": "ID"}, "by='ID'.*'id'"),
        (FRAME.assign(id=["a", None, "a", "b"]), {"by": "id"}, "missing.* row 1"),
        (FRAME.assign(id=["a", "a", "A ", "b"]), {"by": "id"}, "'A ' in row 2.*'a'"),
        (FRAME.assign(id=[1, "1", 2, 2]), {"by": "id"}, "'1' in row 1"),
        (FRAME, {"by": "id", "lengths": [2, 2]}, "lengths disagrees"),
        (Y, {"lengths": [2, 1]}, "lengths sum to 3"),
        (Y, {"lengths": [2, 0, 2]}, r"lengths\[1\]"),
        (Y, {"lengths": [5, -1]}, r"lengths\[1\]"),
        (Y, {"spacing": "daily"}, "spacing must be"),
        (xr.DataArray(np.eye(2), dims=("sequence", "time")), {}, "along time"),
    ],
)
def test_malformed_data_raises_value_error(data, options, message):
    with pytest.raises(ValueError, match=message):
        read(data, **options)


@pytest.mark.parametrize(
    "data", [{"y": Y}, {1, 2}, iter(Y), None, 3.0, Y * 1j, pd.Series(Y * 1j), [{"y": 1}]]
)
def test_unsupported_container_raises_type_error(data):
    with pytest.raises(TypeError, match="must"):
        read(data)


def test_reading_shares_memory_and_copy_detaches():
    values = Y.copy()
    data = read(values)
    kept = data.copy()
    assert np.shares_memory(data.to_numbers(), values)
    values[:] = 0
    assert_array_equal(kept.to_numbers()[:, 0], Y)
    frame = FRAME.copy()
    kept = read(frame, by="id").copy()
    pd.testing.assert_frame_equal(frame, FRAME)
    frame.iloc[0, 1] = 99
    assert kept.to_numbers()[0, 0] == 3


def test_select_columns_returns_the_named_columns():
    data = read(FRAME, by="id")
    assert_array_equal(data.select_columns(["z", "y"]).to_numbers(), data.to_numbers()[:, ::-1])
    with pytest.raises(ValueError, match="no column 'w'; it has 'y', 'z'"):
        data.select_columns(["w"])


def test_label_array_matches_the_xarray_constructor():
    values = np.arange(8).reshape(2, 4)
    data = read(FRAME, by="id")
    coords = {"state": ("low", "high"), "kind": "smoothed"}
    labeled = {"time": [10, 11, 12, 13], "sequence": ("time", list("baba")), **coords}
    expected = xr.DataArray(values[:, [0, 2, 1, 3]], dims=("state", "time"), name="p")
    expected = expected.assign_coords(labeled | {"state": ["low", "high"]})
    result = data.label_array(values, ("state", "time"), coords, "p")
    xr.testing.assert_identical(result, expected)
    assert result.sel(state="high", time=11) == 6
    result.time.attrs["note"] = result.state.attrs["note"] = "mine"
    xr.testing.assert_identical(data.label_array(values, ("state", "time"), coords, "p"), expected)
    with pytest.raises(ValueError, match="state has 3 labels"):
        data.label_array(values, ("state", "time"), {"state": range(3)})


def test_blank_labels_by_position():
    result = Sequences.from_lengths([2, 1]).label_array(np.zeros(3), ("time",))
    assert result.time.values.tolist() == [0, 1, 0]
    assert result.sequence.values.tolist() == [0, 0, 1]


def test_take_keeps_labels_and_row_order():
    part = read(FRAME, by="id").take_steps([1, 2], [0, 1, 2])
    assert part.to_numbers()[:, 0].tolist() == [2, 1]
    result = part.label_array(part.to_numbers()[:, 0], ("time",))
    assert result.to_series().to_dict() == {11: 1, 12: 2}
    assert result.sequence.values.tolist() == ["a", "b"]
    assert list(read(Y).take_steps([2, 3], [0, 2]).build_future_labels(1)[0]) == [4]


def test_check_values_reports_column_value_and_step():
    data = read(FRAME, by="id")
    values = data.to_numbers()
    data.check_values(values, values < 9, "small")
    with pytest.raises(
        ValueError, match=r"'z' is -1.0 at step 0 \(11, row 1\) of sequence 'a'.*odd"
    ):
        data.check_values(values, values != -1, "odd")


@pytest.mark.parametrize(
    "known",
    [
        ["lo", None, "hi", "hi"],
        np.array(["lo", np.nan, "hi", "hi"], dtype=object),
        [["lo", "hi"], [None, "hi"]],
        pd.Series(["lo", None, "hi", "hi"]),
        pd.Series(["hi", "hi", None, "lo"], [13, 12, 11, 10], dtype="category"),
        [pd.Series(["hi", "lo"], [12, 10]), pd.Series([None, "hi"])],
        xr.DataArray(
            np.array([None, "hi", "lo", "hi"]),
            {"time": [11, 13, 10, 12], "sequence": ("time", list("aabb"))},
            "time",
        ),
        "known",
    ],
)
def test_per_step_values_are_accepted_in_each_container(known):
    data = read(FRAME.assign(known=["lo", None, "hi", "hi"]), by="id")
    assert encode_per_step(data, "known_states", known, ("lo", "hi")).tolist() == [0, 1, -1, 1]


def test_per_step_values_may_be_none_for_whole_sequences():
    data = read([[1, 2], [3]])
    assert encode_per_step(data, "k", [None, [1]], range(2)).tolist() == [-1, -1, 1]
    assert encode_per_step(data, "k", [None, None], range(2)).tolist() == [-1] * 3


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ([0, 1], "each of the 4 rows, got 2"),
        ([[0], [0, 1, 1]], "each of the 2 rows, got 1"),
        ([[0, 1]], "2 sequences"),
        ([0, -1, 0, 0], "is -1 at step 0 .* sequence 'a'"),
        (pd.Series([0] * 4, [1, 2, 3, 4]), "does not match"),
        ("absent", "name of a column"),
    ],
)
def test_invalid_per_step_values_are_rejected(known, message):
    with pytest.raises(ValueError, match=f"known_states.*{message}"):
        encode_per_step(read(FRAME, by="id"), "known_states", known, (0, 1))
