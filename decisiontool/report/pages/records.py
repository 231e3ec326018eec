"""Tables and text for the dashboard's view of single answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.escaping import truncate_line
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Column, Table

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
    from decisiontool.evaluation.inspection import EvaluationRecords, RecordDetail


_MAX_ROWS, _MAX_OPTION_LENGTH = 300, 32


def format_correctness(record: RecordDetail) -> str:
    return {True: "\u2713", False: "\u2717", None: "?"}[record.right]


def tabulate_records(
    entry: LeaderboardEntry,
    records: EvaluationRecords,
    rows: Sequence[int],
    pair: tuple[str, str] | None,
) -> Table:
    cells = []
    for record in map(records.record, rows[:_MAX_ROWS]):
        options = (
            truncate_line(x or "?", _MAX_OPTION_LENGTH) for x in (record.answer, record.gold)
        )
        confidence = fmt.format_confidence(record.confidence)
        cells.append([record.state or record.id, format_correctness(record), confidence, *options])
    wrong = int((records.known[list(rows)] == 0).sum())
    title = f"{format_count(wrong, 'error')} in {format_count(len(rows), 'answer')} of {entry.name}"
    if pair is not None:
        title = f"{format_count(len(rows), 'time')} {pair[0]} got {pair[1]}; esc shows all"
    if len(rows) > _MAX_ROWS:
        title += f", the first {_MAX_ROWS}"
    columns = Column.texts("state", " ") + Column.numbers("confidence")
    return Table(title, columns + Column.texts("answer", "right option", essential=False), cells)


def tabulate_confused_pairs(confused: Sequence[tuple[str, str, int]]) -> Table:
    rows = [
        [gold, truncate_line(answer, _MAX_OPTION_LENGTH), f"{count:,}"]
        for gold, answer, count in confused[:_MAX_ROWS]
    ]
    columns = Column.texts("right option", "got") + Column.numbers("times")
    return Table("Most confused pairs" if confused else "No known confusions", columns, rows)


def format_head_answer(head: str, record: RecordDetail) -> str:
    return f"{format_correctness(record)} {head}: {record.answer}, {record.confidence:.1%}"
