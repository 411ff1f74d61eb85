"""Recognize dates that a file has left as text or as integers."""

import re
from collections.abc import Iterator
from contextlib import suppress

import pandas as pd

# Formats that pandas cannot vectorize take about 30 microseconds a value.
MAX_FREE_FORMAT_DATES = 10_000

_QUARTER = re.compile(r"[12]\d{3}[- ]?[Qq][1-4]")
_MONTH = re.compile(r"\d{4}[Mm]\d{2}")
_WEEK = re.compile(r"\d{4}-W\d{2}")
_ISO_DATE = re.compile(r"\d{4}([-/]\d{2}$|([-/.])\d{1,2}\2\d{1,2}|\d{4}[T ]\d{2})")
_TIME_ZONE = re.compile(r":\d{2}(\.\d+)? ?(Z|[-+]\d{2}:?\d{2})$")
_COMPACT_DATE = re.compile(r"(1[7-9]|2[01])\d{2}(0[1-9]|1[0-2])(\d{2}|\d{6}|\d{8})?")
_MONTH_NAME = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
_YEAR_LAST_DATE = re.compile(
    r"\d{1,2}([-/. ])(\d{1,2}|[a-z]{3,9})\1(\d{2}|\d{4})\b|\d{1,2}[-/](19|20)\d{2}$"
    rf"|(\d{{1,2}})?{_MONTH_NAME}[-. ]*(\d{{1,2}}[, ]+)?(19|20)\d{{2}}\b",
    re.IGNORECASE,
)


def _get_compact_format(example: str) -> str:
    return "%Y%m%d%H%M%S"[: len(example) - 2]


def parse_compact_dates(integers: pd.Index) -> pd.DatetimeIndex | None:
    """Return integers such as 20240105 or 202401 as dates, if all of them are valid dates."""
    first = str(integers[0])
    ends = (str(integers.min()), str(integers.max())) if _COMPACT_DATE.fullmatch(first) else ("",)
    if all(_COMPACT_DATE.fullmatch(end) and len(end) == len(first) for end in ends):
        codes, distinct = integers.factorize()
        with suppress(ValueError):
            dates = pd.to_datetime(distinct.astype(str), format=_get_compact_format(first))
            return dates[codes].rename(integers.name)
    return None


def parse_year_first_dates(labels: pd.Index, example: str) -> pd.Index | None:
    """Return text as dates if `example`, one of the labels, is a date that starts with the year.

    Labels in another format become NaT.
    """
    example, suffix = example.strip(), ""
    if _QUARTER.fullmatch(example):
        text = labels.astype(str).str.strip()
        quarters = text.where(text.str.fullmatch(_QUARTER.pattern)).str.replace(" ", "")
        return pd.PeriodIndex(quarters, freq="Q")
    if _ISO_DATE.match(example):
        date_format = "ISO8601"
    elif _COMPACT_DATE.fullmatch(example):
        date_format = _get_compact_format(example)
    elif _MONTH.fullmatch(example):
        date_format = "%YM%m"
    elif _WEEK.fullmatch(example):
        date_format, suffix = "%G-W%V-%u", "-1"
    else:
        return None
    if pd.isna(pd.to_datetime(example + suffix, format=date_format, errors="coerce")):
        return None
    text, has_zone = labels.astype(str).str.strip(), bool(_TIME_ZONE.search(example))
    return pd.to_datetime(text + suffix, format=date_format, errors="coerce", utc=has_zone)


def is_date_candidate(text: str) -> bool:
    """Return False for text that no date format matches, and for numbers as short as 202401.

    In a column, too many codes and amounts look like such a month.
    """
    text = text.strip()
    return sum(map(str.isdigit, text)) >= 3 and (len(text) >= len("20240105") or not text.isdigit())


def is_year_last_date(label: object) -> bool:
    """Return whether `label` is text such as "01/02/2024" or "Jan 5, 2024"."""
    return isinstance(label, str) and bool(_YEAR_LAST_DATE.match(label.strip()))


def iter_year_last_readings(labels: pd.Index) -> Iterator[pd.DatetimeIndex]:
    """Yield text as month-first and as day-first dates, with NaT after `MAX_FREE_FORMAT_DATES`."""
    head = labels.where(pd.RangeIndex(len(labels)) < MAX_FREE_FORMAT_DATES)
    for dayfirst in (False, True):
        dates = pd.to_datetime(head, format="mixed", dayfirst=dayfirst, errors="coerce", utc=True)
        yield dates.tz_localize(None)
