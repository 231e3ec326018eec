"""Parses dates, times and durations from columns and flags. Times become naive datetimes in UTC."""

import re
import warnings
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

from decisiontool.errors import InputError, build_unknown_error
from decisiontool_runtime.parsing import cells

DATE_ORDERS = ("dmy", "mdy")

_DAY_AND_MONTH = re.compile(r"(?<![\d/.:-])(\d{1,2})([/.-])(\d{1,2})\2(\d{4}|\d{2})(?![\d:])T?")
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)


def resolve_timezone(name: str | None, column: str = "") -> tzinfo:
    """Return the named zone, or the one in a header such as `Started (Europe/Paris)`, or UTC."""
    in_header = re.search(r"\((\w+/[\w/+-]+)\)", column)
    with suppress(KeyError, ValueError, OSError):
        return ZoneInfo(name or (in_header[1] if in_header else ""))
    if name is not None:
        raise InputError(f"Unknown time zone {name!r}. Use a name such as Europe/Paris or UTC.")
    return UTC


class TimeParser:
    """Parses the cells of one column of dates and times."""

    def __init__(self, column: Iterable[Any], where: str, order: str | None, zone: tzinfo) -> None:
        """Without an `order`, infer from the column whether 01/02 is in January or February."""
        if order is not None and order not in DATE_ORDERS:
            raise build_unknown_error("date order", order, DATE_ORDERS)
        self._zone = zone
        self._order = order or _infer_date_order(column, where)

    def __call__(self, value: Any) -> datetime | None:
        if type(value) is str and len(value) == 20 and value[4] == "-" and value[-1] == "Z":
            try:  # This fast path for the usual spelling is five times quicker.
                return datetime.fromisoformat(value[:-1])
            except ValueError:
                pass
        if cells.is_missing(value):
            return None
        try:
            moment = self._parse(value)
            if moment.tzinfo is None and self._zone is UTC:
                return moment
            zoned = moment if moment.tzinfo else moment.replace(tzinfo=self._zone)
            return zoned.astimezone(UTC).replace(tzinfo=None)
        except (ValueError, OverflowError, OSError):
            raise ValueError(
                f"{value!r} isn't a date, or its zone is unknown. Example: 2026-03-01 09:00 -05:00"
            ) from None

    def _parse(self, value: Any) -> datetime:
        if isinstance(value, date):
            return value if isinstance(value, datetime) else datetime.combine(value, time())
        text = str(value).strip()
        if text[4:5] == "-" or (len(text) in (8, 15, 16) and text[:2] in ("19", "20")):
            with suppress(ValueError):
                return datetime.fromisoformat(text)
        if match := _DAY_AND_MONTH.search(text):
            first, _, second, year = match.groups()
            clock = f"{text[: match.start()]} {text[match.end() :]}"
            day, month = (first, second) if self._order == "dmy" else (second, first)
            whole_year = int(year) if len(year) == 4 else (int(year) - 69) % 100 + 1969
            return datetime.combine(date(whole_year, int(month), int(day)), _parse_clock(clock))
        if re.fullmatch(r"\d+([.,]\d+)?", text):
            return _parse_timestamp(float(text.replace(",", ".")))
        return _parse_free_form(text)


def _infer_date_order(column: Iterable[Any], where: str) -> str:
    orders, ambiguous = set(), None
    for value in column:
        if (
            isinstance(value, str)
            and not value[:4].isdecimal()
            and (match := _DAY_AND_MONTH.search(value))
        ):
            first, second = int(match[1]), int(match[3])
            # Every country that writes dates with points puts the day first.
            if first > 12 >= second or (match[2] == "." and second <= 12):
                orders.add("dmy")
            elif second > 12 >= first:
                orders.add("mdy")
            elif first != second and first <= 12:
                ambiguous = ambiguous or value
    if len(orders) == 2 or (ambiguous and not orders):
        reason = "some dates have the day first and others the month"
        if not orders:
            reason = f"{ambiguous!r} could have the day or the month first"
        raise InputError(f"{where}: {reason}. Say which with --date-order dmy or --date-order mdy.")
    return orders.pop() if orders else "dmy"


def _parse_timestamp(number: float) -> datetime:
    """Convert a spreadsheet's count of days, or a Unix time in s, ms or microseconds."""
    if 20_000 < number < 80_000:
        return _SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400))
    for per_second in (1, 1e3, 1e6):
        if 3e8 < number / per_second < 5e9:
            return datetime.fromtimestamp(number / per_second, UTC)
    raise ValueError(number)


@lru_cache(maxsize=1 << 17)
def _parse_clock(text: str) -> time:
    return _parse_free_form(f"2001-01-01 {text}").timetz()


def _parse_free_form(text: str) -> datetime:
    from dateutil import parser

    # dateutil fills in a missing year, month or day, so parse with two defaults and compare. It
    # drops a zone that it doesn't know, so make that an error. It also reads GMT+1 as POSIX does,
    # as an hour west, which no export means.
    text = re.sub(r"(?:GMT|UTC)(?=[+-]\d)", "", text)
    with warnings.catch_warnings():
        warnings.simplefilter("error", parser.UnknownTimezoneWarning)
        try:
            first, second = (parser.parse(text, default=datetime(2000 + n, n, n)) for n in (1, 3))
        except parser.UnknownTimezoneWarning as warning:
            raise ValueError(text) from warning
    if first != second:
        raise ValueError(text)
    return first


_HOURS = {"min": 1 / 60, "h": 1, "d": 24, "w": 168, "y": 8760}
_DURATION = re.compile(
    r"(\d+(?:\.\d+)?) ?(min|h|d|w|y)(?:(?:ute|our|ay|eek|ear)s?)?", re.IGNORECASE
)
_MAX_DURATION = timedelta(days=36500)


def parse_duration(value: str | timedelta, flag: str) -> timedelta:
    if isinstance(value, timedelta):
        hours = value.total_seconds() / 3600
    elif match := _DURATION.fullmatch(str(value).strip()):
        hours = float(match[1]) * _HOURS[match[2].lower()]
    else:
        raise InputError(f"{flag} takes a length of time such as 12h, 3d, 2w or 1y, not {value!r}.")
    if not 0 < hours * 3600 <= _MAX_DURATION.total_seconds():
        raise InputError(f"{flag} is {value}, but must be above 0 and at most 100 years.")
    return timedelta(hours=hours)


def parse_moment(value: str | datetime | timedelta, flag: str, now: datetime) -> datetime:
    """Return the UTC time that a flag names. A duration means that long before `now`."""
    if isinstance(value, timedelta) or _DURATION.fullmatch(str(value).strip()):
        return now - parse_duration(value if isinstance(value, timedelta) else str(value), flag)
    try:
        # A bare number such as 30 would be read as early 1970, and would match every row or none.
        if not re.fullmatch(r"[-\d.]{0,7}", str(value).strip()) and (
            moment := TimeParser([value], flag, None, resolve_timezone(None))(value)
        ):
            return moment
    except ValueError:
        pass
    raise InputError(
        f"{flag} takes a date such as 2026-03-01, or an age such as 30d, not {value!r}."
    )


def format_duration(length: timedelta) -> str:
    hours = length.total_seconds() / 3600
    if hours < 1:
        return f"{60 * hours:.4g}min"
    return f"{hours / 24:g}d" if hours % 24 == 0 else f"{hours:.4g}h"
