"""Infers when each option was available.

An imported row that lists no options gets those that existed at its timestamp.
"""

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
"""An option counts as added later if, had it always existed, so late a first use would have a
probability below this."""

_MIN_ROWS_BEFORE = 100

OptionKey = tuple[str, str]


def restrict_to_available_options(
    parsed: InteractionColumns, catalog: OptionCatalog, rows: Sequence[int]
) -> dict[OptionKey, datetime]:
    """Remove from each row in `parsed` the options that didn't exist at the row's time.

    A row with no time counts as today's, and every row keeps the options that it names. Returns the
    newly inferred start times, by question and option id.
    """
    by_question: defaultdict[ImportedQuestion, list[int]] = defaultdict(list)
    for i in rows:
        if (form := parsed.row_question[i]) is not None and not form.question.explicit:
            by_question[form.question].append(i)
    dates: dict[OptionKey, datetime] = {}
    for question, positions in by_question.items():
        starts, inferred = _infer_start_times(parsed, catalog, question, positions)
        known = ((o.name, catalog.find_option(question.name, o.name)) for o in question.options)
        ends = {name: o.retired_at or datetime.min for name, o in known if o and o.is_gone}
        if starts or ends:
            _narrow_options(parsed, question, positions, starts, ends)
        for name in inferred:
            dates[question.name, catalog.resolve_id(question.name, name)] = starts[name]
    return dates


def _infer_start_times(
    parsed: InteractionColumns,
    catalog: OptionCatalog,
    question: ImportedQuestion,
    rows: Sequence[int],
) -> tuple[dict[str, datetime], set[str]]:
    """Return the start time of each option that hasn't always existed, by name.

    Also returns the names whose start time was inferred from these rows.
    """
    times, uses = [], defaultdict[tuple[str | None, bool], list[datetime]](list)
    for i in rows:
        if (time := parsed.time[i]) is not None and (form := parsed.row_question[i]) is not None:
            times.append(time)
            uses[form.action, True].append(time)
            uses[form.correction, False].append(time)
    times.sort()
    # If the file has more new options than the log has in all, as after a small trial import, it is
    # completing the list rather than adding recent options.
    options = {o.name: catalog.find_option(question.name, o.name) for o in question.options}
    extends_log = list(options.values()).count(None) <= len(catalog.list_option_ids(question.name))
    starts, inferred = {}, set()
    for name, known in options.items():
        taken = uses[name, True]
        named = taken + uses[name, False]
        if known is None:
            if named and (extends_log or _was_added_later(named, times)):
                starts[name] = min(named)
                inferred.add(name)
        elif known.available_from:
            # A correction may name an option that is newer than its row, but an action can't. So
            # only actions can move a known start time earlier.
            starts[name] = min([known.available_from, *taken])
            if starts[name] != known.available_from:
                inferred.add(name)
    return starts, inferred


def _was_added_later(uses: Sequence[datetime], times: Sequence[datetime]) -> bool:
    if (before := bisect_left(times, min(uses))) < _MIN_ROWS_BEFORE:
        return False
    return len(set(uses)) * math.log1p(-before / len(times)) < math.log(_LATE_OPTION_P_VALUE)


def _narrow_options(
    parsed: InteractionColumns,
    question: ImportedQuestion,
    rows: Sequence[int],
    starts: dict[str, datetime],
    ends: dict[str, datetime],
) -> None:
    changes, today = sorted({*starts.values(), *ends.values()}), utc_now()

    @cache
    def drop_options(absent: frozenset[str]) -> ImportedQuestion:
        return replace(question, options=tuple(o for o in question.options if o.name not in absent))

    @cache
    def narrow(form: RowQuestion, period: int) -> RowQuestion:
        past = set(changes[:period])
        absent = {name for name, time in starts.items() if time not in past}
        absent |= {name for name, time in ends.items() if time in past}
        return form._replace(question=drop_options(frozenset(absent.difference(form[2:]))))

    for i in rows:
        if (form := parsed.row_question[i]) is not None:
            parsed.row_question[i] = narrow(form, bisect_right(changes, parsed.time[i] or today))
