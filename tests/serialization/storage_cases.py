"""Offsets, time zones, indexes and columns of every type, for the storage tests."""

import datetime as dt
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pyarrow as pa
from dateutil import tz
from dateutil.relativedelta import MO
from pandas import offsets
from pandas.tseries.holiday import USFederalHolidayCalendar

ROW_COUNT = 12
VALUES = 5 * (np.arange(ROW_COUNT) // 4 % 2) + np.sin(1.7 * np.arange(ROW_COUNT))

SUNDAY_TO_THURSDAY = np.busdaycalendar(weekmask="1111001")
_CALENDARS = {
    "calendar": {"calendar": SUNDAY_TO_THURSDAY},
    "calendar-holidays": {"calendar": np.busdaycalendar("0111110", ["2021-03-31", "2021-04-01"])},
    "overridden-holidays": {"calendar": SUNDAY_TO_THURSDAY, "holidays": ["2021-03-29"]},
    "weekmask": {"weekmask": "Mon Wed Fri Sat", "holidays": [dt.date(2021, 3, 31)]},
}
# A value other than the default for every parameter of an offset class.
_OFFSET_ARGUMENTS = {
    "weekday": 2,
    "week": 1,
    "month": 5,
    "startingMonth": 2,
    "day_of_month": 10,
    "variation": "last",
    "qtr_with_extra_week": 3,
    "method": 2,
    "start": ("08:00", "14:00"),
    "end": ("12:00", "16:00"),
}
_OFFSET_CLASSES = {getattr(offsets, name) for name in offsets.__all__}
_OFFSET_CLASSES -= {offsets.BaseOffset, offsets.Tick, offsets.DateOffset}


def _build_offsets():
    for kind in sorted(_OFFSET_CLASSES, key=lambda kind: kind.__name__):
        arguments = {k: v for k, v in _OFFSET_ARGUMENTS.items() if k in kind._attributes}
        yield kind.__name__, kind(2, **arguments)
        if "calendar" in kind._attributes:
            for name, calendar in _CALENDARS.items():
                yield f"{kind.__name__}-{name}", kind(**calendar)


OFFSETS = dict(_build_offsets()) | {
    "holiday-calendar": offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar()),
    "normalize": offsets.MonthEnd(normalize=True),
    "DateOffset": pd.DateOffset(3),
    "DateOffset-months": pd.DateOffset(months=1, days=2),
    "DateOffset-weekday": pd.DateOffset(months=1, day=1, weekday=MO(2)),
    "DateOffset-nanoseconds": pd.DateOffset(seconds=1, nanoseconds=5),
}

ZONES = {
    "zoneinfo": ZoneInfo("Europe/Oslo"),
    "zoneinfo-utc": ZoneInfo("UTC"),
    "zoneinfo-fixed": ZoneInfo("Etc/GMT+5"),
    "utc": dt.UTC,
    "fixed": dt.timezone(dt.timedelta(hours=5, minutes=45)),
    "fixed-named": dt.timezone(dt.timedelta(hours=1), "CET"),
    "dateutil": tz.gettz("Europe/Oslo"),
    "dateutil-utc": tz.UTC,
    "dateutil-fixed": tz.tzoffset("BRST", -7200),
}

_COUNTS = np.arange(ROW_COUNT)
_DAYS = pd.date_range("2021-03-22", periods=ROW_COUNT)
# In Oslo, the hour from 02:00 occurs twice on this date.
_HOURS = pd.date_range("2021-10-30 20:00", periods=ROW_COUNT, freq="h", tz="Europe/Oslo")
_TEXT = [f"é{letter}" for letter in "abcdefghijkl"]
_DECIMALS = [Decimal(int(count)) for count in _COUNTS]


def _build_arrow(values, arrow_type):
    return pd.arrays.ArrowExtensionArray(pa.array(values, arrow_type))


# Increasing, distinct labels.
LABELS = {
    **{name: _COUNTS.astype(name) for name in ("int8", "uint64", "float32")},
    **{name: pd.array(_COUNTS, name) for name in ("Int8", "UInt64", "Float32")},
    **{f"datetime-{unit}": _DAYS.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
    "large-integers": np.array([2**70 + int(count) for count in _COUNTS]),
    "year-1000": pd.date_range("1000-01-01", periods=ROW_COUNT, unit="s"),
    "year-9000": pd.date_range("9000-01-01", periods=ROW_COUNT, unit="s"),
    "ambiguous-hour": _HOURS,
    "timedelta": pd.timedelta_range(0, periods=ROW_COUNT, freq="D", unit="s"),
    **{
        f"period-{freq}": pd.period_range("2021-03-22", periods=ROW_COUNT, freq=freq)
        for freq in ("Y-JUN", "Q-FEB", "2M", "W-WED", "h", "ns")
    },
    "interval": pd.interval_range(0.5, periods=ROW_COUNT, closed="left"),
    "interval-zoned": pd.interval_range(_HOURS[0], periods=ROW_COUNT, freq="h"),
    "object-datetime": pd.Index(_HOURS.to_pydatetime(), dtype=object),
    "object-time": pd.Index([dt.time(hour, tzinfo=ZONES["zoneinfo"]) for hour in _COUNTS]),
    "object-text": pd.Index(_TEXT, dtype=object),
    "object-bytes": pd.Index([text.encode() for text in _TEXT]),
    "object-decimal": pd.Index(_DECIMALS),
    "object-fraction": pd.Index([Fraction(int(count)) for count in _COUNTS]),
    **{
        f"{dtype.name}-{dtype.storage}": pd.array(_TEXT, dtype)
        for storage in ("python", "pyarrow")
        for dtype in (pd.StringDtype(storage), pd.StringDtype(storage, np.nan))
    },
    "categorical-ordered": pd.Categorical(_TEXT[::-1], ["unused", *_TEXT[::-1]], ordered=True),
    "categorical-dates": pd.Categorical(_HOURS),
    "categorical-intervals": pd.cut(_COUNTS, ROW_COUNT),
    "categorical-nullable": pd.Categorical(pd.array(_COUNTS, "Int16")),
    "sparse": pd.arrays.SparseArray(_COUNTS, fill_value=5),
    "arrow-int": _build_arrow(_COUNTS, pa.int16()),
    "arrow-float": _build_arrow(_COUNTS.astype("f4"), pa.float32()),
    "arrow-string": _build_arrow(_TEXT, pa.string()),
    "arrow-large-string": _build_arrow(_TEXT, pa.large_string()),
    "arrow-binary": _build_arrow([text.encode() for text in _TEXT], pa.binary(3)),
    "arrow-dictionary": _build_arrow(_TEXT, pa.dictionary(pa.int8(), pa.string(), ordered=True)),
    "arrow-decimal": _build_arrow(_DECIMALS, pa.decimal128(5, 2)),
    "arrow-date": _build_arrow(_DAYS.date, pa.date32()),
    "arrow-timestamp": _build_arrow(_HOURS, pa.timestamp("ns", "Europe/Oslo")),
    "arrow-duration": _build_arrow(_COUNTS, pa.duration("s")),
    "arrow-time": _build_arrow(_COUNTS, pa.time64("us")),
}
