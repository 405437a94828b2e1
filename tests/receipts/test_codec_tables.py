"""numpy and pandas values come back exactly, or are refused."""

import json
import subprocess
import sys
from decimal import Decimal

import numpy
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from crewledger.receipts import UnstorableValue, codec

dtypes = arrays.scalar_dtypes() | arrays.unicode_string_dtypes() | arrays.byte_string_dtypes() | arrays.array_dtypes()
DAYS = pandas.date_range("2026-10-24", periods=3, tz="Europe/Berlin", name="day")
COLUMNS = [
    *([1, 2, 3], [0.5, numpy.nan, -0.0], ["a", None, "c"], [Decimal(1), (1, 2), None], DAYS, DAYS.tz_localize(None)),
    *(pandas.array([1, None, 0], dtype) for dtype in ("Int8", "Float32", "boolean", "string")),
    pandas.Index(["a", "b", "c"], dtype=object),
    pandas.Categorical(["b", None, "a"], ["c", "b", "a"], ordered=True),
    pandas.cut([1, 5, 9], 2),
    pandas.period_range("2026-01", periods=3, freq="M"),
    pandas.to_timedelta([1, None, 3], unit="s"),
]
INDEXES = [*map(pandas.Index, COLUMNS), pandas.RangeIndex(9, 0, -3), pandas.MultiIndex.from_arrays([DAYS, list("aab")])]


def stored(value):
    return codec.decode(json.loads(codec.dumps(codec.encode(value)), parse_constant=pytest.fail))


@given(arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0, max_side=3)))
def test_an_array_and_its_scalars(array):
    for value in (array, array.T, *array.reshape(-1)[:1]):
        back = stored(value)
        assert (type(back), back.dtype, back.shape, repr(back)) == (type(value), value.dtype, value.shape, repr(value))
        assert codec.encode(back) == codec.encode(value)


def test_a_large_array_can_be_written_to():
    back = stored(numpy.arange(5000.0).reshape(50, 100).T)
    back[0, 0] = 7
    assert (back[0, 0], back[1, 0], back[0, 1]) == (7, 1, 100)


@given(st.lists(st.sampled_from(COLUMNS), max_size=3), st.sampled_from(INDEXES), st.integers(0, 3))
def test_a_table(columns, index, rows):
    table = pandas.DataFrame(dict(enumerate(map(pandas.Series, columns))), index=range(3)).set_axis(index)[:rows]
    table.columns, table.attrs["source"] = ["same"] * len(columns), "export"
    pandas.testing.assert_frame_equal(stored(table), table, check_exact=True, check_index_type=True)
    assert stored(table).attrs == table.attrs
    for _, column in table.items():
        pandas.testing.assert_series_equal(stored(column), column, check_exact=True, check_index_type=True)


@pytest.mark.parametrize(
    "value",
    [
        *(pandas.NA, pandas.NaT, DAYS, DAYS[1], pandas.Timestamp("2026-01-01 00:00:00.000000001")),
        *(pandas.Timestamp("2026-10-25 01:30Z").tz_convert("Europe/Berlin"), pandas.Timedelta(5, "ms")),
    ],
    ids=str,
)
def test_a_scalar_or_an_index(value):
    assert (type(stored(value)), repr(stored(value))) == (type(value), repr(value))


def test_amounts_are_told_apart_and_shown_as_numbers():
    five, nine = (codec.encode(numpy.int64(cents)) for cents in (500, 900))
    assert codec.digest(500) == codec.digest(five) != codec.digest(nine)
    assert codec.plain(five) == 500


@pytest.mark.parametrize(
    "value",
    [
        numpy.ma.array([1, 2], mask=[0, 1]),
        pandas.DataFrame({"a": [object()]}),
        pandas.bdate_range("2026-01-01", periods=3, freq="C", holidays=["2026-01-02"]),
    ],
    ids=["masked", "object", "holidays"],
)
def test_what_would_not_come_back_is_refused(value):
    with pytest.raises(UnstorableValue):
        codec.encode(value)


def test_neither_library_is_loaded_for_other_values():
    program = (
        "import sys; from crewledger.receipts import codec; codec.decode(codec.encode([range(3), int]));"
        "codec.is_registered(list); sys.exit('numpy' in sys.modules or 'pandas' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
