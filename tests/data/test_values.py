"""Any dtype gives the same numbers and symbols; text and lookalikes never pass silently."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from bayeshmm.data import read

DTYPES = ["float32", "Int8", "Float64", "category", "object", "int64[pyarrow]", "double[pyarrow]"]
ONE_GAP_ZERO = [
    *(pd.Series([1, None, 0], dtype=dtype) for dtype in DTYPES),
    *(pd.Series([True, None, False], dtype=dtype) for dtype in ["boolean", "bool[pyarrow]"]),
    *([1, missing, 0.0] for missing in [None, np.nan, pd.NA]),
    *(np.ma.array([1, 9, 0], mask=[0, 1, 0], dtype=dtype) for dtype in [int, float, bool]),
    [Decimal(1), Decimal("NaN"), Decimal(0)],
    pd.Series([Decimal(1), None, Decimal(0)], dtype=pd.ArrowDtype(pa.decimal128(3, 1))),
    pd.arrays.ArrowExtensionArray(pa.array([1.0, np.nan, 0.0])),
    pd.Categorical([1, None, 0], categories=[7, 1, 0]),
    pd.arrays.SparseArray([1, np.nan, 0]),
]


@pytest.mark.parametrize("values", ONE_GAP_ZERO)
def test_all_numeric_dtypes_give_the_same_values(values):
    for data in read(values), read([values[:1], values[1:]]):
        numbers = data.to_numbers()
        assert_array_equal(numbers, np.array([[1], [np.nan], [0]]), strict=True)
        assert numbers.flags.c_contiguous
        assert numbers.flags.writeable
        codes, alphabet = data.encode_symbols()
        assert_array_equal(codes, np.array([1, -1, 0]), strict=True)
        assert alphabet == (0, 1)
        assert {type(symbol) for symbol in alphabet} <= {int, bool}
        assert data.encode_symbols([True, 5, 0.0])[0].tolist() == [0, -1, 2]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([None, "1.5", "2"], "'1.5' at step 1 .*text"),
        (["1", "1,5", "2"], "'1,5' at step 1 .*text"),
        ([1, "2", 3], "'2' at step 1 .*text"),
        (pd.Categorical([None, "1", "2"]), "'1' at step 1 .*text"),
        (pd.to_datetime([None, "2001", "2002"]), "at step 1 .*date"),
        (pd.to_timedelta([None, 1, 2]), "at step 1 .*date"),
        ([0, -np.inf, 0], "-inf at step 1 .*finite"),
    ],
)
def test_non_numeric_value_is_reported(values, message):
    with pytest.raises(ValueError, match=f"column 'y' is .*{message}"):
        read(pd.DataFrame({"x": 0.0, "y": values})).to_numbers()


@given(
    st.lists(st.integers(-128, 127), min_size=1, max_size=30),
    st.sampled_from([("int8", 1), ("int64", 1), ("int64", 2**55), ("float64", 1), ("object", 1)]),
)
@settings(derandomize=True, deadline=None)
def test_integer_symbols_match_unique(values, kind):
    values = np.array(values, dtype=kind[0]) * kind[1]
    expected, inverse = np.unique(values, return_inverse=True)
    codes, alphabet = read(values).encode_symbols()
    assert alphabet == tuple(expected)
    assert_array_equal(codes, inverse)


def test_integer_codes_are_not_copied():
    values = np.array([2, 0, 1, 1])
    assert np.shares_memory(read(values).encode_symbols()[0], values)


@pytest.mark.parametrize(
    "values",
    ["gäg", list("gäg"), np.array(list("gäg")), np.array(list("gäg"), dtype="T"),
     *(pd.Series(list("gäg"), dtype=dtype) for dtype in ["string[pyarrow]", "category"])],
)  # fmt: skip
def test_text_is_encoded_as_symbols(values):
    codes, alphabet = read(values).encode_symbols()
    assert (codes.tolist(), alphabet) == ([0, 1, 0], ("g", "ä"))
    assert type(alphabet[0]) is str


def test_unusual_scalar_symbols_are_accepted():
    assert read(["6+", "0", np.nan, "1-5"]).encode_symbols()[1] == ("0", "1-5", "6+")
    assert read(["a", 2, 1]).encode_symbols()[1] == (1, 2, "a")
    assert read(pd.cut([9, 1], [0, 2, 10])).encode_symbols()[0].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (["a", "A"], "case"),
        (["a", "a "], "space"),
        (["rain", "rain."], "period"),
        (["a", "\N{FULLWIDTH LATIN SMALL LETTER A}"], "differs from"),
        ([1, "1"], "type"),
        (["a", " "], "blank"),
        ([1, 2.5], "whole"),
        ([1, np.inf], "finite"),
        (["1", "1,5"], "decimal"),
    ],
)
def test_ambiguous_symbols_require_a_declared_alphabet(values, cause):
    data = read(pd.DataFrame({"y": values}))
    with pytest.raises(ValueError, match=f"column 'y' .* step 1 .*{cause}.*states="):
        data.encode_symbols(declared_by="states=")
    assert data.encode_symbols(values)[0].tolist() == [0, 1]


def test_unknown_symbol_is_reported():
    with pytest.raises(ValueError, match=r"is 4 at step 1 of sequence 1.*symbols="):
        read([[0], [3, 4, 2]]).encode_symbols((0, 1, 3))
    with pytest.raises(ValueError, match=r"'Sun ' at step 0.*from 'sun'"):
        read(["Sun "]).encode_symbols(("rain", "sun"))


def test_lists_never_turn_numbers_into_text():
    with pytest.raises(ValueError, match="type"):
        read([np.array([1]), np.array(["1"])]).encode_symbols()


def test_symbols_need_one_column_and_one_value():
    with pytest.raises(ValueError, match="one column"):
        read(np.eye(2)).encode_symbols()
    with pytest.raises(ValueError, match="missing"):
        read([None, None]).encode_symbols()
