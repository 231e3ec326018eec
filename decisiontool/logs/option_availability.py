"""Which options an imported row is offered, where its file doesn't say: those of its day."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import cache

from decisiontool.data.logfiles.log_parser import InteractionColumns
from decisiontool.data.logfiles.question_columns import ImportedQuestion, RowQuestion
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool_store.sql import utc_now

_LATE_OPTION_P_VALUE = 1e-6
"""An option came late if, had it been there all along, so long a wait for it is less likely."""

_MIN_ROWS_BEFORE = 100

OptionKey = tuple[str, str]


def restrict_to_available_options(
    parsed: InteractionColumns, catalogue: OptionCatalog, rows: Sequence[int]
) -> dict[OptionKey, datetime]:
    """Change the rows' forms. Give the new dates from which options are available.

    A row with no time is of today, and any row is offered the options that it names itself.
    """
    by_ask: defaultdict[ImportedQuestion, list[int]] = defaultdict(list)
    for i in rows:
        if (form := parsed.form[i]) is not None and not form.question.explicit:
            by_ask[form.question].append(i)
    dates: dict[OptionKey, datetime] = {}
    for ask, own in by_ask.items():
        starts, learned = _starts(parsed, catalogue, ask, own)
        known = ((o.name, catalogue.find_option(ask.name, o.name)) for o in ask.options)
        ends = {name: o.retired_at or datetime.min for name, o in known if o and o.is_gone}
        if starts or ends:
            _apply(parsed, ask, own, starts, ends)
        dates |= {
            (ask.name, catalogue.resolve_id(ask.name, name)): starts[name] for name in learned
        }
    return dates


def _starts(
    parsed: InteractionColumns, catalogue: OptionCatalog, ask: ImportedQuestion, rows: Sequence[int]
) -> tuple[dict[str, datetime], set[str]]:
    """By name, when each option that wasn't always there came; and those that these rows date."""
    times, uses = [], defaultdict[tuple[str | None, bool], list[datetime]](list)
    for i in rows:
        if (time := parsed.time[i]) is not None and (form := parsed.form[i]) is not None:
            times.append(time)
            uses[form.action, True].append(time)
            uses[form.correction, False].append(time)
    times.sort()
    # A file with more new options than the log has, as after a trial, is only completing the list.
    unknown = sum(catalogue.find_option(ask.name, option.name) is None for option in ask.options)
    starts, learned, has_others = {}, set(), unknown <= len(catalogue.list_option_ids(ask.name))
    for name in (option.name for option in ask.options):
        known, taken = catalogue.find_option(ask.name, name), uses[name, True]
        named = taken + uses[name, False]
        if known is None:
            start = min(named) if named and (has_others or _came_late(named, times)) else None
        else:
            # An old ticket can be re-routed to a new queue, but can't have been sent there first.
            start = known.available_from and min([known.available_from, *taken])
        if start is not None:
            starts[name] = start
            learned |= {name} if known is None or start != known.available_from else set()
    return starts, learned


def _came_late(uses: Sequence[datetime], times: Sequence[datetime]) -> bool:
    if (before := bisect_left(times, min(uses))) < _MIN_ROWS_BEFORE:
        return False
    return len(set(uses)) * math.log1p(-before / len(times)) < math.log(_LATE_OPTION_P_VALUE)


def _apply(
    parsed: InteractionColumns,
    ask: ImportedQuestion,
    rows: Sequence[int],
    starts: dict[str, datetime],
    ends: dict[str, datetime],
) -> None:
    turns, today = sorted({*starts.values(), *ends.values()}), utc_now()

    @cache
    def without(absent: frozenset[str]) -> ImportedQuestion:
        return replace(ask, options=tuple(o for o in ask.options if o.name not in absent))

    @cache
    def narrowed(form: RowQuestion, era: int) -> RowQuestion:
        past = set(turns[:era])
        absent = {name for name, time in starts.items() if time not in past}
        absent |= {name for name, time in ends.items() if time in past}
        return form._replace(question=without(frozenset(absent.difference(form[2:]))))

    for i in rows:
        if (form := parsed.form[i]) is not None:
            parsed.form[i] = narrowed(form, bisect_right(turns, parsed.time[i] or today))
